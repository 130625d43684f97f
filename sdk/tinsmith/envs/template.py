"""A chat template taken apart, so that a conversation can grow without being tokenized again."""

import copy
from functools import lru_cache
from typing import Any

from ..chat import Renderer
from ..chat.messages import whole_characters
from ..errors import BadRequestError
from .trajectory import Role, Segment

_SLOT = "TINSMITHSLOT"
_PLAIN = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ (eos_token or '') if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


@lru_cache(8)
def _literal(tokenizer: Any) -> Any:
    """A copy of the tokenizer, since `split_special_tokens` changes its state and other threads use the original."""
    literal = copy.deepcopy(tokenizer)
    literal.encode("", split_special_tokens=True)
    return literal


def with_turns(renderer: Renderer) -> Renderer:
    """Without a chat template, each turn is a line that begins with its role."""
    return renderer if renderer.uses_template else Renderer(renderer.tokenizer, _PLAIN)


class Template:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._literal = with_turns(renderer), _literal(renderer.tokenizer)
        self.end_tokens = self._renderer.end_tokens
        self._opening = self._around("system", "user")
        _, _, self._to_user, self.to_assistant = self._around("user", "assistant", "user")

    def opening(self, system: str, task: str) -> list[Segment]:
        before, between, after = self._opening
        return [before, self.text("context", system), between, self.text("context", task), after]

    def after(self, action: Segment) -> Segment:
        """The template's tokens between an action and the next observation.

        They end the turn, unless the policy did.
        """
        renderer, tokens, last = self._renderer, self._to_user.tokens, action.tokens[-1]
        markers = renderer.vocabulary.markers(self._to_user.text)
        if last in markers and (last == markers[0] or last in renderer.end_tokens):
            tokens = tokens[tokens.index(last) + 1 :]
        elif last in renderer.end_tokens and renderer.markup.ending.written and markers:
            # The template ends earlier turns with a different token than the last turn, as in gpt-oss.
            tokens = tokens[tokens.index(markers[0]) + 1 :]
        return Segment("context", renderer.vocabulary.decode(tokens), tokens)

    def text(self, role: Role, text: str) -> Segment:
        """Tokenize `text` literally, so that the spelling of a special token never becomes that token."""
        text = whole_characters(text)
        return Segment(role, text, self._literal.encode(text, add_special_tokens=False, split_special_tokens=True))

    def decode(self, tokens: list[int]) -> str:
        return self._renderer.text(tokens)

    def _around(self, *roles: str) -> list[Segment]:
        texts = self._renderer.prompt_text([{"role": role, "content": _SLOT} for role in roles]).split(_SLOT)
        if len(texts) != len(roles) + 1:
            raise BadRequestError("the model's chat template does not write each turn once")
        return [Segment("context", text, self._renderer.vocabulary.encode(text)) for text in texts]
