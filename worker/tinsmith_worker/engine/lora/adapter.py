"""LoRA weights, held in one flat tensor so that a whole adapter is updated or checked in one call."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinsmith.protocol.adapter_files import LayerKind, Site, default_expert_rank

from ..errors import EngineError

HEAD = "score.weight"


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float = 32.0
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True
    scalar_head: bool = False
    """Adds one scalar output, a linear function of the final hidden state."""
    expert_rank: int | None = None
    """The rank of each routed expert: at most `rank`, and by default an eighth of it. Zero leaves the experts alone."""
    by_name: bool = False
    """Tell a layer's part from its name. The journal of a run that was created so replays only on the same layers."""

    @classmethod
    def from_stored(cls, settings: Mapping[str, Any]) -> "LoraSpec":
        """Settings without an `expert_rank` were stored by a release that chose layers by name, all at one rank."""
        return (
            cls(**settings)
            if "expert_rank" in settings
            else cls(**settings, expert_rank=settings["rank"], by_name=True)
        )

    @property
    def scale(self) -> float:
        """The same at every site, whatever its rank."""
        return self.alpha / self.rank

    def trains(self, part: LayerKind | None) -> bool:
        return {"attn": self.train_attn, "mlp": self.train_mlp, "unembed": self.train_unembed}.get(part or "", False)

    def rank_at(self, site: Site) -> int:
        """The rank that a new adapter has at the site, or zero."""
        if not (self.trains(site.part_by_name) if self.by_name else site.in_new_runs and self.trains(site.part)):
            return 0
        if not site.experts:
            return self.rank
        return default_expert_rank(self.rank) if self.expert_rank is None else self.expert_rank


def hidden_width(sites: Sequence[Site]) -> int:
    if (width := next((site.inputs for site in sites if site.part == "unembed"), None)) is None:
        raise EngineError("this model cannot take a scalar head, since its unembedding is no plain linear layer")
    return width


class Layout:
    """Where each A and B matrix lies in the flat tensor. A scalar head comes last."""

    def __init__(self, spec: LoraSpec, sites: Sequence[Site], ranks: Sequence[int] | None = None) -> None:
        """`sites` are all of the model's. `ranks` are those of an existing adapter; `spec` chooses a new one's."""
        self.spec, self.model_sites = spec, sites
        self.ranks = tuple(map(spec.rank_at, sites) if ranks is None else ranks)
        """The rank at each of the model's sites, or zero if it has no adapter."""
        if not any(self.ranks):
            raise EngineError("the LoRA settings select no layer of this model")
        if max(self.ranks) > spec.rank:  # The kernels size their buffers by it.
            raise EngineError(f"a layer has rank {max(self.ranks)}, which is more than the adapter's {spec.rank}")
        adapted = [(site, rank) for site, rank in zip(sites, self.ranks, strict=True) if rank]
        self.sites = [site for site, _ in adapted]
        self.shapes: dict[str, tuple[int, ...]] = {}
        for site, rank in adapted:
            self.shapes[f"{site.name}.lora_A"], self.shapes[f"{site.name}.lora_B"] = site.shapes(rank)
        starts = np.cumsum([0, *map(math.prod, self.shapes.values())])
        self.lora_size = int(starts[-1])
        if spec.scalar_head:
            self.shapes[HEAD] = (1, hidden_width(sites))
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self._sizes)
        self.offsets = np.full((len(sites), 2), -1)
        """Where A and B begin for each of the model's sites, or -1 if it has no adapter."""
        self.offsets[np.flatnonzero(self.ranks)] = starts[:-1].reshape(-1, 2)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = zip(self.shapes.items(), flat.split(self._sizes), strict=True)
        return {name: piece.view(shape) for (name, shape), piece in pieces}


@dataclass(frozen=True, eq=False)
class Adapter:
    """Float32 LoRA matrices, or a gradient of the same shape.

    Weights are never written after they are made: an update builds a new adapter. So a sampler or a
    snapshot freezes weights by holding a reference.
    """

    layout: Layout
    flat: Tensor

    @cached_property
    def matrices(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The A and B of each adapted site."""
        views = self.layout.views(self.flat)
        return {s.name: (views[f"{s.name}.lora_A"], views[f"{s.name}.lora_B"]) for s in self.layout.sites}

    @property
    def head(self) -> Tensor:
        """The scalar head's weights. Empty if the adapter has no head."""
        return self.flat[self.layout.lora_size :]

    def with_head(self, scalar_head: bool) -> "Adapter":
        """A copy that adds or drops the scalar head. A new head is zero."""
        layout = Layout(replace(self.layout.spec, scalar_head=scalar_head), self.layout.model_sites, self.layout.ranks)
        flat = self.flat.new_zeros(layout.size)
        flat[: layout.lora_size] = self.flat[: layout.lora_size]
        return Adapter(layout, flat)

    def zeros_like(self) -> "Adapter":
        return Adapter(self.layout, torch.zeros_like(self.flat))


def initial_adapter(layout: Layout, seed: int, device: torch.device) -> Adapter:
    """A new adapter: B and the head are zero, and A is uniform within 1/sqrt(inputs) as in PEFT.

    The same seed gives the same A on every device.
    """
    random = np.random.default_rng(seed)
    adapter = Adapter(layout, torch.zeros(layout.size, dtype=torch.float32))
    for a, _ in adapter.matrices.values():
        bound = 1 / math.sqrt(a.shape[-1])
        a.numpy()[...] = random.uniform(-bound, bound, tuple(a.shape))
    return Adapter(layout, adapter.flat.to(device))
