"""Text and chat messages in place of token ids, in prompts and in datums."""

from itertools import islice
from typing import Any

import numpy as np

from tinsmith._wire import show
from tinsmith.errors import BadRequestError
from tinsmith.v1.operations_pb2 import Datum
from tinsmith.v1.text_pb2 import REPLIES_ALL, TokenizeRequest

from ...core.text import Tokenizer
from ...core.text.datums import MAX_INPUTS, fill_datum, through_last_mark
from .plain import Reader, expect, to_array
from .schemas import Schema, of_message, reference

_TEXT_OR_IDS = [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]
_NUMBERS = {"type": "array", "items": {"type": "number"}}
PROMPT: dict[str, Schema] = {
    "prompt": {"anyOf": _TEXT_OR_IDS, "description": "Text or token ids."},
    "messages": {"type": "array", "items": reference("ChatMessage"), "description": "In place of `prompt`."},
}
_WRITTEN: dict[str, Schema] = PROMPT | {
    "completion": {"anyOf": _TEXT_OR_IDS, "description": "What is trained on after the prompt or the messages."},
    "text": {"type": "string", "description": "All of it is trained on."},
    "replies": {"enum": ["all", "last"], "description": "Which to train on, of `messages` alone. Default all."},
    "loss_fn_inputs": {
        "type": "object",
        "additionalProperties": {"anyOf": [{"type": "number"}, _NUMBERS]},
        "description": "One number, or one for each token that is trained on. Only cross_entropy has default weights.",
    },
}
_FORMS = [{"text"}, {"prompt", "completion"}, {"messages"}, {"messages", "replies"}, {"messages", "completion"}]


def datum_schema() -> Schema:
    written = {"type": "object", "properties": _WRITTEN, "additionalProperties": False}
    return {"anyOf": [written | {"title": "As text"}, of_message(Datum.DESCRIPTOR) | {"title": "As tensors"}]}


def needs_tokenizer(fields: object) -> bool:
    """Of a datum or a sample request."""
    return isinstance(fields, dict) and (
        fields.get("messages") is not None
        or any(isinstance(fields.get(name), str) for name in ("text", "prompt", "completion"))
    )


class TextReader:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        """It needs a tokenizer where `needs_tokenizer` says so."""
        self.plain, self._tokenizer = Reader(), tokenizer

    def prompt(self, prompt: object, messages: object, scored: bool = False) -> np.ndarray:
        """`scored` messages end with their last reply, as a reward model's datums do, and ask for no new one."""
        if (prompt is None) == (messages is None):
            raise BadRequestError("give prompt or messages, and not both")
        if messages is not None and scored:
            return through_last_mark(*self._marked({"messages": messages, "replies": "last"}))
        if messages is not None:
            return self._tokenize(messages=messages)[0]
        return self._tokenize(text=prompt)[0] if isinstance(prompt, str) else _ids(prompt, "prompt")

    def datum(self, datum: Datum, value: object, loss_fn: str) -> None:
        fields = {name: item for name, item in expect(dict, value, "it").items() if item is not None}
        if "model_input" in fields:
            self.plain.fill(datum, fields)
            return
        if unknown := sorted(fields.keys() - _WRITTEN.keys()):
            raise BadRequestError(f"unknown field {show(unknown[0])}")
        given = expect(dict, fields.pop("loss_fn_inputs", {}), "loss_fn_inputs")
        # One more than may be given is enough to be refused, and reading a million would take seconds.
        inputs = {name: _numbers(item, show(name)) for name, item in islice(given.items(), MAX_INPUTS + 1)}
        fill_datum(datum, loss_fn, *self._marked(fields), inputs)

    def _marked(self, fields: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        if fields.keys() not in _FORMS:
            raise BadRequestError(
                f"it has {', '.join(fields) or 'no tokens'}; give model_input, text, messages, "
                "or a completion with its prompt or messages"
            )
        if "text" in fields:
            tokens = self._tokenize(text=expect(str, fields["text"], "text"))[0]
            return tokens, np.ones(len(tokens), bool)
        if "completion" not in fields:
            return self._tokenize(REPLIES_ALL, **fields)
        if isinstance(completion := fields["completion"], str):
            if not isinstance(fields.get("prompt"), str):
                raise BadRequestError("a completion in text needs a prompt in text; in a chat, add it as a message")
            return self._tokenize(text=fields["prompt"], completion=completion)
        prompt = self.prompt(fields.get("prompt"), fields.get("messages"))
        tokens = np.concatenate([prompt, _ids(completion, "completion")])
        return tokens, np.arange(len(tokens)) >= len(prompt)

    def _tokenize(self, default_replies: Any = 0, /, **fields: object) -> tuple[np.ndarray, np.ndarray]:
        assert self._tokenizer
        if fields.get("messages") == []:
            raise BadRequestError("messages is empty")
        response = self._tokenizer.tokenize(self.plain.fill(TokenizeRequest(replies=default_replies), fields))
        return np.array(response.tokens, np.int64), np.array(response.marked, bool)


def _ids(value: object, where: str) -> np.ndarray:
    if not isinstance(value, list) or (ids := to_array(value, where)).dtype.kind != "i" or ids.ndim != 1:
        raise BadRequestError(f"{where} is {show(value)}; it must be text or a list of token ids")
    return ids


def _numbers(value: object, where: str) -> np.ndarray:
    return to_array(value, where) if isinstance(value, list) else to_array([value], where).reshape(())
