"""Applies all adapters of a pass in one C call per layer, reading their weights in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.protocol.adapter_files import Site

from ...layers.frozen import Weight
from ...lora.routes import FusedUpdate, Route, Update, require_row_count, terms_at
from .library import Library, require_floats
from .matmul import matmul
from .panels import PanelWeight

# These two must match `products.c`.
BLOCK_ROWS = 96
SHARE = np.dtype([*((name, "i8") for name in ("start", "rows", "rank", "a", "b", "da", "db")), ("scale", "f8")])


class GroupedLora:
    """Prepares a pass's routes. Every adapter's layout must have been made from `sites`."""

    def __init__(self, library: Library, sites: Sequence[Site]) -> None:
        self._library = library
        self._sites = {site.name: (index, site) for index, site in enumerate(sites)}

    def __call__(self, routes: Sequence[Route]) -> "GroupedUpdates":
        return GroupedUpdates(self._library, self._sites, routes)

    def place(self, site: str) -> int:
        return self._sites[site][0]


class _Table(NamedTuple):
    """Each site's `SHARE` records (a block of rows and its adapter), for layers that get `rows` rows."""

    rows: int
    shares: np.ndarray
    address: int
    addresses: list[int]
    """The address of each site's shares, or zero if the site has no adapter."""
    scratch: Tensor


class GroupedUpdates:
    def __init__(self, library: Library, sites: dict[str, tuple[int, Site]], routes: Sequence[Route]) -> None:
        self._library, self._sites, self.routes = library, sites, routes
        self.max_rank = max((route.adapter.layout.spec.rank for route in routes if route.adapter), default=0)
        self._tables: dict[int, _Table] = {}

    def at(self, site: str, row_count: int) -> Update | None:
        if not self.max_rank:
            return None
        table, (index, own) = self._table(site, row_count), self._sites[site]
        address = table.addresses[index]
        return GroupedUpdate(self._library, self.routes, own, table, address) if address else None

    def shares(self, row_count: int) -> tuple[int, int]:
        """The address of all sites' shares, and how many each site has."""
        table = self._table("a layer", row_count)
        return table.address, table.shares.shape[1]

    def _table(self, site: str, row_count: int) -> _Table:
        if (table := self._tables.get(row_count)) is None:
            require_row_count(self.routes, site, row_count)
            shares = self._list_shares(row_count)
            addresses = (shares.ctypes.data + np.arange(len(shares)) * shares.strides[0]) * shares["rank"].any(axis=1)
            scratch = torch.empty(row_count, self.max_rank, dtype=torch.float32)
            table = self._tables[row_count] = _Table(row_count, shares, shares.ctypes.data, addresses.tolist(), scratch)
        return table

    def _list_shares(self, row_count: int) -> np.ndarray:
        """`[sites, blocks of rows]`."""
        columns = [np.zeros((len(self._sites), 0), SHARE)]
        for route in self.routes:
            if route.adapter is None:
                continue
            layout, flat = route.adapter.layout, route.adapter.flat
            require_floats(flat, layout.size)
            if layout.offsets.shape != (len(self._sites), 2):
                raise ValueError("the adapter was made for another model")
            start, end = (0, row_count) if len(self.routes) == 1 else (route.start, route.end)
            starts = np.arange(max(start, 0), min(end, row_count), BLOCK_ROWS)
            own = np.zeros((len(self._sites), len(starts)), SHARE)
            own["start"], own["rows"] = starts, np.minimum(min(end, row_count) - starts, BLOCK_ROWS)
            own["rank"], own["scale"] = np.array(layout.ranks)[:, None], layout.spec.scale
            own["a"], own["b"] = np.hsplit(flat.data_ptr() + 4 * layout.offsets, 2)
            if route.gradient is not None:
                require_floats(route.gradient.flat, layout.size)
                own["da"], own["db"] = np.hsplit(route.gradient.flat.data_ptr() + 4 * layout.offsets, 2)
            columns.append(own)
        return np.hstack(columns)


@dataclass
class GroupedUpdate(FusedUpdate):
    library: Library
    routes: Sequence[Route]
    site: Site
    table: _Table
    address: int

    def forward_with(self, weight: Weight, x: Tensor, keep: bool) -> tuple[Tensor, Sequence[Tensor]]:
        if not isinstance(weight, PanelWeight):
            y = weight.forward(x)
            return y, self.forward(x.flatten(0, -2), y.flatten(0, -2))
        site, table, address = self.site, self.table, self.address
        if (x.numel(), weight.inputs, weight.outputs) != (table.rows * site.inputs, site.inputs, site.outputs):
            raise ValueError(f"{site.name} was prepared for other sizes")
        low = torch.empty_like(table.scratch) if keep else table.scratch
        return weight.forward(x, (address, table.shares.shape[1], low.data_ptr(), low.shape[1])), [low]

    def forward(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        low = torch.empty_like(self.table.scratch)
        for term in terms_at(self.routes, self.site.name, self.table.rows):
            low[term.rows, : len(term.a)] = own = matmul(self.library, x[term.rows], term.a.T)
            y[term.rows] += matmul(self.library, own, term.b.T).mul_(term.scale)
        return [low]

    def backward(self, x: Tensor, saved: Sequence[Tensor], dy: Tensor, dx: Tensor | None) -> None:
        library, site, table, address = self.library, self.site, self.table, self.address
        tensors = x.contiguous(), saved[0], dy.contiguous(), dx, table.scratch
        inputs, rank, outputs = site.inputs, table.scratch.shape[1], site.outputs
        for tensor, width in zip(tensors, (inputs, rank, outputs, inputs, rank), strict=True):
            if tensor is not None and require_floats(tensor, width) != table.rows:
                raise ValueError(f"{site.name} was prepared for other sizes")
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
        sizes = table.shares.shape[1], inputs, rank, outputs
        library.functions.adapters_backward(*addresses, address, *sizes, torch.get_num_threads())
