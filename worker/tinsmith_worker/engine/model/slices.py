"""Sends a long forest through the model in slices, which are ranges of its nodes.

Slices go forward in order, and leave only what later ones read: keys, values and recurrent states. Then they go
backward from the last to the first, and each that has kept no graph is first computed again.
"""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from ..attention.kept_keys import AttentionToKept, KeptKeys, Outputs
from ..attention.tree import Forest
from ..lora.routes import Route
from ..recurrent.carry import slice_segments
from .adapted import AdaptedModel
from .backends import Backend, PackedBackend


@dataclass(frozen=True)
class SlicePlan:
    """Only `bounds` affects any result. The rest trades memory for time."""

    bounds: list[int]
    """Slice `i` is the nodes `bounds[i]:bounds[i + 1]`."""
    graphs_from: int
    """The first slice that keeps its graph, and so goes forward only once."""
    outputs_from: int
    """The first slice that keeps the outputs of its attention."""
    recompute: float
    """The share of layers that a slice's graph leaves to be computed again."""
    held_bytes: int
    """An estimate of what stays in memory between slices."""

    def nodes(self, index: int) -> slice:
        return slice(self.bounds[index], self.bounds[index + 1])


class Slices(Protocol):
    def forward(self, index: int, /) -> Tensor:
        """The features of all nodes, which are filled in up to this slice's end. It is the same tensor each time."""

    def backward(self, index: int, dfeatures_RD: Tensor, /) -> None:
        """Takes the gradient of this slice's features. After slice 0, the route has the whole gradient."""


@runtime_checkable
class SpreadBackend(Protocol):
    """A backend on several ranks, each of which has slices of its own."""

    def slices(self, forest: Forest, route: Route, plan: SlicePlan) -> Slices: ...


def open_slices(model: AdaptedModel, backend: Backend, forest: Forest, route: Route, plan: SlicePlan) -> Slices:
    """The backend must be on the fast path. Without a gradient in `route`, the slices only go forward."""
    if isinstance(backend, SpreadBackend):
        return backend.slices(forest, route, plan)
    assert isinstance(backend, PackedBackend)
    return LocalSlices(model, backend, forest, route, plan)


class LocalSlices:
    def __init__(
        self, model: AdaptedModel, backend: PackedBackend, forest: Forest, route: Route, plan: SlicePlan
    ) -> None:
        self._model, self._backend, self._forest, self._route, self._plan = model, backend, forest, route, plan
        self._keys = KeptKeys(len(forest.tokens), route.gradient is not None)
        self._segments = slice_segments(forest, plan.bounds) if backend.recurrent else []
        self._outputs: dict[int, Outputs] = {index: {} for index in range(plan.outputs_from, plan.graphs_from)}
        self._graphs: dict[int, Tensor] = {}
        self._features_TD: Tensor | None = None

    def forward(self, index: int) -> Tensor:
        with torch.set_grad_enabled(keeps := index >= self._plan.graphs_from):
            features_RD = self._run(index)
        if keeps:
            self._graphs[index] = features_RD
        if self._features_TD is None:
            self._features_TD = features_RD.new_empty(len(self._forest.tokens), features_RD.shape[1])
        self._features_TD[self._plan.nodes(index)] = features_RD.detach()
        return self._features_TD

    @torch.enable_grad()
    def backward(self, index: int, dfeatures_RD: Tensor) -> None:
        features_RD = self._graphs.pop(index) if index in self._graphs else self._run(index)
        if features_RD.requires_grad:  # False when only the unembedding is trained.
            features_RD.backward(dfeatures_RD)
        self._outputs.pop(index, None)
        del self._segments[index:]  # With the states that this slice handed on.

    def _run(self, index: int) -> Tensor:
        model, backend, forest, nodes = self._model, self._backend, self._forest, self._plan.nodes(index)
        kernel = model.operators.slice_attention(forest, nodes.start, nodes.stop)
        attention = AttentionToKept(self._keys, kernel, nodes, self._outputs.get(index))
        recurrence = backend.recurrence(*self._segments[index], model.device) if self._segments else None
        model.recompute = self._plan.recompute
        routes = [self._route.rows(nodes.start, nodes.stop)]
        return backend.run(forest.tokens[nodes], forest.positions[nodes], routes, attention, recurrence)
