"""Replaces a model's activations with calls to `activations.c`. A gated MLP's product is part of the same call."""

import ctypes
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from ...layers.recompute import GatedMlp, with_recipe
from ...lora.stacks import is_expert_stack
from .library import Library, require_floats

SILU, GELU_TANH = (1.0, 0.0), (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
CURVES: dict[Any, tuple[float, float]] = {
    F.silu: SILU,
    nn.SiLU: SILU,
    activations.SiLUActivation: SILU,
    activations.GELUTanh: GELU_TANH,
    activations.NewGELUActivation: GELU_TANH,
}
"""The factors of `x` and of its cube, by an activation's function or class."""


def fuse_activations(library: Library, module: Any) -> None:
    if curve := CURVES.get(type(module)):
        module.forward = Activation(library, *curve)
    elif curve := CURVES.get(type(stock := getattr(module, "act_fn", None))) or CURVES.get(stock):
        fused = Activation(library, *curve)
        if isinstance(module.forward, GatedMlp):
            module.forward = module.forward._replace(gate=fused)
        elif is_expert_stack(module):  # Its children are dropped with it, and so get no call of their own.
            vars(module)["act_fn"] = fused
            if hasattr(module, "_apply_gate") and module._apply_gate.__name__ == "_default_apply_gate":
                module._apply_gate = lambda both: fused(*both.chunk(2, -1))


class Activation:
    """`activation(x)`, times `up` if that is given. The backward pass keeps only these arguments."""

    def __init__(self, library: Library, linear: float, cubic: float) -> None:
        self._function, self._curve = library.functions.activate, (ctypes.c_float * 2)(linear, cubic)
        self.address = ctypes.addressof(self._curve)

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.forward(*inputs)
        return with_recipe(_Activate.apply(self, *inputs), self.forward, *inputs)  # type: ignore[no-untyped-call]

    def forward(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        self._run(x, up, None, y := x.new_empty(x.shape), None)
        return y

    def backward(self, dy: Tensor, x: Tensor, up: Tensor | None = None) -> tuple[Tensor, ...]:
        dx, dup = x.new_empty(x.shape), None if up is None else x.new_empty(x.shape)
        self._run(x, up, dy.float().expand_as(x).contiguous(), dx, dup)
        return (dx,) if dup is None else (dx, dup)

    def _run(self, x: Tensor, up: Tensor | None, dy: Tensor | None, y: Tensor, dup: Tensor | None) -> None:
        rows = require_floats(y, width := (shape := x.shape)[-1])
        if up is not None and (up.shape != shape or up.dtype is not torch.float32):
            raise ValueError(f"{up.dtype} {tuple(up.shape)} does not suit a gate of {tuple(shape)}")
        if len(shape) == 2 and x.stride(1) == 1 and (up is None or up.stride() == x.stride()):
            stride = x.stride(0)
        else:
            x, up, stride = x.contiguous(), None if up is None else up.contiguous(), width
        addresses = [0 if own is None else own.data_ptr() for own in (x, up, dy, y, dup)]
        self._function(self.address, *addresses, rows, width, stride, torch.get_num_threads())


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, *inputs: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(*inputs)
        return activation.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.activation.backward(dy, *ctx.saved_tensors)
