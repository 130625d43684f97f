"""Each base model's tokenizer, loaded when it is first needed."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import TypeVar

from tinsmith.errors import BadRequestError
from tinsmith.v1 import text_pb2 as pb
from tinsmith.v1.service_pb2 import GetTokenizerResponse
from tinsmith_store.store import Store
from tinsmith_store.tables import Model

from ..catalog.chat_formats import format_of, overlaid
from ..catalog.checkpoints import find_usable
from ..catalog.models import Models
from ..common import SMALL_BYTES, in_thread_if_large, threaded
from ..tenancy.access import Caller
from ..validation.checks import check_text, in_range
from .chats import as_proto, chat_of
from .tokenizer import Tokenizer

T = TypeVar("T")

_RENDERERS = ThreadPoolExecutor(4, "rendering")
_FACTS = attrgetter("tokenizer_blob", "vocab_size", "context_length", "training_length", "end_tokens")


class Texts:
    def __init__(self, store: Store, models: Models) -> None:
        self._db, self._blobs, self._models = store.db, store.blobs, models
        self._loaded: dict[str, Tokenizer] = {}
        self._turns: dict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._loading = asyncio.Lock()

    async def tokenize(self, caller: Caller, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        caller.require_member("tokenize")
        tokenizer, remembered = await self._source(caller, request)
        size, work = (
            request.ByteSize() * max(len(request.messages), 1),
            partial(tokenizer.tokenize, request, remembered),
        )
        return await self.in_turn(caller, size, work, renders=bool(request.messages))

    async def in_turn(self, caller: Caller, size_bytes: int, work: Callable[[], T], renders: bool = False) -> T:
        """Run text work, which can take minutes, so that a tenant occupies at most one of the validation threads.

        Work that `renders` a chat template never runs on the event loop, since a template may be slow on any input.
        """
        if size_bytes > SMALL_BYTES:
            async with self._turns[caller.tenant_id, "large"]:
                return await in_thread_if_large(size_bytes, work)
        if not renders:
            return work()
        async with self._turns[caller.tenant_id, "small"]:
            return await asyncio.get_running_loop().run_in_executor(_RENDERERS, work)

    async def detokenize(self, caller: Caller, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        caller.require_member("tokenize")
        prompt, is_reply = request.prompt, request.HasField("prompt")
        prompt.base_model = prompt.base_model or request.base_model
        tokenizer, remembered = await self._source(caller, prompt)
        in_range("the number of tokens", len(request.tokens), 0, tokenizer.model.context_length)

        def decode() -> pb.DetokenizeResponse:
            response = pb.DetokenizeResponse(text=tokenizer.decode(request.tokens, request.skip_special_tokens))
            if is_reply:
                reply = tokenizer.renderer_for(prompt, remembered).read(request.tokens, *chat_of(prompt))
                response.message.CopyFrom(as_proto(reply))
            return response

        return await self.in_turn(caller, request.ByteSize(), decode, renders=is_reply)

    async def format_for_run(
        self, caller: Caller, base_model: str, remembered: pb.ChatFormat | None, given: pb.ChatFormat
    ) -> pb.ChatFormat:
        """The chat format to store with a run.

        A client that gives both the template and its end tokens has already rendered the template, so the service does
        not.
        """
        if given.template and given.end_tokens:
            return overlaid(None, given, await self._models.find(base_model))
        chats = (await self.tokenizer(base_model)).chats
        return await self.in_turn(caller, 0, partial(chats.for_run, remembered, given), renders=True)

    @threaded
    def remembered(self, caller: Caller, path: str, base_model: str = "") -> tuple[str, pb.ChatFormat | None]:
        """A checkpoint's base model and chat format."""
        check_text("the checkpoint's path", path)
        with self._db.read() as session:
            run = find_usable(session, caller, path, base_model)[1]
            return run.base_model, format_of(run)

    async def _source(self, caller: Caller, request: pb.TokenizeRequest) -> tuple[Tokenizer, pb.ChatFormat | None]:
        base_model, remembered = request.base_model, None
        if request.checkpoint_path:
            base_model, remembered = await self.remembered(caller, request.checkpoint_path, base_model)
        return await self.tokenizer(base_model), remembered

    async def tokenizer(self, base_model: str) -> Tokenizer:
        check_text("base_model", base_model)
        if (model := await self._models.find(base_model)).tokenizer_blob is None:
            raise BadRequestError(f"{model.name} has no tokenizer, so it takes token ids only")
        if not self._is_current(model):
            async with self._loading:
                if not self._is_current(model):
                    self._loaded = {name: each for name, each in self._loaded.items() if self._models.offers(name)}
                    self._loaded[model.name] = await asyncio.to_thread(self._load, model, model.tokenizer_blob)
        return self._loaded[model.name]

    def _is_current(self, model: Model) -> bool:
        """Whether the cached tokenizer is up to date. A model can come back with other files, or other limits."""
        return model.name in self._loaded and _FACTS(self._loaded[model.name].model) == _FACTS(model)

    def _load(self, model: Model, blob: str) -> Tokenizer:
        return Tokenizer(model, GetTokenizerResponse.FromString(self._blobs.get(blob)).files)
