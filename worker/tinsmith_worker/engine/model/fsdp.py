"""A base model whose weights are sharded across data ranks by torch's FSDP2, one unit for each layer.

FSDP's hooks count on every rank calling the same modules in the same order. Here one rank may train while another
decodes or idles, and a pass may fail halfway. So a unit is gathered when a product asks for one of its weights, after
a vote in which each rank names the unit that it wants.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from ..layers.frozen import narrowed
from ..layers.quantized import Blocks, Quantized, Stored
from ..out_of_memory import DeviceLost

DONE = -1
"""The vote of a rank that needs no more weights in this round."""
WORD = torch.float32
"""Any weight's bytes travel in this dtype, since a parameter must be of a floating type and FSDP only copies it."""


def unit_name(parameter: str) -> str:
    """The layer that a parameter belongs to. A table, which is in none, is a unit by itself."""
    return layer.group() if (layer := re.match(r".*?\.\d+(?=\.)", parameter)) else parameter


class Shardable(Stored, Protocol):
    """A whole weight, in the form in which its bytes are divided among the ranks.

    `unpack` must give a copy. Autograd may save it, and FSDP frees the memory under the gathered tensors.
    """

    @property
    def tensors(self) -> tuple[Tensor, ...]: ...

    def with_tensors(self, *tensors: Tensor) -> "Shardable": ...

    def select(self, index: int | Tensor) -> "Shardable": ...


