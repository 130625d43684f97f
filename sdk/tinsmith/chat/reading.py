"""Parses a sample's text into content, reasoning and tool calls, all at once or while it streams."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .calls import CallSyntax
from .layout import Layout, find_layout
from .markup import Markup
from .messages import Message, Tool
from .probes import loosely

_HARMONY_PREAMBLE = r"<\|channel\|>(?:commentary|final\s*<\|constrain\|>\w+)<\|message\|>"
"""Opens content in channels that gpt-oss generates but its template never writes."""


class Delta(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: Sequence[dict[str, Any]] = ()

    def then(self, later: "Delta") -> "Delta":
        return Delta(self.content + later.content, self.reasoning + later.reasoning, [*self.calls, *later.calls])


class Grammar:
    """A template's markup as a response template, which is what transformers' parser takes."""

    def __init__(self, markup: Markup, calls: CallSyntax | None, end_tokens: Iterable[int]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.markup, self.calls, vocabulary = markup, calls, markup.vocabulary
        marks = [markup.think, markup.end_think, markup.lead, markup.trail, calls.sample if calls else ""]
        marks.append("<|constrain|>" if markup.has_channels else markup.own_header)
        kept = {token for text in marks for token in vocabulary.markers(text)}
        self.hidden = (vocabulary.special - kept).union(end_tokens)
        """Tokens to leave out of the text that is read."""
        self.strays = re.compile("|".join(re.escape(vocabulary.added[each]) for each in kept & vocabulary.special))
        """Matches the special tokens that are not hidden. They are stripped from the output if they mark nothing."""
        self.response_template = load_response_template(_response_template(markup, calls))

    @cached_property
    def layout(self) -> Layout:
        assert self.calls
        return find_layout(self.markup, self.calls.style)

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        vocabulary, shown = self.markup.vocabulary, [token for token in tokens if token not in self.hidden]
        return vocabulary.decode_after(shown) if continues else vocabulary.decode(shown)


class ReplyReader:
    """An incremental parser for one reply. Feed it text decoded by its grammar; a delta is never taken back."""

    def __init__(
        self, grammar: Grammar, tools: Sequence[Tool], opened: bool, continues: bool, closed: bool = False
    ) -> None:
        """The prompt ends inside the reasoning (`opened`), right after it (`closed`), or in a prefill (`continues`)."""
        from transformers.utils.chat_parsing import ResponseParser

        self.grammar, self._tools, self.opened, self.continues = grammar, tools, opened, continues
        self.closed = closed
        self._parser = ResponseParser(grammar.response_template, grammar.markup.think * opened + "…" * continues)

    def again(self) -> "ReplyReader":
        """A fresh reader, for another sample of the same prompt."""
        return ReplyReader(self.grammar, self._tools, self.opened, self.continues, self.closed)

    def read(self, tokens: Sequence[int]) -> Message:
        """Parse a whole sample, without changing this reader's state."""
        reader = self.again()
        content, reasoning, calls = reader.feed(self.grammar.decode(tokens, self.continues)).then(reader.finish())
        parts = {"reasoning_content": reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": content} | {key: part for key, part in parts.items() if part}

    def feed(self, text: str) -> Delta:
        return self._delta(self._parser.feed(text))

    def finish(self) -> Delta:
        """End the reply, and return any buffered text and the tool calls."""
        parsed, events = self._parser.finalize()
        if not self.grammar.calls or "calls" not in parsed:
            return self._delta(events)
        calls, rest = self.grammar.calls.read("".join(parsed["calls"]), self._tools)
        return self._delta(events).then(Delta(self.grammar.strays.sub("", rest), "", calls))

    def _delta(self, events: Sequence[dict[str, Any]]) -> Delta:
        chunks = [event for event in events if event["type"] == "region_chunk"]
        texts = (
            "".join(each["text"] for each in chunks if each["field"] == field) for field in ("content", "reasoning")
        )
        content, reasoning = (self.grammar.strays.sub("", text) for text in texts)
        return Delta(content, reasoning)


def _response_template(markup: Markup, calls: CallSyntax | None) -> dict[str, Any]:
    """Matches of the content's `close_pattern` are dropped."""
    if markup.has_channels:
        leads = [f" ?{loosely(lead)}" for lead in {markup.lead, markup.preamble_lead} - {"", markup.think}]
        start, dropped = " ?", [*leads, loosely(markup.end_think), _HARMONY_PREAMBLE]
    else:
        header = re.escape(markup.own_header)
        # Reasoning tags count only at the start of a reply, since the reply may mention them later.
        start, dropped = rf"\A(?:{header})?\s*", [rf"\A{each}" for each in (header, re.escape(markup.lead)) if each]
    dropped += [rf"{re.escape(markup.trail)}\Z"] * bool(markup.trail)
    opens, closes = rf"{start}{loosely(markup.think)}\s*", rf"\s*{loosely(markup.end_think)}\s*"
    fields: dict[str, Any] = {"reasoning": {"open_pattern": opens, "close_pattern": closes}}
    fields["content"] = {"close_pattern": "|".join(dropped)} if dropped else {}
    if calls:  # The tool calls run to the end of the reply, and are parsed in `finish`.
        section = {"open_pattern": rf"(?P<opener>\s*(?:{calls.opener.pattern}))", "content_args": {"strip": False}}
        fields["calls"] = section | {"transform": ["{opener}", "{content}"]}
    return {"start_anchor_pattern": r"\A", "fields": fields}
