"""Decides which samplers' weights stay in memory. No tensor code."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from tinsmith.protocol.ids import parse_weight_version

T = TypeVar("T")

CREDIT = 3
"""An older version is evicted once its run has opened this many newer samplers without using it."""
IDLE_SECONDS = 300
QUIET_SECONDS = 30
"""A run that has not sampled for this long may be evicted to prefetch the weights of another run."""


@dataclass
class _Entry(Generic[T]):
    weights: T
    run_id: str
    position: int
    used_at: float
    newest: bool
    credit: int = 0
    """How many more of its run's new versions this one survives. Unused for a run's newest version."""


class SamplerCache(Generic[T]):
    """Keeps the newest weight version of up to `room` runs, and up to `room` older versions that are still in use.

    A synchronous RL loop never returns to an older version, so it takes one entry. Evicted weights can be read from
    storage or rebuilt by a replay.
    """

    def __init__(self, room: int, on_drop: Callable[[str], None]) -> None:
        self._room, self._on_drop = room, on_drop
        self._entries: dict[str, _Entry[T]] = {}
        """In order of last use."""
        self._pins: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, version: str, weights: T) -> None:
        run_id, position = parse_weight_version(version)
        self._entries.pop(version, None)
        siblings = [entry for entry in self._entries.values() if entry.run_id == run_id]
        newest = all(entry.position < position for entry in siblings)
        if newest:
            # A loop that reuses older versions, as asynchronous RL does, may also want the one being superseded.
            goes_back = any(entry.credit > 1 for entry in siblings)
            for entry in siblings:
                entry.credit = int(goes_back) if entry.newest else max(entry.credit - 1, 0)
                entry.newest = False
        self._entries[version] = _Entry(weights, run_id, position, time.monotonic(), newest, 0 if newest else CREDIT)
        self.trim()

    def welcomes(self, version: str, new_runs: bool) -> bool:
        """Whether to prefetch this version: it is its run's newest, and would evict no other run's weights in use."""
        run_id, position = parse_weight_version(version)
        if own := [entry.position for entry in self._entries.values() if entry.run_id == run_id]:
            return position > max(own)
        since = time.monotonic() - QUIET_SECONDS
        busy = sum(entry.newest and entry.used_at > since for entry in self._entries.values())
        return new_runs and busy < self._room

    def get(self, version: str) -> T | None:
        if (entry := self._entries.pop(version, None)) is None:
            return None
        self._entries[version] = entry
        entry.used_at, entry.credit = time.monotonic(), 0 if entry.newest else CREDIT
        return entry.weights

    @contextmanager
    def pinned(self, version: str) -> Iterator[None]:
        """Keep a version while a job uses it. If it were dropped, the job would cache prefixes that nothing frees."""
        self._pins[version] += 1
        try:
            yield
        finally:
            self._pins[version] -= 1
            if not self._pins[version]:
                del self._pins[version]
                self.trim()

    def is_pinned(self, version: str) -> bool:
        return version in self._pins

    def release(self, run_id: str) -> None:
        for entry in self._entries.values():
            if entry.run_id == run_id:
                entry.newest, entry.credit = False, 0
        self.trim()

    def evict_idle(self) -> bool:
        """Drop the version that has been idle longest. False if all are in use."""
        if (version := next((each for each in self._entries if each not in self._pins), None)) is None:
            return False
        del self._entries[version]
        self._on_drop(version)
        return True

    def trim(self) -> None:
        kept: Counter[bool] = Counter()
        now = time.monotonic()
        for version, entry in reversed(list(self._entries.items())):
            if version in self._pins:
                entry.used_at = now
            wanted = (entry.newest or entry.credit) and now - entry.used_at < IDLE_SECONDS
            if wanted and kept[entry.newest] < self._room:
                kept[entry.newest] += 1
            elif version not in self._pins:
                del self._entries[version]
                self._on_drop(version)
