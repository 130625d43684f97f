"""Which rows of a pass use which adapter, and the reference way to apply adapters: a loop over them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from ..layers.frozen import Weight
from .adapter import Adapter


@dataclass(frozen=True)
class Route:
    """Rows `start:end` of a pass use `adapter`, and add their gradient into `gradient`."""

    start: int
    end: int
    adapter: Adapter | None
    gradient: Adapter | None = None
    experts: Tensor | None = None
    """`[rows, layers, k]`: the experts that the rows must use, with -1 where the model chooses."""

    def rows(self, first: int, end: int) -> "Route":
        """The route of a pass that has only these of its rows, which are counted from `start`."""
        experts = None if self.experts is None else self.experts[first:end]
        return Route(0, end - first, self.adapter, self.gradient, experts)


def merge_routes(spans: Sequence[tuple[int, Adapter | None]]) -> list[Route]:
    """Routes for consecutive `(row count, adapter)` spans, with equal neighbours joined."""
    routes, end = [], 0
    for adapter, own in groupby(spans, itemgetter(1)):
        start, end = end, end + sum(map(itemgetter(0), own))
        routes.append(Route(start, end, adapter))
    return routes


class Update(Protocol):
    """What the adapters of a pass add to one linear layer."""

    def forward(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        """Add `scale * x A' B'` to each adapter's rows of `y`. Returns what `backward` needs."""

    def backward(self, x: Tensor, saved: Sequence[Tensor], dy: Tensor, dx: Tensor | None) -> None:
        """Add to `dx` and to the routes' gradients."""


class FusedUpdate(ABC):
    """An `Update` that can also run inside the base weight's own product."""

    @abstractmethod
    def forward_with(self, weight: Weight, x: Tensor, keep: bool) -> tuple[Tensor, Sequence[Tensor]]:
        """The layer's whole result and, with `keep`, what `backward` needs. `x` may have any leading axes."""


class Updates(Protocol):
    """The routes of one pass, prepared for its layers. A single route covers all rows, however many a layer gets."""

    routes: Sequence[Route]

    def at(self, site: str, row_count: int) -> Update | None:
        """None where no adapter of the pass has this site."""


class Term(NamedTuple):
    """One adapter's share of one matrix product."""

    rows: slice
    scale: float
    a: Tensor
    b: Tensor
    gradient: tuple[Tensor, Tensor] | None


def require_row_count(routes: Sequence[Route], site: str, row_count: int) -> None:
    if len(routes) > 1 and row_count != routes[-1].end:
        raise RuntimeError(f"{site} got {row_count} rows in a pass of {routes[-1].end} tokens")


def terms_at(routes: Sequence[Route], site: str, row_count: int) -> list[Term]:
    require_row_count(routes, site, row_count)
    return [
        Term(
            slice(None) if len(routes) == 1 else slice(route.start, route.end),
            route.adapter.layout.spec.scale,
            *route.adapter.matrices[site],
            route.gradient.matrices[site] if route.gradient else None,
        )
        for route in routes
        if route.adapter and site in route.adapter.matrices
    ]


@dataclass(frozen=True)
class LoopedUpdate:
    terms: Sequence[Term]

    def forward(self, x: Tensor, y: Tensor) -> list[Tensor]:
        lows = [F.linear(x[term.rows].float(), term.a) for term in self.terms]
        for term, low in zip(self.terms, lows, strict=True):
            _add_product(y[term.rows], low, term.b.T, term.scale)
        return lows

    def backward(self, x: Tensor, saved: Sequence[Tensor], dy: Tensor, dx: Tensor | None) -> None:
        for term, low in zip(self.terms, saved, strict=True):
            dy_rows = dy[term.rows].float()
            dlow = dy_rows @ term.b
            if term.gradient:
                da, db = term.gradient
                da.addmm_(dlow.T, x[term.rows].float(), alpha=term.scale)
                db.addmm_(dy_rows.T, low, alpha=term.scale)
            if dx is not None:
                _add_product(dx[term.rows], dlow, term.a, term.scale)


@dataclass
class LoopedUpdates:
    routes: Sequence[Route]

    def at(self, site: str, row_count: int) -> Update | None:
        terms = terms_at(self.routes, site, row_count)
        return LoopedUpdate(terms) if terms else None


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)


class Router:
    """Tells one model's LoRA layers the routes of the pass in progress."""

    def __init__(self) -> None:
        self.prepare: Callable[[Sequence[Route]], Updates] = LoopedUpdates
        self.updates: Updates = LoopedUpdates(())

    @contextmanager
    def use(self, routes: Sequence[Route] | Updates) -> Iterator[None]:
        outer, self.updates = self.updates, self.prepare(routes) if isinstance(routes, Sequence) else routes
        try:
            yield
        finally:
            self.updates = outer
