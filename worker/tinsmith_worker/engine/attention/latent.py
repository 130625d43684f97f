"""Multi-head latent attention (MLA) with a compressed cache.

Every head's keys and values are linear in one short latent per token, through `kv_b_proj`. Sampling caches only that
latent and the rotary key that all heads share. It moves `kv_b_proj` to the other side of each product: its key rows
map the queries into the latent space, and its value rows map the results out of it. Training caches nothing, and keeps
the model's own form, whose heads are narrower.

Axes: T tokens, H heads, C the latent, I and O a product's inputs and outputs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from ..lora.linear import LoraLinear
from ..lora.routes import Updates, terms_at
from .hook import Attention, LayerRules


def latent_width(module: nn.Module) -> int | None:
    """How many values an MLA layer caches for a token, or None for any other module.

    Every MLA architecture copies the method with which DeepSeek V3 expands its latents, and we rely on what it does.
    """
    own, known = getattr(getattr(type(module), "expand_kv", None), "__code__", None), DeepseekV3Attention.expand_kv
    if any(getattr(own, part, None) != getattr(known.__code__, part) for part in ("co_code", "co_names")):
        return None
    layer: Any = module
    return int(layer.kv_lora_rank + layer.qk_rope_head_dim)


class Half(NamedTuple):
    """The rows of `kv_b_proj` that give each head's keys, or those that give its values."""

    site: str
    rows: slice
    """Among one head's rows."""
    head_rows: int
    transposed: bool
    """Whether the product leads into the latent space."""

    def of(self, matrix: Tensor) -> Tensor:
        """`[H, rows, columns]` of the weight, or of an adapter's B."""
        return matrix.view(-1, self.head_rows, matrix.shape[1])[:, self.rows]


AddAdapters = Callable[[Updates, Half, Tensor, Tensor], None]


def add_adapters(updates: Updates, half: Half, x_THI: Tensor, y_THO: Tensor) -> None:
    """Add each adapter's share of the product to its rows of `y`."""
    for term in terms_at(updates.routes, half.site, len(x_THI)):
        x_HTI, b = x_THI[term.rows].transpose(0, 1).float(), half.of(term.b)
        y_HTO = x_HTI @ b @ term.a if half.transposed else x_HTI @ term.a.T @ b.mT
        y_THO[term.rows].add_(y_HTO.transpose(0, 1), alpha=term.scale)


class LatentLayers:
    """The MLA layers of an adapted model. Most models have none."""

    def __init__(self, model: nn.Module) -> None:
        self.halves: dict[Any, tuple[Half, Half]] = {
            layer: _halves(layer)
            for layer in model.modules()
            if latent_width(layer) and isinstance(layer.kv_b_proj, LoraLinear)
        }
        self.add_adapters: AddAdapters = add_adapters
        """A CUDA kernel replaces this."""

    @contextmanager
    def compressed(self, attention: Attention) -> Iterator[Attention]:
        """The attention to give the model in place of one that has a KV cache, for as long as the context lasts.

        For MLA layers `attention` then gets one KV head, and the same tensor as keys and as values.
        """
        before = {layer: layer.expand_kv for layer in self.halves}
        for layer in self.halves:
            layer.expand_kv = _unexpanded
        try:
            yield partial(self._attend, attention) if self.halves else attention
        finally:
            for layer, expand in before.items():
                layer.expand_kv = expand

    def _attend(
        self, attention: Attention, layer: Any, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules
    ) -> Tensor:
        if layer not in self.halves:
            return attention(layer, q_THD, k_THD, v_THD, rules)
        (keys, values), projection, latent_T1C = self.halves[layer], layer.kv_b_proj, v_THD
        cached = torch.cat([latent_T1C, k_THD], -1)
        plain, rotary = q_THD[..., keys.rows], q_THD[..., keys.rows.stop :]
        queries = torch.cat([self._multiply(projection, keys, plain), rotary], -1)
        rules = replace(rules, scale=rules.scale or q_THD.shape[2] ** -0.5)
        mixed_THC = attention(layer, queries, cached, cached, rules)[..., : latent_T1C.shape[2]]
        return self._multiply(projection, values, mixed_THC)

    def _multiply(self, projection: LoraLinear, half: Half, x_THI: Tensor) -> Tensor:
        weight = half.of(projection.frozen.matrix)
        y_THO = torch.bmm(x_THI.transpose(0, 1), weight if half.transposed else weight.mT).transpose(0, 1).contiguous()
        self.add_adapters(projection.router.updates, half, x_THI, y_THO)
        return y_THO


def _halves(layer: Any) -> tuple[Half, Half]:
    site, keys, size = layer.kv_b_proj.site, layer.qk_nope_head_dim, layer.qk_nope_head_dim + layer.v_head_dim
    return Half(site, slice(0, keys), size, transposed=True), Half(site, slice(keys, size), size, transposed=False)


def _unexpanded(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    """The model passes these on to the attention hook as its keys and values."""
    return rotary_key, latent
