"""Recognizes a prompt that extends an earlier call. Prompts are compared as text, after the chat template.

So a history counts as rewritten whether the agent changed it or the template did, as by dropping old reasoning, and the
model sees in an episode what it would see outside one.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from tinsmith.chat import Renderer
from tinsmith.chat.renderer import Messages
from tinsmith.errors import BadRequestError

T = TypeVar("T")


class History(NamedTuple):
    """Stands for a text with which the prompts that extend a call begin."""

    length: int
    sha256: str

    @classmethod
    def of(cls, text: str) -> "History":
        return cls(len(text), hashlib.sha256(text.encode()).hexdigest())


def as_sent_back(renderer: Renderer, messages: Messages, tools: object, reply: Sequence[int]) -> Iterator[str]:
    """The prompt and the reply as the template writes them, once the reply has been parsed and sent back.

    That may differ from the sampled text, as in the spacing of a call's arguments, or by a special token that the agent
    was not shown. A reply that was cut off does not go through the template, which would add markup that it lacks.
    """
    with suppress(BadRequestError):  # The template cannot write all that a model can say.
        message = renderer.read(reply, messages, tools)
        if reply[-1] in renderer.end_tokens:
            [draft] = renderer.drafts([*messages, message], tools, "last")
            if draft.text.endswith(renderer.vocabulary.added[reply[-1]]):
                yield draft.text
        elif message["content"] and message.keys() == {"role", "content"}:
            yield renderer.prompt_text(messages, tools) + message["content"]


def longest_extended(prompt: str, histories: Iterable[tuple[History, T]]) -> tuple[int, T] | None:
    """The length and the owner of the longest history that `prompt` begins with. Of equals, the last one wins."""
    digest, read, found = hashlib.sha256(), 0, None
    for history, owner in sorted(histories, key=lambda each: each[0].length):
        digest.update(prompt[read : history.length].encode())
        read = history.length
        if read <= len(prompt) and digest.hexdigest() == history.sha256:
            found = read, owner
    return found
