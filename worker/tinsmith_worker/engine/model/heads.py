"""Cuts an attention block by heads, so that a rank computes and caches only its own.

Each rank has whole KV heads with their query heads. If there are more ranks than KV heads, several ranks each keep a
copy of one KV head and divide its query heads.

A wrong cut could give wrong results without an error. So a block is cut only if transformers' plan says that its heads
are independent, or if its code does nothing but what the known blocks here do.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo3.modeling_olmo3 import Olmo3Attention, Olmo3RMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3Attention

from ..attention.latent import latent_width
from ..layers.rebind import names_used, same_code
from .cut import Cut, Part

USUAL = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
FUSED = {"qkv_proj": "colwise", "o_proj": "rowwise"}
LATENT = {"q_proj": "colwise", "q_b_proj": "colwise", "kv_b_proj": "colwise", "o_proj": "rowwise"}
"""Plans in transformers' terms for the layers of a usual block, of Phi's and of MLA's."""
BEFORE_HEADS = ("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm")
"""These make MLA's latents, which all heads read."""
ELEMENTWISE = ("use_qk_norm", "key_multiplier", "clip_qkv", "clamp_")
"""What GLM, Falcon-H1 and OLMoE add to the usual block's code."""
PER_HEAD = "replicated_with_grad_allreduce"
"""How a plan marks a norm that all heads share."""


class _Heads(NamedTuple):
    queries: int
    kv: int
    ranks: int

    def part(self, size: int, of_kv: bool) -> Part:
        return Part(size, self.kv if of_kv or self.kv >= self.ranks else self.queries)


def cut_by_heads(block: Any, planned: Mapping[str, str | None], ranks: int) -> dict[str, Cut]:
    """Cuts by the names within the block, or none if it must stay whole. `planned` has the styles of its children."""
    styles = _styles(block, planned)
    layers = {name: layer for name, layer in block.named_children() if styles.get(name) in ("colwise", "rowwise")}
    last = [layer for name, layer in layers.items() if styles[name] == "rowwise"]
    value_size = _value_size(block)
    if len(last) != 1 or len(layers) == 1 or not value_size or {*map(type, layers.values())} != {nn.Linear}:
        return {}
    queries = last[0].in_features // value_size
    heads = _Heads(queries, queries // getattr(block, "num_key_value_groups", 1), ranks)
    # Sharing a KV head needs to know which layers make it.
    if heads.kv < ranks and (queries < ranks or ranks % heads.kv or not layers.keys() <= {*USUAL, *FUSED}):
        return {}

    cuts = {}
    for name, layer in layers.items():
        if styles[name] == "rowwise":
            cuts[name] = Cut("inputs", (heads.part(layer.in_features, False),))
        elif name in FUSED and styles is FUSED:
            keys = heads.part(heads.kv * value_size, True)
            cuts[name] = Cut("outputs", (heads.part(queries * value_size, False), keys, keys))
        else:
            cuts[name] = Cut("outputs", (heads.part(layer.out_features, name in ("k_proj", "v_proj")),))
    grain = 1 if latent_width(block) else math.gcd(getattr(block, "head_dim", 0), value_size)
    if any(part.size % (part.heads * grain) for cut in cuts.values() for part in cut.parts):
        return {}
    return _with_other_weights(block, cuts, styles, heads)


def keep_own_heads(block: Any, own_inputs: int) -> None:
    """Correct the counts of heads that the block's code reads. `own_inputs` is the width of this rank's last layer."""
    queries = own_inputs // _value_size(block)
    if hasattr(block, "num_key_value_groups"):
        block.num_key_value_groups = min(block.num_key_value_groups, queries)
    if _is_fused(block):
        block.config = _OwnConfig(block.config, queries)
        block.num_key_value_heads = queries // block.num_key_value_groups


class SpreadNorm(nn.Module):
    """Stands in for an RMS norm over all heads' features, of which this rank has only some."""

    def __init__(self, norm: Any, width: int, total: Callable[[Tensor], Tensor]) -> None:
        """`total` sums over the ranks, and `width` counts the features of all of them."""
        super().__init__()
        self.weight, self._eps, self._width, self._total = norm.weight, norm.variance_epsilon, width, total

    def forward(self, x: Tensor) -> Tensor:
        squares = self._total(torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square())
        normalized: Tensor = x * torch.rsqrt(squares / self._width + self._eps) * self.weight
        return normalized.to(x.dtype)


class _OwnConfig:
    """The model's config with this rank's count of heads. A copy would miss later changes, such as of the attention."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)


def _styles(block: nn.Module, planned: Mapping[str, str | None]) -> Mapping[str, str | None]:
    names = set(names_used(block))
    if latent_width(block):
        return {} if any("heads" in name for name in names) else LATENT
    if "rowwise" in planned.values():
        return planned
    if _is_fused(block):
        return FUSED
    return USUAL if names <= {*_names_of(GptOssAttention), *_names_of(Olmo3Attention), *ELEMENTWISE} else {}


def _with_other_weights(
    block: Any, cuts: dict[str, Cut], styles: Mapping[str, str | None], heads: _Heads
) -> dict[str, Cut]:
    """Add the cuts of what is not a linear layer. Returns none if any weight's meaning is unknown."""
    if styles is USUAL and not all(list(child.parameters()) for child in block.children()):
        return {}  # Without a weight, nothing tells whether a norm is over one head or all.
    for name, weight in block.named_parameters():
        owner = name.partition(".")[0]
        if owner in cuts or styles.get(owner) == PER_HEAD or (styles is LATENT and owner in BEFORE_HEADS):
            continue
        if name == "sinks" and weight.shape == (heads.queries,):
            cuts[name] = Cut("outputs", (heads.part(heads.queries, False),))
            continue
        if owner not in ("q_norm", "k_norm") or (normed := cuts.get(owner.replace("norm", "proj"))) is None:
            return {}
        if weight.shape == (getattr(block, "head_dim", None),):  # All heads share it.
            continue
        norm = block.get_submodule(owner)
        known = any(same_code(norm.forward, own.forward) for own in (LlamaRMSNorm, Olmo3RMSNorm))
        if weight.shape != (normed.size,) or not known:
            return {}
        cuts[owner] = normed
    return cuts


def _value_size(block: nn.Module) -> int:
    size = getattr(block, "v_head_dim", None) or getattr(block, "head_dim", None)
    return size if isinstance(size, int) else 0


def _is_fused(block: nn.Module) -> bool:
    return names_used(block) == _names_of(Phi3Attention)


def _names_of(known: type[nn.Module]) -> tuple[str, ...]:
    names: tuple[str, ...] = inspect.unwrap(known.forward).__code__.co_names
    return names
