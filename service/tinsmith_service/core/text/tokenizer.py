"""One base model's tokenizer. Its methods are CPU-bound, so run them in a thread for large inputs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from tinsmith.chat import Renderer
from tinsmith.chat.template import one_source
from tinsmith.chat.vocabulary import Vocabulary
from tinsmith.errors import BadRequestError
from tinsmith.v1 import text_pb2 as pb
from tinsmith_store.tables import Model

from ..errors import ContextLengthError
from ..validation.checks import check_token_ids
from .chats import Chats, chat_of, replies_of
from .spelling import Spelling

CHARACTERS_PER_TOKEN = 32
"""Text with more characters than this times the context length is refused: it cannot fit, and is slow to tokenize."""
_OF_CHATS = ("replies", "tools", "chat_format")


class Tokenizer:
    def __init__(self, model: Model, files: Mapping[str, bytes]) -> None:
        if "tokenizer.json" not in files:
            raise BadRequestError(f"{model.name} has no tokenizer.json, so it takes token ids only")
        self.model, config = model, json.loads(files.get("tokenizer_config.json", b"{}"))
        self.backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        self.spelling = Spelling(self.backend)
        named = {name: value for name, value in config.items() if name.endswith("_token")}
        named = {name: value["content"] if isinstance(value, dict) else value for name, value in named.items()}
        self.vocabulary = Vocabulary(
            lambda text, special: self._encode(text, special).ids,
            lambda tokens: self.backend.decode(list(tokens), skip_special_tokens=False),
            {id_: token.content for id_, token in self.backend.get_added_tokens_decoder().items()},
            self.spelling.special,
            {name: text for name, text in named.items() if isinstance(text, str)},
        )
        self.chats = Chats(model, self.vocabulary, _template_in(files, config))

    def tokenize(self, request: pb.TokenizeRequest, remembered: pb.ChatFormat | None = None) -> pb.TokenizeResponse:
        """`remembered` is the chat format of a run or checkpoint."""
        if request.messages:
            return self._tokenize_chat(request, self.renderer_for(request, remembered))
        if needless := [each.name for each, _ in request.ListFields() if each.name in _OF_CHATS]:
            raise BadRequestError(f"{needless[0]} needs messages")
        encoding = self._encode_plain(request.text + request.completion)
        starts, ends = _places(encoding.offsets if request.completion else [])
        marked = (ends > len(request.text)) & (starts < len(request.text) + len(request.completion))
        return pb.TokenizeResponse(tokens=encoding.ids, marked=marked.tolist())

    def renderer_for(self, request: pb.TokenizeRequest, remembered: pb.ChatFormat | None) -> Renderer:
        self.require_fit(sum(len(each.content) + each.parts.ByteSize() for each in request.messages))
        return self.chats.renderer(remembered, request.chat_format)

    def starts(self, text: str) -> list[int]:
        """The character offset at which each token of a plain text begins."""
        starts: list[int] = np.maximum.accumulate(_places(self._encode_plain(text).offsets)[0]).tolist()
        return starts

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        check_token_ids("tokens", np.array(tokens, np.int64), self.model)
        text: str = self.backend.decode(list(tokens), skip_special_tokens)
        return text

    def require_fit(self, characters: int) -> None:
        if characters > (most := CHARACTERS_PER_TOKEN * self.model.context_length):
            raise ContextLengthError(
                f"the number of characters is {characters}; it must be at least 0 and at most {most}"
            )

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        """Uses `encode_batch` because, unlike `encode`, it releases the GIL."""
        self.require_fit(len(text))
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _encode_plain(self, text: str) -> tokenizers.Encoding:
        return self._encode(text, not self.vocabulary.has_bos(text))

    def _tokenize_chat(self, request: pb.TokenizeRequest, renderer: Renderer) -> pb.TokenizeResponse:
        if not request.replies:
            return pb.TokenizeResponse(tokens=renderer.prompt(*chat_of(request)))
        reply, *more = replies_of(renderer, request)
        if more:
            raise BadRequestError(
                "the chat template writes earlier turns differently once more follow, so one sequence cannot hold "
                "these replies; ask for each as the last reply of the conversation up to it"
            )
        return pb.TokenizeResponse(tokens=reply.tokens, marked=[False, *(reply.mask > 0).tolist()])


def _template_in(files: Mapping[str, bytes], config: Mapping[str, Any]) -> str | None:
    """The chat template in a tokenizer's files. It may have several by name, such as `default` and `tool_use`."""
    listed = config.get("chat_template") or []
    named = {"default": listed} if isinstance(listed, str) else {each["name"]: each["template"] for each in listed}
    for name, path in ("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja"):
        if path in files:
            named[name] = files[path].decode()
    return one_source(named)


def _places(offsets: Sequence[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Where tokens start and end. Some tokenizers leave a token's leading spaces out of its offsets."""
    starts, ends = np.array(offsets, int).reshape(-1, 2).T
    return np.minimum(starts, np.concatenate([[0], np.maximum.accumulate(ends)])[:-1]), ends
