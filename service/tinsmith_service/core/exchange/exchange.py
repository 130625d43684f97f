"""The calls that move a checkpoint's weights."""

import asyncio
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, NamedTuple, cast

import pyrage
from sqlalchemy.orm import Session

from tinsmith.errors import APIConnectionError, AuthenticationError, NotFoundError, PermissionDeniedError
from tinsmith.protocol.wire import CheckpointPath
from tinsmith.v1 import checkpoints_pb2 as pb
from tinsmith_store.store import Store
from tinsmith_store.tables import ApiKey, Checkpoint, Model, Run

from ..catalog.anatomy import Naming, is_current
from ..catalog.chat_formats import format_of, remember
from ..catalog.checkpoints import find_usable
from ..catalog.models import Models
from ..common import fingerprint, threaded, timestamp
from ..tenancy import audit
from ..tenancy.access import Access, Caller
from ..text import Texts
from ..validation.checks import MAX_TTL_SECONDS, check_request, check_request_id, in_range
from . import holders, links
from .imports import Imports
from .links import Link
from .threads import converting
from .to_peft import CONFIG, WEIGHTS, adapter_config, adapter_weights, revisions_of

PIECE_BYTES = 1 << 20
LINK_SECONDS, MAX_LINK_SECONDS = 3600, 24 * 3600
EXPORTS_PER_TENANT = 4
"""Concurrent exports per tenant on one replica. Each holds a temporary file until the file has been sent."""


@dataclass(frozen=True)
class Download:
    name: str
    size_bytes: int
    file: IO[bytes]

    async def pieces(self) -> AsyncIterator[bytes]:
        while piece := await asyncio.to_thread(self.file.read, PIECE_BYTES):
            yield piece


class _Source(NamedTuple):
    checkpoint: Checkpoint
    base_model: str
    naming: Naming
    revision: str | None
    tinker: bool
    """Whether to write Tinker's layout instead of PEFT's."""


