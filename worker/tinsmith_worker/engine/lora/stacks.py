"""A stack is one frozen matrix for each expert. This is how transformers' models hold them, and how we read them."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from tinsmith.protocol.adapter_files import Site


class Stack(Protocol):
    """A tensor is one. So is a stack that is quantized or stored in another layout, which indexing unpacks."""

    @property
    def shape(self) -> tuple[int, ...]:
        """`[experts, outputs, inputs]`."""

    def __getitem__(self, experts: Tensor, /) -> Tensor:
        """The matrices of these experts. A CUDA graph may capture the call, so it reads no value on the host."""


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


def stored_stack(stock: Any, projection: str) -> Tensor:
    """`[experts, outputs, inputs]`."""
    stored: Tensor = getattr(stock, projection).detach()
    return stored.transpose(1, 2) if stack_layout(stock).transposed else stored


def chosen_experts(config: Any) -> int:
    """How many experts each token goes to."""
    stated = (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"))
    return next((count for count in stated if isinstance(count, int) and count > 0), 1)
