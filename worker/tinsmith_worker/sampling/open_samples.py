"""The sample requests in progress on a worker, keyed by ticket."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, nullcontext
from functools import partial

from tinsmith.v1 import sampling_pb2
from tinsmith_store.messaging import messages, pieces
from tinsmith_store.process import log_lines

from .. import translate
from ..engine import SampleJob, SampleResult, TokenEvent
from ..engine_thread import EngineThread
from ..recovery.isolation import Isolation
from .following import Following
from .grammars.cache import Grammars
from .samplers import Samplers


class OpenSamples:
    def __init__(
        self,
        model: str,
        thread: EngineThread,
        submit: Callable[[SampleJob], Awaitable[SampleResult]],
        samplers: Samplers,
        following: Following,
        isolation: Isolation,
        send: Callable[[messages.Message], None],
        drain: Callable[[], Awaitable[None]],
    ) -> None:
        self._submit, self._samplers, self._following, self._isolation = submit, samplers, following, isolation
        self._model, self._send, self._drain = model, send, drain
        self._grammars = Grammars(thread)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wanted_at: dict[str, float] = {}
        self._tenants: dict[str, str] = {}

    def start(self, message: messages.StartSample) -> None:
        ticket = message.ticket
        if ticket not in self._tasks:
            self._tasks[ticket] = task = asyncio.create_task(self._sample(message))
            self._tenants[ticket] = message.tenant_id
            task.add_done_callback(lambda _: self._forget(ticket))
        self._wanted_at[ticket] = time.monotonic()

    def keep(self, tickets: Iterable[str]) -> None:
        for ticket in tickets:
            if ticket in self._tasks:
                self._wanted_at[ticket] = time.monotonic()
            else:
                self._send(messages.SampleUnknown(ticket))

    def cancel(self, ticket: str) -> None:
        if ticket in self._tasks:
            self._tasks[ticket].cancel()

    def cancel_unwanted_for(self, seconds: float) -> None:
        now = time.monotonic()
        for ticket, wanted_at in self._wanted_at.items():
            if now - wanted_at >= seconds:
                self.cancel(ticket)

    def by_tenant(self) -> dict[str, int]:
        return dict(Counter(self._tenants.values()))

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks.values())

    def _forget(self, ticket: str) -> None:
        del self._tasks[ticket], self._wanted_at[ticket], self._tenants[ticket]

    async def _sample(self, message: messages.StartSample) -> None:
        request = sampling_pb2.SampleRequest.FromString(message.body)
        tenant = message.tenant_id
        # The service has looked this id up, so it is not arbitrary user text.
        log_lines.begin(sampler_id=request.sampler_id)
        kind = request.params.WhichOneof("constraint")
        grammar = self._grammars.compiled(tenant, kind, getattr(request.params, kind)) if kind else nullcontext()
        suspect = message.ticket if message.alone else None
        try:
            async with grammar as constraint, self._job(message, request) as job, self._isolation.sampling(suspect):
                job.constraint = constraint
                if message.streamed:
                    job.on_tokens = ProgressRelay(message.ticket, self._send).add
                result = await self._submit(job)
            rest = sampling_pb2.SampleOutcome(response=translate.prompt_response(request, self._model, result))
            outcome = pieces.cut(map(partial(translate.sampled_sequence, job, self._model), result.completions), rest)
        except Exception as error:
            outcome = pieces.cut_whole(sampling_pb2.SampleOutcome(error=translate.public_error(error).to_proto()))
        for piece in outcome:
            self._send(messages.SampleEnded(message.ticket, *piece))
            if piece.more:
                await self._drain()

    @asynccontextmanager
    async def _job(
        self, message: messages.StartSample, request: sampling_pb2.SampleRequest
    ) -> AsyncIterator[SampleJob]:
        """The request as a job, whose weights stay in memory."""
        tenant = message.tenant_id
        if message.inflight:
            async with self._following.weights(request.sampler_id, tenant) as moving:
                job = translate.sample_job(request, None, tenant)
                job.moving = moving
                yield job
        elif message.has_adapter:
            async with self._samplers.weights(request.sampler_id, tenant) as adapter:
                yield translate.sample_job(request, adapter, tenant)
        else:
            yield translate.sample_job(request, None, tenant)


class ProgressRelay:
    """Streams drawn tokens to the service.

    Tokens that pile up while the event loop is busy go in one message, with one sequence for each sample.
    """

    def __init__(self, ticket: str, send: Callable[[messages.Message], None]) -> None:
        self._ticket, self._send, self._loop = ticket, send, asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._waiting: dict[int, list[TokenEvent]] = {}

    def add(self, parts: list[TokenEvent]) -> None:
        """Called on the engine's thread before the job ends, so the loop sends these before the outcome."""
        with self._lock:
            if not self._waiting:
                self._loop.call_soon_threadsafe(self._flush)
            for part in parts:
                self._waiting.setdefault(part.sample, []).append(part)

    def _flush(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        offsets = [parts[0].offset for parts in waiting.values()]
        body = translate.streamed_response(waiting.values()).SerializeToString()
        self._send(messages.SampleProgress(self._ticket, list(waiting), offsets, body))
