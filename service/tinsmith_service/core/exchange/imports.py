"""Receiving a PEFT adapter, and storing it as a checkpoint."""

import asyncio
import hashlib
import secrets
import tempfile
from collections.abc import AsyncIterator
from typing import IO

from tinsmith.errors import APIConnectionError, BadRequestError, NotFoundError
from tinsmith.protocol.wire import show
from tinsmith.v1 import checkpoints_pb2 as pb
from tinsmith.v1 import runs_pb2
from tinsmith.v1.text_pb2 import ChatFormat
from tinsmith_store.store import Store
from tinsmith_store.tables import Checkpoint, Model, Run

from ..catalog.anatomy import Anatomy
from ..catalog.chat_formats import remember
from ..catalog.models import Models
from ..common import fingerprint, in_thread_if_large, threaded
from ..tenancy.access import Caller
from ..tenancy.ownership import earlier_run
from ..text import Texts
from ..validation.checks import check_metadata, check_name, check_request, check_request_id, check_text
from . import holders
from .from_peft import PeftAdapter, largest_upload
from .peft_config import PeftConfig, parse_config
from .threads import converting
from .to_peft import WEIGHTS, revisions_of

DEFAULT_NAME = "imported"
GRACE_SECONDS = 120
SLOWEST_BYTES_PER_SECOND = 100_000
WRITE_BYTES = 1 << 20


class Imports:
    def __init__(self, store: Store, models: Models, texts: Texts) -> None:
        self._db, self._blobs, self._models, self._texts = store.db, store.blobs, models, texts

    async def run(self, caller: Caller, header: pb.ImportHeader, data: AsyncIterator[bytes]) -> runs_pb2.Checkpoint:
        caller.require_member("import adapters")
        # The adapter's config lists its layers, so it has its own, larger size limit.
        check_request(header, texts=False)
        check_text("request_id", header.request_id)
        check_request_id(header.request_id)
        check_name("name", header.name or DEFAULT_NAME)
        check_metadata(header.user_metadata)
        config = await in_thread_if_large(len(header.adapter_config), lambda: parse_config(header.adapter_config))
        anatomy = await self._admit(caller, header, config)
        chat_format = None
        if header.HasField("chat_format"):
            chat_format = await self._texts.format_for_run(caller, anatomy.base_model, None, header.chat_format)
        with tempfile.NamedTemporaryFile(prefix="tinsmith-import-") as file:
            if not await _receive(data, file, limit := largest_upload(config, anatomy)):
                raise BadRequestError(
                    f"{WEIGHTS} takes more than {limit} bytes, which no adapter of rank {config.largest_rank} "
                    f"for {anatomy.base_model} does; it may be for another base model"
                )
            return await converting(lambda: self._store(caller, header, config, anatomy, chat_format, file))

    @threaded
    def _admit(self, caller: Caller, header: pb.ImportHeader, config: PeftConfig) -> Anatomy:
        """Run every check that is possible before the upload."""
        override = "if it is for a model that this service has under another name, give that as base_model"
        if not header.base_model and not config.base_model:
            raise BadRequestError("the adapter's config names no base model; give base_model")
        with self._db.write() as session:
            try:
                model = self._models.require(session, header.base_model or config.base_model)
            except NotFoundError as error:
                if header.base_model:
                    raise
                raise BadRequestError(f"the adapter is for an {error.message}; {override}") from None
            model = session.get_one(Model, model.name)
            if not header.base_model:
                _require_revision(config.revision, revisions_of(model))
            if earlier_run(session, caller, header.request_id) is None:
                holders.require_room(session, caller, 1)
            (anatomy := Anatomy.of(model)).naming.require_known(model.name)
            return anatomy

    def _store(
        self,
        caller: Caller,
        header: pb.ImportHeader,
        config: PeftConfig,
        anatomy: Anatomy,
        chat_format: ChatFormat | None,
        file: IO[bytes],
    ) -> runs_pb2.Checkpoint:
        adapter, seed = PeftAdapter(config, file, anatomy), secrets.randbits(63)
        digest = hashlib.sha256(fingerprint(header).encode())
        file.seek(0)
        while piece := file.read(WRITE_BYTES):
            digest.update(piece)
        sha256 = digest.hexdigest()
        # Check the quota before writing the blob too, or refused imports could fill the disk.
        with self._db.write() as session:
            if earlier := holders.earlier_result(session, caller, header.request_id, sha256):
                return earlier
            holders.require_room(session, caller, adapter.size_bytes)
        checkpoint = Checkpoint(
            kind="weights",
            name=header.name or DEFAULT_NAME,
            blob=self._blobs.put("checkpoint", adapter.stream(seed)),
            size_bytes=adapter.size_bytes,
            user_metadata=dict(header.user_metadata),
        )
        model = anatomy.base_model
        run = Run(request_id=header.request_id, request_sha256=sha256, base_model=model, lora=adapter.lora, seed=seed)
        remember(run, chat_format)
        with self._db.write() as session:
            earlier = holders.earlier_result(session, caller, header.request_id, sha256)
            return earlier or holders.hold(session, caller, run, checkpoint, "checkpoint.import", base_model=model)


def _require_revision(revision: str, ours: list[str]) -> None:
    if revision not in ("", "main", *ours):
        raise BadRequestError(
            f"the adapter is for the revision {show(revision)} of its model, and this service has "
            f"{ours[-1] if ours else 'a folder'}; if that is the same model, give its name as base_model"
        )


async def _receive(data: AsyncIterator[bytes], file: IO[bytes], limit: int) -> bool:
    """Write the upload to `file`. Returns False as soon as it exceeds `limit` bytes."""
    size, unwritten = 0, bytearray()
    deadline = asyncio.get_running_loop().time() + GRACE_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for piece in data:
                if (size := size + len(piece)) > limit:
                    return False
                timeout.reschedule(deadline + size / SLOWEST_BYTES_PER_SECOND)
                unwritten += piece
                if len(unwritten) >= WRITE_BYTES:
                    await asyncio.to_thread(file.write, unwritten)
                    unwritten = bytearray()
    except TimeoutError:
        pace = f"{SLOWEST_BYTES_PER_SECOND} bytes a second"
        raise APIConnectionError(f"waiting for {WEIGHTS}, which came slower than {pace}") from None
    await asyncio.to_thread(file.write, unwritten)
    await asyncio.to_thread(file.flush)
    return True
