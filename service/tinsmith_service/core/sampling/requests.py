"""Admitting sample requests and running them to the end. Samples are not journalled: a lost sample is run again."""

import asyncio
import hashlib
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tinsmith.errors import (
    InternalServerError,
    QuotaExceededError,
    RateLimitError,
    TinsmithError,
)
from tinsmith.protocol.wire import unpack_tensor
from tinsmith.v1 import sampling_pb2
from tinsmith_store.database import Database
from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.process.settings import IdleSettings
from tinsmith_store.runs.usage import Account
from tinsmith_store.tables import Run, Worker, WorkerRole, WorkerState
from tinsmith_store.workers.roster import MAX_ATTEMPTS

from ..common import fingerprint, in_thread_if_large
from ..deployment import SampleOrder, WorkerLostError, Workers
from ..errors import public_error
from ..tenancy.access import Caller
from ..validation.checks import in_range
from ..validation.sampling import MAX_BUNDLE, complete_sample, most_drawn_bytes
from .failed_samples import FailedSamples
from .feed import Feed
from .ledger import Charge, Ledger
from .long_samples import LongSamples
from .outcomes import response_of, size_for, size_of
from .room import Claim, Party, Room
from .samplers import Samplers, Source

REQUEST_BYTES = 4 << 10
"""The memory overhead of an open request, in addition to its data."""
API_COPIES, WORKER_COPIES = 2, 4
"""How many copies of an open request's bytes the API and the worker hold."""

SHARED_ATTEMPTS = 2
"""How many worker deaths a sample goes through before it is retried alone.

Samples are many and seldom cause a crash, so running them one by one after the first death would take very long.
"""


@dataclass(frozen=True)
class StartedSample:
    outcome: asyncio.Task[sampling_pb2.SampleOutcome]
    """Cancel this task to stop the work."""
    sampler_id: str
    base_model: str = ""
    needs_trainer: bool = False
    """The sampler's weights were not stored yet when the request arrived, so only a training worker has them."""
    claim: Claim | None = None
    """The memory claimed for the sample's work and its outcome."""
    crowded_out: bool = False

    def free(self) -> None:
        self.outcome.cancel()
        if self.claim:
            self.claim.release()

    def spare(self, drop: Callable[[], None]) -> None:
        if self.claim:
            self.claim.spare(drop)


class _Admitted(NamedTuple):
    order: SampleOrder
    charge: Charge
    needs_trainer: bool
    response_bytes: int
    """An upper bound on the response's size."""
    feed: Feed | None = None
    kept_bytes: int | None = None
    """Set if the outcome stays in memory until the sample is freed: the extra bytes that are kept with it."""

    @property
    def party(self) -> Party:
        return Party(self.order.tenant_id, self.order.model)

    @property
    def queued_bytes(self) -> int:
        return REQUEST_BYTES + API_COPIES * len(self.order.body) + (self.kept_bytes or 0)


