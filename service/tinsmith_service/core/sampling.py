"""Opening samplers and admitting requests. Samples are not journalled: a lost one is run again."""

import asyncio
import hashlib
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlalchemy import bindparam, or_, select, update

from tinsmith._wire import show, unpack_tensor
from tinsmith.errors import (
    BadRequestError,
    NotFoundError,
    QuotaExceededError,
    RateLimitError,
    RequestCancelledError,
    TinsmithError,
    from_proto,
)
from tinsmith.v1 import sampling_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.dialects import Now, upsert
from tinsmith_store.settings import IdleSettings
from tinsmith_store.statement import Direct, Statement
from tinsmith_store.tables import Checkpoint, Model, Run, Sampler, WorkerRole, weight_version
from tinsmith_store.usage import Account

from .access import Caller
from .checkpoints import find_usable
from .common import fingerprint, sized, threaded
from .deployment import SampleOrder, Workers
from .dispatch import dispatch
from .errors import public_error
from .feed import Feed
from .ledger import Charge, Ledger
from .long_samples import SAVED, STOPPED, LongSamples, stopped_error
from .models import Models
from .validation.checks import check_text, in_range
from .validation.sampling import MAX_BUNDLE, complete_sample

BASE_PREFIX = "base:"
"""A bare base model's sampler needs no row: its id is this and the model's name."""
BRIEF_SAMPLERS = 64
USE_LAG = 0.1
"""How far `last_used_at` may lag, as a share of the idle time."""
MAX_LAG_SECONDS = 30
MAX_OPEN = 50_000
"""Requests of one tenant on one replica."""

_PUBLIC = SAVED.where(Checkpoint.public, or_(Checkpoint.expires_at.is_(None), Checkpoint.expires_at > Now()))
_SAMPLER = Statement(
    select(Run.base_model, Run.worker_id, Sampler.run_id, Sampler.last_used_at, STOPPED.label("stopped"))
    .join(Sampler)
    .where(Sampler.id == bindparam("sampler"), or_(Run.tenant_id == bindparam("tenant"), _PUBLIC))
)


@dataclass(frozen=True)
class StartedSample:
    outcome: asyncio.Task[sampling_pb2.SampleOutcome]
    """Cancel it to free the work."""
    sampler_id: str
    base_model: str


class _Source(NamedTuple):
    model: Model
    run_id: str | None = None
    worker_id: str | None = None


class _Admitted(NamedTuple):
    order: SampleOrder
    charge: Charge
    feed: Feed | None = None


