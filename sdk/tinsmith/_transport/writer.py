"""Sends one run's operations in order, and collects their outcomes."""

import bisect
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

from ..errors import NotFoundError, RateLimitError, TinsmithError, from_proto
from ..protocol.ids import operation_id
from ..v1 import operations_pb2 as ops
from ..v1 import service_pb2 as pb
from .connection import CALL_SECONDS, Connection
from .locks import Monitor
from .outcome import Outcome, abandonment, cancellation
from .retry import Retry, jittered, pause_for, room_for
from .threads import Shift

logger = logging.getLogger("tinsmith")

BUNDLE_BYTES = 8 << 20
BUNDLE_OPERATIONS = 256
CANCEL_OPERATIONS = 1000
POLL_SECONDS, LONGEST_POLL_SECONDS = 2, 50
"""Many proxies cut off a call that has been silent for a minute."""
FLUSH_SECONDS = 10


def poll_seconds(waited: float) -> float:
    """The timeout of the next long poll, which grows with the time already waited.

    A result ends a poll at once, and a change of `waiting_for` within 15 seconds. Short timeouts would load the API.
    """
    return min(max(waited, POLL_SECONDS), LONGEST_POLL_SECONDS)


class Writer:
    """A sender thread keeps the order by having one bundle in flight at a time. A collector thread long-polls.

    Both run only while there is work. They start together, since no thread can start during the flush at exit. A third
    thread cancels, since the sender may be waiting for the very operation that is to be cancelled.
    """

    def __init__(self, connection: Connection, run_id: str, epoch: int) -> None:
        self.connection, self._run_id, self._epoch = connection, run_id, epoch
        self._sequence = itertools.count(1)
        self._position = 0
        """The journal position of the last acknowledged operation. Sent so that the service can report losing it."""
        self._lock = Monitor()
        self._queue: deque[Outcome | Callable[[], None]] = deque()
        self._awaited: dict[str, Outcome] = {}
        self._unwanted: dict[Outcome, None] = {}
        """Operations that were cancelled too late to be withdrawn, so that the service must cancel them."""
        self._sender, self._collector, self._canceller = (Shift(self._lock) for _ in range(3))
        self._held_up: str | None = None
        """The rate limit that the queue waits for, if any."""
        self._lost: TinsmithError | None = None
        """The error that left the gradient's contents unknown, if any. The next bundle reports it to the service."""

    def submit(self, operations: Sequence[ops.Operation], next_in_line: bool = False) -> list[Outcome]:
        """Queue operations consecutively. With `next_in_line`, they go to the front of the queue."""
        outcomes = [Outcome(operation, self._why_unsent) for operation in operations]
        self._enqueue(outcomes, next_in_line)
        return outcomes

    def submit_deferred(
        self, operations: Sequence[ops.Operation], then: Callable[[list[Outcome]], None]
    ) -> list[Outcome]:
        """Queue operations, and hold back all later ones while `then` runs.

        `then` may wait for the outcomes and submit more with `next_in_line`.
        """
        outcomes = [Outcome(operation, self._why_unsent) for operation in operations]
        self._enqueue([*outcomes, lambda: then(outcomes)], next_in_line=False)
        return outcomes

    def abandon(self, reason: BaseException, next_in_line: bool = False) -> None:
        """Record in the journal that a batch will never arrive, so that no step applies a partial gradient."""
        self.submit([abandonment(reason)], next_in_line)

    def cancel(self, outcomes: Iterable[Outcome]) -> None:
        """Fail at once the operations that the service cannot have received, and ask it to cancel the others."""
        with self._lock:
            self._unwanted |= dict.fromkeys(pending := [outcome for outcome in outcomes if not outcome.done()])
            withdrawn = self._withdraw(pending)
            if self._unwanted:
                self._canceller.start(self._cancel_all)
            self._lock.notify_all()
        for outcome in withdrawn:
            outcome.fail(cancellation())

    def flush(self) -> None:
        """Wait a while for the service to acknowledge all that is queued."""
        if not self._lock.wait_for(lambda: not (self._sender.running or self._canceller.running), FLUSH_SECONDS):
            logger.warning("some calls on run %s were never acknowledged, and may be lost", self._run_id)

    def _why_unsent(self) -> str:
        return self.connection.trouble or self._held_up or "earlier calls on this run to be sent"

    def _enqueue(self, entries: Sequence[Outcome | Callable[[], None]], next_in_line: bool) -> None:
        """Start the threads, then queue in one step, so that an interrupt queues all entries or none."""
        with self._lock:
            self._sender.start(self._send_all)
            self._collector.start(self._collect_all)
            if next_in_line:
                self._queue.extendleft(reversed(entries))
            else:
                self._queue.extend(entries)

    def _send_all(self) -> None:
        while work := self._take():
            if callable(work):
                work()
                continue
            try:
                self._send(work)
            except TinsmithError as error:
                self._held_up = None
                self._give_up(work, error)

    def _take(self) -> list[Outcome] | Callable[[], None] | None:
        with self._lock:
            bundle: list[Outcome] = []
            size = 0
            while self._queue and len(bundle) < BUNDLE_OPERATIONS:
                head = self._queue[0]
                if bundle and (callable(head) or size + head.size > BUNDLE_BYTES):
                    break
                self._queue.popleft()
                if callable(head):
                    return head
                if head.operation is not None:
                    bundle.append(head)
                    head.in_flight, size = True, size + head.size
            if not bundle:
                self._sender.end()
                self._held_up = None
                self._lock.notify_all()
            elif self._lost:
                # Operations that already have a sequence number were queued before the caller learned of the loss, so
                # the notice goes after them.
                notice = Outcome(abandonment(self._lost), self._why_unsent)
                bundle.insert(sum(1 for outcome in bundle if outcome.sequence), notice)
                self._lost = None
            return bundle or None

    def _send(self, bundle: Sequence[Outcome]) -> None:
        request = pb.SubmitOperationsRequest(run_id=self._run_id, epoch=self._epoch, after_position=self._position)
        for outcome in bundle:
            assert outcome.operation is not None
            outcome.operation.sequence = outcome.sequence = outcome.sequence or next(self._sequence)
            request.operations.append(outcome.operation)
        retry = Retry(self.connection, waits_for_room=False)
        try:
            response = self.connection.call(self.connection.stub.SubmitOperations, request, retry)
        except RateLimitError as refusal:
            self._wait_for_room(bundle, refusal, retry.in_doubt)
            return
        self._held_up = None
        for outcome, status in zip(bundle, response.statuses, strict=True):
            self._update(outcome, status)
        self._acknowledge(bundle)

    def _acknowledge(self, outcomes: Iterable[Outcome]) -> None:
        with self._lock:
            for outcome in outcomes:
                outcome.id, outcome.operation, outcome.in_flight = self._id(outcome), None, False
                if not outcome.done():
                    self._awaited[outcome.id] = outcome
            self._lock.notify_all()

    def _wait_for_room(self, bundle: Sequence[Outcome], refusal: RateLimitError, in_doubt: bool) -> None:
        """Requeue a rate-limited bundle and pause.

        The service may have accepted the bundle's first operations, and their results must not wait for the rest.
        """
        taken = 0
        if len(bundle) > 1 and self._is_journalled(bundle[0]):
            taken = bisect.bisect(bundle, False, 1, len(bundle) - 1, key=lambda each: not self._is_journalled(each))
        for outcome in bundle[:taken]:
            outcome.waiting_for = self.connection.explain("the service to compute it")
        with self._lock:
            self._held_up = room_for(refusal)
            for outcome in bundle[taken:]:
                outcome.in_flight, outcome.in_doubt = False, outcome.in_doubt or in_doubt
            self._queue.extendleft(reversed(bundle[taken:]))
            withdrawn = self._withdraw(bundle[taken:])
            self._acknowledge(bundle[:taken])
        for outcome in withdrawn:
            outcome.fail(cancellation())
        self.connection.closed.wait(jittered(pause_for(refusal)))

    def _is_journalled(self, outcome: Outcome) -> bool:
        try:
            self._poll({self._id(outcome): outcome}, 0)
        except NotFoundError:
            return False
        return True

    def _id(self, outcome: Outcome) -> str:
        return operation_id(self._run_id, self._epoch, outcome.sequence)

    def _give_up(self, outcomes: Collection[Outcome], error: TinsmithError) -> None:
        """Fail operations that may or may not have taken effect.

        If one affects the gradient, the service is told, so that a caller who resends a batch cannot step on it twice.
        """
        with self._lock:
            if any(outcome.touches_gradient for outcome in outcomes):
                self._lost = error
            for outcome in outcomes:
                outcome.operation, outcome.in_flight = None, False
            self._lock.notify_all()
        for outcome in outcomes:
            outcome.fail(error)

    def _withdraw(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Withdraw the cancelled operations that the service cannot have received, and return them.

        The caller holds the lock, and must release it before failing them, since that runs the user's callbacks.
        """
        withdrawn = [outcome for outcome in outcomes if outcome in self._unwanted and outcome.withdraw()]
        for outcome in withdrawn:
            del self._unwanted[outcome]
        return withdrawn

    def _cancel_all(self) -> None:
        while True:
            self._lock.wait_for(self._can_cancel)
            with self._lock:
                if not self._can_cancel():
                    continue
                if not self._unwanted:
                    self._canceller.end()
                    self._lock.notify_all()
                    return
                sent = [outcome for outcome in self._unwanted if outcome.operation is None][:CANCEL_OPERATIONS]
                for outcome in sent:
                    del self._unwanted[outcome]
            if pending := {outcome.id: outcome for outcome in sent if outcome.id and not outcome.done()}:
                request = pb.CancelOperationsRequest(run_id=self._run_id, operation_ids=pending)
                try:
                    self.connection.call(self.connection.stub.CancelOperations, request)
                    self._poll(pending, 0)  # The collector may be asking only about earlier ones.
                except TinsmithError as error:
                    logger.warning("calls on run %s may not have been cancelled: %s", self._run_id, error)

    def _can_cancel(self) -> bool:
        """False while an operation to cancel is in flight, so that a batch's chunks are cancelled in one call.

        Each such call makes the worker restore the run.
        """
        if any(outcome.in_flight for outcome in self._unwanted):
            return False
        return not self._unwanted or any(outcome.operation is None for outcome in self._unwanted)

    def _collect_all(self) -> None:
        last_result = time.monotonic()
        while True:
            self._lock.wait_for(lambda: self._awaited or not self._sender.running)
            with self._lock:
                # Operations end in order, so only the oldest are worth asking about.
                oldest = dict(itertools.islice(self._awaited.items(), BUNDLE_OPERATIONS))
                if not oldest and self._sender.running:
                    continue
                if not oldest:
                    self._collector.end()
                    return
            try:
                self._poll(oldest, poll_seconds(time.monotonic() - last_result))
            except TinsmithError as error:
                self._give_up(oldest.values(), error)
            with self._lock:
                for id_, outcome in oldest.items():
                    if outcome.done():
                        del self._awaited[id_]
                        last_result = time.monotonic()

    def _poll(self, outcomes: dict[str, Outcome], seconds: float) -> None:
        def attempt() -> pb.WaitOperationsResponse:
            # The service reports only the changes during a poll, and much may have changed during an outage.
            timeout = 0 if retry.in_doubt else seconds
            request = pb.WaitOperationsRequest(run_id=self._run_id, operation_ids=outcomes, timeout_seconds=timeout)
            return self.connection.call_once(self.connection.stub.WaitOperations, request, CALL_SECONDS)

        retry = Retry(self.connection)
        for status in self.connection.retrying(attempt, retry).statuses:
            self._update(outcomes[status.id], status)

    def _update(self, outcome: Outcome, status: ops.OperationStatus) -> None:
        with self._lock:
            self._position = max(self._position, status.position)
        if status.HasField("result"):
            outcome.keep(status.result)
        elif status.HasField("error"):
            outcome.fail(from_proto(status.error, status.id))
        else:
            outcome.waiting_for = self.connection.explain(status.waiting_for)
