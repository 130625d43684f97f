"""All adapters of a pass in one call for each layer, reading them where they lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..adapter import Site
from ..routes import LoopedUpdate, Route, Update, require_row_count, terms_at
from .library import Library
from .panels import PanelWeight, require_rows

# These two repeat `products.c`.
BLOCK_ROWS = 96
SHARE = np.dtype([("start", "i8"), ("rows", "i8"), ("rank", "i8"), ("a", "i8"), ("b", "i8"), ("scale", "f8")])


class GroupedLora:
    """Prepares a pass's routes. Every adapter's layout must have been made from `sites`."""

    def __init__(self, library: Library, sites: Sequence[Site]) -> None:
        self._library, self._sites = library, {site.name: (index, site) for index, site in enumerate(sites)}

    def __call__(self, routes: Sequence[Route]) -> "_GroupedUpdates":
        return _GroupedUpdates(self._library, self._sites, routes)


class _GroupedUpdates:
    def __init__(self, library: Library, sites: dict[str, tuple[int, Site]], routes: Sequence[Route]) -> None:
        self.library, self._sites, self.routes = library, sites, routes
        self.max_rank = max((route.adapter.layout.spec.rank for route in routes if route.adapter), default=0)
        self._tables: dict[int, tuple[np.ndarray, int, list[bool]]] = {}

    def at(self, site: str, row_count: int) -> Update | None:
        if not self.max_rank:
            return None
        if row_count not in self._tables:
            require_row_count(self.routes, site, row_count)
            shares = self._shares(row_count)
            self._tables[row_count] = shares, shares.ctypes.data, (shares["rank"].sum(axis=1) > 0).tolist()
        (index, own), (shares, address, used) = self._sites[site], self._tables[row_count]
        if not used[index]:
            return None
        return GroupedUpdate(self, own, row_count, address + index * shares.strides[0], shares.shape[1])

    def _shares(self, row_count: int) -> np.ndarray:
        """`[sites, blocks of rows]`."""
        columns = [np.zeros((len(self._sites), 0), SHARE)]
        for route in self.routes:
            if route.adapter is None:
                continue
            layout, flat = route.adapter.layout, route.adapter.flat
            require_rows(flat[None], layout.size)
            if layout.offsets.shape != (len(self._sites), 2):
                raise ValueError("the adapter was made for another model")
            start, end = (0, row_count) if len(self.routes) == 1 else (route.start, route.end)
            starts = np.arange(max(start, 0), min(end, row_count), BLOCK_ROWS)
            own = np.zeros((len(self._sites), len(starts)), SHARE)
            own["start"], own["rows"] = starts, np.minimum(min(end, row_count) - starts, BLOCK_ROWS)
            own["rank"], own["scale"] = (layout.offsets[:, :1] >= 0) * layout.spec.rank, layout.spec.scale
            own["a"], own["b"] = np.hsplit(flat.data_ptr() + 4 * layout.offsets, 2)
            columns.append(own)
        return np.hstack(columns)


class GroupedUpdate(NamedTuple):
    """An `Update` that can also run inside the base weight's own product."""

    owner: _GroupedUpdates
    """Keeps the adapters and the table of shares alive."""
    site: Site
    rows: int
    shares_address: int
    share_count: int

    def forward_with(self, weight: PanelWeight, x: Tensor, keep: bool) -> tuple[Tensor, Sequence[Tensor]]:
        """The layer's result and, with `keep`, what `backward` needs."""
        site, rank = self.site, self.owner.max_rank
        if (x.shape[0], weight.inputs, weight.outputs) != (self.rows, site.inputs, site.outputs):
            raise ValueError(f"{site.name} was prepared for other sizes")
        low = x.new_empty((self.rows, rank))
        y = weight.forward(x, (self.shares_address, self.share_count, low.data_ptr(), rank))
        return y, [low[term.rows, : len(term.a)] for term in self._looped.terms] if keep else ()

    def forward(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        return self._looped.forward(x, y)

    def backward(self, x: Tensor, saved: Sequence[Tensor], dy: Tensor, dx: Tensor | None) -> None:
        # A training pass has few routes of many rows, on which torch's products do well.
        self._looped.backward(x, saved, dy, dx)

    @property
    def _looped(self) -> LoopedUpdate:
        return LoopedUpdate(terms_at(self.owner.routes, self.site.name, self.rows))
