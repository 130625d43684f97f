"""Each run's progress has a channel of its own, so that an API hears only of the runs that its callers wait for."""

import asyncio
import time
from typing import Any

RUN_PREFIX = "tinsmith.run."
LINGER_SECONDS = 120
"""An API follows a run this long after a call last began to wait for it. That is longer than any call waits."""


def channel_of(run_id: str) -> str:
    return RUN_PREFIX + run_id


class Interests:
    """The runs that an API follows."""

    def __init__(self) -> None:
        self._wanted_at: dict[str, float] = {}
        self._new: list[str] = []
        self._grown = asyncio.Event()

    def add(self, run_id: str) -> None:
        if run_id not in self._wanted_at:
            self._new.append(run_id)
            self._grown.set()
        self._wanted_at[run_id] = time.monotonic()

    async def keep_subscribed(self, subscription: Any) -> None:
        """Runs for as long as the subscription's connection lasts."""
        self._new, prune_at = list(self._wanted_at), time.monotonic() + LINGER_SECONDS
        while True:
            self._grown.clear()
            new, self._new = self._new, []
            if new:
                await subscription.subscribe(*map(channel_of, new))
            if time.monotonic() >= prune_at:
                if old := self._drop_old():
                    await subscription.unsubscribe(*map(channel_of, old))
                prune_at = time.monotonic() + LINGER_SECONDS
            alarm = asyncio.get_running_loop().call_later(prune_at - time.monotonic(), self._grown.set)
            try:
                await self._grown.wait()
            finally:
                alarm.cancel()

    def _drop_old(self) -> list[str]:
        long_ago = time.monotonic() - LINGER_SECONDS
        old = [run_id for run_id, wanted_at in self._wanted_at.items() if wanted_at < long_ago]
        for run_id in old:
            del self._wanted_at[run_id]
        return old
