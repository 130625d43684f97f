"""Bradley-Terry ratings: model i beats model j with the probability sigmoid(strength_i - strength_j)."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

POINTS = 400 / math.log(10)
"""Rating points per unit of strength. As on Elo's scale, 400 points are odds of 10 to 1."""
PRIOR_SD = 2.0
"""Of the normal prior on each strength. It is weak, but without it a model that never lost has no finite rating."""
Z = NormalDist().inv_cdf(0.975)
MAX_STEPS = 100


class Entrant(NamedTuple):
    """A base model, or one save of a checkpoint. A later save under the same path is another model."""

    name: str
    position: int


class Tally(NamedTuple):
    """The votes on all comparisons of two models."""

    a: Entrant
    b: Entrant
    comparisons: int
    points_a: float
    """Each comparison is worth one point, shared out as its votes were. A vote for a tie goes half to each side."""
    votes_a: int
    ties: int
    votes_b: int


class Standing(NamedTuple):
    entrant: Entrant
    rating: float
    """The ratings of a group average 0."""
    low: float | None
    high: float | None
    """The 95% interval. An end is None if no vote limits it, because the model won every vote or lost every one."""
    best_rank: int
    worst_rank: int
    """The places that are left once the clearly better and the clearly worse models have theirs."""
    comparisons: int
    won: int
    tied: int
    lost: int


def rank(tallies: Sequence[Tally]) -> list[list[Standing]]:
    """Groups of models, the largest first, each with its best model first. No comparison links two groups."""
    groups = [_standings(group) for group in _connected([each for each in tallies if each.a != each.b])]
    return sorted(groups, key=lambda group: (-len(group), group[0].entrant))


def _connected(tallies: Sequence[Tally]) -> Iterator[list[Tally]]:
    unvisited: dict[Entrant, list[Tally]] = defaultdict(list)
    for tally in tallies:
        unvisited[tally.a].append(tally)
        unvisited[tally.b].append(tally)
    while unvisited:
        group, reached = [], [next(iter(unvisited))]
        while reached:
            for tally in unvisited.pop(entrant := reached.pop(), []):
                reached.append(tally.b if tally.a == entrant else tally.a)
                if tally.a == entrant:
                    group.append(tally)
        yield group


def _standings(tallies: Sequence[Tally]) -> list[Standing]:
    entrants = sorted({entrant for tally in tallies for entrant in (tally.a, tally.b)})
    index, size = {entrant: at for at, entrant in enumerate(entrants)}, len(entrants)
    a, b = np.array([(index[each.a], index[each.b]) for each in tallies]).T
    played, points_a, votes_a, ties, votes_b = np.array([each[2:] for each in tallies]).T
    points, records = np.zeros((size, size)), np.zeros((size, 4))
    np.add.at(points, (a, b), points_a)
    np.add.at(points, (b, a), played - points_a)
    np.add.at(records, a, np.column_stack([played, votes_a, ties, votes_b]))
    np.add.at(records, b, np.column_stack([played, votes_b, ties, votes_a]))

    strengths, covariance = _fit(points)
    variances = covariance.diagonal()
    # Two ratings can be clearly apart while their intervals overlap, so the gaps get intervals of their own.
    gap_margins = Z * np.sqrt(variances[:, None] + variances - 2 * covariance)
    clearly_beats = strengths[:, None] - strengths > gap_margins
    best_ranks, worst_ranks = 1 + clearly_beats.sum(0), size - clearly_beats.sum(1)

    standings = []
    for at, entrant in enumerate(entrants):
        # Rounded, so that models with equal results are ordered by name and not by rounding errors.
        rating, margin = round(POINTS * float(strengths[at]), 6), POINTS * Z * math.sqrt(variances[at])
        comparisons, won, tied, lost = map(int, records[at])
        low = rating - margin if won or tied else None
        high = rating + margin if lost or tied else None
        ranks = int(best_ranks[at]), int(worst_ranks[at])
        standings.append(Standing(entrant, rating, low, high, *ranks, comparisons, won, tied, lost))
    return sorted(standings, key=lambda standing: -standing.rating)


def _fit(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The most probable strengths, by Newton's method, and their covariance in Laplace's approximation.

    `points[i, j]` is what model i won from model j.
    """
    played, strengths = points + points.T, np.zeros(len(points))
    for _ in range(MAX_STEPS):
        chances = 1 / (1 + np.exp(strengths - strengths[:, None]))
        gradient = (points - played * chances).sum(1) - strengths / PRIOR_SD**2
        information = played * chances * chances.T
        precision = np.diag(information.sum(1) + 1 / PRIOR_SD**2) - information
        step = np.linalg.solve(precision, gradient)
        strengths += step / max(length := np.abs(step).max(), 1)  # A long step could overshoot.
        if length < 1e-7:
            break
    # Votes tell only differences, so the variance of the mean strength is all the prior's, and is taken out.
    return strengths, np.linalg.inv(precision) - PRIOR_SD**2 / len(points)
