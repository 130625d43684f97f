"""Makes model code that no kernel replaces batch-invariant on a CPU: a row gets the same bits wherever it lies.

Most of torch's functions are invariant already. Its products are not, since their algorithm depends on the number of
rows. Nor are a few elementwise functions, which use other code for the last elements of each thread's share.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .watch import callers_of

Matmul = Callable[[Tensor, Tensor], Tensor]
P = ParamSpec("P")
R = TypeVar("R")

PRODUCTS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__}
POWERS = {torch.pow, Tensor.pow, Tensor.__pow__}
PLAIN_EXPONENTS = 0.5, 2, 3
"""torch computes these powers, and their derivatives, with correctly rounded operations."""
ELEMENTWISE = {torch.sigmoid, Tensor.sigmoid, torch.exp2, Tensor.exp2, F.silu, F.gelu, F.softplus, F.mish, F.elu}
WATCHED = {*PRODUCTS, *POWERS, *ELEMENTWISE, F.linear}
VECTORS, PIECE = 64, 16384
"""torch computes a multiple of `VECTORS` elements, up to `PIECE`, on one thread and with no remainder."""


def invariant(matmul: Matmul, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, during which torch's functions are replaced where they need to be. `matmul` must be invariant."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._EnableTorchFunction(), _Replacing(matmul):
            return function(*args, **kwargs)

    return run


def exempt(function: Callable[P, R]) -> Callable[P, R]:
    """For a kernel that such a function calls. Otherwise each look at a tensor's shape or address is intercepted."""

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return run


def find_variant_modules(model: nn.Module, run: Callable[[], Any]) -> set[nn.Module]:
    """The modules whose own code needs `invariant` during `run`. It slows every call, so the others are spared it."""
    with callers_of(model, _varies) as callers:
        run()
    return set(callers)


def linear(matmul: Matmul, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with its names for the arguments."""
    y = matmul(input, weight.T) if input.dim() > 1 else matmul(input[None], weight.T)[0]
    return y if bias is None else y + bias


def _varies(func: Any, args: Any, kwargs: Any) -> bool:
    if func in ELEMENTWISE:
        varies = bool(args)
    elif func in POWERS:
        varies = len(args) == 2 and isinstance(args[1], int | float) and args[1] not in PLAIN_EXPONENTS
    elif func in PRODUCTS:  # A rotary embedding's product has a depth of one, and so no sum.
        varies = len(args) == 2 and min(args[0].dim(), args[1].dim()) > 1 and args[0].shape[-1] > 1
    else:
        varies = func is F.linear and len(args) > 1 and args[1].dim() == 2
    return varies and "out" not in kwargs and isinstance(args[0], Tensor) and args[0].dtype is torch.float32


class _Replacing(TorchFunctionMode):
    def __init__(self, matmul: Matmul) -> None:
        self._matmul = matmul

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in WATCHED or not _varies(func, args, kwargs):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # A module further out may have this mode too.
            if func is F.linear:
                return linear(self._matmul, *args, **kwargs)
            if func in PRODUCTS:
                return self._matmul(*args, **kwargs)
            kwargs.pop("inplace", None)
            return _in_whole_vectors(lambda piece: func(piece, *args[1:], **kwargs), args[0])


def _in_whole_vectors(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The backward pass works on the same pieces, and so is invariant too."""
    flat, count = x.contiguous().view(-1), x.numel()
    flat = F.pad(flat, (0, -count % VECTORS)) if count % VECTORS else flat
    y = function(flat) if count <= PIECE else torch.cat([function(piece) for piece in flat.split(PIECE)])
    return (y[:count] if count % VECTORS else y).view(x.shape)
