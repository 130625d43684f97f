"""Which micro-batches run in slices, where they are cut, and what the slices keep. No tensor code."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from ..config import Budgets
from ..memory.token_cost import TokenCost
from ..model.slices import SlicePlan

WHOLE_SLICES = 3
"""A micro-batch that would make no more slices than this runs whole. An ordinary group can fill that many passes."""
LEAST_SLICE_SHARE = 8
"""Where memory is short, slices shrink to one part in this many of a pass, and then recompute layers."""


@dataclass(frozen=True)
class Slicing:
    """Where a micro-batch is cut depends on it and on the settings alone, so that a replay gives the same bits."""

    cost: TokenCost
    budgets: Budgets
    activation_token_bytes: int

    @property
    def rows(self) -> int:
        """The most nodes in a slice."""
        most, fitting = self.budgets.pass_tokens, self.budgets.activation_bytes // self.activation_token_bytes
        return max(1, most // LEAST_SLICE_SHARE, min(most, fitting))

    def is_long(self, nodes: int, longest: int) -> bool:
        """Whether a micro-batch of these many nodes, with a sequence of this length, would keep others waiting."""
        position = longest - longest**2 / (2 * nodes)  # About the mean.
        work = nodes * (self.cost.work + position * self.cost.pair_work)
        passes = nodes * self.budgets.row_weight(position) / self.budgets.pass_tokens
        return passes > WHOLE_SLICES and work > WHOLE_SLICES * self.cost.slice_work

    def bounds(self, positions: np.ndarray) -> list[int]:
        """Slices of about equal work, which therefore shrink as the context grows."""
        weights = np.cumsum([self.budgets.row_weight(position) for position in positions.tolist()])
        count = max(2, int(np.ceil(weights[-1] / self.rows)))
        cuts = np.searchsorted(weights, weights[-1] * np.arange(1, count) / count, "right")
        return sorted({0, *cuts.tolist(), len(positions)})

    def least_bytes(self, nodes: int, slices: int, backward: bool) -> int:
        """What has to stay between slices."""
        cost = self.cost
        return nodes * (cost.key_bytes + backward * cost.gradient_bytes) + slices * cost.state_bytes

    def plan(self, positions: np.ndarray, backward: bool, room: int, frugal: bool) -> SlicePlan:
        """Keep more than is needed only as far as all of it fits in `room` bytes."""
        bounds, nodes, token_bytes = self.bounds(positions), len(positions), self.activation_token_bytes
        last = len(bounds) - 2
        held = self.least_bytes(nodes, last + 1, backward)
        if not backward:
            return SlicePlan(bounds, last + 1, last + 1, 0, held)
        if frugal:
            return SlicePlan(bounds, last, last, 1, held)

        def first_within(last_nodes: int) -> int:
            return min(bisect_left(bounds, nodes - last_nodes), last)

        # All of the room would be too high a price for the graphs of a small part.
        graph_nodes = (room - held) // token_bytes
        graphs_from = first_within(graph_nodes) if 2 * graph_nodes >= nodes else last
        held += (nodes - bounds[graphs_from]) * token_bytes * (graphs_from < last)
        # Where the context is short, attention is a small part of computing a slice again.
        worthwhile = int(np.count_nonzero(positions * self.cost.pair_work >= self.cost.work))
        fitting = (room - held - self.rows * token_bytes) // max(1, self.cost.output_bytes)
        outputs_from = min(graphs_from, first_within(min(worthwhile, nodes - bounds[graphs_from] + fitting)))
        held += (bounds[graphs_from] - bounds[outputs_from]) * self.cost.output_bytes
        recompute = max(0, 1 - self.budgets.activation_bytes / (self.rows * token_bytes))
        return SlicePlan(bounds, graphs_from, outputs_from, recompute, held)
