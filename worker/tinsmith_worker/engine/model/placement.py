"""Cuts, quantizes, shards and moves each weight as the loader sets it, so that the host holds only the one in hand."""

from typing import Any

import torch
from torch import Tensor, nn

from ..config import EngineConfig
from ..errors import EngineError
from ..layers.quantized import BLOCK, Blocks, Quantized
from ..lora.sites import find_sites
from .cuts import is_transposed, parameter_axes
from .fsdp import ShardedBase
from .shards import Shards


def quantized_parameters(model: Any) -> dict[str, bool]:
    """The parameters that are quantized on request, each with whether it is stored as `[..., inputs, outputs]`.

    They are the sites' weights and all stacks of experts. The embedding, the unembedding and routers stay exact.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = [site.name for site in find_sites(model) if site.part not in ("unembed", "router")]
    names = [name if name in parameters else f"{name}.weight" for name in names]
    names += [name for name, own in parameters.items() if own.dim() == 3 and min(own.shape[1:]) >= BLOCK]
    return {name: is_transposed(model.get_submodule(name.rpartition(".")[0])) for name in names}


def sharded_parameters(model: Any) -> dict[str, bool]:
    """Likewise, those that a sharded base spreads over the data ranks: the same, and the two tables."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    plain = [table for table in tables if isinstance(table, nn.Embedding | nn.Linear)]
    return quantized_parameters(model) | {
        f"{name}.weight": False for name, own in model.named_modules() if own in plain
    }


class Placement:
    """A hook for `register_module_parameter_registration_hook`.

    transformers can cut while it reads, but does so before it converts. A weight that is stored fused, transposed or
    quantized then comes out wrong, often with the right shape.
    """

    def __init__(self, config: EngineConfig, shards: Shards | None, base: ShardedBase | None = None) -> None:
        self._device, self._kind, self._shards = config.pick_device(), config.quantize, shards
        self._base = base
        self._spread: dict[str, bool] = {}
        self._names: dict[nn.Module, str] = {}
        self._matrices: dict[str, bool] = {}
        self._spans: dict[str, tuple[int, list[slice]]] = {}

    def plan(self, model: Any) -> None:
        """Call this on the model before its weights load."""
        self._names = {module: name for name, module in model.named_modules()}
        self._matrices = quantized_parameters(model)
        self._spread = sharded_parameters(model) if self._base else {}
        if shards := self._shards:
            shards.plan(model)
            for name, (cut, axis) in parameter_axes(model, shards.cuts).items():
                if axis is not None:
                    self._spans[name] = axis, cut.spans(shards.rank, shards.ranks)

    def __call__(self, module: nn.Module, leaf: str, whole: nn.Parameter) -> nn.Parameter:
        # A tied weight is set a second time.
        if module not in self._names or whole.is_meta or getattr(whole, "is_placed", False):
            return whole
        name = f"{self._names[module]}.{leaf}".removeprefix(".")
        stored = getattr(whole, "_is_hf_initialized", False)
        if name in self._matrices and not stored:
            # The files lack it. It must not fill the device before the checkpoint is refused.
            return nn.Parameter(whole.to("meta"))
        base = self._base if stored and name in self._spread else None
        if self._kind and name in self._matrices:
            own = self._quantized(name, whole.detach(), self._kind)
        elif base:
            own = self._cut(name, whole.detach())
        elif name in self._spans or whole.device.type != self._device.type:
            own = self._cut(name, whole.detach()).to(self._device)
        else:
            return whole
        part = nn.Parameter(base.shard(name, own, self._spread[name]) if base else own, requires_grad=False)
        # Keep the loader's flags, or it would initialize the weight again.
        vars(part).update(vars(whole), is_placed=name in self._spans or isinstance(part, Quantized))
        return part

    def _cut(self, name: str, whole: Tensor) -> Tensor:
        if name not in self._spans:
            return whole
        axis, spans = self._spans[name]
        return torch.cat([whole.narrow(axis, span.start, span.stop - span.start) for span in spans], axis)

    def _quantized(self, name: str, whole: Tensor, kind: str) -> Tensor:
        transposed = self._matrices[name]
        input_axis = whole.dim() - 1 - transposed
        axis, spans = self._spans.get(name, (None, []))
        if axis == input_axis:  # A block may lie across two ranks, so `pack` makes this cut.
            (inputs,) = spans
        else:
            inputs, whole = slice(0, whole.shape[input_axis]), self._cut(name, whole)
        try:
            return Quantized(Blocks.pack(kind, whole.mT if transposed else whole, inputs, self._device), transposed)
        except EngineError as error:
            raise EngineError(f"cannot quantize {name}: {error}") from error
