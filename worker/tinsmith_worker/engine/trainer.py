"""Queues training jobs and fills passes with them, tenant by tenant."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .check import CheckedModel
from .config import Budgets
from .errors import settle
from .losses import Totals
from .training import Learner, TrainJob, TrainResult
from .training_pass import Piece, PieceResult, run_pass
from .tree import cut


@dataclass
class _Progress:
    logprobs: dict[int, np.ndarray] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)


class Trainer:
    def __init__(self, checked: CheckedModel, budgets: Budgets) -> None:
        self._checked, self._budgets = checked, budgets
        # Where memory is short, smaller passes are cheaper than recomputed ones.
        fitting = budgets.activation_bytes // checked.activation_token_bytes
        self._pass_tokens = min(budgets.pass_tokens, fitting) if checked.backend.shares else 0
        # Both levels are in order of turn: whoever leads a pass moves to the back.
        self._queues: dict[str, dict[Learner, deque[Piece]]] = {}
        self._progress: dict[TrainJob, _Progress] = {}
        self._leader: Learner | None = None

    @property
    def busy(self) -> bool:
        return bool(self._progress)

    def submit(self, job: TrainJob) -> None:
        sequences = [example.tokens for example in job.examples]
        # The cuts depend on the job alone, so that a replay repeats its arithmetic.
        if self._checked.backend.shares:
            cuts = cut(sequences, self._pass_tokens)
        else:
            cuts = [([index], len(tokens)) for index, tokens in enumerate(sequences)]
        queue = self._queues.setdefault(job.learner.tenant, {}).setdefault(job.learner, deque())
        queue.extend(Piece(job, *piece) for piece in cuts)
        self._progress[job] = _Progress()

    def step(self) -> None:
        self._prune()
        self._end_turn()
        if self._queues:
            self._run(self._next_pass())
            self._prune()

    def _end_turn(self) -> None:
        """Done before a pass and not after one, so that work which came in between goes first."""
        if self._leader and (lanes := self._queues.pop(self._leader.tenant, None)):
            self._queues[self._leader.tenant] = lanes
            if self._leader in lanes:
                lanes[self._leader] = lanes.pop(self._leader)

    def _next_pass(self) -> list[Piece]:
        first, *others = self._lanes()
        pieces = [first.popleft()]
        self._leader = pieces[0].job.learner
        room = self._pass_tokens - pieces[0].tokens
        for queue in [*others, first]:
            while queue and queue[0].tokens <= room and queue[0].job.backward == pieces[0].job.backward:
                pieces.append(queue.popleft())
                room -= pieces[-1].tokens
        return pieces

    def _lanes(self) -> Iterator[deque[Piece]]:
        """Every tenant's first run, then every tenant's second, and so on."""
        tenants = [list(lanes.values()) for lanes in self._queues.values()]
        for depth in range(max(map(len, tenants))):
            yield from (lanes[depth] for lanes in tenants if depth < len(lanes))

    def _run(self, pieces: list[Piece]) -> None:
        try:
            results = run_pass(self._checked, self._budgets, pieces)
        except Exception as error:
            if len(pieces) == 1:
                del self._progress[pieces[0].job]
                settle(pieces[0].job.future, error)
                return
        else:
            for piece in pieces:
                self._record(piece, results[piece])
            return
        # Masks do not stop a NaN, so a shared pass cannot say whose it was. Redo it piece by piece,
        # outside the handler, whose traceback holds the failed pass's memory.
        for piece in pieces:
            if piece.job in self._progress:
                self._run([piece])

    def _record(self, piece: Piece, result: PieceResult) -> None:
        job, progress = piece.job, self._progress[piece.job]
        progress.logprobs.update(zip(piece.indices, result.logprobs, strict=True))
        progress.totals += result.totals
        if len(progress.logprobs) == len(job.examples):
            del self._progress[job]
            logprobs = [progress.logprobs[index] for index in range(len(job.examples))]
            settle(job.future, TrainResult(logprobs, progress.totals.metrics(job.loss)))

    def _prune(self) -> None:
        """Drop the rest of failed and cancelled jobs, and empty queues."""
        self._progress = {job: progress for job, progress in self._progress.items() if not job.future.done()}
        for tenant, lanes in list(self._queues.items()):
            for learner, queue in list(lanes.items()):
                if any(piece.job not in self._progress for piece in queue):
                    lanes[learner] = deque(piece for piece in queue if piece.job in self._progress)
                if not lanes[learner]:
                    del lanes[learner]
            if not lanes:
                del self._queues[tenant]
        if not self._queues:
            self._leader = None
