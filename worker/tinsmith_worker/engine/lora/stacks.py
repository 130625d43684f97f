"""A stack is one frozen matrix for each expert. This is how transformers' models hold them, and how we read them."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from tinsmith.protocol.adapter_files import Site


@runtime_checkable
class Stack(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """`[experts, outputs, inputs]`."""

    def matrices(self, experts: Tensor | None = None) -> Tensor:
        """The matrices of the given experts, or of all, in the model's dtype and with any strides.

        A quantized stack unpacks them here. They are dropped after one product, and asked for again in the backward
        pass. A CUDA graph may capture the call, so it must not read `experts` on the host.
        """


@dataclass(frozen=True)
class FrozenStack:
    whole: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape

    def matrices(self, experts: Tensor | None = None) -> Tensor:
        return self.whole if experts is None else self.whole[experts]


@dataclass(frozen=True)
class StackLayout:
    """How a module of experts stores its two projections."""

    gated: bool
    transposed: bool
    """Whether a parameter is `[experts, inputs, outputs]`."""
    halves: bool
    """Whether the first projection is all of the gate and then all of up, and not the two interleaved."""
    biased: bool = False
    normalized: bool = False
    """Whether each expert's result goes through a norm."""

    @property
    def projections(self) -> tuple[str, str]:
        """The parameters' names. A bias has `_bias` after its projection's name."""
        return "gate_up_proj" if self.gated else "up_proj", "down_proj"


def stack_layout(module: Any) -> StackLayout:
    if isinstance(module, Llama4TextExperts):  # Its calling convention keeps it out of transformers' common interface.
        return StackLayout(gated=True, transposed=True, halves=True)
    return StackLayout(
        gated=module.has_gate,
        transposed=module.is_transposed,
        halves=module.has_gate and module.is_concatenated,
        biased=module.has_bias,
        normalized=getattr(module, "has_post_expert_norm", False),
    )


def is_expert_stack(module: nn.Module) -> bool:
    """Whether `LoraExperts` can stand in for this module."""
    return isinstance(module, Llama4TextExperts) or (hasattr(module, "has_gate") and hasattr(module, "_apply_gate"))


def expert_sites(name: str, stock: Any) -> list[Site]:
    shapes = {projection: stored_stack(stock, projection).shape for projection in stack_layout(stock).projections}
    return [Site(f"{name}.{own}", "mlp", inputs, outputs, (count,)) for own, (count, outputs, inputs) in shapes.items()]


def stored_stack(stock: Any, projection: str) -> Stack | Tensor:
    """`[experts, outputs, inputs]`. A loader may have put a `Stack` in the parameter's place."""
    stored: Stack | Tensor = getattr(stock, projection)
    if isinstance(stored, Stack):
        return stored
    return stored.detach().transpose(1, 2) if stack_layout(stock).transposed else stored.detach()
