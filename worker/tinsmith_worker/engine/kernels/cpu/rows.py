"""Replaces a model's norms and rotary embedding with calls to `rows.c`."""

import ctypes
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...layers.norm import KernelNorm, is_norm
from ...layers.rotation import forward_with, rotation_by, stock_rotation
from .library import Library, require_floats


def fuse_rows(library: Library, module: Any) -> None:
    if is_norm(module) and (norm := _same_norm(library, module)):
        module.forward = norm
    elif (stock := stock_rotation(module)) and (fused := rotation_by(partial(rotate, library), stock, 8)):
        module.forward = forward_with(module, fused)


def _same_norm(library: Library, module: Any) -> "Norm | None":
    """The kernel's form of a norm that scales by `weight` or, as Gemma's does, by `1 + weight`."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(weight, Tensor) or weight.dim() != 1 or not isinstance(eps, float):
        return None
    # The second row is so small that the place of `eps` in the formula shows.
    x = torch.linspace(1, 2, len(weight)) * torch.tensor([[1], [eps**0.5]])
    expected = module(x)
    norms = Norm(library, weight.detach(), eps), Norm(library, 1 + weight.detach().float(), eps)
    return next((norm for norm in norms if torch.allclose(norm.run(x), expected, rtol=1e-5, atol=0)), None)


class Norm(KernelNorm):
    def __init__(self, library: Library, weight: Tensor, eps: float) -> None:
        self._function, self._weight, self._eps = library.functions.normalize, weight.float(), ctypes.c_float(eps)
        require_floats(self._weight, size := len(weight))
        self._size = size
        self.addresses = self._weight.data_ptr(), ctypes.addressof(self._eps)

    def run(self, x: Tensor, dy: Tensor | None = None) -> Tensor:
        rows = require_floats(x := x.contiguous(), self._size)
        if dy is not None and require_floats(dy := dy.contiguous(), self._size) != rows:
            raise ValueError(f"{tuple(dy.shape)} is no gradient for {tuple(x.shape)}")
        y = torch.empty_like(x)
        addresses = x.data_ptr(), 0 if dy is None else dy.data_ptr(), y.data_ptr()
        self._function(*addresses, *self.addresses, rows, self._size, torch.get_num_threads())
        return y


def rotate(library: Library, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
    size = cos.shape[-1]
    rows, _ = require_floats(cos, size), require_floats(sin, size)
    new_q, new_k = torch.empty_like(q), torch.empty_like(k)
    for x, y in ((q, new_q), (k, new_k)):
        heads = require_floats(x, size) // max(rows, 1)
        addresses = x.data_ptr(), y.data_ptr(), cos.data_ptr(), sin.data_ptr()
        library.functions.rotate(*addresses, rows, heads, size // 2, back, torch.get_num_threads())
    return new_q, new_k
