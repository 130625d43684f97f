"""Runs a bfloat16 model in float32, without a float32 copy of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..layers.quantized import unpacked

PIECE = 1 << 24
"""The most values of a matrix that are held in float32 at a time."""
LOOKUPS = {"aten::embedding", "aten::index", "aten::index_select", "aten::gather"}


@contextmanager
def widened() -> Iterator[None]:
    """Within this context, each operation widens its bfloat16 inputs, and nothing is rounded to bfloat16.

    So activations are float32 throughout, and a weight is float32 only while it is being used. It has no backward pass.
    """
    with torch.no_grad(), _Convolutions(), _Operations():  # type: ignore[no-untyped-call]
        yield


class _Convolutions(TorchFunctionMode):
    """A convolution refuses mixed dtypes before it is dispatched."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv1d:
            return func(*_widen(args), **{name: _widen(value) for name, value in (kwargs or {}).items()})
        return func(*args, **kwargs or {})


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if op.is_view:  # Such as a weight's transpose, or one expert of a stack.
            return op(*args, **kwargs)
        if kwargs.get("dtype") is torch.bfloat16:
            kwargs["dtype"] = torch.float32
        if op._schema.name in LOOKUPS:
            return _widen(op(*args, **kwargs))
        if (product := PRODUCTS.get(op.name())) and not kwargs:
            return product(*args)
        written = int(op._schema.is_mutable)  # A write to a copy would be lost.
        return op(*args[:written], *_widen(args[written:]), **kwargs)


def _widen(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.float() if x.dtype is torch.bfloat16 else x
    return [*map(_widen, x)] if isinstance(x, list | tuple) else x


def _product(x_RI: Tensor, weight_IO: Tensor) -> Tensor:
    if weight_IO.numel() <= PIECE:
        return torch.mm(_widen(x_RI), _widen(weight_IO))
    pieces = unpacked(weight_IO).split(max(1, PIECE // len(weight_IO)), dim=1)
    return torch.cat([_widen(x_RI) @ _widen(piece) for piece in pieces], dim=1)


def _batched_product(x_ERI: Tensor, weight_EIO: Tensor) -> Tensor:
    if weight_EIO.numel() <= PIECE:
        return torch.bmm(_widen(x_ERI), _widen(weight_EIO))
    return torch.stack([_product(x_RI, weight_EIO[expert]) for expert, x_RI in enumerate(x_ERI)])


def _grouped_product(x_RI: Tensor, weight_EIO: Tensor, offs: Tensor) -> Tensor:
    """`offs` holds the end of each expert's rows."""
    y_RO = x_RI.new_zeros(len(x_RI), weight_EIO.shape[2], dtype=torch.float32)
    for expert, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        if start < end:
            y_RO[start:end] = _product(x_RI[start:end], weight_EIO[expert])
    return y_RO


PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "aten::mm": _product,
    "aten::mm.dtype": lambda x, weight, _: _product(x, weight),
    "aten::addmm": lambda bias, x, weight: _product(x, weight) + bias,
    "aten::bmm": _batched_product,
    "aten::_grouped_mm": _grouped_product,
    "transformers::grouped_mm_fallback": _grouped_product,
}
"""The operations whose weight can be too large to widen at once: an unembedding, or a stack of experts."""
