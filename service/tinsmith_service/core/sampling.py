"""Opening samplers and passing requests to workers. Samples are not journalled: a lost one is run again."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select, update

from tinsmith._wire import show
from tinsmith.errors import BadRequestError, NotFoundError, TinsmithError, from_proto
from tinsmith.v1 import sampling_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.statement import Direct, Statement
from tinsmith_store.store import Store
from tinsmith_store.tables import Model, Run, Sampler, weight_version

from .checkpoints import find_checkpoint
from .common import sized, threaded
from .models import Models
from .tenants import Caller
from .validation.sampling import complete_sample
from .workers import Workers

BASE_PREFIX = "base:"
"""A bare base model's sampler needs no row: its id is this and the model's name."""
BRIEF_SAMPLERS = 64
USE_LAG = 0.1
"""How far `last_used_at` may lag, as a share of the idle time."""

_SAMPLER = Statement(
    select(Run.base_model, Sampler.last_used_at)
    .join(Sampler)
    .where(Sampler.id == bindparam("sampler"), Run.tenant_id == bindparam("tenant"))
)


@dataclass(frozen=True)
class StartedSample:
    outcome: asyncio.Task[sampling_pb2.SampleOutcome]
    """Cancel it to free the work."""
    sampler_id: str
    base_model: str


class Sampling:
    def __init__(self, store: Store, models: Models, workers: Workers, idle_seconds: float) -> None:
        self._db, self._models, self._workers, self._idle_seconds = store.db, models, workers, idle_seconds

    @threaded
    def open(self, caller: Caller, request: pb.OpenSamplerRequest) -> pb.OpenSamplerResponse:
        if not request.checkpoint_path and not request.base_model:
            raise BadRequestError("a sampler needs a checkpoint path or a base model")
        with self._db.write() as session:
            if not request.checkpoint_path:
                model = self._models.require(session, request.base_model)
                return pb.OpenSamplerResponse(sampler_id=BASE_PREFIX + model.name, base_model=model.name)
            checkpoint, run = find_checkpoint(session, caller, request.checkpoint_path, request.base_model)
            self._models.require(session, run.base_model)
            # The sampler names the blob itself, so it keeps its weights if the checkpoint is replaced.
            id_ = weight_version(run.id, checkpoint.position)
            session.merge(
                Sampler(
                    id=id_, run_id=run.id, position=checkpoint.position, blob=checkpoint.blob, last_used_at=time.time()
                )
            )
        return pb.OpenSamplerResponse(sampler_id=id_, base_model=run.base_model)

    async def sample(self, caller: Caller, request: sampling_pb2.SampleRequest) -> sampling_pb2.SampleResponse:
        [started] = await self.start(caller, [request])
        outcome = await started.outcome
        if outcome.HasField("error"):
            raise from_proto(outcome.error)
        return outcome.response

    async def start(self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]) -> list[StartedSample]:
        """Start a bundle. A bad request gets an error as its outcome, and the others go on."""
        started = []
        for request, verdict in zip(requests, await self._admit(caller, requests), strict=True):
            work: Coroutine[Any, Any, sampling_pb2.SampleOutcome]
            if isinstance(verdict, TinsmithError):
                work, model = _refusal(verdict), ""
            else:
                has_adapter = not request.sampler_id.startswith(BASE_PREFIX)
                work, model = self._workers.sample(verdict, caller.tenant_id, has_adapter, request), verdict
            started.append(StartedSample(asyncio.create_task(work), request.sampler_id, model))
        return started

    def waiting_for(self, sample: StartedSample) -> str:
        return self._workers.obstacle(sample.base_model) or f"the worker for {sample.base_model} to generate it"

    async def _admit(self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]) -> list[str | TinsmithError]:
        """For each request, its base model or why it is refused."""
        stale: set[str] = set()
        models: dict[str, Model | TinsmithError] = {}
        for sampler_id in {request.sampler_id for request in requests}:
            find = self._db.brief if len(models) < BRIEF_SAMPLERS else asyncio.to_thread
            models[sampler_id] = await find(self._model, caller, sampler_id, stale)
        if stale:
            await self._note_use(stale)
        size = sum(request.ByteSize() for request in requests)
        return await sized(size, lambda: [_verdict(request, models[request.sampler_id]) for request in requests])

    @threaded
    def _note_use(self, sampler_ids: set[str]) -> None:
        with self._db.write() as session:
            session.execute(update(Sampler).where(Sampler.id.in_(sampler_ids)).values(last_used_at=time.time()))

    def _model(self, caller: Caller, sampler_id: str, stale: set[str]) -> Model | TinsmithError:
        with self._db.direct() as direct:
            try:
                return self._models.require(direct, self._base_model(direct, caller, sampler_id, stale))
            except TinsmithError as error:
                return error

    def _base_model(self, direct: Direct, caller: Caller, sampler_id: str, stale: set[str]) -> str:
        if sampler_id.startswith(BASE_PREFIX):
            return sampler_id.removeprefix(BASE_PREFIX)
        row = _SAMPLER.first(direct, sampler=sampler_id, tenant=caller.tenant_id)
        if row is None:
            raise NotFoundError(
                f"there is no sampler {show(sampler_id)}; one without a checkpoint closes with its run, "
                f"or after {self._idle_seconds:g} idle seconds"
            )
        # Noting every use would put a disk write on the hot path. Housekeeping allows for the lag.
        if time.time() - row.last_used_at > self._idle_seconds * USE_LAG:
            stale.add(sampler_id)
        return str(row.base_model)


def _verdict(request: sampling_pb2.SampleRequest, model: Model | TinsmithError) -> str | TinsmithError:
    if isinstance(model, TinsmithError):
        return model
    try:
        complete_sample(request, model)
    except TinsmithError as error:
        return error
    return model.name


async def _refusal(error: TinsmithError) -> sampling_pb2.SampleOutcome:
    return sampling_pb2.SampleOutcome(error=error.to_proto())