class Exchange:
    def __init__(self, store: Store, models: Models, texts: Texts, access: Access) -> None:
        self._db, self._blobs, self._access, self._models = store.db, store.blobs, access, models
        self._secret = partial(links.signing_secret, store)
        self._imports = Imports(store, models, texts)
        self._places: dict[str, asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, EXPORTS_PER_TENANT))

    async def import_adapter(
        self, caller: Caller, header: pb.ImportHeader, data: AsyncIterator[bytes]
    ) -> pb.ImportAdapterResponse:
        """Import a PEFT adapter. This validates the header, and limits the size of `data` and its upload time."""
        return pb.ImportAdapterResponse(checkpoint=await self._imports.run(caller, header, data))

    @threaded
    def copy(self, caller: Caller, request: pb.CopyCheckpointRequest) -> pb.CopyCheckpointResponse:
        """Blobs never change, so the copy refers to the same blob as the original."""
        caller.require_member("copy checkpoints")
        check_request_id(request.request_id)
        if expires := request.HasField("ttl_seconds"):
            in_range("ttl_seconds", request.ttl_seconds, 1, MAX_TTL_SECONDS)
        sha256 = f"copy-{fingerprint(request)}"
        with self._db.write() as session:
            if earlier := holders.earlier_result(session, caller, request.request_id, sha256):
                return pb.CopyCheckpointResponse(checkpoint=earlier)
            old, source = find_usable(session, caller, request.path)
            copy = Checkpoint(
                **{name: getattr(old, name) for name in ("kind", "name", "blob", "size_bytes", "age_recipients")},
                user_metadata=old.user_metadata if source.tenant_id == caller.tenant_id else {},
                expires_at=time.time() + request.ttl_seconds if expires else None,
            )
            run = Run(request_id=request.request_id, request_sha256=sha256)
            run.base_model, run.lora, run.seed = source.base_model, source.lora, source.seed
            remember(run, format_of(source))
            described = holders.hold(session, caller, run, copy, "checkpoint.copy", source=_path(old))
        return pb.CopyCheckpointResponse(checkpoint=described)

    async def export(
        self, caller: Caller, request: pb.ExportCheckpointRequest
    ) -> AsyncGenerator[pb.ExportCheckpointResponse, None]:
        """Stream the checkpoint's files. Close the generator to free its export slot and its temporary file."""
        check_request(request)
        source = await self._begin_export(caller, request.path)
        for name in _file_names(source.checkpoint):
            async with self._prepared(caller, source, name) as download:
                async for piece in download.pieces():
                    yield pb.ExportCheckpointResponse(file_name=name, data=piece)

    async def create_links(
        self, caller: Caller, request: pb.CreateDownloadLinksRequest
    ) -> pb.CreateDownloadLinksResponse:
        caller.require_member("download weights")
        return await self._sign(caller, request, await asyncio.to_thread(self._secret))

    @threaded
    def _sign(
        self, caller: Caller, request: pb.CreateDownloadLinksRequest, secret: bytes
    ) -> pb.CreateDownloadLinksResponse:
        seconds = request.ttl_seconds if request.HasField("ttl_seconds") else LINK_SECONDS
        in_range("ttl_seconds", seconds, 1, MAX_LINK_SECONDS)
        expires = int(time.time()) + seconds
        with self._db.write() as session:
            checkpoint, key = find_usable(session, caller, request.path)[0], session.get_one(ApiKey, caller.key_id)
            audit.record_own(session, caller, "checkpoint.link", _path(checkpoint), ttl_seconds=seconds)
        terms = _path(checkpoint), links.version_of(checkpoint), key.id, str(expires)
        signed = {name: str(Link(name, *terms).signed(key, secret)) for name in _file_names(checkpoint)}
        return pb.CreateDownloadLinksResponse(links=signed, expire_time=timestamp(expires))

    @asynccontextmanager
    async def download(self, link: Link, tinker: bool = False) -> AsyncIterator[Download]:
        """Open a link's file, with the rights that the API key which made the link has now."""
        caller, source = await self._follow(link, await asyncio.to_thread(self._secret), tinker)
        await self._access.count_call(caller)
        async with self._prepared(caller, source, link.file_name) as download:
            yield download

    @threaded
    def _begin_export(self, caller: Caller, path: str) -> _Source:
        caller.require_member("download weights")
        with self._db.write() as session:
            source = self._source(session, caller, path, tinker=False)
            audit.record_own(session, caller, "checkpoint.export", _path(source.checkpoint))
        return source

    @threaded
    def _follow(self, link: Link, secret: bytes, tinker: bool) -> tuple[Caller, _Source]:
        with self._db.read() as session:
            key_hash = links.verify(session, link, secret)
        try:
            caller = self._access.caller_of(key_hash)
        except AuthenticationError as error:
            raise PermissionDeniedError(f"the link has ended with its key: {error.message}") from None
        with self._db.read() as session:
            source = self._source(session, caller, link.path, tinker)
        if links.version_of(source.checkpoint) != link.version:
            raise NotFoundError(f"{link.path} has been replaced since the link was made")
        return caller, source

    @asynccontextmanager
    async def _prepared(self, caller: Caller, source: _Source, name: str) -> AsyncIterator[Download]:
        """Write the whole file before any of it is sent, so that a failure gives an error and not a truncated file."""
        async with self._places[caller.tenant_id]:
            with tempfile.TemporaryFile() as file:
                await converting(lambda: self._write(source, name, file))
                size = file.seek(0, os.SEEK_END)
                file.seek(0)
                yield Download(name, size, file)

    def _write(self, source: _Source, name: str, file: IO[bytes]) -> None:
        if name.endswith(".age"):
            recipients = [pyrage.x25519.Recipient.from_str(each) for each in source.checkpoint.age_recipients or ()]
            with tempfile.TemporaryFile() as plain:
                self._write(source, name.removesuffix(".age"), plain)
                plain.seek(0)
                pyrage.encrypt_io(plain, file, recipients)
        else:
            with self._blobs.open(source.checkpoint.blob) as blob:
                state = cast(IO[bytes], blob)
                if name == CONFIG:
                    file.write(adapter_config(state, source.base_model, source.naming, source.revision, source.tinker))
                else:
                    file.writelines(adapter_weights(state, source.naming, source.tinker))
        file.flush()

    def _source(self, session: Session, caller: Caller, path: str, tinker: bool) -> _Source:
        """Reads only the database, so weights can be exported even after their base model is no longer served."""
        checkpoint, run = find_usable(session, caller, path)
        model = session.get_one(Model, run.base_model)
        naming, revisions = Naming.of(model), revisions_of(model)
        if naming.unknown and not tinker:
            if not is_current(model) and self._models.offers(model.name):
                raise APIConnectionError(f"waiting for a worker of this release to load {model.name}")
            naming.require_known(model.name)
        return _Source(checkpoint, model.name, naming, revisions[-1] if revisions else None, tinker)


def _file_names(checkpoint: Checkpoint) -> list[str]:
    return [f"{name}.age" if checkpoint.age_recipients else name for name in (CONFIG, WEIGHTS)]


def _path(checkpoint: Checkpoint) -> str:
    return str(CheckpointPath(checkpoint.run_id, checkpoint.kind, checkpoint.name))
