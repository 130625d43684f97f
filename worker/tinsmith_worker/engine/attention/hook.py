"""The hook through which transformers' model code calls our attention, and the shared attention arithmetic."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

IMPLEMENTATION = "tinsmith"
MAX_SCORES = 1 << 24


@dataclass(frozen=True)
class LayerRules:
    """A layer's attention options, apart from causal masking."""

    scale: float | None
    window: int | None
    softcap: float | None
    sinks_H: Tensor | None


class Attention(Protocol):
    """Computes attention for one pass, and knows which of its tokens attend to which."""

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        """Return `[tokens, heads, head size]`."""


def attention_hook(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tinsmith_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Holds no state: the pass's `Attention` arrives as a keyword of the model's forward call."""
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    rules = LayerRules(scaling, sliding_window, softcap, s_aux)
    return tinsmith_attention(module, q, k, v, rules).unsqueeze(0), None


class Mask:
    """Which keys each query sees. It is built once for each window size and shared by all layers."""

    def __init__(self, visible_BQK: np.ndarray, query_positions: np.ndarray, key_positions: np.ndarray) -> None:
        self._visible = visible_BQK
        self._positions_BQ, self._positions_BK = query_positions, key_positions
        self._biases: dict[int | None, Tensor] = {}

    def bias(self, window: int | None, like: Tensor) -> Tensor:
        if window not in self._biases:
            visible = self._visible
            if window is not None:
                visible = visible & (self._positions_BK[:, None, :] > self._positions_BQ[:, :, None] - window)
            hidden = torch.from_numpy(~visible[:, None]).to(like.device)
            self._biases[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._biases[window]


class CausalMask:
    """The mask of a block that is one whole sequence, for which the fused kernel needs no mask tensor."""

    def __init__(self) -> None:
        self._biases: dict[int | None, Tensor] = {}

    def bias(self, window: int | None, like: Tensor) -> Tensor:
        if window not in self._biases:
            length = like.shape[2]
            blocked = like.new_full((length, length), -torch.inf)
            self._biases[window] = blocked.triu(1).add_(blocked.tril_(-(window or length)))
        return self._biases[window]


def attend(q_BQHD: Tensor, k_BKHD: Tensor, v_BKHD: Tensor, mask: Mask | CausalMask, rules: LayerRules) -> Tensor:
    """Attention within each block."""
    q, k, v = q_BQHD.transpose(1, 2), k_BKHD.transpose(1, 2), v_BKHD.transpose(1, 2)
    fused = rules.softcap is None and rules.sinks_H is None
    # On CUDA, SDPA's masked kernel lacks grouped-query attention, and its fallback materializes every score.
    if not fused or q.is_cuda:
        # This copies nothing if there is one KV head, as in MLA.
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    if not fused:
        return _attend_in_chunks(q, k, v, mask.bias(rules.window, q), rules).transpose(1, 2)
    causal = isinstance(mask, CausalMask) and (rules.window is None or rules.window >= q.shape[2])
    bias = None if causal else mask.bias(rules.window, q)
    out = F.scaled_dot_product_attention(
        q, k, v, attn_mask=bias, is_causal=causal, scale=rules.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out.transpose(1, 2)


def _attend_in_chunks(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, rules: LayerRules) -> Tensor:
    """Attention with softcapping or sinks, which SDPA lacks. Like SDPA, it saves no scores for the backward pass."""
    rows = max(1, MAX_SCORES // k.shape[:3].numel())
    run = partial(checkpoint, _attend_by_steps, use_reentrant=False) if torch.is_grad_enabled() else _attend_by_steps
    chunks = zip(q.split(rows, dim=2), bias.split(rows, dim=-2), strict=True)
    return torch.cat([run(own_q, k, v, own_bias, rules) for own_q, own_bias in chunks], dim=2)


def _attend_by_steps(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, rules: LayerRules) -> Tensor:
    scores = q @ k.transpose(2, 3) * (rules.scale or q.shape[-1] ** -0.5)
    if rules.softcap is not None:
        scores = torch.tanh(scores / rules.softcap) * rules.softcap
    scores = (scores + bias).float()
    total = scores.logsumexp(-1, keepdim=True)
    if rules.sinks_H is not None:
        total = torch.logaddexp(total, rules.sinks_H.float().view(1, -1, 1, 1))
    return (scores - total).exp().to(v.dtype) @ v
