"""The reference `SliceKernel`: tile by tile, so that neither a mask nor scores ever span the context.

Each tile gives the output and the log of the softmax's total over its own keys, from which those over all keys follow.
Given the latter, the gradient is a plain sum over the tiles. Tiles without a mask run in flash attention's kernel.

Axes: Q and K a tile's queries and keys, G the KV heads, R the query heads of each.
"""

from collections.abc import Iterator
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from ..upload import upload
from .hook import MAX_SCORES, LayerRules
from .tiles import Sees, Tile, tiles
from .tree import Forest

aten = torch.ops.aten


class TiledAttention:
    def __init__(self, forest: Forest, start: int, end: int) -> None:
        self._start = start
        self._tiles = cache(lambda window: list(tiles(forest, start, end, window)))
        self._nodes = cache(partial(upload, [forest.positions[:end], forest.subtree_ends[:end]]))

    def forward(self, q_THD: Tensor, keys_NHD: Tensor, values_NHD: Tensor, rules: LayerRules) -> tuple[Tensor, Tensor]:
        out_THD = q_THD.new_zeros(*q_THD.shape[:2], values_NHD.shape[2], dtype=torch.float32)
        log_total_TH = out_THD.new_full(q_THD.shape[:2], -torch.inf)
        if rules.sinks_H is not None:  # A sink is a key whose value is zero.
            log_total_TH[:] = rules.sinks_H
        for rows, keys, kernel in self._plan(q_THD, keys_NHD, values_NHD, rules):
            out, log_total = kernel.forward(q_THD[rows], keys_NHD[keys], values_NHD[keys])
            log_total_TH[rows] = torch.logaddexp(log_total_TH[rows], log_total)
            out_THD[rows].lerp_(out.float(), (log_total - log_total_TH[rows]).exp()[..., None])
        return out_THD.to(q_THD.dtype), log_total_TH

    def backward(
        self,
        q_THD: Tensor,
        keys_NHD: Tensor,
        values_NHD: Tensor,
        out_THD: Tensor,
        log_total_TH: Tensor,
        dout_THD: Tensor,
        dkeys_NHD: Tensor,
        dvalues_NHD: Tensor,
        rules: LayerRules,
    ) -> Tensor:
        dq_THD = torch.zeros_like(q_THD, dtype=torch.float32)
        for rows, keys, kernel in self._plan(q_THD, keys_NHD, values_NHD, rules):
            inputs = q_THD[rows], keys_NHD[keys], values_NHD[keys]
            parts = kernel.backward(*inputs, out_THD[rows], log_total_TH[rows], dout_THD[rows])
            for total, part in zip((dq_THD[rows], dkeys_NHD[keys], dvalues_NHD[keys]), parts, strict=True):
                total.add_(part)
        return dq_THD.to(q_THD.dtype)

    def _plan(
        self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules
    ) -> Iterator[tuple[slice, slice, "Flash | BySteps"]]:
        """Each tile's rows of the queries, its keys and its kernel."""
        scale, fused = rules.scale or q.shape[2] ** -0.5, rules.softcap is None and Flash.takes(q, k, v)
        for tile in self._tiles(rules.window):
            rows = slice(tile.queries.start - self._start, tile.queries.stop - self._start)
            if fused and tile.sees is not Sees.SOME:
                yield rows, tile.keys, Flash(scale, causal=tile.sees is Sees.EARLIER)
                continue
            width = max(1, MAX_SCORES // q[rows].shape[:2].numel())
            for first in range(tile.keys.start, tile.keys.stop, width):
                part = tile._replace(keys=slice(first, min(first + width, tile.keys.stop)))
                hidden_QK = None if tile.sees is Sees.ALL else self._hidden(part, rules.window, q.device)
                yield rows, part.keys, BySteps(scale, rules.softcap, hidden_QK)

    def _hidden(self, tile: Tile, window: int | None, device: torch.device) -> Tensor:
        positions, ends = self._nodes(device)
        queries_Q, keys_K = (torch.arange(own.start, own.stop, device=device) for own in (tile.queries, tile.keys))
        hidden_QK = (keys_K > queries_Q[:, None]) | (queries_Q[:, None] >= ends[tile.keys])
        return hidden_QK | (positions[tile.keys] <= positions[tile.queries, None] - window) if window else hidden_QK


class Flash:
    """The operators behind `scaled_dot_product_attention`, which itself does not return the totals."""

    def __init__(self, scale: float, causal: bool) -> None:
        self._scale, self._causal = scale, causal

    @staticmethod
    def takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
        if v.shape[2] > k.shape[2]:
            return False
        q, k = _by_head(q, k)
        return q.is_cpu or (q.shape[3] % 8 == 0 and can_use_flash_attention(SDPAParams(q, k, k, None, 0, False, True)))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        attend = aten._scaled_dot_product_flash_attention
        attend = aten._scaled_dot_product_flash_attention_for_cpu if q.is_cpu else attend
        out, log_total, *_ = attend(*_by_head(q, k, v), 0.0, self._causal, scale=self._scale)
        return out[0].transpose(0, 1)[..., : v.shape[2]], log_total[0].T

    def backward(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_total: Tensor, dout: Tensor) -> list[Tensor]:
        *inputs, dout = _by_head(q, k, v, out, dout)
        tensors = dout, *inputs, log_total.T.contiguous()[None]
        if q.is_cpu:
            found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *tensors, 0.0, self._causal, scale=self._scale
            )
        else:  # There are no offsets of packed sequences, and without dropout the random state is not read.
            unread = q.new_empty(2, dtype=torch.uint64)
            found = aten._scaled_dot_product_flash_attention_backward(
                *tensors, None, None, len(q), len(k), 0.0, self._causal, unread, unread, scale=self._scale
            )
        return [own[0].transpose(0, 1)[..., : x.shape[2]] for own, x in zip(found, (q, k, v), strict=True)]


