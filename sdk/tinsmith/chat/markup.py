"""How a template marks a reply: what comes before it, around its reasoning, and at its end.

All of this is inferred by rendering probe chats, so it works for a user's own template as for any model's.
"""

import re
from functools import cached_property
from typing import NamedTuple

from ..errors import BadRequestError
from . import probes
from .messages import END_THINK, THINK
from .probes import ANSWER, CALL, MARKER, QUESTION, REASONING, REPLY, RESULT, TOOLS, USER, common_start, loosely, turn
from .template import Template
from .vocabulary import Vocabulary


class Ending(NamedTuple):
    token: str
    written: bool
    """False if the template leaves the token out, or writes it only as the start of the next turn."""
    tail: str = ""
    """For a reply without calls, all that the template writes after its content."""

    def close(self, text: str) -> str | None:
        """A turn's text up to and including the end token, or None if the token should be there and is missing."""
        if not self.written:
            return (text if self.tail.strip() else text.removesuffix(self.tail)) + self.token
        before, found, _ = text.rpartition(self.token)
        return before + found if found else None


class _Tags(NamedTuple):
    think: str
    end_think: str
    are_channels: bool = False


class Markup:
    """The text that a template puts around a reply.

    In `<|start|>assistant<|channel|>final<|message|>Tin.<|return|>`, everything before the channel is in `header`, the
    rest before the content is the `lead`, and the last token is the `ending`.
    """

    def __init__(self, template: Template, vocabulary: Vocabulary) -> None:
        self.template, self.vocabulary = template, vocabulary
        self.opening, _, self.asked = template.render([USER], ask=True).partition(QUESTION)
        """A prompt's text before a user's only message, and after it."""
        before_answer, _, self._tail = template.attempt([USER, REPLY]).partition(QUESTION)[2].partition(ANSWER)

        written = _written_tags(template, self.asked, before_answer)
        self.think, self.end_think, self.has_channels = written or _unwritten_tags(template)
        """With channels, reasoning and content are messages of their own, and not one text with tags in it."""
        self.inline = not written and self.think.strip() == THINK
        """Whether the template treats reasoning as ordinary content."""
        self._empty_reasoning = re.compile(rf"\s*(?:{loosely(self.think)})?\s*{loosely(self.end_think)}\s*")

        self.header = self._header(before_answer)
        """From the end of a user's text to where the assistant's turn begins."""
        self.lead = self._lead(before_answer)

    def _header(self, before_answer: str) -> str:
        """Excludes any reasoning tag at the end of the generation prompt, since that belongs to the turn."""
        shared = common_start(self.asked, before_answer)
        return shared if self.has_channels else re.split(f"{loosely(self.think)}|{loosely(self.end_think)}", shared)[0]

    def _lead(self, before_answer: str) -> str:
        if before_answer.startswith(self.asked) and (space := before_answer[len(self.asked) :]).isspace():
            return space
        lead = before_answer[len(self.header) :]
        return lead if self.has_channels else self.without_empty_reasoning(lead)

    @property
    def reasons(self) -> bool:
        """Whether the template was made for a model that reasons."""
        return not self.inline or END_THINK in self.template.source

    def without_empty_reasoning(self, text: str) -> str:
        return text[found.end() :] if (found := self._empty_reasoning.match(text)) else text

    def opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.think.strip())

    def closes_reasoning(self, prompt: str) -> bool:
        return not self.has_channels and prompt.rstrip().endswith(self.end_think.strip())

    def turn_text(self, chat: str) -> str | None:
        """The assistant's turn in a rendered chat that begins with the probe question."""
        _, _, after = chat.partition(QUESTION)
        return after[len(self.header) :] if after.startswith(self.header) and after else None

    @cached_property
    def preamble_lead(self) -> str:
        """The `lead` of content that is followed by a tool call."""
        text = self.turn_text(self.template.attempt([USER, CALL | {"content": ANSWER}], TOOLS)) or ""
        return text.partition(ANSWER)[0] if ANSWER in text else ""

    @cached_property
    def own_header(self) -> str:
        """The assistant header, if the template leaves it for the model to write after a tool result. Else empty."""
        header = self.header.partition(self.ending.token)[2].lstrip()
        asked = self.template.attempt([USER, CALL, turn("tool", RESULT)], TOOLS, ask=True).partition(RESULT)[2]
        return header if asked and MARKER.search(header) and header not in asked else ""

    @cached_property
    def after_result(self) -> str:
        """The text after a tool's result, up to and including the first marker."""
        after = self.template.attempt([USER, CALL, turn("tool", RESULT)], TOOLS, ask=True).rpartition(RESULT)[2]
        return after[: found.end()] if (found := MARKER.search(after)) else ""

    @property
    def trail(self) -> str:
        """The text between a reply's content and its end token."""
        return self.ending.tail.rpartition(self.ending.token)[0] if self.ending.written else self.ending.tail

    @cached_property
    def ending(self) -> Ending:
        """The token that ends a reply without tool calls."""
        tail, chat = self._tail, [USER, REPLY, turn("user", probes.FOLLOW_UP)]
        following = self.template.attempt(chat, ask=True).partition(ANSWER)[2].partition(probes.FOLLOW_UP)[0]
        if markers := self._markers(tail):
            if tail == self.asked:  # The template asks for a reply after every turn.
                return Ending(markers[0], True, tail)
            # A token added only at the end of a whole chat, as Phi's template does, is not part of the turn.
            return Ending((self._markers(common_start(tail, following)) or markers)[-1], True, tail)
        if not tail.strip() and (opener := self._first_marker(following)):
            return Ending(opener, False, tail)
        if not self.vocabulary.eos:
            raise BadRequestError("the chat template ends a reply with no token, and the tokenizer has no eos_token")
        return Ending(self.vocabulary.eos, False, tail)

    @cached_property
    def call_ending(self) -> Ending:
        ending, called = self.ending, self.template.attempt([USER, CALL], TOOLS).rpartition(probes.VALUE)[2]
        if ending.written:
            markers = self._markers(called)
            return ending if ending.token in markers or not markers else Ending(markers[-1], True)
        answered = self.template.attempt([USER, CALL, turn("tool", RESULT)], TOOLS).rpartition(probes.VALUE)[2]
        opener = ending.token != self.vocabulary.eos and self._first_marker(answered.removeprefix(called))
        return ending._replace(token=opener or ending.token)

    def _markers(self, text: str) -> list[str]:
        return [self.vocabulary.added[token] for token in self.vocabulary.markers(text)]

    def _first_marker(self, text: str) -> str | None:
        """The marker that the text begins with, if any."""
        return next((marker for marker in self._markers(text)[:1] if text.lstrip().startswith(marker)), None)


