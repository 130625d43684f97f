"""From episodes to scores with 95% intervals. The unit is the task, since its samples are not independent."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np

from ...envs.trajectory import Trajectory, flatten

Groups = Sequence[Sequence[Trajectory]]
RESAMPLES = 4000


@dataclass(frozen=True)
class Score:
    mean: float
    low: float
    high: float
    tasks: int


@dataclass(frozen=True)
class Difference(Score):
    p_value: float
    """From a two-sided paired permutation test, which swaps the two policies' results on each task at random."""


@dataclass(frozen=True)
class Summary:
    scores: dict[str, Score]
    """`pass@K`, `reward`, `rubric/NAME`, the reward of each `role/NAME`, and the pass@1 of each `kind/NAME`."""
    parse_rate: float | None
    """The share of turns whose action the environment accepted. An agent reads its replies itself, and has none."""
    tokens_per_episode: float
    different_openings: int
    """Distinct first observations.

    If far fewer than the tasks, the environment may ignore the seed, and the intervals are too narrow.
    """
    endings: dict[str, int]
    errors: dict[str, int]
    log: str = ""
    """What an agent wrote to its standard error in the first episode that went wrong."""


def summarise(groups: Groups) -> Summary:
    episodes = flatten(groups)
    return Summary(
        {name: interval(list(own.values()), name == "reward") for name, own in by_task(groups).items()},
        parse_rate(episodes),
        fmean(episode.used_tokens for episode in episodes),
        len({episode.opening for episode in episodes}),
        dict(Counter(episode.ending for episode in episodes)),
        dict(Counter(episode.error for episode in episodes if episode.error).most_common(5)),
        next((episode.log for episode in episodes if episode.log), ""),
    )


def compare(ours: Groups, theirs: Groups) -> dict[str, Difference]:
    """The paired difference, `ours` minus `theirs`, over tasks."""
    other, differences = by_task(theirs), {}
    for name, own in by_task(ours).items():
        if gaps := [value - other[name][task] for task, value in own.items() if task in other.get(name, ())]:
            score = interval(gaps, unbounded=True)
            differences[name] = Difference(score.mean, score.low, score.high, score.tasks, _p_value(np.array(gaps)))
    return differences


def by_task(groups: Groups) -> dict[str, dict[int, float]]:
    """Each metric's value for each task.

    An episode that timed out or crashed counts as a failure. A criterion that never scored an episode gives it 0.
    """
    samples, episodes = len(groups[0]), flatten(groups)
    values = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        values[f"pass@{k}"] = {task: pass_at(k, samples, sum(e.success for e in g)) for task, g in enumerate(groups)}
    values["reward"] = {task: fmean(episode.reward for episode in group) for task, group in enumerate(groups)}
    for name in dict.fromkeys(name for episode in episodes for name in episode.scores):
        values[f"rubric/{name}"] = {task: fmean(e.scores.get(name, 0) for e in g) for task, g in enumerate(groups)}
    for role in roles(episodes):
        values[f"role/{role}"] = {task: fmean(e.sides[role].reward for e in g) for task, g in enumerate(groups)}
    for kind in sorted({episode.kind for episode in episodes} - {""}):
        own = [task for task, group in enumerate(groups) if any(episode.kind == kind for episode in group)]
        values[f"kind/{kind}"] = {task: values["pass@1"][task] for task in own}
    return values


def roles(episodes: Sequence[Trajectory]) -> list[str]:
    """The roles that are trained or evaluated, if there are several."""
    scored = [role for role, side in episodes[0].sides.items() if not side.frozen]
    return scored if len(scored) > 1 else []


def parse_rate(episodes: Sequence[Trajectory]) -> float | None:
    if episodes[0].role:
        return None
    return fmean([turn.action is not None for episode in episodes for turn in episode.turns] or [0])


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, include a success."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def interval(values: Sequence[float], unbounded: bool = False) -> Score:
    """The mean with a 95% interval, by the percentile bootstrap.

    Binary values use Wilson's interval, since the bootstrap's has zero width at 0% and 100%.
    """
    count, mean = len(values), fmean(values)
    if not unbounded and set(values) <= {0, 1}:
        slack = NormalDist().inv_cdf(0.975) ** 2 / count
        middle, reach = mean + slack / 2, math.sqrt(slack * mean * (1 - mean) + slack**2 / 4)
        return Score(mean, max((middle - reach) / (1 + slack), 0), min((middle + reach) / (1 + slack), 1), count)
    chance, array = np.random.default_rng(0), np.array(values)
    low, high = np.quantile([chance.choice(array, count).mean() for _ in range(RESAMPLES)], [0.025, 0.975])
    return Score(mean, float(low), float(high), count)


def _p_value(gaps: np.ndarray) -> float:
    chance, seen = np.random.default_rng(0), abs(gaps.sum()) - 1e-9
    as_large = sum(abs(gaps @ chance.choice([-1, 1], len(gaps))) >= seen for _ in range(RESAMPLES))
    return float(as_large + 1) / (RESAMPLES + 1)
