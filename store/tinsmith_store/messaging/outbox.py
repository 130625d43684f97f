"""Sends messages from a thread, so that no caller waits for Redis."""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from . import messages
from .frames import encode

logger = logging.getLogger(__name__)

BATCH_BYTES = 1 << 20
BACKLOG = 8
RETRY_SECONDS = 0.25
PATIENCE_SECONDS = 5
"""A message that cannot be sent within this time is dropped, which bounds memory in an outage.

Workers' sweeps and `KeepSamples` reminders make up for the loss.
"""

Batch = dict[str, bytes]
"""The frames for each address."""


class Outbox:
    """Queued messages share a round trip, up to about `BATCH_BYTES`. Those for the same address stay in order."""

    def __init__(self, deliver: Callable[[Batch], None]) -> None:
        self._deliver = deliver
        self._waiting: queue.Queue[tuple[float, str, messages.Message]] = queue.Queue()
        self._failing = False
        threading.Thread(target=self._run, name="outbox", daemon=True).start()

    def send(self, address: str, message: messages.Message) -> None:
        self._waiting.put((time.monotonic() + PATIENCE_SECONDS, address, message))

    def flush(self) -> None:
        self._waiting.join()

    async def drain(self) -> None:
        """Wait until the queue is short. Call it between large messages, so that they are not all queued at once."""
        while self._waiting.qsize() > BACKLOG:
            await asyncio.sleep(RETRY_SECONDS / 50)
        await asyncio.sleep(0)

    def _run(self) -> None:
        while True:
            self._send_all([self._waiting.get(), *(self._waiting.get() for _ in range(self._waiting.qsize()))])

    def _send_all(self, taken: list[tuple[float, str, messages.Message]]) -> None:
        for batch in _batches((address, message) for _, address, message in taken):
            self._try_until(taken[-1][0], batch)
        for _ in taken:
            self._waiting.task_done()

    def _try_until(self, deadline: float, batch: Batch) -> None:
        while not self._failing or time.monotonic() < deadline:
            try:
                self._deliver(batch)
            except Exception as error:  # No error may end this thread.
                if not self._failing:
                    logger.warning("cannot send through Redis, so work will be found more slowly: %s", error)
                self._failing = True
                time.sleep(RETRY_SECONDS)
            else:
                self._failing = False
                return


def _batches(addressed: Iterable[tuple[str, messages.Message]]) -> Iterator[Batch]:
    frames: dict[str, list[bytes]] = defaultdict(list)
    size = 0
    for address, message in addressed:
        if size >= BATCH_BYTES:
            yield _joined(frames)
            frames, size = defaultdict(list), 0
        frames[address].append(encode(message))
        size += len(frames[address][-1])
    yield _joined(frames)


def _joined(frames: dict[str, list[bytes]]) -> Batch:
    return {address: b"".join(own) for address, own in frames.items()}