class Sampling:
    """Refuses requests while the queue is full, and dispatches each once its longest response would fit in memory."""

    def __init__(self, db: Database, samplers: Samplers, workers: Workers, idle: IdleSettings, room_bytes: int) -> None:
        self._db, self._samplers, self._workers, self._ledger = db, samplers, workers, Ledger(db, idle)
        self._queue, self.room = Room(room_bytes // 2), Room(room_bytes)
        self.open_tokens: Counter[str] = Counter()
        """By model, the sum of `most_tokens` over this replica's open requests, even those not yet at a worker."""
        self.long, self.failed = LongSamples(db), FailedSamples(db, workers)

    async def sample(self, caller: Caller, request: sampling_pb2.SampleRequest) -> sampling_pb2.SampleResponse:
        [started] = await self.start_all(caller, [request])
        return response_of(await started.outcome)

    async def start_kept(self, caller: Caller, request: sampling_pb2.SampleRequest, more_bytes: int) -> StartedSample:
        """Start a sample, or raise if it is refused. Its outcome, plus `more_bytes`, holds memory until it is freed."""
        [admitted] = await self._admit_all(caller, [request], more_bytes)
        return self._start(admitted)

    async def start_all(
        self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest], feeds: Sequence[Feed] = ()
    ) -> list[StartedSample]:
        """Start all requests, or none and raise if any is refused. To stream them, pass a new feed for each."""
        for request in requests if feeds else ():
            # Otherwise an interrupted stream would be counted as usage, and its full repeat would not.
            request.request_id = ""
        admitted = await self._admit_all(caller, requests)
        for index, feed in enumerate(feeds):
            order = replace(admitted[index].order, on_progress=feed.add)
            admitted[index] = admitted[index]._replace(order=order, feed=feed)
            feed.on_divergence = partial(self.failed.note, order)
        return list(map(self._start, admitted))

    async def start(self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]) -> list[StartedSample]:
        """Start a bundle; the caller must free each sample. A bad request fails alone, with an error as its outcome."""
        started = []
        for request, verdict in zip(requests, await self._verdicts(caller, requests), strict=True):
            if isinstance(verdict, TinsmithError):
                self.failed.note_refusal(caller, request.sampler_id, verdict)
                started.append(refused(request, verdict))
            elif self._queue.fits(verdict.party, verdict.queued_bytes):
                started.append(self._start(verdict._replace(kept_bytes=0)))
            else:
                self._ledger.close(verdict.charge)
                started.append(replace(refused(request, self._crowded()), crowded_out=True))
        return started

    def waiting_for(self, sample: StartedSample) -> str:
        obstacle = self._workers.obstacle(sample.base_model, role=WorkerRole.SAMPLE)
        if sample.needs_trainer and not obstacle:
            obstacle = self._workers.obstacle(sample.base_model, role=WorkerRole.TRAIN)
        if sample.claim and not sample.claim.granted.is_set() and not obstacle:
            obstacle = "earlier samples to end and be collected, since they fill the room that --sample-mib gives"
        return obstacle or f"the worker for {sample.base_model} to generate it"

    async def _admit_all(
        self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest], kept_bytes: int | None = None
    ) -> list[_Admitted]:
        verdicts = await self._verdicts(caller, requests)
        admitted = [each._replace(kept_bytes=kept_bytes) for each in verdicts if isinstance(each, _Admitted)]
        refusal = next((verdict for verdict in verdicts if isinstance(verdict, TinsmithError)), None)
        if refusal is None and self._queue.fits(admitted[0].party, sum(each.queued_bytes for each in admitted)):
            return admitted
        for each in admitted:
            self._ledger.close(each.charge)
        if refusal is None:
            raise self._crowded()
        error = _for_all(refusal, caller, requests)
        self.failed.note_refusal(caller, requests[verdicts.index(refusal)].sampler_id, error)
        raise error

    async def _verdicts(
        self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]
    ) -> list[_Admitted | TinsmithError]:
        caller.require_member("sample")
        in_range("the number of requests in a bundle", len(requests), 0, MAX_BUNDLE)
        verdicts = await self._admit(caller, requests)
        admitted = {index: verdict for index, verdict in enumerate(verdicts) if isinstance(verdict, _Admitted)}
        refusals = await self._ledger.reserve(caller, [verdict.charge for verdict in admitted.values()])
        for index, refusal in zip(admitted, refusals, strict=True):
            verdicts[index] = refusal or admitted[index]
        return verdicts

    def _crowded(self) -> RateLimitError:
        message = "this tenant's share of the queue of samples is full; retry in 1 s"
        return RateLimitError(message, limit=self._queue.limit, retry_after=1)

    def _start(self, admitted: _Admitted) -> StartedSample:
        order, place = admitted.order, self._queue.take(admitted.party, admitted.queued_bytes)
        size = REQUEST_BYTES + WORKER_COPIES * len(order.body) + admitted.response_bytes + (admitted.kept_bytes or 0)
        claim = self.room.request(admitted.party, size)
        task = asyncio.create_task(self._run(admitted, claim))
        self.open_tokens[order.model] += order.most_tokens
        task.add_done_callback(partial(self._close, admitted, place, claim))
        if admitted.feed:
            admitted.feed.follow(task)
        return StartedSample(task, order.sampler_id, order.model, admitted.needs_trainer, claim)

    def _close(
        self, admitted: _Admitted, place: Claim, claim: Claim, task: asyncio.Task[sampling_pb2.SampleOutcome]
    ) -> None:
        self.open_tokens[admitted.order.model] -= admitted.order.most_tokens
        self._ledger.close(admitted.charge, admitted.feed.sampled_tokens if admitted.feed else 0)
        place.release()
        if admitted.kept_bytes is None:
            claim.release()
        else:
            response = None if task.cancelled() else task.result().response
            claim.shrink(REQUEST_BYTES + admitted.kept_bytes + (size_of(response) if response else 0))

    async def _run(self, admitted: _Admitted, claim: Claim) -> sampling_pb2.SampleOutcome:
        async def work() -> sampling_pb2.SampleOutcome:
            await claim.granted.wait()
            return await dispatch(self._db, self._workers, order)

        order = admitted.order
        try:
            outcome = await self.long.watch(order, work())
            if outcome.HasField("response"):
                sampled = sum(sequence.tokens.shape[0] for sequence in outcome.response.sequences)
                await self._ledger.count(admitted.charge, sampled)
                return outcome
        except Exception as error:
            outcome = sampling_pb2.SampleOutcome(error=public_error(error).to_proto())
        self.failed.note(order, outcome.error)
        return outcome

    async def _admit(
        self, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]
    ) -> list[_Admitted | TinsmithError]:
        sources = await self._samplers.find(caller, {request.sampler_id for request in requests})
        size = sum(request.ByteSize() for request in requests)
        return await in_thread_if_large(
            size, lambda: [_verdict(caller, each, sources[each.sampler_id]) for each in requests]
        )


