"""Chooses the replica for each sampling job. No tensor code."""

import zlib
from collections.abc import Hashable
from concurrent.futures import Future

import numpy as np

from ...engine import SampleJob, SampleResult

REMEMBERED_PREFIXES = 1 << 14
SHORTEST_PREFIX = 4


class SampleRouter:
    """A job goes where it would end first: the tokens that are waiting there, plus the prompt's that are not cached."""

    def __init__(self, replicas: int) -> None:
        self._loads: list[dict[Future[SampleResult], int]] = [{} for _ in range(replicas)]
        self._prefixes: list[dict[Hashable, None]] = [{} for _ in range(replicas)]
        """What each replica has probably cached, with the most recent last."""

    def choose(self, job: SampleJob) -> int:
        self.drop_finished()
        marks = _marks(job)
        new = [len(job.prompt) - max((n for n, mark in marks if mark in known), default=0) for known in self._prefixes]
        replica = min(range(len(new)), key=lambda each: sum(self._loads[each].values()) + new[each])
        self._loads[replica][job.future] = new[replica] + job.count * job.options.max_tokens
        known = self._prefixes[replica]
        for _, mark in marks:
            known[mark] = known.pop(mark, None)
        while len(known) > REMEMBERED_PREFIXES:
            del known[next(iter(known))]
        return replica

    def drop_finished(self) -> None:
        self._loads = [{future: size for future, size in load.items() if not future.done()} for load in self._loads]


def _marks(job: SampleJob) -> list[tuple[int, Hashable]]:
    """The whole prompt and its prefixes of doubling lengths, each with its length and a key."""
    prompt = np.ascontiguousarray(job.prompt, np.int64)
    lengths = [SHORTEST_PREFIX << bit for bit in range((len(prompt) // SHORTEST_PREFIX).bit_length())]
    owner = job.tenant, job.weights.version
    return [(length, (owner, length, zlib.crc32(prompt[:length].data))) for length in (*lengths, len(prompt))]
