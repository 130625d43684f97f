"""Parses tool calls in a chat template's own syntax.

The syntax is inferred by rendering probes: a call with no argument, a call with one, and two calls. Comparing them
gives the text that opens a call, closes it, and frames an argument.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from .arguments import MALFORMED, json_arguments, python_arguments, quoted_arguments, tagged_arguments
from .markup import Markup
from .messages import Tool, read_call
from .probes import KEY, MARKER, NAME, NUMBER, TOOLS, USER, VALUE, atoms, calling, common_end, common_start, loosely

Call = dict[str, Any]
Parser = Callable[[str, Mapping[str, Any]], dict[str, Any]]
"""Parses a call's arguments, given their text and the schema of the tool's parameters."""

Style = Literal["json", "python", "quoted", "tagged"]
"""How arguments are written: `"a": 1`, `a=1`, `a:1` with a token for quotes, or each in tags of its own."""

MAX_TRIES = 1000
"""The most parse attempts for one reply, since each attempt may read the whole reply."""

WORD = r"[\w.:/-]+"
_HARMONY = (
    rf"(?:to=functions\.({WORD})\s*<\|channel\|>\w+|<\|channel\|>\w+\s+to=functions\.({WORD}))"
    r"\s*(?:<\|constrain\|>)?\s*\w*<\|message\|>\s*\{"
)
"""gpt-oss may also name the tool after the channel, an order that its template never writes."""


@dataclass(frozen=True)
class CallSyntax(ABC):
    opener: re.Pattern[str]
    next_opener: re.Pattern[str]
    """For a call that follows another."""
    closer: re.Pattern[str]
    section_end: str
    """A pattern for what follows the last call's closer."""
    sample: str
    """The template's text for some calls, which has every token of the syntax."""
    style: Style

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[Call], str]:
        """The calls in a text, and the rest of it. A call that is malformed stays in the rest."""
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        calls, rest, at, tries = list[Call](), "", 0, iter(range(MAX_TRIES))
        while opened := (calls and self.next_opener.match(text, at)) or self.opener.search(text, at):
            if found := self._call(opened, schemas, tries):
                calls.append(found[0])
                rest, at = (rest + text[at : opened.start()]).rstrip(), found[1]
            else:
                rest, at = rest + text[at : opened.end()], opened.end()
        return calls, (rest + re.sub(rf"\A\s*{self.section_end}", "", text[at:])).strip() if calls else text

    def _call(self, opened: re.Match[str], schemas: Mapping[str, Any], tries: Iterator[int]) -> tuple[Call, int] | None:
        """Parse the call that `opened` begins. Closers are tried in order, so one inside a string does no harm."""
        at = opened.end()
        while (closed := self.closer.search(opened.string, at)) and next(tries, None) is not None:
            with suppress(*MALFORMED):
                function, end = self._function(opened, closed, schemas)
                json.dumps(function, allow_nan=False, ensure_ascii=False).encode()
                return {"type": "function", "function": function}, end
            at = closed.start() + 1
        return None

    @abstractmethod
    def _function(self, opened: re.Match[str], closed: re.Match[str], schemas: Mapping[str, Any]) -> tuple[Call, int]:
        """The call's name and arguments, and the position where the call ends."""


@dataclass(frozen=True)
class _NameThenArguments(CallSyntax):
    """A syntax with the tool's name before its arguments. The opener's last regex group captures the name."""

    parser: Parser

    def _function(self, opened: re.Match[str], closed: re.Match[str], schemas: Mapping[str, Any]) -> tuple[Call, int]:
        name, members = opened[opened.lastindex or 0], opened.string[opened.end() : closed.start()]
        return {"name": name, "arguments": self.parser(members, schemas.get(name, {}))}, closed.end()


@dataclass(frozen=True)
class _OneObject(CallSyntax):
    """A syntax with name and arguments in one JSON object, in any order. The opener's last regex group is the `{`."""

    is_marked: bool
    """Whether markup opens a call. If not, a call must name a known tool, or any JSON could be mistaken for one."""

    def _function(self, opened: re.Match[str], closed: re.Match[str], schemas: Mapping[str, Any]) -> tuple[Call, int]:
        text = opened.string[opened.start(opened.lastindex or 0) : closed.start() + 1]
        function = read_call(json.loads(text), "the call")["function"]
        if not self.is_marked and function["name"] not in schemas:
            raise ValueError("no such tool")
        return function, closed.end()


