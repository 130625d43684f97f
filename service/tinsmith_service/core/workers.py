"""What the core needs from the way it is deployed."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from tinsmith.v1 import sampling_pb2


class Workers(Protocol):
    """The workers of every base model that the operator listed."""

    @property
    def models(self) -> Sequence[str]: ...

    def obstacle(self, model: str) -> str | None:
        """What the model's work waits for, or None if a worker can take it now."""

    def wake(self, model: str, run_id: str) -> None:
        """Say that a run's journal has grown. The message may be lost."""

    def release(self, model: str, run_id: str) -> None:
        """Say that a run was deleted. The message may be lost."""

    async def sample(
        self, model: str, tenant_id: str, has_adapter: bool, request: sampling_pb2.SampleRequest
    ) -> sampling_pb2.SampleOutcome:
        """Wait for a worker, and run the request again if that one dies. Cancel to free the work."""


class Wakeups:
    """Wakes the calls that wait on a run, so that none of them polls or holds a database connection."""

    def __init__(self) -> None:
        self._listeners: dict[str, set[asyncio.Event]] = defaultdict(set)

    def notify(self, run_id: str) -> None:
        for event in self._listeners.get(run_id, ()):
            event.set()

    @contextmanager
    def listen(self, run_id: str) -> Iterator[asyncio.Event]:
        event = asyncio.Event()
        self._listeners[run_id].add(event)
        try:
            yield event
        finally:
            self._listeners[run_id].remove(event)
            if not self._listeners[run_id]:
                del self._listeners[run_id]
