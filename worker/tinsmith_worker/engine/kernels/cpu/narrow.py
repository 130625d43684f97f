"""Keeps the rounding of a training pass's narrow tensors from depending on the rows around them.

torch computes the elements that do not fill its last vectors with other code, and picks a thin product's algorithm by
the number of rows. A run's last bits would then depend on who shares its pass, and training a hybrid can double such a
difference at every step. In float64 the difference is too small to outlast the rounding to float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

ELEMENTWISE = {torch.sigmoid, Tensor.sigmoid, torch.pow, F.silu, F.softplus, F.gelu}
WHOLE_VECTORS = 64
"""Rows of a multiple of this width leave no remainder, even when two threads share them."""
MOST_ROUTED = 1024
"""A linear layer with more outputs than this is no router."""


def widen_narrow_tensors(module: Any) -> None:
    if isinstance(module, GradientCheckpointingLayer):
        module.forward = partial(_widened, module.forward)
    # These also run outside a layer: Gemma's norms do, and so do activations when the backward pass repeats them.
    for name in ("_norm", "act_fn", "_apply_gate"):
        if isinstance(part := getattr(module, name, None), nn.Module):
            vars(part)["forward"] = partial(_widened, part.forward)
        elif part:
            setattr(module, name, partial(_widened, part))


def _widened(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.is_inference_mode_enabled():  # Sampling, whose passes are too short to bear the cost.
        return function(*args, **kwargs)
    with _Widening():
        return function(*args, **kwargs)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and _is_narrow(func, args) and args[0].dtype == torch.float32:
            return func(*map(_double, args), **{name: _double(own) for name, own in kwargs.items()}).float()
        return func(*args, **kwargs)


def _is_narrow(func: Any, args: Any) -> bool:
    if func is F.linear:
        return len(args) > 1 and type(args[1]) is nn.Parameter and len(args[1]) <= MOST_ROUTED
    if func not in ELEMENTWISE or not isinstance(x := args[0], Tensor):
        return False
    return x.dim() > 1 and x.shape[-1] % WHOLE_VECTORS != 0


def _double(argument: Any) -> Any:
    return argument.double() if isinstance(argument, Tensor) else argument
