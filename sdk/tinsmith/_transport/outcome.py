"""One operation on its way to a run's journal."""

from collections.abc import Callable

from ..errors import RequestCancelledError
from ..futures import Promise
from ..v1 import operations_pb2 as ops


class Outcome(Promise[ops.OperationResult]):
    """An operation's future, and how far the operation has come. Its writer's lock guards the fields."""

    def __init__(self, operation: ops.Operation, waiting_for: Callable[[], str]) -> None:
        super().__init__(waiting_for)
        self.operation: ops.Operation | None = operation
        """What is still to be sent, if anything."""
        self.size = operation.ByteSize()
        self.touches_gradient = (
            operation.WhichOneof("kind") not in ("save_checkpoint", "freeze_weights")
            and not operation.forward_backward.forward_only
        )
        self.sequence = 0
        """Given when it is first sent, and kept, so that the service knows a repeat."""
        self.in_flight = False
        self.in_doubt = False
        """Whether it was in a bundle that went unanswered, and which may yet arrive."""
        self.id: str | None = None
        """Set once the service is known to have it."""

    def withdraw(self) -> bool:
        """Make sure that the service never gets the operation. Returns False if it is too late for that."""
        if self.operation is None or self.in_flight or self.in_doubt:
            return False
        # The step that counts on a batch must still learn that the batch is missing.
        is_batch = self.touches_gradient and self.operation.WhichOneof("kind") not in ("optim_step", "zero_grad")
        self.operation, self.size = abandonment(cancellation()) if is_batch else None, 0
        return True


def cancellation() -> RequestCancelledError:
    return RequestCancelledError("the call was cancelled")


def abandonment(reason: BaseException) -> ops.Operation:
    text = f"{type(reason).__name__}: {reason}"[:1000].encode(errors="replace").decode()
    return ops.Operation(abandon_batch=ops.AbandonBatch(reason=text))
