"""The LoRA products of all adapters of a pass, in two launches a layer however many adapters there are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tinsmith.protocol.adapter_files import Site

from ...lora.adapter import Adapter, Layout
from ...lora.routes import LoopedUpdates, Route, Update, Updates, require_row_count
from ...upload import upload
from .lora_kernels import FIELDS, add_gradient, expand, shrink
from .softmax import padded

FEW_ROWS = 256
"""Up to this many rows, a pass has too few tiles to fill a GPU, so tiles are small."""


class Blocks(NamedTuple):
    """What one program takes, as found fastest on an H100."""

    rows: int
    share: int
    """The fewest features that it sums in `shrink`."""
    outputs: int
    """16-bit features in a block of `expand`, of which it takes `steps`."""
    steps: int


FEW, MANY = Blocks(16, 256, 128, 2), Blocks(64, 1024, 64, 8)
MAX_SPLITS = 8
DEPTH_BYTES = 256
"""How far a block reaches along the axis that a product sums over."""


def _blocks(count: int) -> Blocks:
    return FEW if count <= FEW_ROWS else MANY


def tile_rows(count: int) -> int:
    return _blocks(count).rows


def rank_width(routes: Sequence[Route]) -> int:
    """The largest adapter rank, padded to a block size. Zero if there are no adapters."""
    return max((padded(route.adapter.layout.spec.rank) for route in routes if route.adapter), default=0)


class GroupedLora:
    """Prepares each pass's routes for the grouped kernels. It is installed as one model's `Router.prepare`."""

    def __init__(self, sites: Sequence[Site], device: torch.device) -> None:
        self.device = device
        self.numbers = {site.name: number for number, site in enumerate(sites)}
        self._offsets: WeakKeyDictionary[Layout, tuple[Tensor, frozenset[str]]] = WeakKeyDictionary()

    def __call__(self, routes: Sequence[Route]) -> Updates:
        gradients = [route.gradient for route in routes if route.gradient]
        # Two routes would race for a gradient that they share.
        return _PassUpdates(self, routes) if len(set(gradients)) == len(gradients) else LoopedUpdates(routes)

    def tiles(self, routes: Sequence[Route], count: int, lines: int = 0) -> np.ndarray:
        """The table for a pass of `count` rows, all of which it covers, with room for at least `lines` lines."""
        step, routes = tile_rows(count), [*routes, Route(routes[-1].end, count, None)]
        return self.table(
            [
                (first, min(first + step, route.end), route.adapter)
                for route in routes
                for first in range(route.start, route.end, step)
            ],
            lines,
        )

    def table(self, ranges: Sequence[tuple[int, int, Adapter | None]], lines: int = 0) -> np.ndarray:
        """The table holds raw addresses, so the caller must keep the adapters alive until its kernels are launched."""
        described = {adapter: self._describe(adapter) for adapter in {adapter for _, _, adapter in ranges}}
        table = np.zeros((1 + max(lines, len(ranges)), FIELDS.value), dtype=np.int64)
        table[0, 0] = len(ranges)
        for line, (first, end, adapter) in zip(table[1:], ranges, strict=False):
            line[:] = first, end, *described[adapter]
        return table

    def offsets(self, layout: Layout) -> tuple[Tensor, frozenset[str]]:
        """Where each site's A and B start in the flat tensor, each with its rank; and the sites that the layout has."""
        if layout not in self._offsets:
            matrices = np.stack([layout.offsets.ravel(), np.repeat(layout.ranks, 2)], axis=1)
            (offsets,) = upload([matrices], self.device)
            self._offsets[layout] = offsets, frozenset(site.name for site in layout.sites)
        return self._offsets[layout]

    def _describe(self, adapter: Adapter | None) -> tuple[int, int, int, int]:
        if adapter is None:
            return 0, 0, 0, 0
        flat, spec = adapter.flat, adapter.layout.spec
        # Validate first, since after a kernel reads a bad address the process can no longer use the GPU.
        expected = self.device, torch.float32, (adapter.layout.size,)
        if (flat.device, flat.dtype, flat.shape) != expected or not flat.is_contiguous():
            raise ValueError(f"an adapter must be one contiguous float32 tensor of its layout's size on {self.device}")
        scale_bits = int(np.float32(spec.scale).view(np.int32))
        return spec.rank, scale_bits, flat.data_ptr(), self.offsets(adapter.layout)[0].data_ptr()


@dataclass(frozen=True)
class Tables:
    tiles: Tensor
    lanes: int
    """How many programs the tiles are divided among."""
    width: int
    gradients: Tensor | None = None