def _by_head(q: Tensor, *others: Tensor) -> list[Tensor]:
    """Each as `[1, heads, tokens, size]`. Flash attention has one size for all, and MLA's values are narrower."""
    padded = (F.pad(x, (0, q.shape[2] - x.shape[2])) if x.shape[2] < q.shape[2] else x for x in (q, *others))
    return [x.transpose(0, 1)[None] for x in padded]


class BySteps:
    def __init__(self, scale: float, softcap: float | None, hidden_QK: Tensor | None) -> None:
        self._scale, self._softcap, self._hidden_QK = scale, softcap, hidden_QK

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scores_QGRK = self._masked(self._scores(q.unflatten(1, (k.shape[1], -1)), k))
        out = torch.einsum("qgrk,kgd->qgrd", scores_QGRK.softmax(-1).to(v.dtype), v)
        return out.flatten(1, 2), scores_QGRK.logsumexp(-1).flatten(1)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_total: Tensor, dout: Tensor) -> list[Tensor]:
        q, out, log_total, dout = (x.unflatten(1, (k.shape[1], -1)) for x in (q, out, log_total, dout))
        scores_QGRK = self._scores(q, k)
        weights_QGRK = (self._masked(scores_QGRK) - log_total[..., None]).exp_()
        mean_QGR1 = (dout.float() * out).sum(-1, keepdim=True)
        dscores_QGRK = torch.einsum("qgrd,kgd->qgrk", dout, v).float().sub_(mean_QGR1).mul_(weights_QGRK)
        if self._softcap:
            dscores_QGRK *= 1 - (scores_QGRK / self._softcap).square()
        dscores_QGRK = dscores_QGRK.mul_(self._scale).to(q.dtype)
        return [
            torch.einsum("qgrk,kgd->qgrd", dscores_QGRK, k).flatten(1, 2),
            torch.einsum("qgrk,qgrd->kgd", dscores_QGRK, q),
            torch.einsum("qgrk,qgrd->kgd", weights_QGRK.to(v.dtype), dout),
        ]

    def _scores(self, q_QGRD: Tensor, k_KGD: Tensor) -> Tensor:
        scores_QGRK = torch.einsum("qgrd,kgd->qgrk", q_QGRD, k_KGD).float().mul_(self._scale)
        return torch.tanh(scores_QGRK / self._softcap) * self._softcap if self._softcap else scores_QGRK

    def _masked(self, scores_QGRK: Tensor) -> Tensor:
        if self._hidden_QK is None:
            return scores_QGRK
        # Not minus infinity, which would give NaN for a query that sees none of the keys.
        return scores_QGRK.masked_fill(self._hidden_QK[:, None, None], torch.finfo(torch.float32).min)
