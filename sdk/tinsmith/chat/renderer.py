"""Converts messages to tokens and back. Training and sampling share this one code path."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ..errors import BadRequestError
from ..protocol.wire import show
from ..types import ChatFormat
from .calls import CallSyntax, find_call_syntax
from .markup import Markup
from .messages import (
    END_THINK,
    THINK,
    TRAINING_KEYS,
    Message,
    Tool,
    as_text,
    read_messages,
    read_tools,
    require_characters,
)
from .probes import MARKER
from .reading import Grammar, ReplyReader
from .sequences import Draft, Rendered, Span
from .template import Runner, Template, one_source, run_jinja
from .vocabulary import Vocabulary
from .weights import after, has_weight, spelled_out
from .writing import weigh, with_reasoning_apart, write_prefill, write_reply

Messages = Sequence[Mapping[str, Any]]
TrainOn = Literal["assistant", "last"]

_PLAIN = (
    "{% for message in messages %}{% if message.role != 'assistant' %}{{ '\\n\\n' if not loop.first }}"
    "{{ message.content }}{% elif loop.last and not add_generation_prompt %}{{ message.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('a conversation with earlier replies needs a chat template') }}"
    "{% endif %}{% endfor %}"
)


class Renderer:
    """Renders chats. A reply is trained, end token included, after exactly the prompt it would be sampled from.

    Args:
        tokenizer: A transformers tokenizer.
        chat_template: True for the tokenizer's, or the Jinja source of another. With False, or if the tokenizer
            has none, a reply simply follows its prompt and gets the end token.
        options: For the template, such as `enable_thinking`.
    """

    def __init__(self, tokenizer: Any, /, chat_template: bool | str = True, **options: Any) -> None:
        own = tokenizer.chat_template
        if isinstance(own, Mapping) and chat_template in own:
            chat_template = own[chat_template]
        source = one_source(own if chat_template is True else chat_template or None)
        self.tokenizer = tokenizer
        self._set_up(Vocabulary.of(tokenizer), source, options, run_jinja)

    @classmethod
    def of_vocabulary(cls, vocabulary: Vocabulary, source: str, options: Mapping[str, Any], run: Runner) -> "Renderer":
        """For the service, which has no transformers tokenizer and runs a tenant's template in isolation, via `run`."""
        renderer = cls.__new__(cls)
        renderer._set_up(vocabulary, source, options, run)
        return renderer

    def _set_up(self, vocabulary: Vocabulary, source: str | None, options: Mapping[str, Any], run: Runner) -> None:
        source = source or _plain_template(vocabulary)
        self.vocabulary, self.uses_template = vocabulary, not source.endswith(_PLAIN)
        self._template = Template(source, vocabulary.named, options, run)

    def prompt(self, messages: Messages, tools: object = ()) -> list[int]:
        """The prompt's tokens for the next reply. If the last message is the assistant's, it is a prefill."""
        return self.vocabulary.encode(self.prompt_text(messages, tools))

    def prompt_text(self, messages: Messages, tools: object = ()) -> str:
        return "".join(self._prompt(self._chat(messages), read_tools(tools)))

    def replies(self, messages: Messages, tools: object = (), train_on: TrainOn = "assistant") -> list[Rendered]:
        """The chat's training sequences: one, or several if the template rewrites earlier turns once more follow."""
        return [each for draft in self.drafts(messages, tools, train_on) for each in draft.tokenize(self.vocabulary)]

    def drafts(self, messages: Messages, tools: object = (), train_on: TrainOn = "assistant") -> list[Draft]:
        """Like `replies`, but as text, which finds the same errors without the cost of tokenizing."""
        chat, schemas, drafts = self._chat(messages), read_tools(tools), list[Draft]()
        for index in _trained_turns(chat, train_on):
            try:
                prompt, spans = self._exchange(chat[:index], chat[index], schemas)
            except BadRequestError as error:
                raise BadRequestError(f"message {index}: {error.message}") from None
            if not drafts or not prompt.startswith(drafts[-1].text):
                drafts.append(Draft())
            drafts[-1].add(prompt, spans)
        return drafts

    def document(self, text: str) -> Rendered:
        """A sequence that trains on all of a plain text. It has one BOS, and ends with an end token."""
        tokens, eos = self.vocabulary.encode_plain(text), self.vocabulary.markers(self.vocabulary.eos)
        if eos and tokens[-1:] != eos and not text.rstrip().endswith(self.vocabulary.eos):
            tokens += eos
        return Rendered(tokens, np.ones(len(tokens[1:]), np.float32))

    def read(self, tokens: Sequence[int], messages: Messages, tools: object = ()) -> Message:
        """A sample as a message. `messages` and `tools` are those of its prompt."""
        return self.reader(messages, tools).read(tokens)

    def reader(self, messages: Messages, tools: object = ()) -> ReplyReader:
        """A parser for one prompt's samples, whole or streamed. Tool calls are parsed only if there are tools."""
        markup, schemas = self.markup, read_tools(tools)
        prompt, prefill = self._prompt(self._chat(messages), schemas)
        opened = markup.opens_reasoning(prompt)
        if prefill:
            begun = markup.think * opened + prefill
            opened = begun.rfind(markup.think.strip()) > begun.rfind(markup.end_think.strip())
        return ReplyReader(self.grammar(bool(schemas)), schemas, opened, bool(prefill), markup.closes_reasoning(prompt))

    def reader_after(self, prompt: str, tools: Sequence[Tool] = ()) -> ReplyReader:
        """Like `reader`, for a prompt of which only the text, or the end of the text, is known."""
        grammar = self.grammar(bool(tools and self._call_syntax))
        return ReplyReader(grammar, tools, self.markup.opens_reasoning(prompt), continues=False)

    def text(self, tokens: Sequence[int], reader: ReplyReader | None = None) -> str:
        """A sample as one text without special tokens, in which any model's reasoning stands in <think> tags.

        Without the `reader` of its prompt, it is taken to answer a user's turn.
        """
        markup = self.markup
        reader = reader or self.reader_after(markup.asked)
        if (markup.think.strip(), markup.end_think.strip()) != (THINK, END_THINK):
            return as_text(reader.read(tokens))
        # Rewards for a format must see the model's own spacing and mistakes.
        decode = self.vocabulary.decode_after if reader.continues else self.vocabulary.decode
        return markup.think * reader.opened + decode([token for token in tokens if token not in self._unspoken])

    def grammar(self, with_calls: bool) -> Grammar:
        return self._grammar_with_calls if with_calls else self._grammar

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end a reply in training, and so must also stop sampling."""
        endings = self.markup.ending.token + self.markup.call_ending.token
        return list(dict.fromkeys(self.vocabulary.markers(endings)))

    def chat_format(self, with_tools: bool = False) -> ChatFormat:
        """The format to store with a run. `with_tools` adds tool support to a template that has none."""
        template = self._template
        return ChatFormat(template.adapted(with_tools), dict(template.options), self.end_tokens)

    def reads(self, name: str) -> bool:
        """Whether the template mentions an option or a key of messages."""
        return self._template.reads(name)

    def require_known_options(self) -> None:
        for name, value in self._template.options.items():
            if not self.reads(name):
                raise BadRequestError(f"the chat template has no option {show(name)}")
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError):
                raise BadRequestError(f"the option {name} is {show(value)}; it must be a JSON value") from None

    @cached_property
    def markup(self) -> Markup:
        return Markup(self._template, self.vocabulary)

    @cached_property
    def _call_syntax(self) -> CallSyntax | None:
        return find_call_syntax(self.markup)

    @cached_property
    def _grammar(self) -> Grammar:
        return Grammar(self.markup, None, self.end_tokens)

    @cached_property
    def _grammar_with_calls(self) -> Grammar:
        if self._call_syntax is None:
            raise BadRequestError("the chat template writes tool calls in a form that cannot be read back")
        return Grammar(self.markup, self._call_syntax, self.end_tokens)

    @cached_property
    def _unspoken(self) -> frozenset[int]:
        return self.vocabulary.special.union(self.end_tokens).difference(self.vocabulary.markers(THINK + END_THINK))

    @cached_property
    def _end_texts(self) -> list[str]:
        return list(filter(None, {self.markup.ending.token, self.markup.call_ending.token, self.vocabulary.eos}))

    def _chat(self, messages: Messages) -> list[Message]:
        """Normalize messages, and strip any BOS and end tokens in their text, since the template writes its own."""
        chat = read_messages(messages, knows_role=self._template.quotes)
        for index, message in enumerate(chat):
            content = message["content"]
            if index == 0 and self.vocabulary.has_bos(content) and not self._is_templated(content):
                content = content.removeprefix(self.vocabulary.bos)
            while message["role"] == "assistant" and content.rstrip().endswith(tuple(self._end_texts)):
                content = content.rstrip().removesuffix(next(filter(content.rstrip().endswith, self._end_texts)))
            message["content"] = content
        return chat

    def _is_templated(self, text: str) -> bool:
        """Whether `text` has already been through the chat template.

        A leading control token and the assistant header are proof enough. A template of plain words, such as Alpaca's,
        must match both its opening and the end of the text.
        """
        opening, header = self.markup.opening, self.markup.header.strip()
        if not header or header not in text:
            return False
        start = MARKER.match(text.lstrip())
        if start and start[0].startswith("<") and start[0] in opening + header and MARKER.search(header):
            return True
        cue = opening.removeprefix(self.vocabulary.bos).strip().rpartition("\n")[2]
        return bool(cue) and cue in text and text.rstrip().endswith(header)

    def _templated(self, history: Sequence[Message], tools: Sequence[Tool]) -> str | None:
        """The prompt's own text, if it has already been through the template."""
        last: str = history[-1]["content"]
        if len(history) > 2 or history[-1]["role"] != "user" or not self._is_templated(last):
            return None
        if len(history) > 1 or tools:
            raise BadRequestError("the prompt has been through the chat template, so no system prompt or tool fits in")
        bos = self.vocabulary.bos * self.vocabulary.has_bos(self.markup.opening)
        return bos + last.lstrip().removeprefix(bos)

    def _history(self, chat: Sequence[Message]) -> list[Message]:
        """The chat as the template expects it: prefills joined to their replies, and reasoning in the right field."""
        apart = not self.markup.inline
        return [with_reasoning_apart(m) if apart and m["role"] == "assistant" else m for m in _joined(chat)]

    def _ask(self, history: Sequence[Message], tools: Sequence[Tool]) -> str:
        if not history:
            raise BadRequestError("a prefilled reply needs a prompt before it")
        prompt = self._templated(history, tools) or self._template.render(history, tools, ask=True)
        require_characters(prompt, "the prompt")
        return prompt

    def _prompt(self, chat: Sequence[Message], tools: Sequence[Tool]) -> tuple[str, str]:
        """The text up to the reply, and the text of its prefill."""
        last = chat[-1]
        if last["role"] != "assistant" or "tool_calls" in last or last.get("prefix") is False:
            return self._ask(self._history(chat), tools), ""
        *earlier, start = _joined(chat)
        prompt = self._ask(history := self._history(earlier), tools)
        require_characters(prefill := write_prefill(self.markup, history, prompt, start, tools), "the prefill")
        return prompt, prefill

    def _exchange(self, before: Sequence[Message], reply: Message, tools: Sequence[Tool]) -> tuple[str, list[Span]]:
        """The text of a reply's prompt, and the reply's own text as weighted spans."""
        markup, (*earlier, whole) = self.markup, _joined([*before, reply])
        prompt = self._ask(history := self._history(earlier), tools)
        if self._templated(history, tools) and _is_marked_up(markup, prompt, whole):
            text = whole["content"] + markup.ending.token
        else:
            text = write_reply(markup, history, prompt, whole, tools)
        require_characters(text, "the reply")
        self._require_readable_calls(whole, text, tools)
        prefill = self._prompt(before, tools)[1] if before[-1].get("prefix") else ""
        if not text.startswith(prefill):
            raise BadRequestError("the chat template writes its prefill differently once the reply goes on")
        spans = list(after(weigh(markup, history, prompt, whole, tools, text), len(prefill)))
        return prompt + prefill, list(spelled_out(spans, self._end_texts))

    def _require_readable_calls(self, reply: Message, text: str, tools: Sequence[Tool]) -> None:
        """Refuse a tool call that cannot be parsed back: a model trained on it would send text instead of a call."""
        if (calls := reply.get("tool_calls")) and self._call_syntax:
            own = [{"function": {"name": call["function"]["name"], "parameters": {}}} for call in calls]
            if len(self._call_syntax.read(text, [*own, *tools])[0]) < len(calls):
                raise BadRequestError("the chat template writes one of its tool calls so that it cannot be read back")


