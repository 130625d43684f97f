"""Multi-head latent attention (MLA) with a compressed cache.

Every head's keys and values are linear in one short latent per token, through `kv_b_proj`. Sampling caches only that
latent and the rotary key that all heads share. It moves `kv_b_proj` to the other side of each product: its key rows
map the queries into the latent space, and its value rows map the results out of it. Training caches nothing, and keeps
the model's own form, whose heads are narrower, unless it has to give the same bits as sampling.

Axes: T tokens, H heads, C the latent, I and O a product's inputs and outputs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from ..layers.frozen import Weight
from ..layers.invariant import Matmul
from ..lora.linear import LoraLinear, lora_linear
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

    def turned(self) -> "Half":
        """The same rows in the other direction, which is that of their gradient."""
        return self._replace(transposed=not self.transposed)


AddAdapters = Callable[[Updates, Half, Tensor, Tensor], None]


def add_adapters(updates: Updates, half: Half, x_THI: Tensor, y_THO: Tensor, matmul: Matmul = torch.matmul) -> None:
    """Add each adapter's share of the product to its rows of `y`."""
    for term in terms_at(updates.routes, half.site, len(x_THI)):
        x_HTI, b = x_THI[term.rows].transpose(0, 1).float(), half.of(term.b)
        first, second = (b, term.a) if half.transposed else (term.a.T, b.mT)
        y_THO[term.rows].add_(matmul(matmul(x_HTI, first), second).mul_(term.scale).transpose(0, 1))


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
        self._matmul: Matmul = torch.matmul
        self._share: Callable[[str, Tensor], Tensor] = lambda _, x: x

    def compress_in_training(self, matmul: Matmul, share: Callable[[str, Tensor], Tensor] | None) -> None:
        """Give training the arithmetic of sampling. On several ranks, `share` prepares the input of a named layer."""
        self._matmul, self._share = matmul, share or self._share
        self.add_adapters = partial(add_adapters, matmul=matmul)
        for layer in self.halves:
            layer.forward = partial(self._run_compressed, layer, layer.forward)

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

    def _run_compressed(self, layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """This wraps a layer and not a pass, since the backward pass may run the layer again."""
        if "tinsmith_attention" not in kwargs or layer.expand_kv is _unexpanded:
            return forward(*args, **kwargs)
        with self.compressed(kwargs["tinsmith_attention"]) as kwargs["tinsmith_attention"]:
            return forward(*args, **kwargs)

    def _attend(
        self, attention: Attention, layer: Any, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules
    ) -> Tensor:
        if layer not in self.halves:
            return attention(layer, q_THD, k_THD, v_THD, rules)
        (keys, values), projection, latent_T1C = self.halves[layer], layer.kv_b_proj, v_THD
        cached = self._share(keys.site, torch.cat([latent_T1C, k_THD], -1))
        plain, rotary = q_THD[..., keys.rows], q_THD[..., keys.rows.stop :]
        queries = torch.cat([self._multiply(projection, keys, plain), rotary], -1)
        rules = replace(rules, scale=rules.scale or q_THD.shape[2] ** -0.5)
        mixed_THC = attention(layer, queries, cached, cached, rules)[..., : latent_T1C.shape[2]]
        return self._multiply(projection, values, mixed_THC)

    def _multiply(self, projection: LoraLinear, half: Half, x_THI: Tensor) -> Tensor:
        update = _HalfUpdate(self._matmul, half, projection.router.updates, self.add_adapters)
        return lora_linear(x_THI, _HalfWeight(self._matmul, half, projection.frozen), update)


class _HalfWeight(NamedTuple):
    """A half as the frozen weight of a linear layer, in which each head has a matrix of its own."""

    matmul: Matmul
    half: Half
    whole: Weight

    def forward(self, x: Tensor) -> Tensor:
        weight = self.half.of(self.whole.matrix)
        y_HTO = self.matmul(x.transpose(0, 1), weight if self.half.transposed else weight.mT)
        return y_HTO.transpose(0, 1).contiguous()

    def backward(self, dy: Tensor) -> Tensor:
        return self._replace(half=self.half.turned()).forward(dy)


class _HalfUpdate(NamedTuple):
    """What the adapters of a pass add to a half."""

    matmul: Matmul
    half: Half
    updates: Updates
    add: AddAdapters

    def forward(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        self.add(self.updates, self.half, x, y)
        return ()

    def backward(self, x: Tensor, saved: Sequence[Tensor], dy: Tensor, dx: Tensor | None) -> None:
        half, matmul = self.half, self.matmul
        if dx is not None:
            self.add(self.updates, half.turned(), dy, dx)
        # B meets the side of the heads, and A that of the latent, whichever of them is the input.
        heads_THD, latents_THC = (x, dy) if half.transposed else (dy, x)
        for rows, scale, a, b, gradient in terms_at(self.updates.routes, half.site, len(x)):
            if gradient:
                heads_HTD, latents_HTC = heads_THD[rows].transpose(0, 1), latents_THC[rows].transpose(0, 1).contiguous()
                da = matmul(matmul(heads_HTD, half.of(b)).flatten(0, 1).T, latents_HTC.flatten(0, 1))
                gradient[0].add_(da.mul_(scale))
                half.of(gradient[1]).add_(matmul(heads_HTD.mT, matmul(latents_HTC, a.T)).mul_(scale))


def _halves(layer: Any) -> tuple[Half, Half]:
    site, keys, size = layer.kv_b_proj.site, layer.qk_nope_head_dim, layer.qk_nope_head_dim + layer.v_head_dim
    return Half(site, slice(0, keys), size, transposed=True), Half(site, slice(keys, size), size, transposed=False)


def _unexpanded(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    """The model passes these on to the attention hook as its keys and values."""
    return rotary_key, latent
