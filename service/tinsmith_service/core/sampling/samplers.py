"""Opening samplers, and finding whose weights each one has."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, case, exists, or_, select, update
from sqlalchemy.orm import aliased

from tinsmith.errors import (
    BadRequestError,
    NotFoundError,
    TinsmithError,
)
from tinsmith.protocol.ids import weight_version
from tinsmith.protocol.wire import BASE_SAMPLER_PREFIX, MAX_SAMPLER_IDS, SAMPLER_HOLD_SECONDS, show
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.text_pb2 import ChatFormat
from tinsmith_store.database import Database
from tinsmith_store.database.dialects import Now, upsert
from tinsmith_store.database.statement import ByKeys
from tinsmith_store.process.settings import IdleSettings
from tinsmith_store.storage import garbage
from tinsmith_store.storage.expiry import CLOSED, FOLLOWED, OPEN, SAVED
from tinsmith_store.tables import Blob, Checkpoint, Model, Run, Sampler

from ..catalog.chat_formats import format_of
from ..catalog.checkpoints import find_usable
from ..catalog.models import MODEL_COLUMNS, Models
from ..common import threaded
from ..tenancy.access import Caller
from ..validation.checks import MAX_NAME, check_text, in_range
from .long_samples import STOPPED, stopped_error

BRIEF_SAMPLERS = 64
MAX_HOLDERS = 256
"""Holders remembered per sampler. Those whose holds end last are kept; the others are added again when they renew."""
USE_LAG = 0.1
"""How far `last_used_at` may lag, as a share of the idle time."""
MAX_LAG_SECONDS = 30

_PUBLIC = SAVED.where(Checkpoint.public, or_(Checkpoint.expires_at.is_(None), Checkpoint.expires_at > Now()))
_newest = aliased(Sampler)
_NEWEST_USE = (
    select(_newest.last_used_at).where(_newest.run_id == Sampler.run_id).order_by(_newest.position.desc()).limit(1)
)
_FOLLOWED_BLOB = _NEWEST_USE.with_only_columns(_newest.blob).where(_newest.inflight).scalar_subquery()
_SAMPLERS = ByKeys(
    select(Sampler.id, Sampler.run_id, Sampler.last_used_at, Sampler.inflight, STOPPED.label("stopped"))
    .add_columns(case((Sampler.inflight, _FOLLOWED_BLOB), else_=Sampler.blob).label("blob"))
    .add_columns(Run.tenant_id, Run.base_model, Run.worker_id, Run.end_tokens, *MODEL_COLUMNS)
    .add_columns(_NEWEST_USE.scalar_subquery().label("newest_used_at"))
    .join_from(Sampler, Run)
    .outerjoin(Model, Model.name == Run.base_model)
    .where(OPEN)
)
_PUBLISHED = ByKeys(select(Sampler.id).where(_PUBLIC))


class Source(NamedTuple):
    model: Model
    run_id: str | None = None
    worker_id: str | None = None
    stored: bool = True
    run_end_tokens: str | None = None
    inflight: bool = False

    @property
    def end_tokens(self) -> list[int]:
        """The end tokens of the chat template that the weights were trained with."""
        return list(json.loads(self.run_end_tokens or self.model.end_tokens or "[]"))


class Samplers:
    def __init__(self, db: Database, models: Models, idle: IdleSettings) -> None:
        self._db, self._models, self._idle_seconds = db, models, idle.sampler_idle_seconds

    @threaded
    def open(self, caller: Caller, request: pb.OpenSamplerRequest) -> pb.OpenSamplerResponse:
        caller.require_member("sample")
        if not request.checkpoint_path and not request.base_model:
            raise BadRequestError("a sampler needs a checkpoint path or a base model")
        with self._db.read() as session:
            if not request.checkpoint_path:
                model = self._models.require(session, request.base_model)
                return pb.OpenSamplerResponse(sampler_id=BASE_SAMPLER_PREFIX + model.name, base_model=model.name)
            checkpoint, run = find_usable(session, caller, request.checkpoint_path, request.base_model)
            self._models.require(session, run.base_model)
            id_, chat_format = weight_version(run.id, checkpoint.position), format_of(run)
            last_used_at = session.scalar(select(Sampler.last_used_at).where(Sampler.id == id_))
        if last_used_at is None or self._is_stale(last_used_at):  # Some front ends open one for every request.
            use = {"last_used_at": time.time()}
            insert = upsert(self._db.engine.dialect, Sampler).on_conflict_do_update(index_elements=["id"], set_=use)
            # The sampler refers to the blob directly, so it keeps its weights if the checkpoint is replaced.
            weights = {"position": checkpoint.position, "blob": checkpoint.blob, "size_bytes": checkpoint.size_bytes}
            with self._db.write() as session:
                if session.get(Blob, checkpoint.blob) is None:
                    raise NotFoundError(f"{request.checkpoint_path} was deleted or replaced just now")
                session.execute(insert.values(id=id_, run_id=run.id, **weights))
        return pb.OpenSamplerResponse(sampler_id=id_, base_model=run.base_model, chat_format=chat_format)

    @threaded
    def hold(self, caller: Caller, request: pb.HoldSamplersRequest) -> pb.HoldSamplersResponse:
        caller.require_member("hold samplers")
        seconds = request.seconds if request.HasField("seconds") else SAMPLER_HOLD_SECONDS
        in_range("seconds", seconds, 0, SAMPLER_HOLD_SECONDS)
        in_range("the length of holder", len(request.holder), 0, MAX_NAME)
        own, now = select(Sampler).where(_own(caller, request.sampler_ids)).order_by(Sampler.id), time.time()
        with self._db.write() as session:
            for sampler in session.scalars(own.with_for_update()).all():
                holds = {"": sampler.held_until} if sampler.holds is None else sampler.holds
                ends = sorted((end, name) for name, end in (holds | {request.holder: now + seconds}).items())
                sampler.holds = {name: end for end, name in ends[-MAX_HOLDERS:] if end > now}
                sampler.held_until = max(sampler.holds.values(), default=0)
        return pb.HoldSamplersResponse()

    @threaded
    def close(self, caller: Caller, request: pb.CloseSamplersRequest) -> pb.CloseSamplersResponse:
        caller.require_member("close samplers")
        closing = _own(caller, request.sampler_ids), ~SAVED
        with self._db.write() as session:
            if garbage.delete_rows(session, Sampler, *closing, ~FOLLOWED) < len(request.sampler_ids):
                session.execute(update(Sampler).where(*closing).values(last_used_at=CLOSED, held_until=0, holds={}))
        return pb.CloseSamplersResponse()

    async def base_model(self, caller: Caller, sampler_id: str) -> str:
        return (await self._require(caller, sampler_id)).model.name

    async def remembered(self, caller: Caller, sampler_id: str) -> tuple[str, ChatFormat | None]:
        """The sampler's base model and chat format."""
        source = await self._require(caller, sampler_id)
        return source.model.name, await self._format(source.run_id) if source.run_end_tokens else None

    async def _require(self, caller: Caller, sampler_id: str) -> Source:
        if isinstance(source := await self._source(caller, sampler_id, set()), TinsmithError):
            raise source
        return source

    @threaded
    def _format(self, run_id: str | None) -> ChatFormat | None:
        with self._db.read() as session:
            return format_of(run) if (run := session.get(Run, run_id)) else None

    async def find(self, caller: Caller, sampler_ids: set[str]) -> dict[str, Source | TinsmithError]:
        """Look up the samplers, and record a use of each."""
        stale: set[str] = set()
        sources: dict[str, Source | TinsmithError] = {}
        for sampler_id in sampler_ids:
            if len(sources) >= BRIEF_SAMPLERS:
                await asyncio.sleep(0)  # With SQLite, a lookup does not let other calls run.
            sources[sampler_id] = await self._source(caller, sampler_id, stale)
        if stale:
            await self._note_use(stale)
        return sources

    @threaded
    def _note_use(self, sampler_ids: set[str]) -> None:
        with self._db.write() as session:
            session.execute(update(Sampler).where(Sampler.id.in_(sampler_ids), OPEN).values(last_used_at=time.time()))

    async def _source(self, caller: Caller, sampler_id: str, stale: set[str]) -> Source | TinsmithError:
        try:
            check_text("sampler_id", sampler_id)
            if sampler_id.startswith(BASE_SAMPLER_PREFIX):
                return await self._db.call_small(self._base_source, sampler_id.removeprefix(BASE_SAMPLER_PREFIX))
            return await self._adapter_source(caller, sampler_id, stale)
        except TinsmithError as error:
            return error

    def _base_source(self, name: str) -> Source:
        with self._db.direct() as direct:
            return Source(self._models.require(direct, name))

    async def _adapter_source(self, caller: Caller, sampler_id: str, stale: set[str]) -> Source:
        row = (await self._db.look_up(_SAMPLERS, [sampler_id])).get(sampler_id)
        if row is None or not (row.tenant_id == caller.tenant_id or await self._db.look_up(_PUBLISHED, [sampler_id])):
            raise NotFoundError(
                f"there is no sampler {show(sampler_id)}; one without a checkpoint closes with its run or its client, "
                f"and unless a program holds it, after {self._idle_seconds:g} idle seconds or when storage is short"
            )
        if row.stopped:
            raise stopped_error()
        # The least recently used samplers expire first. So an older sampler, such as a reference policy, has its use
        # recorded again whenever the run's newest sampler was used more recently.
        if self._is_stale(row.last_used_at) or row.newest_used_at > row.last_used_at:
            stale.add(sampler_id)
        model = await self._models.joined(row)
        return Source(model, row.run_id, row.worker_id, bool(row.blob), row.end_tokens, bool(row.inflight))

    def _is_stale(self, last_used_at: float) -> bool:
        """Whether `last_used_at` is due for an update.

        Recording every use would put another disk write on the hot path. Housekeeping allows for the lag.
        """
        return time.time() - last_used_at > min(self._idle_seconds * USE_LAG, MAX_LAG_SECONDS)


def _own(caller: Caller, sampler_ids: Sequence[str]) -> ColumnElement[bool]:
    in_range("the number of sampler_ids", len(sampler_ids), 1, MAX_SAMPLER_IDS)
    own = exists().where(Run.id == Sampler.run_id, Run.tenant_id == caller.tenant_id)
    return Sampler.id.in_(sampler_ids) & OPEN & own