class Sampling:
    def __init__(self, db: Database, models: Models, workers: Workers, idle: IdleSettings) -> None:
        self._db, self._models, self._workers = db, models, workers
        self._idle_seconds, self._ledger = idle.sampler_idle_seconds, Ledger(db, idle)
        self._open: Counter[str] = Counter()
        self.open_tokens: Counter[str] = Counter()
        """The most that this replica's open requests count, by model, with those that no worker has yet."""
        self._long = LongSamples(db)

    @threaded
    def open(self, caller: Caller, request: pb.OpenSamplerRequest) -> pb.OpenSamplerResponse:
        caller.require_member("sample")
        if not request.checkpoint_path and not request.base_model:
            raise BadRequestError("a sampler needs a checkpoint path or a base model")
        with self._db.read() as session:
            if not request.checkpoint_path:
                model = self._models.require(session, request.base_model)
                return pb.OpenSamplerResponse(sampler_id=BASE_PREFIX + model.name, base_model=model.name)
            checkpoint, run = find_usable(session, caller, request.checkpoint_path, request.base_model)
            self._models.require(session, run.base_model)
            id_ = weight_version(run.id, checkpoint.position)
            last_used_at = session.scalar(select(Sampler.last_used_at).where(Sampler.id == id_))
        if last_used_at is None or self._is_stale(last_used_at):  # Some front ends open one for every request.
            use = {"last_used_at": time.time()}
            insert = upsert(self._db.engine.dialect, Sampler).on_conflict_do_update(index_elements=["id"], set_=use)
            # The sampler names the blob itself, so it keeps its weights if the checkpoint is replaced.
            with self._db.write() as session:
                session.execute(
                    insert.values(id=id_, run_id=run.id, position=checkpoint.position, blob=checkpoint.blob)
                )
        return pb.OpenSamplerResponse(sampler_id=id_, base_model=run.base_model)

    async def base_model(self, caller: Caller, sampler_id: str) -> str:
        if isinstance(source := await self._db.brief(self._source, caller, sampler_id, set()), TinsmithError):
            raise source
        return source.model.name

    async def sample(self, caller: Caller, request: sampling_pb2.SampleRequest) -> sampling_pb2.SampleResponse:
        return response_of(await (await self.start_one(caller, request)).outcome)

    async def stream(self, caller: Caller, request: sampling_pb2.SampleRequest) -> Feed:
        """For tokens as they are drawn. Close the feed to free the work."""
        await self.start_one(caller, request, feed := Feed())
        return feed

    async def start_one(
        self, caller: Caller, request: sampling_pb2.SampleRequest, feed: Feed | None = None
    ) -> StartedSample:
        """Raises if the request is refused."""
        [started] = await self.start_all(caller, [request], [feed] if feed else [])
        return started

    async def start_all(
        self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest], feeds: Sequence[Feed] = ()
    ) -> list[StartedSample]:
        """Raises if any request is refused, and then starts none. To stream them, give a new feed for each."""
        for request in requests if feeds else ():
            request.request_id = ""  # Or a stream that is cut short would be counted in place of its repeat.
        verdicts = await self._verdicts(caller, requests)
        admitted = [verdict for verdict in verdicts if isinstance(verdict, _Admitted)]
        if refusal := next((verdict for verdict in verdicts if isinstance(verdict, TinsmithError)), None):
            for each in admitted:
                self._ledger.close(each.charge)
            raise _for_all(refusal, caller, requests)
        for index, feed in enumerate(feeds):
            order, charge, _ = admitted[index]
            admitted[index] = _Admitted(replace(order, on_progress=feed.add), charge, feed)
        return [self._start(request, each) for request, each in zip(requests, admitted, strict=True)]

    async def start(self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]) -> list[StartedSample]:
        """Start a bundle. A bad request gets an error as its outcome, and the others go on."""
        verdicts = await self._verdicts(caller, requests)
        return [self._start(request, verdict) for request, verdict in zip(requests, verdicts, strict=True)]

    def open_counts(self) -> Counter[str]:
        """On this replica, by tenant id."""
        return self._open.copy()

    def waiting_for(self, sample: StartedSample) -> str:
        obstacle = self._workers.obstacle(sample.base_model, role=WorkerRole.SAMPLE)
        return obstacle or f"the worker for {sample.base_model} to generate it"

    async def _verdicts(
        self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]
    ) -> list[_Admitted | TinsmithError]:
        caller.require_member("sample")
        in_range("the number of requests in a bundle", len(requests), 0, MAX_BUNDLE)
        room = max(MAX_OPEN - self._open[caller.tenant_id], 0)
        verdicts = await self._admit(caller, requests[:room])
        admitted = {index: verdict for index, verdict in enumerate(verdicts) if isinstance(verdict, _Admitted)}
        refusals = await self._ledger.reserve(caller, [verdict.charge for verdict in admitted.values()])
        for index, refusal in zip(admitted, refusals, strict=True):
            verdicts[index] = refusal or admitted[index]
        crowded = RateLimitError(f"{MAX_OPEN} sample requests are open; retry in 1 s", limit=MAX_OPEN, retry_after=1)
        return verdicts + [crowded] * len(requests[room:])

    def _start(self, request: sampling_pb2.SampleRequest, verdict: _Admitted | TinsmithError) -> StartedSample:
        if isinstance(verdict, TinsmithError):
            return refused(request, verdict)
        task = asyncio.create_task(self._run(request.sampler_id, verdict))
        self._open[verdict.order.tenant_id] += 1
        self.open_tokens[verdict.order.model] += verdict.order.most_tokens
        task.add_done_callback(lambda _: self._close(verdict))
        if verdict.feed:
            verdict.feed.follow(task)
        return StartedSample(task, request.sampler_id, verdict.order.model)

    def _close(self, admitted: _Admitted) -> None:
        self._open[admitted.order.tenant_id] -= 1
        self.open_tokens[admitted.order.model] -= admitted.order.most_tokens
        self._ledger.close(admitted.charge, admitted.feed.sampled_tokens if admitted.feed else 0)

    async def _run(self, sampler_id: str, admitted: _Admitted) -> sampling_pb2.SampleOutcome:
        work = dispatch(self._db, self._workers, admitted.order)
        outcome = await (self._long.watch(sampler_id, work) if admitted.order.run_id else work)
        if outcome.HasField("response"):
            sampled = sum(sequence.tokens.shape[0] for sequence in outcome.response.sequences)
            await self._ledger.count(admitted.charge, sampled)
        return outcome

    async def _admit(
        self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]
    ) -> list[_Admitted | TinsmithError]:
        stale: set[str] = set()
        sources: dict[str, _Source | TinsmithError] = {}
        for sampler_id in {request.sampler_id for request in requests}:
            find = self._db.brief if len(sources) < BRIEF_SAMPLERS else self._db.call
            sources[sampler_id] = await find(self._source, caller, sampler_id, stale)
        if stale:
            await self._note_use(stale)
        size = sum(request.ByteSize() for request in requests)
        return await sized(size, lambda: [_verdict(caller, each, sources[each.sampler_id]) for each in requests])

    @threaded
    def _note_use(self, sampler_ids: set[str]) -> None:
        with self._db.write() as session:
            session.execute(update(Sampler).where(Sampler.id.in_(sampler_ids)).values(last_used_at=time.time()))

    def _source(self, caller: Caller, sampler_id: str, stale: set[str]) -> _Source | TinsmithError:
        with self._db.direct() as direct:
            try:
                check_text("sampler_id", sampler_id)
                if sampler_id.startswith(BASE_PREFIX):
                    return _Source(self._models.require(direct, sampler_id.removeprefix(BASE_PREFIX)))
                return self._adapter_source(direct, caller, sampler_id, stale)
            except TinsmithError as error:
                return error

    def _adapter_source(self, direct: Direct, caller: Caller, sampler_id: str, stale: set[str]) -> _Source:
        if (row := _SAMPLER.first(direct, sampler=sampler_id, tenant=caller.tenant_id)) is None:
            raise NotFoundError(
                f"there is no sampler {show(sampler_id)}; one without a checkpoint closes with its run, "
                f"or after {self._idle_seconds:g} idle seconds"
            )
        if row.stopped:
            raise stopped_error()
        if self._is_stale(row.last_used_at):
            stale.add(sampler_id)
        return _Source(self._models.require(direct, row.base_model), row.run_id, row.worker_id)

    def _is_stale(self, last_used_at: float) -> bool:
        """Noting every use would put another disk write on the hot path. Housekeeping allows for the lag."""
        return time.time() - last_used_at > min(self._idle_seconds * USE_LAG, MAX_LAG_SECONDS)


