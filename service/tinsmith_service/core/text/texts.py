"""Each base model's tokenizer, loaded when it is first needed."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from tinsmith.errors import BadRequestError
from tinsmith.v1 import text_pb2 as pb
from tinsmith.v1.service_pb2 import GetTokenizerResponse
from tinsmith_store.store import Store
from tinsmith_store.tables import Model

from ..access import Caller
from ..common import SMALL_BYTES, sized
from ..models import Models
from ..validation.checks import check_text, in_range
from .tokenizer import Tokenizer

T = TypeVar("T")


class Texts:
    def __init__(self, store: Store, models: Models) -> None:
        self._blobs, self._models = store.blobs, models
        self._loaded: dict[str, Tokenizer] = {}
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._loading = asyncio.Lock()

    async def tokenize(self, caller: Caller, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        caller.require_member("tokenize")
        tokenizer = await self.tokenizer(request.base_model)
        return await self.in_turn(
            caller, request.ByteSize() * max(len(request.messages), 1), partial(tokenizer.tokenize, request)
        )

    async def in_turn(self, caller: Caller, size_bytes: int, work: Callable[[], T]) -> T:
        """Text can take minutes, so a tenant gets only one of the threads that all requests are checked on."""
        async with self._turns[caller.tenant_id] if size_bytes > SMALL_BYTES else nullcontext():
            return await sized(size_bytes, work)

    async def detokenize(self, caller: Caller, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        caller.require_member("tokenize")
        tokenizer = await self.tokenizer(request.base_model)
        in_range("the number of tokens", len(request.tokens), 0, tokenizer.model.context_length)
        decode = partial(tokenizer.decode, request.tokens, request.skip_special_tokens)
        return pb.DetokenizeResponse(text=await sized(request.ByteSize(), decode))

    async def tokenizer(self, base_model: str) -> Tokenizer:
        check_text("base_model", base_model)
        if (model := await self._models.find(base_model)).tokenizer_blob is None:
            raise BadRequestError(f"{model.name} has no tokenizer, so it takes token ids only")
        if not self._is_current(model):
            async with self._loading:
                if not self._is_current(model):
                    self._loaded[model.name] = await asyncio.to_thread(self._load, model, model.tokenizer_blob)
        return self._loaded[model.name]

    def _is_current(self, model: Model) -> bool:
        """A worker that loads the model stores its tokenizer anew."""
        return model.name in self._loaded and self._loaded[model.name].model.tokenizer_blob == model.tokenizer_blob

    def _load(self, model: Model, blob: str) -> Tokenizer:
        return Tokenizer(model, GetTokenizerResponse.FromString(self._blobs.get(blob)).files)
