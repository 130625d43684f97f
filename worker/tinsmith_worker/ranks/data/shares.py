"""Divides a batch into shares of about equal cost. No tensor code.

The shares depend only on the batch and the settings, so a replay adds the same numbers in the same order.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...engine import TrainJob
from ...engine.attention.tree import common_prefix, cut, depth_first
from ...engine.config import Budgets
from ...engine.losses.compute import complete_inputs
from ...engine.training.recorded_experts import tree_keys

LEAST_SHARE = 8
"""A share has at least one part in this many of a pass. A smaller one would not repay sending its gradient."""


class _Group(NamedTuple):
    """Datums that stay together. Groups are in the depth-first order of the batch's prefix tree."""

    indices: list[int]
    cost: float
    """If it is computed alone."""
    saved: float
    """How much of that it has in common with the group before."""


def divide(job: TrainJob, count: int, budgets: Budgets) -> list[list[int]]:
    """The indices of the datums in each share, of which there are at most `count`."""
    groups = _groups(job, count, budgets)
    total = _cost(groups, range(len(groups)))
    count = max(1, min(count, len(groups), int(total * LEAST_SHARE // budgets.pass_tokens)))
    # Neighbours keep their common prefixes. The other way balances better, where groups are few and unequal.
    ways = _neighbours(groups, count, total), _largest_first(groups, count)
    best = min(ways, key=lambda shares: max(_cost(groups, share) for share in shares))
    return [sorted(index for place in share for index in groups[place].indices) for share in best if share]


def _groups(job: TrainJob, count: int, budgets: Budgets) -> list[_Group]:
    """Datums with the same prompt form a group, and so does a preference pair.

    A group that is more than one rank's due is divided, but only where one rank would compute its prompt again too.
    """
    keys, unit = [tree_keys(datum) for datum in job.datums], job.unit

    def cost(length: int) -> float:
        return length * budgets.row_weight(length / 2)

    def tree_cost(indices: Sequence[int]) -> float:
        own = [keys[index] for index in indices]
        return sum(cost(len(own[place])) - cost(shared) for place, shared in depth_first(own))

    members: list[list[int]] = []
    for place, shared in depth_first(keys[::unit]):
        if not 1 < _prompt_length(job, place * unit) <= shared:
            members.append([])
        members[-1] += range(place * unit, (place + 1) * unit)
    due, groups = tree_cost(range(len(keys))) / count, list[_Group]()
    for indices in members:
        parts = [indices]
        if tree_cost(indices) > due:
            cuts = cut([keys[index] for index in indices], budgets.pass_tokens, unit)
            parts = [[indices[place] for place in places] for places, _ in cuts]
        for part in parts:
            shared = common_prefix(keys[groups[-1].indices[-unit]], keys[part[0]]) if groups else 0
            groups.append(_Group(part, tree_cost(part), cost(shared)))
    return groups


def _prompt_length(job: TrainJob, index: int) -> int:
    """The tokens up to the first one whose target counts in the loss. All of them, if none does."""
    datum = job.datums[index]
    rows = datum.inputs.get("target_tokens", datum.tokens).size
    counted = complete_inputs(job.loss_spec, job.config, datum.inputs, rows)["counted"]
    return 1 + int(counted.argmax()) * len(datum.tokens) // rows if counted.any() else len(datum.tokens)


def _cost(groups: Sequence[_Group], places: Sequence[int]) -> float:
    """Of these groups together. Two groups have in common the least that any neighbours between them have."""
    total, before = 0.0, None
    for place in sorted(places):
        total += groups[place].cost
        if before is not None:
            total -= min(group.saved for group in groups[before + 1 : place + 1])
        before = place
    return total


def _neighbours(groups: Sequence[_Group], count: int, total: float) -> list[list[int]]:
    """Consecutive groups, under the lowest limit on a share's cost that makes no more than `count` shares."""

    def fill(limit: int) -> list[list[int]]:
        shares, load = list[list[int]](), np.inf
        for place, group in enumerate(groups):
            if (load := load + group.cost - group.saved) > limit:
                shares.append([])
                load = group.cost
            shares[-1].append(place)
        return shares

    return fill(bisect_left(range(int(total) + 2), True, key=lambda limit: len(fill(limit)) <= count))


def _largest_first(groups: Sequence[_Group], count: int) -> list[list[int]]:
    shares, loads = [list[int]() for _ in range(count)], [0.0] * count
    for place in sorted(range(len(groups)), key=lambda place: -groups[place].cost):
        lightest = loads.index(min(loads))
        shares[lightest].append(place)
        loads[lightest] += groups[place].cost
    return shares
