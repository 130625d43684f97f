"""Opening samplers and passing requests to workers. Samples are not journalled: a lost one is run again."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from tinsmith._wire import show
from tinsmith.errors import BadRequestError, NotFoundError, TinsmithError, from_proto
from tinsmith.v1 import sampling_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.store import Store
from tinsmith_store.tables import Model, Run, Sampler, weight_version

from .checkpoints import find_checkpoint
from .common import threaded
from .models import Models
from .tenants import Caller
from .validation.sampling import complete_sample
from .workers import Workers

BASE_PREFIX = "base:"
"""A bare base model's sampler needs no row: its id is this and the model's name."""
USE_LAG = 0.1
"""How far `last_used_at` may lag, as a share of the idle time."""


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

    @threaded
    def _admit(self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]) -> list[str | TinsmithError]:
        """For each request, its base model or why it is refused."""
        verdicts: list[str | TinsmithError] = []
        models: dict[str, Model] = {}
        stale: set[str] = set()
        with self._db.read() as session:
            for request in requests:
                try:
                    if request.sampler_id not in models:
                        name = self._base_model(session, caller, request.sampler_id, stale)
                        models[request.sampler_id] = self._models.require(session, name)
                    complete_sample(request, models[request.sampler_id])
                    verdicts.append(models[request.sampler_id].name)
                except TinsmithError as error:
                    verdicts.append(error)
        if stale:
            with self._db.write() as session:
                session.execute(update(Sampler).where(Sampler.id.in_(stale)).values(last_used_at=time.time()))
        return verdicts

    def _base_model(self, session: Session, caller: Caller, sampler_id: str, stale: set[str]) -> str:
        if sampler_id.startswith(BASE_PREFIX):
            return sampler_id.removeprefix(BASE_PREFIX)
        query = select(Run.base_model, Sampler.last_used_at).join(Sampler)
        row = session.execute(query.where(Sampler.id == sampler_id, Run.tenant_id == caller.tenant_id)).first()
        if row is None:
            raise NotFoundError(
                f"there is no sampler {show(sampler_id)}; one without a checkpoint closes with its run, "
                f"or after {self._idle_seconds:g} idle seconds"
            )
        # Noting every use would put a disk write on the hot path. Housekeeping allows for the lag.
        if time.time() - row.last_used_at > self._idle_seconds * USE_LAG:
            stale.add(sampler_id)
        return str(row.base_model)


async def _refusal(error: TinsmithError) -> sampling_pb2.SampleOutcome:
    return sampling_pb2.SampleOutcome(error=error.to_proto())