class ShardedBase:
    """All data ranks work in rounds, of which loading is the first. Each ends a round with `finish`."""

    def __init__(self, mesh: DeviceMesh, votes: dist.ProcessGroup, pack: Callable[[Tensor], Shardable]) -> None:
        """`votes` is a gloo group of the mesh's ranks, so that a vote never waits for a GPU."""
        self._mesh, self._votes, self._pack = mesh, votes, pack
        self._units: dict[int, _Unit] = {}
        self._numbers: dict[str, int] = {}
        self._gathered: _Unit | None = None
        self.in_round = True

    def shard(self, name: str, whole: Tensor, transposed: bool) -> Quantized:
        """Keep this rank's part of a parameter, and return a stand-in for all of it."""
        quantized = cast(Blocks, whole.blocks) if isinstance(whole, Quantized) else None
        packed = quantized or self._pack(whole.mT if transposed else whole)
        number = self._numbers.setdefault(unit_name(name), len(self._numbers))
        unit = self._units.setdefault(number, _Unit(self._mesh))
        before, readers = unit.nbytes, [unit.add(tensor) for tensor in packed.tensors]
        form = packed.with_tensors(*(tensor.to("meta") for tensor in packed.tensors))

        def fetch() -> Shardable:
            self._require(number)
            return form.with_tensors(*(read() for read in readers))

        own = Sharded(form.kind, form.dtype, form.shape, unit.device, unit.nbytes - before, number, fetch)
        return Quantized(own, transposed)

    def take_over(self, model: Any) -> None:
        """After loading, hand the parts to FSDP. A stored table that was then tied to another is dropped."""
        self._release()
        used = {cast(Sharded, own.blocks).unit for own in model.parameters() if isinstance(own, Quantized)}
        self._units = {number: unit for number, unit in self._units.items() if number in used}
        for unit in self._units.values():
            unit.seal()

    def finish(self) -> None:
        """Lend this rank's parts to the others, until none of them wants more."""
        while self._vote(DONE):
            pass

    @property
    def gather_bytes(self) -> int:
        """The most that a gather takes: the largest unit, beside the buffer that it arrives in."""
        return 2 * self._mesh.size() * max((unit.nbytes for unit in self._units.values()), default=0)

    def require_room(self) -> None:
        """Run out of memory here, where that fails only the caller, and not in a gather, where it ends the worker."""
        self._release()
        if self._mesh.device_type == "cuda":
            _ = [torch.empty(self.gather_bytes // 2, dtype=torch.uint8, device="cuda") for _ in range(2)]

    def _require(self, number: int) -> None:
        if self._gathered is not self._units[number]:
            if not self.in_round:
                raise RuntimeError("a sharded weight is needed while the other ranks are not lending theirs")
            self.require_room()
            self._vote(number)

    def _release(self) -> None:
        if self._gathered:
            self._gathered.module.reshard()
        self._gathered = None

    @torch.inference_mode(False)  # FSDP reuses its buffers, which training could not read if sampling had made them.
    @torch.no_grad()
    def _vote(self, own: int) -> bool:
        """Gather every unit that a rank wants, and keep `own`. False if no rank wants any."""
        self._release()
        try:
            votes = torch.empty(self._mesh.size(), dtype=torch.int64)
            dist.all_gather(list(votes.split(1)), torch.tensor([own]), self._votes)
            wanted = sorted(set(votes.tolist()) - {DONE})
            for number in wanted:
                (unit := self._units[number]).seal()
                unit.module.unshard()
                if number == own:
                    self._gathered = unit
                else:
                    unit.module.reshard()
        except Exception as error:  # The other ranks now wait in a collective that this rank will never reach.
            raise DeviceLost(f"the ranks are out of step: {type(error).__name__}: {error}") from error
        return bool(wanted)


class _Unit:
    """Weights that are gathered together. Each is one flat parameter, padded to divide evenly."""

    module: FSDPModule

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._holder, self._parts = mesh, nn.Module(), dict[str, Tensor]()
        gpu = mesh.device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        self.nbytes = 0

    def add(self, whole: Tensor) -> Callable[[], Tensor]:
        """Keep this rank's part, and return a function that gives the whole while the unit is gathered."""
        name, shape, dtype, size = str(len(self._parts)), whole.shape, whole.dtype, whole.nbytes
        share = math.ceil(size / WORD.itemsize / self._mesh.size()) * WORD.itemsize
        own = whole.contiguous().view(-1).view(torch.uint8)[self._mesh.get_local_rank() * share :][:share]
        self._parts[name] = F.pad(own, (0, share - len(own))).to(self.device, copy=True).view(WORD)
        self.nbytes += share
        return lambda: getattr(self._holder, name).detach().view(torch.uint8)[:size].view(dtype).view(shape)

    def seal(self) -> None:
        """FSDP shards the unit on the meta device, so that no rank ever has to hold all of it."""
        if not self._parts:
            return
        for name, part in self._parts.items():
            whole = torch.empty(len(part) * self._mesh.size(), dtype=WORD, device="meta")
            self._holder.register_parameter(name, nn.Parameter(whole, requires_grad=False))
        self.module = fully_shard(self._holder, mesh=self._mesh)
        self._holder.to_empty(device=self.device)
        while self._parts:
            name, part = self._parts.popitem()
            cast(DTensor, getattr(self._holder, name)).to_local().copy_(part)


@dataclass(frozen=True)
class Plain:
    """A weight that is not quantized. It is kept in bfloat16 if that loses nothing."""

    values: Tensor
    dtype: torch.dtype
    kind = "plain"

    @classmethod
    def of(cls, whole: Tensor) -> "Plain":
        return cls(narrowed(whole), whole.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    def with_tensors(self, *tensors: Tensor) -> "Plain":
        return Plain(tensors[0], self.dtype)

    def select(self, index: int | Tensor) -> "Plain":
        return Plain(self.values[index], self.dtype)

    def unpack(self) -> Tensor:
        return self.values.to(self.dtype, copy=True)


@dataclass(frozen=True)
class Sharded:
    """The `Packed` form of a weight that has to be gathered first."""

    kind: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    nbytes: int
    """On this rank."""
    unit: int
    fetch: Callable[[], Shardable]

    def select(self, index: int | Tensor) -> "Sharded":
        shape = (*getattr(index, "shape", ()), *self.shape[1:])
        return replace(self, shape=shape, fetch=lambda: self.fetch().select(index))

    def unpack(self) -> Tensor:
        return self.fetch().unpack()
