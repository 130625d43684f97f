"""What each operation does to a run, the first time and in a replay.

A replay follows recorded outcomes: what failed stays failed, and nothing is recorded or saved again.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tinsmith.errors import ConflictError, InternalServerError, QuotaExceededError, RequestFailedError, TinsmithError
from tinsmith.protocol.ids import weight_version
from tinsmith.v1 import operations_pb2 as pb
from tinsmith.v1 import runs_pb2
from tinsmith_store.blobs import DamagedBlobError
from tinsmith_store.process import log_lines
from tinsmith_store.runs.lease import RunLease
from tinsmith_store.tables import Kind, Operation, Status

from .. import translate
from ..engine import AdamSettings, Adapter, Run, TrainJob, TrainResult, TrainState
from ..engine_thread import EngineThread
from . import step_curves
from .held_state import HeldState
from .run_state import RunState

logger = logging.getLogger(__name__)

Started = dict[str, tuple[TrainJob, asyncio.Future[TrainResult]]]

PASSES = (Kind.FORWARD, Kind.FORWARD_BACKWARD)
STEP_BYTES = 2 << 20
"""A step loads no more requests once this many bytes are in the engine, which bounds a large batch's memory."""


class Executor:
    """Applies operations to one run.

    If a method raises, `state` may be ahead of the journal, so discard the executor.
    """

    def __init__(
        self,
        held: HeldState,
        lease: RunLease,
        thread: EngineThread,
        on_weights: Callable[[str, Adapter], None],
        on_published: Callable[[str], None],
        on_progress: Callable[[int], None],
    ) -> None:
        state, self._let_go = held.state, held.let_go
        self._run, self._failure = Run(state.train, lease.run.tenant_id), state.failure
        self._tally = state.tally
        self._lease, self._thread, self._writes = lease, thread, held.writes
        self._on_weights, self._on_published, self._on_progress = on_weights, on_published, on_progress

    @property
    def state(self) -> RunState:
        return RunState(self._run.state, self._failure, self._tally)

    async def execute(self, operations: Sequence[Operation]) -> int:
        """Run one operation, or some forward and backward ones that may share passes. Returns how many ran."""
        first = operations[0]
        log_lines.note(operation_id=first.id)
        if first.kind in PASSES:
            return await self._passes(operations)
        if first.status == Status.REFUSED:
            pass
        elif first.kind == Kind.OPTIM_STEP:
            await self._optim_step(first)
        elif first.kind == Kind.ZERO_GRAD:
            self._clear_gradient()
            await self._finish(first, pb.OperationResult())
        elif first.kind == Kind.FREEZE_WEIGHTS:
            await self._freeze(first)
        elif first.kind == Kind.SAVE_CHECKPOINT and first.status == Status.PENDING:
            await self._save(first)
        return 1

    async def _passes(self, operations: Sequence[Operation]) -> int:
        jobs: Started = {}
        count = size = 0
        if self._run.state.gradient is not None and any(each.kind == Kind.FORWARD_BACKWARD for each in operations):
            await self._let_go()
        try:
            while count < len(operations) and size < STEP_BYTES:
                size += await self._start_pass(operations[count], jobs)
                count += 1
                if operations[count - 1].status == Status.DONE:
                    # Replay it alone: an awaited call had its passes to itself, and a replay must round the same way.
                    break
            for operation in operations[:count]:
                if operation.id in jobs:
                    await self._end_pass(operation, *jobs[operation.id])
                if operation.error_code and operation.kind == Kind.FORWARD_BACKWARD and not self._failure:
                    self._failure = f"forward_backward {operation.id} failed: {operation.error_message}"
        finally:
            for _, future in jobs.values():
                future.cancel()
        return count

    async def _start_pass(self, operation: Operation, jobs: Started) -> int:
        """Submit the operation's job if it has to run, and return its request's size.

        The request itself is not kept, since the job has its own copy.
        """
        replayed = operation.status == Status.DONE and operation.kind == Kind.FORWARD_BACKWARD
        if (replayed or operation.status == Status.PENDING) and (request := await self._request(operation)):
            job = translate.train_job(request.forward_backward, self._run, self._lease.run.base_model)
            jobs[operation.id] = job, self._thread.submit(job)
            return request.ByteSize()
        return 0

    async def _end_pass(self, operation: Operation, job: TrainJob, future: asyncio.Future[TrainResult]) -> None:
        log_lines.note(operation_id=operation.id)
        try:
            result = await future
        except Exception as error:
            operation.compute_seconds = job.seconds
            await self._fail(operation, translate.public_error(error))
        else:
            operation.compute_seconds = job.seconds
            if job.backward:
                self._tally = step_curves.add_batch(self._tally, result.metrics)
            await self._finish(operation, translate.train_result(result))

    async def _optim_step(self, operation: Operation) -> None:
        if operation.status != Status.FAILED and (request := await self._request(operation)):
            try:
                if self._failure:
                    raise RequestFailedError(self._failure)
                settings = translate.adam_settings(request.optim_step)
                norm, operation.compute_seconds = await self._update(settings)
            except Exception as error:
                cause = translate.public_error(error)
                await self._fail(
                    operation, type(cause)(f"optim_step applied nothing and cleared the gradient: {cause}")
                )
            else:
                metrics = {"unclipped_grad_l2:mean": norm, "step:max": self._run.state.step}
                points = step_curves.points(self._tally, norm)
                await self._finish(operation, pb.OperationResult(metrics=metrics), points)
        self._clear_gradient()

    async def _update(self, settings: AdamSettings) -> tuple[float, float]:
        """Run the optimizer.

        Returns the gradient's norm, and the seconds taken, not counting the wait for the engine.
        """

        def update(state: TrainState) -> tuple[TrainState, float, float]:
            started = time.perf_counter()
            return *self._thread.engine.optim_step(state, settings), time.perf_counter() - started

        await self._let_go()
        self._run.state, norm, seconds = await self._thread.call(update, replace(self._run.state, disposable=True))
        return norm, seconds

    async def _freeze(self, operation: Operation) -> None:
        version, adapter = weight_version(operation.run_id, operation.position), self._run.state.adapter
        if operation.status == Status.PENDING:
            freeze = self._lease.request(operation).freeze_weights
            self._on_weights(version, adapter)
            try:
                await self._lease.retry_on_outage(
                    lambda: self._lease.finish_freeze(operation, adapter.flat.nbytes, freeze.hold, freeze.inflight)
                )
            except QuotaExceededError as error:
                await self._fail(operation, error)
                return
            if freeze.inflight:
                self._on_published(version)
            self._done(operation)
        elif not await self._lease.retry_on_outage(lambda: self._lease.sampler_needs_weights(version)):
            return
        await self._writes.add_sampler(version, adapter)

    async def _save(self, operation: Operation) -> None:
        if (request := await self._request(operation)) is None:
            return
        save, state = request.save_checkpoint, self.state
        version = weight_version(operation.run_id, operation.position)
        if save.kind != runs_pb2.CHECKPOINT_KIND_TRAINING:
            state = RunState.of_weights(state.train.adapter)
        if save.kind == runs_pb2.CHECKPOINT_KIND_SAMPLER:
            self._on_weights(version, state.train.adapter)
        try:
            await self._lease.retry_on_outage(
                lambda: self._lease.finish_save(operation, save, state.stream(), state.size_bytes)
            )
        except (ConflictError, QuotaExceededError) as error:
            await self._fail(operation, error)
        else:
            self._done(operation)
            if save.kind == runs_pb2.CHECKPOINT_KIND_SAMPLER:
                self._writes.on_stored(version)

    def _clear_gradient(self) -> None:
        self._run.state, self._failure, self._tally = self._run.state.without_gradient(), None, {}

    async def _request(self, operation: Operation) -> pb.Operation | None:
        if operation.request_blob is None:
            return self._lease.request(operation)
        try:
            return await self._lease.retry_on_outage(lambda: self._lease.request(operation))
        except DamagedBlobError as error:
            await self._fail(operation, error)
            return None

    async def _finish(
        self, operation: Operation, result: pb.OperationResult, points: Mapping[str, float] | None = None
    ) -> None:
        if operation.status == Status.PENDING:
            await self._lease.finish(operation, result, self._run.state.step, points)
            self._done(operation)

    def _done(self, operation: Operation) -> None:
        self._on_progress(operation.position)
        fields = {"tokens": operation.tokens, "compute_seconds": round(operation.compute_seconds or 0, 4)}
        logger.debug("%s is done", operation.kind, extra={"fields": fields})

    async def _fail(self, operation: Operation, error: TinsmithError) -> None:
        if operation.status != Status.PENDING:
            raise InternalServerError(f"operation {operation.id} could not be repeated: {error}")
        await self._lease.retry_on_outage(lambda: self._lease.fail(operation, error))
        self._on_progress(operation.position)
        # The error's message may quote the request, so it appears only on the run's page and not in the log.
        logger.warning(
            "%s failed with %s", operation.kind, type(error).__name__, extra={"fields": {"operation_id": operation.id}}
        )
