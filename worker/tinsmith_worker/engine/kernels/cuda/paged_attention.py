"""Attention that reads the KV cache in place, through each sequence's list of slots."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ...attention.cached_attention import KvCache, Span
from ...attention.hook import LayerRules
from ...upload import upload
from .latent_kernels import head_groups, read_latents
from .paged_kernels import join_parts, read_cache, write_cache
from .softmax import layer_constants, padded
from .tiles import Tile, attention_tiles

WRITE_VECTORS = 16
FEW_PROGRAMS = 64
"""With this many programs or fewer, most of a GPU would be idle, so each sequence's keys are split into `PARTS`."""
PARTS = 8


def span_tables(spans: Sequence[Span]) -> list[np.ndarray]:
    """The slot that each row writes, a line for each span as `read_cache` takes them, and all spans' slots."""
    lines, row, first_slot = [], 0, 0
    for span in spans:
        lines += [row, count := span.rows, span.start, first_slot]
        row, first_slot = row + count, first_slot + len(span.slots)
    targets = np.concatenate([span.slots[span.start :] for span in spans])
    return [targets, np.array(lines).reshape(-1, 4), np.concatenate([span.slots for span in spans])]


class PagedAttention:
    """`single` has a table line for each one-row span. `longer` has the other spans' lines, and stays on the host."""

    def __init__(
        self, cache: KvCache, targets: Tensor, single: Tensor, slots: Tensor, longer: np.ndarray | None = None
    ) -> None:
        self._cache, self._targets, self._single, self._slots, self._longer = cache, targets, single, slots, longer
        self._blocks: dict[int, Tensor] = {}

    @classmethod
    def of(cls, cache: KvCache, spans: Sequence[Span], device: torch.device) -> "PagedAttention":
        targets, lines, slots = span_tables(spans)
        single = lines[:, 1] == 1
        tables = upload([targets, lines[single], slots], device)
        return cls(cache, tables[0], tables[1], tables[2], None if single.all() else lines[~single])

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        # All writes come first, so a sequence can read a prefix that another computes in this pass.
        keys, values = self._write(layer, k_THD.contiguous(), v_THD.contiguous())
        q = q_THD.contiguous()
        (count, heads, _), (_, kv_heads, v_size) = q.shape, v_THD.shape
        out = q.new_empty(count, heads, v_size)
        kernel, kv_heads = (read_latents, head_groups(heads)) if v_THD is k_THD else (read_cache, kv_heads)
        tiles, group = attention_tiles(k_THD, v_THD), heads // kv_heads
        constants = layer_constants(q, v_THD, rules) | {"KV_HEADS": kv_heads, "GROUP": group}

        def read(blocks: Tensor, tile: Tile, into: Tensor, log_totals: Tensor | None = None) -> None:
            parts, sinks = (1, rules.sinks_H) if log_totals is None else (PARTS, None)
            kernel[len(blocks), kv_heads, parts](
                q, keys, values, sinks, into, log_totals, blocks, self._slots, **constants,
                ROWS=max(tile.own, padded(group)), SIDE=tile.step, PARTS=parts,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip

        if self._longer is None and count * kv_heads <= FEW_PROGRAMS:
            parts = q.new_empty(count, heads, PARTS, v_size, dtype=torch.float32)
            log_totals = parts.new_empty(count, heads, PARTS)
            read(self._single, tiles.decode, parts, log_totals)
            join_parts[count * heads,](parts, log_totals, rules.sinks_H, out, heads, v_size, PARTS, num_warps=1)
        elif len(self._single):
            read(self._single, tiles.decode, out)
        if self._longer is not None:
            if (size := max(tiles.prefill.own, padded(group)) // group) not in self._blocks:
                (self._blocks[size],) = upload([_cut(self._longer, size)], q.device)
            read(self._blocks[size], tiles.prefill, out)
        return out

    def _write(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        # A kernel writes, since it must skip padding rows.
        keys, values = self._cache.of(layer, k, v)
        count, heads, k_size = k.shape
        write_cache[-(-count * heads // WRITE_VECTORS),](
            k, v, keys, values, self._targets, count, heads, k_size, v.shape[2], WRITE_VECTORS
        )
        return keys, values


def _cut(lines: np.ndarray, size: int) -> np.ndarray:
    """Lines for blocks of at most `size` queries."""
    return np.array(
        [
            (row + done, min(size, count - done), position + done, start)
            for row, count, position, start in lines.tolist()
            for done in range(0, count, size)
        ]
    )
