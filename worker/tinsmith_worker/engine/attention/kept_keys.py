"""Attention for one slice of a long pass. It reads the keys and values that the earlier slices have left.

Slices go backward from the last to the first, and each adds to the gradient of all the keys that it read. So when a
slice's turn comes, the gradient of its own keys is complete.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from .hook import LayerRules

Outputs = dict[nn.Module, tuple[Tensor, Tensor]]
"""By layer, what `SliceKernel.forward` gave for one slice."""


class SliceKernel(Protocol):
    """The queries are a range of a forest's nodes. Keys, values and their gradients are indexed by node."""

    def forward(self, q: Tensor, keys: Tensor, values: Tensor, rules: LayerRules, /) -> tuple[Tensor, Tensor]:
        """The outputs, and for each query and head the log of its softmax's total."""

    def backward(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        log_total: Tensor,
        dout: Tensor,
        dkeys: Tensor,
        dvalues: Tensor,
        rules: LayerRules,
        /,
    ) -> Tensor:
        """Add to `dkeys` and `dvalues`, which are float32, and return the queries' gradient."""


class LayerKeys(NamedTuple):
    keys_NHD: Tensor
    values_NHD: Tensor
    dkeys_NHD: Tensor
    dvalues_NHD: Tensor


@dataclass
class KeptKeys:
    """The first slice allocates it all, so that a pass which does not fit fails at once."""

    nodes: int
    learns: bool
    layers: dict[nn.Module, LayerKeys] = field(default_factory=dict)

    def of(self, layer: nn.Module, k_THD: Tensor, v_THD: Tensor) -> LayerKeys:
        if layer not in self.layers:
            keys = k_THD.new_empty(self.nodes, *k_THD.shape[1:])
            # MLA's latents are both keys and values.
            values = keys if v_THD is k_THD else v_THD.new_empty(self.nodes, *v_THD.shape[1:])
            dkeys, dvalues = (
                x.new_zeros(self.nodes * self.learns, *x.shape[1:], dtype=torch.float32) for x in (keys, values)
            )
            self.layers[layer] = LayerKeys(keys, values, dkeys, dvalues)
        return self.layers[layer]


@dataclass(frozen=True)
class AttentionToKept:
    kept: KeptKeys
    kernel: SliceKernel
    nodes: slice
    outputs: Outputs | None
    """If given, the slice's first forward pass fills it, and the second then computes no attention."""

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        own = self.kept.of(layer, k_THD, v_THD)
        own.keys_NHD[self.nodes], own.values_NHD[self.nodes] = k_THD.detach(), v_THD.detach()
        q_THD = q_THD.contiguous()
        found = self.outputs.get(layer) if self.outputs else None
        found = found or self.kernel.forward(q_THD.detach(), own.keys_NHD, own.values_NHD, rules)
        if self.outputs is not None and rules.window is None:  # A window is cheap to read again.
            self.outputs[layer] = found
        return cast(Tensor, _Attend.apply(self, own, rules, found, q_THD, k_THD, v_THD))  # type: ignore[no-untyped-call]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, attention: AttentionToKept, own: LayerKeys, rules: LayerRules, found: Any, q: Tensor, *_: Tensor
    ) -> Tensor:
        out, log_total = (x.detach() for x in cast(tuple[Tensor, Tensor], found))
        ctx.attention, ctx.own, ctx.rules = attention, own, rules
        ctx.save_for_backward(q, out, log_total)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (q, out, log_total), (keys, values, dkeys, dvalues) = ctx.saved_tensors, ctx.own
        kernel, nodes = ctx.attention.kernel, ctx.attention.nodes
        dq = kernel.backward(q, keys, values, out, log_total, dout, dkeys, dvalues, ctx.rules)
        return None, None, None, None, dq, dkeys[nodes].to(keys.dtype), dvalues[nodes].to(values.dtype)
