"""A frozen linear layer on which each range of rows gets its own adapter."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .adapter import Adapter


@dataclass(frozen=True)
class Route:
    """Rows `start:end` of a pass use `adapter`, and add their gradient into `gradient`."""

    start: int
    end: int
    adapter: Adapter | None
    gradient: Adapter | None = None


def merge_routes(spans: Sequence[tuple[int, Adapter | None]]) -> list[Route]:
    """Routes for consecutive `(row count, adapter)` spans, with equal neighbours joined."""
    routes: list[Route] = []
    end = 0
    for count, adapter in spans:
        start = routes.pop().start if routes and routes[-1].adapter is adapter else end
        end += count
        routes.append(Route(start, end, adapter))
    return routes


class Term(NamedTuple):
    """One adapter's share of one matrix product."""

    rows: slice
    scale: float
    a: Tensor
    b: Tensor
    gradient: tuple[Tensor, Tensor] | None


class Router:
    """Tells one model's LoRA layers the routes of the pass in progress."""

    def __init__(self) -> None:
        self.routes: Sequence[Route] = ()

    @contextmanager
    def use(self, routes: Sequence[Route]) -> Iterator[None]:
        outer, self.routes = self.routes, routes
        try:
            yield
        finally:
            self.routes = outer

    def terms(self, site: str, row_count: int) -> list[Term]:
        whole = len(self.routes) == 1
        if len(self.routes) > 1 and row_count != self.routes[-1].end:
            raise RuntimeError(f"{site} got {row_count} rows in a pass of {self.routes[-1].end} tokens")
        return [
            Term(
                slice(None) if whole else slice(route.start, route.end),
                route.adapter.layout.spec.scale,
                *route.adapter.matrices[site],
                route.gradient.matrices[site] if route.gradient else None,
            )
            for route in self.routes
            if route.adapter and site in route.adapter.matrices
        ]


class FrozenWeight(NamedTuple):
    matrix: Tensor
    """`[outputs, inputs]`."""
    bias: Tensor | None = None
    packed: Tensor | None = None
    """A copy in oneDNN's own layout, which multiplies faster on a CPU, most of all for few rows."""


def lora_linear(x: Tensor, weight: FrozenWeight, terms: Sequence[Term]) -> Tensor:
    """`x W' + bias`, plus `scale * x A' B'` on each term's rows."""
    if not torch.is_grad_enabled():
        return _project(x, weight, terms)[0]
    # The adapters are no inputs of the graph, so the first layer needs a leaf to get a backward call.
    anchor = x.new_empty(0, requires_grad=True) if terms and not x.requires_grad else None
    y: Tensor = _LoraProduct.apply(x, anchor, weight, terms)  # type: ignore[no-untyped-call]
    return y


def _project(x: Tensor, weight: FrozenWeight, terms: Sequence[Term]) -> tuple[Tensor, list[Tensor]]:
    if weight.packed is None:
        y = F.linear(x, weight.matrix, weight.bias)
    else:
        y = torch.ops.mkldnn._linear_pointwise(x, weight.packed, weight.bias, "none", [], "")
    lows = [F.linear(x[term.rows].float(), term.a) for term in terms]
    for term, low in zip(terms, lows, strict=True):
        _add_product(y[term.rows], low, term.b.T, term.scale)
    return y, lows


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)


class _LoraProduct(torch.autograd.Function):
    """Adds adapter gradients straight into each route's flat buffer.

    Autograd would instead build a full-size zero tensor for every slice of every layer.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, weight: FrozenWeight, terms: Sequence[Term]) -> Tensor:
        y, lows = _project(x, weight, terms)
        ctx.weight, ctx.terms = weight, terms
        ctx.save_for_backward(x if terms else None, *lows)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None]:
        x, *lows = ctx.saved_tensors
        dx = dy @ ctx.weight.matrix if ctx.needs_input_grad[0] else None
        for term, low in zip(ctx.terms, lows, strict=True):
            dy_rows = dy[term.rows].float()
            dlow = dy_rows @ term.b
            if term.gradient:
                da, db = term.gradient
                da.addmm_(dlow.T, x[term.rows].float(), alpha=term.scale)
                db.addmm_(dy_rows.T, low, alpha=term.scale)
            if dx is not None:
                _add_product(dx[term.rows], dlow, term.a, term.scale)
        return dx, None, None, None


class LoraLinear(nn.Module):
    """Stands in for an `nn.Linear` of the base model."""

    def __init__(self, site: str, weight: FrozenWeight, router: Router) -> None:
        super().__init__()
        self.site, self.frozen, self.router = site, weight, router
        # Model code reads these for their dtype and shape.
        self.weight, self.bias = weight.matrix.detach(), weight.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = lora_linear(rows, self.frozen, self.router.terms(self.site, len(rows)))
        return y.view(*x.shape[:-1], y.shape[-1])
