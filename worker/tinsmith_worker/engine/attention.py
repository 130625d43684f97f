"""The hook through which transformers' model code calls our attention, and the arithmetic it shares."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMPLEMENTATION = "tinsmith"


@dataclass(frozen=True)
class LayerRules:
    """What a layer asks of attention beyond causality."""

    scale: float | None
    window: int | None
    softcap: float | None
    sinks_H: Tensor | None


class Attention(Protocol):
    """Knows, for one pass, which token attends to which."""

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


def attend(q_BQHD: Tensor, k_BKHD: Tensor, v_BKHD: Tensor, mask: Mask | None, rules: LayerRules) -> Tensor:
    """Attention within each block. Without a mask, a block is one whole sequence."""
    q, k, v = q_BQHD.transpose(1, 2), k_BKHD.transpose(1, 2), v_BKHD.transpose(1, 2)
    fused = rules.softcap is None and rules.sinks_H is None
    if mask is not None:
        bias = mask.bias(rules.window, q)
    elif fused and (rules.window is None or rules.window >= q.shape[2]):
        bias = None
    else:
        bias = _causal_bias(q, rules.window)
    if fused:
        out = F.scaled_dot_product_attention(
            q, k, v, attn_mask=bias, is_causal=bias is None, scale=rules.scale, enable_gqa=True
        )
    else:
        assert bias is not None
        out = _attend_by_steps(q, k, v, bias, rules)
    return out.transpose(1, 2)


def _causal_bias(q_BHQD: Tensor, window: int | None) -> Tensor:
    length = q_BHQD.shape[2]
    blocked = q_BHQD.new_full((length, length), -torch.inf)
    return blocked.triu(1) + blocked.tril(-(window or length))


def _attend_by_steps(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, rules: LayerRules) -> Tensor:
    """For the rules that the fused kernel lacks."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.transpose(2, 3) * (rules.scale or q.shape[-1] ** -0.5)
    if rules.softcap is not None:
        scores = torch.tanh(scores / rules.softcap) * rules.softcap
    scores = (scores + bias).float()
    total = scores.logsumexp(-1, keepdim=True)
    if rules.sinks_H is not None:
        total = torch.logaddexp(total, rules.sinks_H.float().view(1, -1, 1, 1))
    return (scores - total).exp().to(v.dtype) @ v
