"""Unpacks the weights of FP8 and MXFP4 checkpoints as they are read, and refuses any other quantization.

transformers then sees an ordinary checkpoint. Its own quantizers replace layers with ones that take no adapter, and
fetch kernels from the hub. When told to unpack, they reject a matrix that ends in a part of a block, as DeepSeek's do.
Workers and merged exports share this module. Importing it loads torch.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

METHODS = ("fp8", "mxfp4")
SCALE_NAMES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
ACTIVATION_SCALE_NAMES = ("activation_scale", "input_scale", "qscale_act")
"""These are ignored, since activations are not quantized."""
ADVICE = "use the unquantized checkpoint, with --quantize int8 or int4 to keep it small"


class PackingError(ValueError):
    pass


@dataclass(frozen=True)
class Packing:
    """How a checkpoint says that its weights are stored."""

    method: str | None = None
    block: tuple[int, ...] = ()
    """The rows and columns that share an FP8 scale."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Packing":
        """Read config.json's content, and raise for a method that cannot be unpacked."""
        if (stated := next(_quantization_configs(config), None)) is None:
            return cls()
        unnamed = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & {*stated} else "an unnamed method"
        method = str(stated.get("quant_method") or ("mlx" if "quantization" in config else unnamed)).lower()
        if method not in METHODS:
            raise PackingError(f"it is quantized with {method}, and only fp8 and mxfp4 can be unpacked; {ADVICE}")
        return cls(method, tuple(stated.get("weight_block_size") or ()))

    def unpack(self, stored: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        """Replace each packed weight and its scales, which are safetensors slices, with one that reads as plain."""
        weights = {
            key: own for key, own in stored.items() if not (self.method and key.endswith(ACTIVATION_SCALE_NAMES))
        }
        for key, values in stored.items():
            kind, stem = values.get_dtype(), key.removesuffix("_blocks")
            if kind == "U8" and stem != key and f"{stem}_scales" in weights:
                scales = weights.pop(f"{stem}_scales")
                weights[stem] = _Unread(stem, partial(_from_mxfp4, dtype), weights.pop(key), scales)
            elif kind.startswith("F8") and (scale := _scale_key(key, weights)):
                weights[key] = _Unread(key, partial(_from_fp8, self.block, dtype), values, weights.pop(scale))
            elif kind == "I8" and self.method == "fp8" and (scale := _scale_key(key, weights)):
                weights[key] = _Unread(key, partial(_from_fp4, dtype), values, weights.pop(scale))
            elif key.endswith(".weight") and (kind[0] in "IU" or (kind.startswith("F8") and self.method)):
                # transformers would cast the codes as if they were values.
                weights[key] = _Unread(key, partial(_refuse, kind))
        return weights


class _Unread:
    """Like a safetensors slice, it is read by `[...]`."""

    def __init__(self, name: str, make: Callable[..., Tensor], *slices: Any) -> None:
        self._name, self._make, self._slices = name, make, slices

    def __getitem__(self, index: Any) -> Tensor:
        try:
            return self._make(*(each[...] for each in self._slices))[index]
        except (ValueError, AssertionError) as error:
            raise PackingError(f"its weight {self._name} cannot be unpacked: {error}") from None


def _quantization_configs(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A multimodal model may have one in its text config only, as Kimi K2.5 does."""
    for name, value in config.items():
        if value and isinstance(value, dict):
            yield from [value] if name == "quantization_config" else _quantization_configs(value)


def _scale_key(key: str, weights: Mapping[str, Any]) -> str | None:
    """Stacked experts have no `.weight` in their keys."""
    owner = key.removesuffix(".weight")
    names = [f"{owner}.{name}" for name in SCALE_NAMES] if owner != key else [f"{key}_scale_inv", f"{key}_scale"]
    return next((name for name in names if name in weights), None)


def _refuse(kind: str) -> Tensor:
    raise ValueError(f"it is stored as {kind} without scales of a known form; {ADVICE}")


def _from_fp8(block: tuple[int, ...], dtype: torch.dtype, values: Tensor, scales: Tensor) -> Tensor:
    """There is one scale for the tensor, or one for each expert, row or block."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(*scales.shape, *[1] * (values.dim() - scales.dim()))
    *experts, rows, columns = values.shape
    if scales.dim() != values.dim() or scales.shape[:-2].numel() not in (1, *experts):
        raise ValueError(f"scales of shape {list(scales.shape)} do not fit its shape {list(values.shape)}")
    height, width = map(_block_side, (rows, columns), scales.shape[-2:], block or (0, 0))
    whole = torch.empty(values.shape, dtype=dtype)
    scales = scales.expand(*experts, -1, -1)
    for own, codes, grid in zip(*(each.reshape(-1, *each.shape[-2:]) for each in (whole, values, scales)), strict=True):
        spread = grid.repeat_interleave(width, 1)[:, :columns].repeat_interleave(height, 0)[:rows]
        own.copy_(spread.mul_(codes.float()))
    return whole


def _block_side(size: int, count: int, stated: int) -> int:
    if stated and -(-size // stated) == count:
        return stated
    if size % count:
        raise ValueError(f"{count} scales do not fit a side of {size}")
    return size // count


def _from_mxfp4(dtype: torch.dtype, blocks: Tensor, scales: Tensor) -> Tensor:
    """`[experts, inputs, outputs]`. The conversion needs several times its result, so it takes one expert at a time."""
    experts, outputs, groups, width = blocks.shape
    whole = torch.empty(experts, 2 * groups * width, outputs, dtype=dtype)
    for own, codes, exponents in zip(whole, blocks, scales, strict=True):
        own.copy_(convert_moe_packed_tensors(codes[None], exponents[None], dtype=dtype)[0])
    return whole


def _from_fp4(dtype: torch.dtype, values: Tensor, scales: Tensor) -> Tensor:
    """An MXFP4 matrix in an FP8 checkpoint, as DeepSeek V4's experts are."""
    if scales.itemsize != 1 or values.dim() != 2 or values.numel() != 16 * scales.numel():
        return _refuse("I8")
    blocks = values.view(torch.uint8).view(1, len(values), -1, 16)
    return _from_mxfp4(dtype, blocks, scales.view(torch.uint8)[None])[0].T.contiguous()
