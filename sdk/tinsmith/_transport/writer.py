"""Sends one run's operations in order, and collects their outcomes."""

import atexit
import itertools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ..errors import TinsmithError, from_proto
from ..futures import Promise
from ..v1 import operations_pb2 as ops
from ..v1 import service_pb2 as pb
from .connection import Connection
from .threads import in_background

logger = logging.getLogger("tinsmith")

BUNDLE_BYTES = 8 << 20
BUNDLE_OPERATIONS = 256
POLL_SECONDS = 2
FLUSH_SECONDS = 10

Outcome = Promise[ops.OperationResult]

_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()


@dataclass(frozen=True)
class _Unsent:
    operation: ops.Operation
    outcome: Outcome
    size: int


class Writer:
    """A sender thread has one bundle in flight at a time, which keeps the order. A collector thread long-polls.

    Both run only while there is work. They start together, since no thread can start during the flush at exit.
    """

    def __init__(self, connection: Connection, run_id: str, epoch: int) -> None:
        self.connection, self._run_id, self._epoch = connection, run_id, epoch
        self._sequence = itertools.count(1)
        self._lock = threading.Condition()
        self._queue: deque[_Unsent | Callable[[], None]] = deque()
        self._awaited: dict[str, tuple[Outcome, bool]] = {}
        """By operation id: its outcome, and whether it touches the gradient."""
        self._sending = self._collecting = False
        self._lost: TinsmithError | None = None
        """Why the caller cannot know what the gradient holds, if so. The next bundle tells the service."""
        _writers.add(self)

    def submit(self, operations: Sequence[ops.Operation], next_in_line: bool = False) -> list[Outcome]:
        """Queue operations, with nothing between them."""
        reason = self.connection.explain("earlier calls on this run to be sent")
        entries = [_Unsent(operation, Promise(reason), operation.ByteSize()) for operation in operations]
        self._enqueue(entries, next_in_line)
        return [entry.outcome for entry in entries]

    def submit_deferred(self, operations: Sequence[ops.Operation], then: Callable[[list[Outcome]], None]) -> None:
        """Queue operations, and hold back all later ones while `then` runs.

        `then` may wait for the outcomes and submit more with `next_in_line`.
        """
        with self._lock:
            outcomes = self.submit(operations)
            self._enqueue([lambda: then(outcomes)], next_in_line=False)

    def abandon(self, reason: BaseException, next_in_line: bool = False) -> None:
        """Journal a batch that will never arrive, so that the next step is not a partial one."""
        self.submit([_abandonment(reason)], next_in_line)

    def flush(self) -> None:
        """Wait a while for the service to acknowledge all that is queued."""
        with self._lock:
            if not self._lock.wait_for(lambda: not self._sending, FLUSH_SECONDS):
                logger.warning("some calls on run %s were never acknowledged, and may be lost", self._run_id)

    def _enqueue(self, entries: Sequence[_Unsent | Callable[[], None]], next_in_line: bool) -> None:
        with self._lock:
            if next_in_line:
                self._queue.extendleft(reversed(entries))
            else:
                self._queue.extend(entries)
            if not self._sending:
                self._sending = True
                in_background(self._send_all)
            if not self._collecting:
                self._collecting = True
                in_background(self._collect_all)

    def _send_all(self) -> None:
        while work := self._take():
            if callable(work):
                work()
                continue
            with self._lock:
                lost, self._lost = self._lost, None
            if lost:
                work.insert(0, _Unsent(_abandonment(lost), Promise(), 0))
            try:
                self._send(work)
            except TinsmithError as error:
                self._give_up([(entry.outcome, _touches_gradient(entry)) for entry in work], error)

    def _give_up(self, calls: Collection[tuple[Outcome, bool]], error: TinsmithError) -> None:
        """These calls may or may not have happened. A caller who repeats a batch must not step on both."""
        with self._lock:
            if any(touches_gradient for _, touches_gradient in calls):
                self._lost = error
        for outcome, _ in calls:
            outcome.fail(error)

    def _take(self) -> list[_Unsent] | Callable[[], None] | None:
        with self._lock:
            bundle: list[_Unsent] = []
            size = 0
            while self._queue and len(bundle) < BUNDLE_OPERATIONS:
                head = self._queue[0]
                if bundle and (callable(head) or size + head.size > BUNDLE_BYTES):
                    break
                self._queue.popleft()
                if callable(head):
                    return head
                bundle.append(head)
                size += head.size
            if not bundle:
                self._sending = False
                self._lock.notify_all()
            return bundle or None

    def _send(self, bundle: Sequence[_Unsent]) -> None:
        request = pb.SubmitOperationsRequest(run_id=self._run_id, epoch=self._epoch)
        for entry in bundle:
            entry.operation.sequence = next(self._sequence)
            request.operations.append(entry.operation)
        response = self.connection.call(self.connection.stub.SubmitOperations, request)
        waiting = {
            status.id: (entry.outcome, _touches_gradient(entry))
            for entry, status in zip(bundle, response.statuses, strict=True)
            if not self._update(entry.outcome, status)
        }
        with self._lock:
            self._awaited |= waiting
            self._lock.notify_all()

    def _collect_all(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._awaited or not self._sending)
                # Operations end in order, so only the oldest are worth asking about.
                oldest = dict(itertools.islice(self._awaited.items(), BUNDLE_OPERATIONS))
                if not oldest:
                    self._collecting = False
                    return
            request = pb.WaitOperationsRequest(run_id=self._run_id, operation_ids=oldest, timeout_seconds=POLL_SECONDS)
            try:
                for status in self.connection.call(self.connection.stub.WaitOperations, request).statuses:
                    self._update(oldest[status.id][0], status)
            except TinsmithError as error:
                self._give_up(oldest.values(), error)
            with self._lock:
                for id_, (outcome, _) in oldest.items():
                    if outcome.done():
                        del self._awaited[id_]

    def _update(self, outcome: Outcome, status: ops.OperationStatus) -> bool:
        """Returns whether the operation has ended."""
        if status.HasField("result"):
            outcome.settle(lambda: status.result)
        elif status.HasField("error"):
            outcome.fail(from_proto(status.error, status.id))
        else:
            outcome.waiting_for = self.connection.explain(status.waiting_for)
        return outcome.done()


def _abandonment(reason: BaseException) -> ops.Operation:
    text = f"{type(reason).__name__}: {reason}"[:1000].encode(errors="replace").decode()
    return ops.Operation(abandon_batch=ops.AbandonBatch(reason=text))


def _touches_gradient(entry: _Unsent) -> bool:
    kind = entry.operation.WhichOneof("kind")
    return kind not in ("save_checkpoint", "freeze_weights") and not entry.operation.forward_backward.forward_only


@atexit.register
def flush_writers(connection: Connection | None = None) -> None:
    """So that a script which ends on a call it never waits for does not lose that call."""
    for writer in list(_writers):
        if connection in (None, writer.connection):
            writer.flush()