def write_calls(markup: Markup, *arguments: dict[str, Any]) -> str:
    """The template's text for calls of the probe's tool, without the end token. Empty if it refuses them."""
    ending, chat = markup.call_ending, markup.template.attempt([USER, calling(*arguments)], TOOLS)
    text = (ending.close(markup.turn_text(chat) or "") or "").removesuffix(ending.token)
    text = markup.without_empty_reasoning(text)
    # Where content is a message of its own, an empty one may come first.
    return text.removeprefix(markup.lead).removeprefix(markup.end_think) if markup.has_channels else text


def find_call_syntax(markup: Markup) -> CallSyntax | None:
    """Infer the template's tool-call syntax. None if no candidate parses the template's own output correctly."""
    written = partial(write_calls, markup)
    arguments = {KEY: f"a, b: ({VALUE})", f"{KEY}2": VALUE}
    for syntax in (*_as_one_object(written), *_as_name_then_arguments(written)):
        if syntax.read(written(arguments), TOOLS) == (calling(arguments)["tool_calls"], ""):
            return syntax
    return None


def _as_one_object(written: Callable[..., str]) -> Iterator[CallSyntax]:
    one, two = written({}), written({}, {})
    if len(around := _around_objects(one)) != 2:
        return
    opener, tail = around
    between = pieces[1] if len(pieces := _around_objects(two)) == 3 else tail + opener
    closer, is_marked = common_start(tail, between), bool(opener.strip())
    brace = r"\s*(\{)" if is_marked else r'(\{)\s*"(?:name|type)"'
    patterns = _opening(opener) + brace, rf"\s*{_opening(between[len(closer) :])}{brace}", loosely("}" + closer)
    opens, opens_next, closes = map(re.compile, patterns)
    yield _OneObject(opens, opens_next, closes, loosely(tail[len(closer) :]), one + two, "json", is_marked)


def _around_objects(text: str) -> list[str]:
    """The text before, between and after the JSON objects that name the probe's tool."""
    pieces, at = [], 0
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            if brace.start() >= at and value.get("name") == NAME:
                pieces.append(text[at : brace.start()])
                at = end
    return [*pieces, text[at:]]


def _as_name_then_arguments(written: Callable[..., str]) -> Iterator[CallSyntax]:
    bare, one, two = written({}), written({KEY: VALUE}), written({}, {})
    opener = common_start(bare, one)
    tail = common_end(bare[len(opener) :], one[len(opener) :])
    if NAME not in opener or not tail.strip():
        return
    between = two.removeprefix(opener).removesuffix(tail) if two.count(NAME) > bare.count(NAME) else tail + opener
    closer = common_start(tail, between)
    first = _HARMONY if "to=functions." in opener else _opening(opener)
    opens, opens_next, closes = map(re.compile, (first, rf"\s*{_opening(between[len(closer) :])}", loosely(closer)))
    framed = [text[len(opener) :].removesuffix(tail).strip() for text in (one, written({KEY: NUMBER}))]
    for style, parser in _parsers(*framed):
        yield _NameThenArguments(opens, opens_next, closes, loosely(tail[len(closer) :]), one + two, style, parser)


def _opening(text: str) -> str:
    """A regex for a call's opener that captures the tool's name.

    The name may have spaces only if markup precedes it.
    """
    name = WORD if text.lstrip().startswith(NAME) else rf"{WORD}(?: {WORD}){{0,8}}"
    return loosely(text).replace(NAME, f"({name})")


def _parsers(with_text: str, with_number: str) -> Iterator[tuple[Style, Parser]]:
    """Candidate parsers, given how the template writes one argument: as JSON, Python, a JSON dialect, or tags."""
    yield "json", lambda members, _: json_arguments(members)
    yield "python", lambda members, _: python_arguments(f"({members})")
    if KEY not in with_text or VALUE not in with_text:
        return
    before, _, after = with_text.partition(VALUE)
    if MARKER.fullmatch(quote := atoms(before)[-1]) and quote == after:
        yield "quoted", lambda members, _: quoted_arguments(quote, members)
    key_opener, _, between = before.partition(KEY)
    betweens = {between, with_number.partition(KEY)[2].partition(str(NUMBER))[0]}
    key = rf"{_exactly(key_opener)}(?P<key>[^<>\n]+?)(?:{'|'.join(map(_exactly, betweens))})"
    yield "tagged", partial(tagged_arguments, rf"{key}(?P<value>.*?){_exactly(after)}")


def _exactly(text: str) -> str:
    """A regex for `text` in which only line breaks are optional, since other space around a value is part of it."""
    return r"\n?".join(map(re.escape, text.split("\n")))
