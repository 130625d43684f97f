"""Writes the grammar that holds a reply to tool calls or to a JSON schema, in a chat template's own markup."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import BadRequestError
from ..protocol.wire import show
from .argument_rules import COMPACT, ArgumentRules
from .calls import WORD
from .lark import ANY, Lark, first_marker, quote, without
from .messages import Tool
from .probes import MARKER, NAME
from .reading import ReplyReader
from .schemas import Schema

_SPACE = r"/[ \n]{1,4}/?"
_HARMONY_OPENERS = (
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    f"<|channel|>commentary to=functions.{NAME}<|message|>",
)
"""gpt-oss names the tool after the channel, an order that its template never writes."""
_JSON_LEXEME = re.compile(r'"[^"]*"|[,:] ?|\S')
_JUST_PROPERTIES = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


@dataclass(frozen=True)
class Demand:
    """What a reply must be."""

    tools: Sequence[Tool] = ()
    """The tools that it may call."""
    must_call: bool = False
    one_call: bool = False
    schema: Schema | None = None
    """The JSON that a reply without calls must be. None for any text."""
    strict: bool = True
    """If false, the keywords of `schema` that cannot be enforced are skipped instead of refused."""
    reasoning_tokens: int | None = None
    """The most tokens of reasoning."""

    @property
    def allows_text(self) -> bool:
        return self.schema is None and not self.must_call


def reply_grammar(reader: ReplyReader, demand: Demand) -> str:
    """A grammar for the samples that `reader` reads as such a reply. The end token is no part of it."""
    if reader.continues and not reader.opened and not demand.allows_text:
        raise BadRequestError("a prefilled reply cannot be held to a schema or a forced call; leave out one of them")
    return _Writer(reader, demand).grammar()


class _Writer:
    def __init__(self, reader: ReplyReader, demand: Demand) -> None:
        self._reader, self._demand, self._markup = reader, demand, reader.grammar.markup
        self._lark = Lark(self._markup.vocabulary)
        self._begun = reader.continues and not reader.opened
        self._space = "" if self._markup.has_channels else _SPACE

    def _trim(self, text: str) -> str:
        """With channels, a space belongs to the markup that follows it."""
        return text if self._markup.has_channels else text.strip()

    def grammar(self) -> str:
        lark, demand = self._lark, self._demand
        replies = [self._calls()] if demand.tools else []
        if not demand.must_call:
            replies.append(self._content(self._answer()))
        header = "" if self._markup.has_channels or self._begun else lark.optional(lark.text(self._markup.own_header))
        return lark.source(f"{header} {self._reasoning()} {lark.rule(*replies)}")

    def _reasoning(self) -> str:
        lark, markup, budget = self._lark, self._markup, self._demand.reasoning_tokens
        opener, closer = self._trim(markup.think), self._trim(markup.end_think)
        if budget == 0:
            return f"{self._space} {lark.text(closer)}" if self._reader.opened else ""
        if self._reader.opened:
            return lark.until(ANY, closer, budget)
        # A model that never learned to reason might stray into the tags when its own words are forbidden, and stay.
        if self._begun or self._reader.closed or not (markup.reasons or self._demand.allows_text):
            return ""
        return lark.optional(f"{self._space} {lark.text(opener)} {lark.until(ANY, closer, budget)}")

    def _content(self, body: str) -> str:
        lark, markup = self._lark, self._markup
        lead = "" if self._begun else lark.text(self._trim(markup.lead))
        return f"{lead if markup.has_channels else lark.optional(lead)} {body} {lark.optional(self._trail())}"

    def _trail(self) -> str:
        trail = self._markup.trail
        return self._lark.text(trail if self._demand.schema is not None else trail.strip())

    def _answer(self) -> str:
        demand = self._demand
        if demand.schema is None:
            return f"{self._lark.terminal(self._free_text())}?"
        # A bare call and an answer both begin with a brace, and llguidance follows both only if they are spaced alike.
        options = COMPACT if demand.tools and self._is_bare else {}
        return f"{self._space} {self._lark.json(demand.schema, lenient=not demand.strict, **options)}"

    def _free_text(self) -> str:
        """Text that would be read neither as reasoning nor as a call."""
        terms = [ANY]
        if not self._markup.has_channels and not self._begun:
            terms.append(rf"~(/\s*/ {quote(self._markup.think.strip())} {ANY})")
        if self._demand.tools and self._is_bare:
            names = " | ".join(quote(f'"{tool["function"]["name"]}"') for tool in self._demand.tools)
            terms.append(without(rf'/"name"\s*:\s*/ ({names})'))
        elif self._demand.tools:
            terms.append(without(quote(self._trigger)))
        return " & ".join(terms)

    @property
    def _opener(self) -> str:
        opener = self._reader.grammar.layout.opener
        return opener if self._markup.has_channels else opener.lstrip()

    @property
    def _is_bare(self) -> bool:
        """Whether a call is just a JSON object."""
        return self._opener.startswith("{")

    @property
    def _trigger(self) -> str:
        """The text by which a reader knows that a call begins."""
        opener = self._opener
        if self._markup.has_channels or MARKER.match(opener):
            return first_marker(opener)
        if not (words := opener.partition(NAME)[0].strip()):
            raise BadRequestError("the chat template begins a tool call with no mark, so a sample cannot be held to it")
        return words

    def _calls(self) -> str:
        lark, layout, demand = self._lark, self._reader.grammar.layout, self._demand
        bodies = {tool["function"]["name"]: self._arguments(tool) for tool in demand.tools}

        def calls(*openers: str) -> str:
            forms = (
                f"{self._opening(opener.replace(NAME, name))} {body} {lark.text(layout.closer.replace(NAME, name))}"
                for opener in openers
                for name, body in bodies.items()
            )
            return lark.rule(*forms)

        more = "" if demand.one_call or layout.next_opener is None else f"{calls(layout.next_opener)}*"
        rest = f"{more} {lark.text(layout.end)}"
        if self._markup.has_channels:
            others = _HARMONY_OPENERS if "to=functions." in self._opener else ()
            return f"{self._preamble()} {calls(self._opener, *others)} {rest}"
        if self._is_bare or not demand.allows_text:
            return f"{self._space} {calls(self._opener)} {rest}"
        section = f"{lark.until(self._free_text(), self._trigger)} {calls(self._opener[len(self._trigger) :])} {rest}"
        return f"({section})+ {self._content(self._answer())}" if more else section

    def _opening(self, text: str) -> str:
        if self._is_bare and self._demand.schema is not None:  # In the pieces in which the answer's JSON is matched.
            return " ".join(f"/{each[0]} ?/" if each[0] in ",:" else quote(each) for each in _JSON_LEXEME.findall(text))
        return self._lark.text(text)

    def _preamble(self) -> str:
        """With channels, the message of text that may come before a call."""
        lark, markup = self._lark, self._markup
        if markup.preamble_lead in ("", markup.think):
            return ""
        closer = markup.end_think
        said = lark.until(self._free_text(), closer) if self._demand.allows_text else lark.text(closer)
        return said if self._begun else lark.optional(f"{lark.text(markup.preamble_lead)} {said}")

    def _arguments(self, tool: Tool) -> str:
        """A tool that is not strict is held to its schema only where its call is forced."""
        function = tool["function"]
        name, schema, strict = function["name"], function["parameters"], bool(function.get("strict"))
        if not re.fullmatch(WORD, name):
            raise BadRequestError(f"the tool {show(name)} needs a name of letters, digits and _ . : / -")
        try:
            schema = _closed(schema) if strict or self._demand.must_call else {}
            return ArgumentRules(self._lark, self._reader.grammar.layout, schema, strict).arguments()
        except BadRequestError as error:
            raise BadRequestError(f"the tool {show(name)}: {error.message}") from None
        except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            raise BadRequestError(f"the parameters of the tool {show(name)} are no JSON schema ({error})") from None


def _closed(schema: Schema) -> Schema:
    """JSON Schema allows arguments that a tool does not list, but no tool wants them."""
    if "properties" not in schema or not schema.keys() <= _JUST_PROPERTIES:
        return schema
    unlisted: Schema = {key: {} for key in schema.get("required", ()) if key not in schema["properties"]}
    return {**schema, "properties": schema["properties"] | unlisted, "additionalProperties": False}
