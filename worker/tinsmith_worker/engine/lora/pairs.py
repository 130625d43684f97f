"""A pair is a token and one of its experts. Sorted by expert, each expert's pairs are one range of rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.recompute import with_recipe


class Groups(NamedTuple):
    """Rows `starts[g] : ends[g]` belong to matrix `g` of a grouped product."""

    starts: Tensor
    ends: Tensor


class Pairs:
    """Everything stays on the device. Rows move only by gathers, in both directions, so no sum needs atomics."""

    def __init__(self, top_k_index: Tensor, expert_count: int) -> None:
        self.token_count, self.top = top_k_index.shape
        self._expert_count = expert_count
        # A stable sort keeps each expert's tokens in pass order, so each adapter's stay together.
        self.experts, self._order = top_k_index.flatten().long().sort(stable=True)
        self.tokens = self._order // self.top
        self.places = torch.empty_like(self._order).scatter_(0, self._order, self._count_to(len(self)))
        """The row of each pair, in the order of `top_k_index`."""
        self._keys = self.tokens.add(self.experts, alpha=self.token_count)
        self._starts: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self.experts)

    def groups(self, tokens: slice = slice(None)) -> Groups:
        """Each expert's rows for a range of tokens."""
        start, end, _ = tokens.indices(self.token_count)
        return Groups(self._start_of(start), self._start_of(end))

    def spread(self, hidden_TD: Tensor) -> Tensor:
        """Each pair's copy of its token's row."""
        copy = partial(Tensor.index_select, dim=0, index=self.tokens)
        return with_recipe(_linear_map(hidden_TD, copy, self._sum), copy, hidden_TD)

    def collect(self, rows_PD: Tensor) -> Tensor:
        """The sum of each token's pairs."""
        return _linear_map(rows_PD, self._sum, partial(Tensor.index_select, dim=0, index=self.tokens))

    def sort(self, values_TK: Tensor) -> Tensor:
        """A column with each pair's value."""
        there, back = (partial(Tensor.index_select, dim=0, index=own) for own in (self._order, self.places))
        return _linear_map(values_TK.reshape(-1, 1), there, back)

    def _sum(self, rows_PD: Tensor) -> Tensor:
        if rows_PD.is_cpu and rows_PD.dtype is torch.float32:  # `sum` would choose its order by the number of tokens.
            return F.embedding_bag(self.places.view(self.token_count, self.top), rows_PD.detach(), mode="sum")
        return rows_PD.index_select(0, self.places).view(self.token_count, self.top, rows_PD.shape[1]).sum(1)

    def _start_of(self, token: int) -> Tensor:
        if token not in self._starts:
            wanted = self._count_to(self._expert_count) * self.token_count + token
            self._starts[token] = torch.searchsorted(self._keys, wanted)
        return self._starts[token]

    def _count_to(self, end: int) -> Tensor:
        return torch.arange(end, device=self.experts.device)


def _linear_map(x: Tensor, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
    if not x.requires_grad:
        return forward(x)
    return cast(Tensor, _LinearMap.apply(x, (forward, adjoint)))  # type: ignore[no-untyped-call]


class _LinearMap(torch.autograd.Function):
    """Autograd's own gradient of a gather is a scatter, which adds in no fixed order on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, maps: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        forward, ctx.adjoint = maps
        return forward(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.adjoint(dy), None