def _is_marked_up(markup: Markup, prompt: str, reply: Message) -> bool:
    """Whether a reply to an already templated prompt needs no markup except its end token."""
    if reply.keys() & {"tool_calls", "reasoning_content"}:
        return False
    ends_at_the_turn = prompt.rstrip().endswith((markup.header.strip(), markup.asked.strip()))
    return not ends_at_the_turn or (markup.has_channels and bool(MARKER.match(reply["content"])))


def _trained_turns(chat: Sequence[Message], train_on: str) -> list[int]:
    """The indices of the replies to train on. An assistant turn that opens the chat has no prompt, so is skipped."""
    if train_on not in ("assistant", "last"):
        raise BadRequestError(f"train_on is {show(train_on)}; it must be 'assistant' or 'last'")
    turns = [at for at, each in enumerate(chat) if at and each["role"] == "assistant" and not each.get("prefix")]
    if not turns:
        raise BadRequestError("messages has no reply to train on: a turn of the assistant, with a prompt before it")
    if not (weighty := [at for at in (turns if train_on == "assistant" else turns[-1:]) if has_weight(chat[at])]):
        raise BadRequestError("every reply to train on has the weight 0")
    return weighty


def _joined(chat: Sequence[Message]) -> Iterator[Message]:
    """Each prefill becomes one message with the reply that continues it."""
    start: Message | None = None
    for message in chat:
        if start and message["role"] == "assistant":
            parts = (
                {"part_weights": [[start["content"], 1], *message["part_weights"]]} if "part_weights" in message else {}
            )
            begun = {key: value for key, value in start.items() if key not in TRAINING_KEYS}
            message = begun | message | {"content": start["content"] + message["content"]} | parts
        elif start:
            yield start
        if not (start := message if message["role"] == "assistant" and message.get("prefix") else None):
            yield message
    if start:
        yield start


def _plain_template(vocabulary: Vocabulary) -> str:
    """The template for plain text.

    It starts as the tokenizer starts any text: with nothing, BOS, or BOS and a space.
    """
    wanted, bos = vocabulary.encode_plain("a"), vocabulary.bos
    spaced = "{{ bos_token }}{{ ' ' if not messages[0].content.startswith(' ') }}"
    starts = {"": "", bos: "{{ bos_token }}", f"{bos} ": spaced} if bos else {}
    fitting = (jinja for text, jinja in starts.items() if wanted[: len(own := vocabulary.encode(f"{text}a"))] == own)
    return next(fitting, "") + _PLAIN
