"""A model's parameters under llama.cpp's names, in its layouts and at a precision."""

import re
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, LlamaFileType
from torch import Tensor

from .architecture import Architecture

PRECISIONS = {
    "float32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "bfloat16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "float16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_ALWAYS_FLOAT32 = re.compile("ffn_gate_inp|ssm_conv1d")
"""Rounding a router changes its choices, and llama.cpp's convolution takes nothing else."""


def text_parameters(outline: Any, unties: bool) -> dict[str, str]:
    """Each parameter of the text model, and its name in a model that has only text. Towers are left out."""
    decoder, head = outline.get_decoder(), outline.get_output_embeddings()
    prefix = {module: name for name, module in outline.named_modules()}
    names = {f"{prefix[decoder]}.{name}": f"model.{name}" for name, _ in decoder.named_parameters()}
    # Without an unembedding, llama.cpp uses the embedding.
    if unties or head.weight is not outline.get_input_embeddings().weight:
        names[f"{prefix[head]}.weight"] = "lm_head.weight"
    return names


class Layout:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._config = architecture, architecture.config
        self._names = gguf.get_tensor_name_map(architecture.family, self._config.num_hidden_layers)

    def tensors(self, parameter: str, value: Tensor) -> Iterator[tuple[str, Tensor]]:
        """What a text model's parameter becomes. A value on the meta device gives the names and shapes."""
        for name, tensor in self._arranged(parameter, value):
            if (own := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
                raise ValueError(f"llama.cpp's {self._architecture.name} has no place for {parameter}")
            yield own, tensor

    def _arranged(self, name: str, value: Tensor) -> Iterator[tuple[str, Tensor]]:
        architecture = self._architecture
        if ".linear_attn." in name:
            yield from self._delta_net(name, value)
        elif name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), value.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", value
        elif architecture.is_hybrid and name.endswith("norm.weight"):
            yield name, value + 1  # These norms store their scale's distance from 1.
        elif architecture.family == MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", name):
            # transformers rotates a head's first half with its second, and llama.cpp's Llama each pair of neighbours.
            yield name, value.unflatten(0, (-1, 2, architecture.head_size // 2)).transpose(1, 2).flatten(0, 2)
        else:
            yield name, value

    def _delta_net(self, name: str, value: Tensor) -> Iterator[tuple[str, Tensor]]:
        config, part = self._config, name.partition(".linear_attn.")[2].removesuffix(".weight")
        heads, size = config.linear_num_key_heads, config.linear_key_head_dim
        if part == "in_proj_qkvz":  # Qwen3-Next keeps the four together for each key head.
            values = size * config.linear_num_value_heads // heads
            *qkv, z = (
                each.flatten(0, 1) for each in value.unflatten(0, (heads, -1)).split([size, size, values, values], 1)
            )
            yield name.replace("qkvz", "qkv"), torch.cat(qkv)
            yield name.replace("qkvz", "z"), z
            return
        if self._architecture.family != MODEL_ARCH.QWEN3NEXT:
            if part in ("in_proj_qkv", "conv1d"):
                value = torch.cat([value[: 2 * heads * size], self._tiled(value[2 * heads * size :])])
            elif part != "norm":
                value = self._tiled(value.T).T if part == "out_proj" else self._tiled(value)
        if part == "A_log":
            value = -value.exp()
        yield name.replace("dt_bias", "dt_proj.bias"), value.squeeze(1) if part == "conv1d" else value

    def _tiled(self, rows: Tensor) -> Tensor:
        """transformers keeps a key head's value heads together, and llama.cpp's Qwen3.5 deals them out in turn."""
        keys, values = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        return torch.unflatten(rows, 0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)


def stored_type(name: str, shape: torch.Size, dtype: str) -> GGMLQuantizationType:
    wanted = PRECISIONS[dtype][0]
    if len(shape) < 2 or _ALWAYS_FLOAT32.search(name):
        return GGMLQuantizationType.F32
    return GGMLQuantizationType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def encoded(name: str, tensor: Tensor, kind: GGMLQuantizationType) -> np.ndarray:
    limit = torch.finfo(torch.float16 if kind == GGMLQuantizationType.F16 else torch.float32).max
    if not all(abs(bound) <= limit for bound in tensor.aminmax()):
        raise ValueError(f"{name} has a value that is not finite as {kind.name}")
    return gguf.quantize(tensor.contiguous().numpy(), kind)
