"""The grouped products that a mixture of experts is made of, and their reference: a loop over the groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tinsmith.protocol.adapter_files import Site

from .pairs import Groups, Pairs
from .routes import Term, Update, Updates, terms_at
from .stacks import Stack

UNPACKED_VALUES = 1 << 27
"""How much of a packed stack exists in the model's dtype at a time."""


class ExpertProducts:
    """Kernels override `product` and `add_outer` with one call each, however many groups there are."""

    def freeze(self, whole: Tensor) -> Stack:
        return whole

    def product(
        self, y: Tensor, x: Tensor, matrices: Tensor, groups: Groups, scale: float = 1.0, add: bool = False
    ) -> None:
        """`y = scale * x M`, or `y += ...`, where each group of rows has its own `M`. Other rows are left alone."""
        for group, rows in _used(groups):
            own = (x[rows].to(matrices.dtype) @ matrices[group]).mul_(scale)
            (y[rows].add_ if add else y[rows].copy_)(own)

    def add_outer(self, matrices: Tensor, left: Tensor, right: Tensor, groups: Groups, scale: float) -> None:
        """`M += scale * left' right`, over each group's own rows."""
        for group, rows in _used(groups):
            matrices[group].addmm_(left[rows].T.float(), right[rows].float(), alpha=scale)

    def multiply(self, x: Tensor, stack: Stack, pairs: Pairs, backward: bool) -> Tensor:
        """`x W'`, or `x W` if `backward`, where each pair has its own expert's `W`."""
        y = x.new_empty(len(x), stack.shape[2 if backward else 1])
        for matrices, groups in _unpacked(stack, pairs):
            self.product(y, x, matrices if backward else matrices.mT, groups)
            del matrices  # Before the next ones are unpacked.
        return y

    def update(self, site: Site, updates: Updates, pairs: Pairs) -> Update | None:
        """What the adapters of a pass add to one projection."""
        terms = terms_at(updates.routes, site.name, pairs.token_count)
        return _StackedUpdate(self, terms, pairs) if terms else None


def _used(groups: Groups) -> list[tuple[int, slice]]:
    bounds = enumerate(torch.stack(groups, 1).tolist())
    return [(group, slice(start, end)) for group, (start, end) in bounds if start < end]


def _unpacked(stack: Stack, pairs: Pairs) -> Iterator[tuple[Tensor, Groups]]:
    if type(stack) is Tensor:
        yield stack, pairs.groups()
        return
    count, outputs, inputs = stack.shape
    numbers = torch.arange(min(len(pairs), count), device=pairs.experts.device)
    # With few pairs, each unpacks its own expert. To find the distinct ones, the host would wait for the device.
    experts, groups = (pairs.experts, Groups(numbers, numbers + 1)) if len(pairs) < count else (numbers, pairs.groups())
    step = max(1, UNPACKED_VALUES // (outputs * inputs))
    for own, starts, ends in zip(*(whole.split(step) for whole in (experts, *groups)), strict=True):
        yield stack[own], Groups(starts, ends)


@dataclass(frozen=True)
class _StackedUpdate:
    """The terms' rows are tokens, and their matrices are stacked over the experts."""

    products: ExpertProducts
    terms: Sequence[Term]
    pairs: Pairs

    def forward(self, x: Tensor, y: Tensor) -> list[Tensor]:
        lows = self._new_lows(x)
        for tokens, scale, a, b, _ in self.terms:
            low, groups = lows[a.shape[1]], self.pairs.groups(tokens)
            self.products.product(low, x, a.mT, groups)
            self.products.product(y, low, b.mT, groups, scale, add=True)
        return list(lows.values())

    def backward(self, x: Tensor, saved: Sequence[Tensor], dy: Tensor, dx: Tensor | None) -> None:
        lows, dlows = {low.shape[1]: low for low in saved}, self._new_lows(x)
        for tokens, scale, a, b, gradient in self.terms:
            dlow, groups = dlows[a.shape[1]], self.pairs.groups(tokens)
            self.products.product(dlow, dy, b, groups)
            if gradient:
                self.products.add_outer(gradient[0], dlow, x, groups, scale)
                self.products.add_outer(gradient[1], dy, lows[a.shape[1]], groups, scale)
            if dx is not None:
                self.products.product(dx, dlow, a, groups, scale, add=True)

    def _new_lows(self, x: Tensor) -> dict[int, Tensor]:
        """Terms have rows of their own, so those of one rank share a buffer."""
        ranks = dict.fromkeys(term.a.shape[1] for term in self.terms)
        return {rank: x.new_empty(len(x), rank, dtype=torch.float32) for rank in ranks}
