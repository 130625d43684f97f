"""Moves a GPU's memory between the KV cache and everything else.

A resize loses cached prefixes and CUDA graphs. So each side's claim outlasts its work by `HOLD_SECONDS`, and a loop
that alternates sampling and training settles on one size.
"""

import logging
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

import torch

from ..config import LEAST_KV_TOKENS, CacheShape, EngineConfig
from ..device_memory import DeviceMemory, headroom
from ..errors import EngineError, settle
from ..out_of_memory import is_out_of_memory, require_device
from ..sampling.jobs import SampleJob
from ..sampling.sampler import Sampler
from .allotment import Allotment

logger = logging.getLogger(__name__)

T = TypeVar("T")

HOLD_SECONDS = 900
SLACK = 7 / 8
"""A resize stops this far short of its limit, so that a slightly larger need does not force another."""
LEAST_GROWTH = 5 / 4
MOST_MISJUDGED = 200
"""In percent. A larger error more likely came from another process than from the estimate."""
LOOK_PASSES = 64
"""Measuring costs too much for every decode step, so without news it is done once in this many."""


@dataclass(frozen=True)
class Need:
    """The memory that a training pass or an optimizer step works in."""

    least: int
    activations: int = 0
    """What it would keep beyond that, if it recomputed nothing."""
    last_resort: bool = False
    """It cannot be made smaller, so before it fails it may borrow the whole cache."""


class Peak:
    """The largest value of the last `HOLD_SECONDS`, or zero."""

    def __init__(self) -> None:
        self._falling: deque[tuple[int, float]] = deque()

    def note(self, value: int) -> None:
        while self._falling and self._falling[-1][0] <= value:
            self._falling.pop()
        self._falling.append((value, monotonic()))

    @property
    def value(self) -> int:
        while self._falling and monotonic() - self._falling[0][1] > HOLD_SECONDS:
            self._falling.popleft()
        return self._falling[0][0] if self._falling else 0