def _verdict(
    caller: Caller, request: sampling_pb2.SampleRequest, source: Source | TinsmithError
) -> _Admitted | TinsmithError:
    if isinstance(source, TinsmithError):
        return source
    identity = caller.tenant_id + fingerprint(request) if request.request_id else secrets.token_hex()
    digest = hashlib.sha256(identity.encode()).digest()
    try:
        # The seed derives from the request's identity, so a repeat, which is not charged, draws the same tokens.
        logprobs = complete_sample(request, source.model, seed=int.from_bytes(digest[:8]) >> 1)
    except TinsmithError as error:
        return error
    if not request.params.ignore_eos:
        request.params.stop_tokens.extend(source.end_tokens)
    model, prompt = source.model.name, unpack_tensor(request.prompt)
    order = SampleOrder(
        model=model,
        tenant_id=caller.tenant_id,
        sampler_id=request.sampler_id,
        run_id=source.run_id,
        worker_id=source.worker_id,
        prompt=prompt,
        most_tokens=_most_tokens(request),
        body=request.SerializeToString(),
        inflight=source.inflight,
    )
    account = Account(caller.tenant_id, caller.key_id, model)
    charge = Charge(digest[16:].hex(), account, len(prompt), order.most_tokens)
    size = size_for(logprobs, request.num_samples) + most_drawn_bytes(request, source.model)
    return _Admitted(order, charge, not source.stored, size)


def _most_tokens(request: sampling_pb2.SampleRequest) -> int:
    return len(unpack_tensor(request.prompt)) + request.num_samples * request.params.max_tokens


def _for_all(refusal: TinsmithError, caller: Caller, requests: Sequence[sampling_pb2.SampleRequest]) -> TinsmithError:
    """Turn a retryable refusal into a final one if the requests together exceed a quota, since no wait would help."""
    if isinstance(refusal, RateLimitError) and len(requests) > 1:
        most = sum(map(_most_tokens, requests))
        for name in ("tokens_per_day", "queued_tokens"):
            if (limit := getattr(caller.quotas, name)) is not None and most > limit:
                message = f"the quota {name} is {limit}, and these prompts together count {most}; send fewer at a time"
                return QuotaExceededError(message, limit=limit)
    return refusal


def refused(request: sampling_pb2.SampleRequest, error: TinsmithError) -> StartedSample:
    async def outcome() -> sampling_pb2.SampleOutcome:
        return sampling_pb2.SampleOutcome(error=error.to_proto())

    return StartedSample(asyncio.create_task(outcome()), request.sampler_id)


async def dispatch(db: Database, workers: Workers, order: SampleOrder) -> sampling_pb2.SampleOutcome:
    shared = alone = 0
    while alone < MAX_ATTEMPTS:
        try:
            return await workers.sample(order)
        except WorkerLostError as error:
            worker, holder = await _look_up(db, error.worker_id, order.run_id)
            if worker is not None and worker.state != WorkerState.LEFT:
                shared += worker.alone is None
                alone += worker.alone == error.ticket
            order = replace(order, worker_id=holder, alone=shared >= SHARED_ATTEMPTS)
    failure = InternalServerError(f"the worker died {MAX_ATTEMPTS} times while running this request alone")
    return sampling_pb2.SampleOutcome(error=failure.to_proto())


async def _look_up(db: Database, worker_id: str, run_id: str | None) -> tuple[Worker | None, str | None]:
    """The lost worker's row, and where the run is now."""

    def read() -> tuple[Worker | None, str | None]:
        with db.read() as session:
            run = session.get(Run, run_id) if run_id else None
            return session.get(Worker, worker_id), run.worker_id if run else None

    return await retry_on_outage(lambda: db.call(read))
