"""The device mesh of a worker's ranks, and what each rank loads and runs on it."""

from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..capacity.layout import RankLayout
from ..engine import Engine, EngineConfig, Group
from ..engine.kernels.cpu.install import choose_packing
from ..engine.kernels.registry import Poll
from ..engine.model.fsdp import ShardedBase
from .data.dealer import Dealer
from .data.replica import Replica
from .gather import gather

EXCHANGE = timedelta(hours=2)
"""The timeout of collectives. It is long because one rank may take much longer to load than another."""
IDLE = timedelta(days=36_500)
"""The timeout of groups on which idle ranks wait."""


class Grid:
    """A mesh with a row for each replica. All ranks must make it together."""

    def __init__(self, layout: RankLayout, device_type: str) -> None:
        self.layout = layout
        ranks = torch.arange(layout.ranks).view(layout.data, layout.tensor)
        groups = [_own_group(ranks.T, EXCHANGE), _own_group(ranks, EXCHANGE)]
        self._mesh = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("data", "tensor"))
        self._group = Group(self._mesh["tensor"], _own_group(ranks, IDLE, "gloo")) if layout.tensor > 1 else None
        self._votes = _own_group(ranks.T, EXCHANGE, "gloo")
        self._mail = _own_group(ranks.view(1, -1), IDLE, "gloo")

    def load(self, name: str, config: EngineConfig, kernels: Collection[str] | None = None) -> Engine:
        """On rank 0. The others call `follow` with the same arguments."""
        if self.layout.data == 1:
            return Engine.load(name, config, self._group, kernels)
        with (dealer := Dealer.load(name, config, self._group, kernels, *self._across(config))).round():
            pass  # Loading was the first round.
        dealer.connect(self._mail, range(self.layout.tensor, self.layout.ranks, self.layout.tensor))
        return dealer

    def follow(self, name: str, config: EngineConfig, kernels: Collection[str] | None = None) -> Callable[[], None]:
        """Load this rank's part, and return its main loop."""
        if self._group and self._group.mesh.get_local_rank():
            return Engine.follow(name, config, self._group, kernels, *self._across(config))
        with (engine := Engine.load(name, config, self._group, kernels, *self._across(config))).round():
            pass
        return Replica(engine, self._mail).run

    def _across(self, config: EngineConfig) -> tuple[ShardedBase | None, Poll]:
        """What joins an engine to the other replicas while it loads."""
        packing = choose_packing(config.pick_device(), config.pick_dtype())
        base = ShardedBase(self._mesh["data"], self._votes, packing) if self.layout.sharded else None

        def poll(value: object) -> list[Any]:
            if base:  # Another replica may still need this one's weights for a check.
                base.finish()
            return gather(value, self._votes)

        return base, poll


def _own_group(rows: torch.Tensor, timeout: timedelta, backend: str | None = None) -> dist.ProcessGroup:
    """Make a group of each row, and return this rank's."""
    return cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(rows.tolist(), timeout, backend)[0])