@dataclass
class FixedUpdates:
    """Updates for a CUDA graph.

    The table changes between replays, so every site launches its kernels, adapted or not.
    """

    lora: GroupedLora
    tables: Tables
    routes: Sequence[Route] = ()

    def at(self, site: str, row_count: int) -> Update | None:
        if row_count != len(self.tables.tiles) - 1:
            raise RuntimeError(f"{site} got {row_count} rows in a pass of {len(self.tables.tiles) - 1} tokens")
        return GroupedUpdate(self.tables, 2 * self.lora.numbers[site], self)


class _PassUpdates:
    def __init__(self, lora: GroupedLora, routes: Sequence[Route]) -> None:
        self.routes, self._lora = routes, lora
        self._sites = {lora.offsets(route.adapter.layout)[1] for route in routes if route.adapter}
        self._tables: dict[int, Tables] = {}

    def at(self, site: str, row_count: int) -> Update | None:
        require_row_count(self.routes, site, row_count)
        if not row_count or not any(site in sites for sites in self._sites):
            return None
        if row_count not in self._tables:
            self._tables[row_count] = self._upload(row_count)
        return GroupedUpdate(self._tables[row_count], 2 * self._lora.numbers[site], self)

    def _upload(self, count: int) -> Tables:
        routes = self.routes
        if len(routes) == 1:
            routes = [Route(0, count, routes[0].adapter, routes[0].gradient)]
        trained = [(route.start, route.end, route.gradient) for route in routes if route.adapter and route.gradient]
        tiles, gradients = upload([self._lora.tiles(routes, count), self._lora.table(trained)], self._lora.device)
        return Tables(tiles, min(len(tiles) - 1, 65535), rank_width(routes), gradients if trained else None)


@dataclass(frozen=True)
class GroupedUpdate:
    tables: Tables
    a: int
    """The matrix index of the site's A. Its B is `a + 1`."""
    owner: Updates
    """Keeps what the tables point to alive until the backward pass."""

    def forward(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        return [self._expand(self._shrink(x.contiguous(), self.a), y, self.a + 1, x.dtype)]

    def backward(self, x: Tensor, saved: Sequence[Tensor], dy: Tensor, dx: Tensor | None) -> None:
        dy = dy.contiguous()
        parts = self._shrink(dy, self.a + 1)
        dlow = parts.sum(0).to(x.dtype) if dx is None else self._expand(parts, dx, self.a, x.dtype)
        if self.tables.gradients is not None:
            self._add_gradient(x.contiguous(), dlow, self.tables.gradients, self.a)
            self._add_gradient(dy, saved[0], self.tables.gradients, self.a + 1)

    def _shrink(self, x: Tensor, matrix: int) -> Tensor:
        """Partial sums, since the rows alone would make too few programs to fill a GPU."""
        (count, size), width, ranks, blocks = x.shape, self.tables.width, self._ranks(x), _blocks(len(x))
        splits = min(MAX_SPLITS, -(-size // blocks.share))
        low = x.new_empty(splits, count, width, dtype=torch.float32)
        shrink[width // ranks, splits, self.tables.lanes](
            x, low, self.tables.tiles, matrix, count, width, size, matrix % 2,
            blocks.rows, ranks, DEPTH_BYTES // x.itemsize, splits,
        )  # fmt: skip
        return low

    def _expand(self, low: Tensor, y: Tensor, matrix: int, dtype: torch.dtype) -> Tensor:
        """Returns `low` with its splits added up."""
        (count, size), target, blocks = y.shape, y.contiguous(), _blocks(len(y))
        summed, features = low.new_empty(low.shape[1:], dtype=dtype), blocks.outputs * 2 // y.itemsize
        steps, ranks = min(blocks.steps, -(-size // features)), min(self.tables.width, 128 // dtype.itemsize)
        expand[-(-size // (steps * features)), self.tables.lanes](
            low, summed, target, self.tables.tiles, matrix, count, self.tables.width, size, matrix % 2,
            blocks.rows, ranks, features, len(low), steps, min(steps, 3),
        )  # fmt: skip
        if target is not y:
            y.copy_(target)
        return summed

    def _add_gradient(self, x: Tensor, low: Tensor, table: Tensor, matrix: int) -> None:
        size, width, features = x.shape[1], self.tables.width, 64
        ranks = min(width, 64 // x.itemsize)
        add_gradient[width // ranks, -(-size // features), len(table) - 1](
            x, low, table, matrix, width, size, matrix % 2, DEPTH_BYTES // x.itemsize, ranks, features, num_stages=4
        )

    def _ranks(self, x: Tensor) -> int:
        return 16 if len(x) <= FEW_ROWS else min(self.tables.width, 32)
