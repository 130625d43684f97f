"""Chooses a step's tasks: harder ones as the policy succeeds, and repeats of tasks with mixed outcomes."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ...envs import Task, Trajectory
from .sources import TaskSet

WINDOW = 24
"""A level's success rate is the mean over this many of its latest new tasks."""
POOL = 256


class Curriculum:
    def __init__(
        self,
        tasks: TaskSet,
        levels: Sequence[int | None],
        promote_at: float,
        replay_share: float,
        state: dict[str, Any],
    ) -> None:
        """`state` is JSON, and is kept up to date for a resume."""
        self._tasks, self._levels, self._promote_at, self._replay_share = tasks, levels, promote_at, replay_share
        self._state, self._new = state, 0
        state |= {"stage": 0, "next": 0, "recent": [], "mixed": []} | state

    @property
    def level(self) -> int | None:
        level: int | None = self._levels[self._state["stage"]]
        return level

    def take(self, count: int, chance: np.random.Generator) -> list[Task]:
        """Returns new tasks, then repeated ones.

        Repeats are drawn in proportion to the variance of their success, which is what GRPO learns from.
        """
        state, again = self._state, list[Task]()
        if size := min(int(count * self._replay_share), len(state["mixed"])):
            variances = np.array([rate * (1 - rate) for _, rate in state["mixed"]])
            chosen = chance.choice(len(variances), size, replace=False, p=variances / variances.sum())
            again = [state["mixed"][place][0] for place in chosen]
        self._new, first = count - size, state["next"]
        state["next"] += self._new
        return [self._tasks.at("train", index, self.level) for index in range(first, state["next"])] + again

    def record(self, groups: Sequence[Sequence[Trajectory]]) -> None:
        """Record the episodes of the last `take`.

        Only new tasks count towards a promotion, since repeats are biased.
        """
        state = self._state
        for place, group in enumerate(groups):
            if outcomes := [episode.success for episode in group if not episode.broke]:
                task, rate = group[0].task, fmean(outcomes)
                others = [each for each in state["mixed"] if each[0] != task]
                state["mixed"] = (others + [[task, rate]] * (0 < rate < 1))[-POOL:]
                state["recent"] += [rate] * (place < self._new)
        recent = state["recent"] = state["recent"][-WINDOW:]
        if len(recent) == WINDOW and fmean(recent) >= self._promote_at and state["stage"] + 1 < len(self._levels):
            state["stage"], state["recent"] = state["stage"] + 1, []