class MemoryPool:
    """Without `memory`, as on a CPU, all sizes stay as they were allotted."""

    def __init__(
        self,
        memory: DeviceMemory | None,
        device: torch.device,
        sampler: Sampler,
        allotment: Allotment,
        cache: CacheShape,
        config: EngineConfig,
    ) -> None:
        self._memory, self._device, self._sampler, self._cache = memory, device, sampler, cache
        self._allotment, self._budgets = allotment, allotment.sampling
        self._fixed_activations = memory is None or config.activation_bytes is not None
        self._fixed_cache = allotment.least_kv_tokens == allotment.most_kv_tokens
        self._total = memory.total if memory else 0
        self._wanted = Peak()
        """The KV tokens that samples have asked for."""
        self._claimed = Peak()
        """The bytes of the device that the cache had to leave to everything else."""
        self._misjudged = Peak()
        """By how many percent a need was too low."""
        self._jobs: weakref.WeakSet[SampleJob] = weakref.WeakSet()
        self._next_look = 0

    def expect(self, job: SampleJob) -> None:
        self._jobs.add(job)
        self._next_look = 0

    def prepare_sampling(self) -> None:
        """Call this before each sampling pass."""
        if self._fixed_cache:
            return
        least = self._allotment.least_kv_tokens
        # The sampler lowers its rows of logits when, and only when, it has run out of memory.
        if self._sampler.scheduler.budgets.logit_rows < self._budgets.logit_rows and self._tokens > least:
            self._claim(self._cache_bytes)
            self._resize(max(least, self._fitting(self._cache_bytes)))
        self._next_look -= 1
        if self._next_look > 0:
            return
        wanted, room = self._note_samples(), self._room() - self._allotment.sampling_bytes
        # Graphs take of the headroom as they are captured, which is what it is for.
        crowded = self._cache_bytes > room + headroom(self._total) // 2
        if crowded:
            self._claim(room)
        due = max(least, min(self._demand(), self._fitting(min(room, self._total - self._claimed.value))))
        if self._tokens < least:
            self._restore(due)
        elif crowded:
            self._shrink(max(least, self._fitting(room)))
        elif wanted > self._tokens and due >= LEAST_GROWTH * self._tokens:
            self._resize(due)
        self._next_look = LOOK_PASSES
        if self._tokens < least:
            self._fail_what_cannot_fit()

    def run(self, work: Callable[[int], T], need: Need) -> T:
        """Make room, and call `work` with the bytes of activations that it may keep.

        If it runs out of memory, it is called again with more room, for as long as there is more to give.
        """
        allowance = min(need.activations, self._allotment.training.activation_bytes)
        if self._memory is None:
            return work(allowance)
        self._note_samples()
        floor = self._allotment.least_kv_tokens if self._wanted.value else LEAST_KV_TOKENS
        wanted = allowance if self._fixed_activations else need.activations
        size = max(1, need.least + need.activations)
        extra = known = size * self._misjudged.value // 100
        while True:
            room = self._room() - need.least - extra
            # Samples can be made to give up the allowance, but no more than half. The rest they must not be using.
            limit = room - (allowance if self._fixed_activations else min(allowance, max(0, room) // 2))
            if self._cache_bytes > room - wanted and self._tokens > min(self._demand(), self._within(limit)):
                self._shrink(max(floor, min(self._demand(), self._fitting(limit)), self._fitting(room - wanted)))
            granted = wanted if self._fixed_activations else min(wanted, max(0, room - self._cache_bytes))
            try:
                result = work(granted)
            except Exception as error:
                spent = (self._fixed_cache or self._tokens <= floor) and (self._fixed_activations or not granted)
                borrows = need.last_resort and not self._fixed_cache and self._tokens > LEAST_KV_TOKENS
                if not is_out_of_memory(error) or (spent and not borrows):
                    raise
            else:
                self._claim(limit)
                if extra > known:
                    self._misjudged.note(min(100 * extra // size, MOST_MISJUDGED))
                return result
            # This is outside the handler, whose traceback holds the failed attempt's memory.
            require_device(self._device)
            if spent:
                self._shrink(floor := LEAST_KV_TOKENS)
            else:
                extra = max(4 * extra, max(room, self._cache_bytes, 16) // 16)

    def place(self, make: Callable[[], T], size_bytes: int) -> T:
        """Make room for tensors that stay. They never get the memory that samples count on.

        Callers retry, so a failure must not resize the cache each time, or running samples would never end.
        """
        if self._memory is None or self._fixed_cache:
            return make()
        least, room = self._allotment.least_kv_tokens, self._room() - self._allotment.sampling_bytes - size_bytes
        left = room + headroom(self._total) + (0 if self._tokens < least else self._allotment.sampling_bytes)
        if left < self._bytes(least):
            raise torch.OutOfMemoryError(f"the device is out of memory for {size_bytes} bytes beside the KV cache")
        while True:
            if self._cache_bytes > room + headroom(self._total) // 2:
                self._shrink(max(least, self._fitting(room)))
            try:
                result = make()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self._tokens <= least:
                    self._claim(self._cache_bytes)
                    raise
            else:
                self._claim(room)
                return result
            require_device(self._device)
            room = self._cache_bytes // 2 - headroom(self._total)

    @property
    def _tokens(self) -> int:
        return self._budgets.kv_cache_tokens

    @property
    def _cache_bytes(self) -> int:
        return self._bytes(self._tokens)

    def _bytes(self, tokens: int) -> int:
        return self._cache.kv_bytes(tokens, self._budgets.pass_tokens, self._budgets.max_sequences)

    def _within(self, room: int) -> int:
        return self._cache.tokens_within(room, self._budgets)

    def _fitting(self, room: int) -> int:
        return self._within(int(SLACK * room))

    def _room(self) -> int:
        """What the cache and the next piece of work can share."""
        assert self._memory is not None
        return self._memory.idle() + self._cache_bytes - headroom(self._total)

    def _claim(self, limit: int) -> None:
        """Keep the cache from growing past this many bytes."""
        self._claimed.note(self._total - limit)

    def _note_samples(self) -> int:
        if wanted := self._sampler.wanted_kv_tokens:
            self._wanted.note(wanted)
        return wanted

    def _demand(self) -> int:
        """What samples have wanted, rounded up to a power of two so that it seldom changes."""
        return 1 << int(LEAST_GROWTH * self._wanted.value).bit_length()

    def _restore(self, tokens: int) -> None:
        """Take back what training borrowed, or as much of it as the runs' states have left."""
        room = self._room() + headroom(self._total)
        tokens = min(tokens, self._within(max(room - self._allotment.sampling_bytes, room // 2)))  # Passes can shrink.
        needed = self._sampler.longest_kv_tokens > self._tokens and tokens > self._tokens
        if needed or tokens >= min(LEAST_GROWTH * self._tokens, self._allotment.least_kv_tokens):
            self._resize(tokens)

    def _fail_what_cannot_fit(self) -> None:
        """Such a sample would wait for ever."""
        for job in [job for job in self._jobs if job.longest > self._tokens]:
            problem = f"its KV cache has room for {self._tokens} tokens now, and this sample can reach {job.longest}"
            settle(job.future, EngineError(f"the worker is out of memory: {problem}"))

    def _shrink(self, tokens: int) -> None:
        if tokens < self._tokens and not self._fixed_cache:
            self._resize(tokens)

    def _resize(self, tokens: int) -> None:
        """Settles for less if the device has less than it seemed to."""
        before, self._next_look = self._tokens, 0
        while True:
            # Return the old cache to the driver first. A new one that was cut from its blocks would pin the rest.
            self._allocate(LEAST_KV_TOKENS)
            require_device(self._device)
            if tokens <= LEAST_KV_TOKENS or self._allocate(tokens):
                break
            self._claim(self._bytes(tokens))
            smaller, least = tokens * 3 // 4, self._allotment.least_kv_tokens
            tokens = max(smaller, least) if tokens > least else smaller
        logger.info("the KV cache went from %d to %d tokens", before, self._tokens)

    def _allocate(self, tokens: int) -> bool:
        self._budgets = self._cache.resized(self._budgets, tokens)
        try:
            self._sampler.resize(self._budgets)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True