def _written_tags(template: Template, asked: str, before_answer: str) -> _Tags | None:
    """What the template writes around a reply's reasoning, if it writes that at all."""
    reasoned = template.attempt([USER, REPLY | {"reasoning_content": REASONING}]).partition(QUESTION)[2]
    before, _, between = reasoned.partition(ANSWER)[0].partition(REASONING)
    if not (first := MARKER.search(between)):
        return None
    shared = common_start(asked, before_answer, before)
    think, lead = before[len(shared) :], before_answer[len(shared) :]
    if not think.strip():  # The generation prompt has the tag too.
        think = before[max((marker.start() for marker in MARKER.finditer(shared)), default=0) :]
    # The template uses channels if content has a lead of its own that is not just an empty reasoning block.
    if lead.strip() and first[0] not in lead and between.endswith(lead):
        return _Tags(think, between.removesuffix(lead), are_channels=True)
    return _Tags(think, between)


def _unwritten_tags(template: Template) -> _Tags:
    """The reasoning tags for a template that never writes them. Some mention their tags only to strip reasoning."""
    known = _Tags("<|channel>thought\n", "\n<channel|>"), _Tags("[THINK]", "[/THINK]")
    usual = _Tags(f"{THINK}\n", f"\n{END_THINK}\n\n")
    return next((tags for tags in known if tags.end_think.strip() in template.source), usual)
