"""A frozen weight that is kept in 4 or 8 bits by bitsandbytes, and unpacked for each product.

bitsandbytes' own layers cannot hold a stack of experts or a rank's shard, and its 8-bit layer also rounds the inputs,
so that a token's result would depend on its batch. Only its block formats are used here.
"""

import importlib
import logging
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from ..errors import EngineError

BLOCK = 64
"""Consecutive inputs of one output that share a scale."""
BYTES_PER_VALUE = {"int8": 1 + 2 / BLOCK, "int4": 1 / 2 + 2 / BLOCK}
WORST_ERROR = {"int8": 0.015, "int4": 0.16}
"""Half the widest gap between two levels, plus rounding to bfloat16, as a share of the block's scale."""
PACK_BLOCKS = 1 << 16
UNPACK_BLOCKS = 1 << 24
"""The library's CUDA kernels count values in 32 bits."""

aten = torch.ops.aten


class Stored(Protocol):
    """A weight in a form that has to be unpacked for a product."""

    @property
    def kind(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """`[..., outputs, inputs]`."""

    def unpack(self) -> Tensor: ...


class Packed(Stored, Protocol):
    """What a `Quantized` tensor is made from: `Blocks`, or a weight that is sharded across data ranks."""

    @property
    def device(self) -> torch.device: ...

    @property
    def nbytes(self) -> int: ...

    def select(self, index: int | Tensor) -> "Packed":
        """Index the first axis, which is a stack's experts or a table's rows."""


@dataclass(frozen=True)
class Blocks:
    kind: str
    codes: Tensor
    """`[..., outputs, blocks, bytes]`."""
    scales: Tensor
    """`[..., outputs, blocks]`: each block's largest magnitude."""
    inputs: slice
    """Which of a row's values belong to the matrix. The others are padding, or another rank's."""
    dtype: torch.dtype

    @classmethod
    def pack(cls, kind: str, matrix: Tensor, inputs: slice, device: torch.device) -> "Blocks":
        """Quantize `matrix[..., inputs]`, moving a few rows at a time to `device`.

        Blocks are counted from the whole matrix's first input, so a value is the same on any number of ranks.
        """
        first, end = inputs.start // BLOCK * BLOCK, -(-inputs.stop // BLOCK) * BLOCK
        shape = (*matrix.shape[:-1], (end - first) // BLOCK)
        codes = torch.empty(*shape, BLOCK if kind == "int8" else BLOCK // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(shape, dtype=torch.bfloat16, device=device)
        for expert in range(shape[0]) if matrix.dim() == 3 else [...]:
            parts = (each[expert].split(max(1, PACK_BLOCKS // shape[-1])) for each in (matrix, codes, scales))
            for rows, own_codes, own_scales in zip(*parts, strict=True):
                # Rounding first gives float32 and bfloat16 workers the same codes, and makes bfloat16 scales exact.
                values = rows[:, first:end].to(device, torch.bfloat16)
                values = F.pad(values, (0, end - first - values.shape[1])).contiguous().view(-1, BLOCK)
                _pack(kind, values, own_codes.flatten(0, 1), own_scales.flatten(), matrix.dtype)
        return cls(kind, codes, scales, slice(inputs.start - first, inputs.stop - first), matrix.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.inputs.stop - self.inputs.start)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales

    def with_tensors(self, *tensors: Tensor) -> "Blocks":
        return replace(self, codes=tensors[0], scales=tensors[1])

    def select(self, index: int | Tensor) -> "Blocks":
        return self.with_tensors(self.codes[index], self.scales[index])

    def unpack(self) -> Tensor:
        codes, scales = self.codes.flatten(0, -2), self.scales.flatten()
        if 0 < len(scales) <= UNPACK_BLOCKS:
            values = _unpack(self.kind, codes, scales, self.dtype)
        else:
            values = scales.new_empty(len(scales), BLOCK, dtype=self.dtype)
            for start in range(0, len(scales), UNPACK_BLOCKS):
                part = slice(start, start + UNPACK_BLOCKS)
                values[part] = _unpack(self.kind, codes[part], scales[part], self.dtype)
        return values.view(*self.scales.shape[:-1], self.scales.shape[-1] * BLOCK)[..., self.inputs].contiguous()


class Quantized(Tensor):
    """Stands in for a matrix, or a stack of them, so that a model's own code runs on it unchanged.

    Transposing it or choosing one expert leaves it packed, and indexing it with a tensor unpacks just those experts or
    rows. Any other operation works on an unpacked copy. A sharded weight is one too, which unpacking gathers.
    """

    blocks: Packed
    transposed: bool
    """Whether the last two axes are inputs and outputs, in that order."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, blocks: Packed, transposed: bool = False) -> "Quantized":
        like = torch.empty(blocks.shape, device="meta")
        like = like.mT if transposed else like
        self: Quantized = cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=blocks.dtype, device=blocks.device
        )
        self.blocks, self.transposed = blocks, transposed
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        own = args[0] if args and isinstance(args[0], Quantized) else None
        if own is not None and op._schema.is_mutable:
            raise EngineError("its code changes a weight in place, so it cannot be quantized or sharded")
        # torch requires a view to be an inference tensor only if its base is one.
        with torch.inference_mode(own.is_inference()) if own is not None and op.is_view else nullcontext():
            if own is not None and (result := own._shortcut(op, *args[1:])) is not None:
                return result
            args, kwargs = tree_map(unpacked, (args, kwargs or {}))
            return op(*args, **kwargs)

    def _shortcut(self, op: Any, *args: Any) -> Tensor | None:
        if op in (aten.detach.default, aten.alias.default):
            return Quantized(self.blocks, self.transposed)
        if op in (aten.t.default, aten.transpose.int, aten.permute.default):
            order = op(torch.empty((2, 3, 4)[-self.dim() :], device="meta"), *args).shape
            return Quantized(self.blocks, not self.transposed) if order[-2:] == (4, 3) else None
        if self.dim() == 3 and op is aten.select.int and args[0] == 0:
            return Quantized(self.blocks.select(args[1]), self.transposed)
        if self.dim() == 3 and op is aten.index.Tensor and [getattr(each, "ndim", 0) for each in args[0]] == [1]:
            return unpacked(Quantized(self.blocks.select(args[0][0]), self.transposed))
        if self.dim() == 2 and not self.transposed and op in (aten.embedding.default, aten.index.Tensor):
            rows, *others = [args[0]] if op is aten.embedding.default else args[0]
            return None if others or rows.dtype is torch.bool else self.blocks.select(rows).unpack()
        return None

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.blocks.nbytes

    def data_ptr(self) -> NoReturn:
        raise EngineError("a kernel cannot read a quantized weight in place")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Quantized({self.blocks.kind}, {list(self.shape)})"


def unpacked(weight: Tensor) -> Tensor:
    """The weight as a plain tensor. Do not keep it, since for a quantized weight it is a full-size copy."""
    if not isinstance(weight, Quantized):
        return weight
    return weight.blocks.unpack().mT if weight.transposed else weight.blocks.unpack()


@cache
def library() -> Any:
    """`bitsandbytes.functional`, which is imported only for a worker that quantizes."""
    # On some CPUs, importing it fetches a kernel from the hub if `kernels` can be imported, and warns if not.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    hidden, modules["kernels"] = modules.get("kernels"), None
    try:
        return importlib.import_module("bitsandbytes.functional")
    except ImportError as error:
        raise EngineError(f"quantizing needs bitsandbytes, which `tinsmith[worker]` installs ({error})") from error
    finally:
        del modules["kernels"]
        modules.update({"kernels": hidden} if hidden else {})


def _pack(kind: str, values: Tensor, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
    """Fill `codes` and `scales`, and check them.

    The check at load cannot see a fault here, since both of its sides read the same quantized weights.
    """
    if kind == "int8":
        made, state = library().quantize_blockwise(values, _levels(values.device), blocksize=BLOCK)
    else:
        made, state = library().quantize_4bit(values, blocksize=BLOCK, quant_type="nf4")
    codes.copy_(made.view_as(codes))
    scales.copy_(state.absmax)
    errors = _unpack(kind, codes, scales, dtype).float().sub_(values).abs_().amax(1)
    if not (errors <= WORST_ERROR[kind] * values.abs().amax(1) + 1e-30).all():
        raise EngineError(f"it does not come back from {kind}: it is not finite, or bitsandbytes fails on this device")


def _unpack(kind: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`[blocks, BLOCK]`."""
    bits = library()
    state = bits.QuantState(scales.float(), torch.Size((len(codes), BLOCK)), blocksize=BLOCK, dtype=dtype)
    if kind == "int8":
        state.code = _levels(codes.device)
        values: Tensor = bits.dequantize_blockwise(codes, state)
    else:
        state.quant_type = "nf4"
        values = bits.dequantize_4bit(codes.view(-1, 1), state)
    return values


@cache
def _levels(device: torch.device) -> Tensor:
    """Evenly spaced levels from -1 to 1. The library's default ones are made for an optimizer's moments."""
    levels: Tensor = library().create_linear_map().to(device)
    return levels