def _verdict(
    caller: Caller, request: sampling_pb2.SampleRequest, source: _Source | TinsmithError
) -> _Admitted | TinsmithError:
    if isinstance(source, TinsmithError):
        return source
    identity = caller.tenant_id + fingerprint(request) if request.request_id else secrets.token_hex()
    digest = hashlib.sha256(identity.encode()).digest()
    try:
        # The seed follows from the identity, so a repeat, which is not counted, gets nothing new.
        complete_sample(request, source.model, seed=int.from_bytes(digest[:8]) >> 1)
    except TinsmithError as error:
        return error
    model, prompt = source.model.name, unpack_tensor(request.prompt)
    order = SampleOrder(
        model=model,
        tenant_id=caller.tenant_id,
        sampler_id=request.sampler_id,
        run_id=source.run_id,
        worker_id=source.worker_id,
        prompt=prompt,
        new_tokens=request.num_samples * request.params.max_tokens,
        body=request.SerializeToString(),
    )
    account = Account(caller.tenant_id, caller.key_id, model)
    return _Admitted(order, Charge(digest[16:].hex(), account, len(prompt), order.most_tokens))


def _most_tokens(request: sampling_pb2.SampleRequest) -> int:
    return len(unpack_tensor(request.prompt)) + request.num_samples * request.params.max_tokens


def _for_all(refusal: TinsmithError, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]) -> TinsmithError:
    """Waiting makes no room for requests that only stand in each other's way."""
    if isinstance(refusal, RateLimitError) and len(requests) > 1:
        most = sum(map(_most_tokens, requests))
        for name in ("tokens_per_day", "queued_tokens"):
            if (limit := getattr(caller.quotas, name)) is not None and most > limit:
                message = f"the quota {name} is {limit}, and these prompts together count {most}; send fewer at a time"
                return QuotaExceededError(message, limit=limit)
    return refusal


def ended(task: asyncio.Task[sampling_pb2.SampleOutcome]) -> sampling_pb2.SampleOutcome:
    if task.cancelled():
        return sampling_pb2.SampleOutcome(error=RequestCancelledError("it was cancelled").to_proto())
    if isinstance(error := task.exception(), Exception):
        return sampling_pb2.SampleOutcome(error=public_error(error).to_proto())
    return task.result()


def response_of(outcome: sampling_pb2.SampleOutcome) -> sampling_pb2.SampleResponse:
    if outcome.HasField("error"):
        raise from_proto(outcome.error)
    return outcome.response


def refused(request: sampling_pb2.SampleRequest, error: TinsmithError) -> StartedSample:
    async def outcome() -> sampling_pb2.SampleOutcome:
        return sampling_pb2.SampleOutcome(error=error.to_proto())

    return StartedSample(asyncio.create_task(outcome()), request.sampler_id, "")
