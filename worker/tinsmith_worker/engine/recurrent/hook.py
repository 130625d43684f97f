"""Makes transformers' recurrent layers call our convolution and scan, which know where each sequence begins.

The layers keep their own code for all that acts on one token at a time.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import EngineError
from ..layers.invariant import exempt
from ..layers.rebind import names_used, rebound

KEYWORD = "tinsmith_recurrence"
"""The keyword of the model's forward call that carries the pass's `Recurrence`."""
L2_EPS = 1e-6


class Recurrence(Protocol):
    """Computes the recurrent layers of one pass. `layer` names the state that a call continues."""

    def convolve(self, layer: Hashable, x_TC: Tensor, weight_CW: Tensor, bias_C: Tensor | None, silu: bool) -> Tensor:
        """A causal convolution of each channel by itself."""

    def scan(
        self, layer: Hashable, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, g_TH: Tensor, beta_TH: Tensor | None
    ) -> Tensor:
        """For each token, `S = exp(g) S + k u'` and then `output = S' q`. Neighbouring heads may share `q` and `k`.

        Without `beta` this is Mamba-2, and `u` is `v`. With it, this is the gated delta rule: `u = beta (v - S' k)`
        for the decayed `S`, and `k` is first scaled to length 1 and `q` to length `1 / sqrt(K)`.
        """


class Mixers:
    """Takes over a model's recurrent layers. A pass without a `Recurrence` still runs their stock code."""

    def __init__(self, stock: Any) -> None:
        self._recurrence: Recurrence | None = None
        self.found = False
        for layer in stock.modules():
            if isinstance(layer, GradientCheckpointingLayer) and sum(map(self._take_over, layer.modules())):
                layer.forward, self.found = partial(self._run_layer, layer.forward), True

    def _take_over(self, mixer: nn.Module) -> bool:
        if not (names := STAND_INS.keys() & names_used(mixer)):
            return False
        stock, ours = mixer.forward, rebound(mixer, {name: partial(self._call, mixer, name) for name in names})
        mixer.forward = lambda *args, **kwargs: (ours if self._recurrence else stock)(*args, **kwargs)
        return True

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Not every layer hands its keywords on to its mixer.
        self._recurrence = kwargs.pop(KEYWORD, None)
        try:
            return forward(*args, **kwargs)
        finally:
            self._recurrence = None

    def _call(self, mixer: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
        return STAND_INS[name](self._recurrence, mixer, *args, **kwargs)


def _convolve(
    recurrence: Recurrence,
    mixer: nn.Module,
    x_BCT: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """The arguments have transformers' names, since some layers pass them as keywords."""
    if activation not in (None, "silu", "swish") or dilation != 1:
        raise EngineError(f"it has a convolution with the activation {activation} and the dilation {dilation}")
    layer = mixer, weight.data_ptr()  # A mixer may have several convolutions.
    return exempt(recurrence.convolve)(layer, x_BCT.squeeze(0).T, weight, bias, activation is not None).T[None]


def _convolve_module(
    recurrence: Recurrence, mixer: nn.Module, conv: Any, x_BCT: Tensor, cache: None, index: int, **options: Any
) -> Tensor:
    return _convolve(recurrence, mixer, x_BCT, conv.weight.squeeze(1), conv.bias, **options)


def _delta_rule(
    recurrence: Recurrence, mixer: nn.Module, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel"):
        raise EngineError("its delta rule does not normalize queries and keys")
    return exempt(recurrence.scan)(mixer, *(x.squeeze(0) for x in (*qkv, g, beta)))[None], None


def _state_space(
    recurrence: Recurrence,
    mixer: nn.Module,
    x_BTHV: Tensor,
    dt_BTH: Tensor,
    rate_H: Tensor,
    k_BTHK: Tensor,
    q_BTHK: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: tuple[float, float],
    **_: Any,
) -> Tensor:
    x_THV, dt_TH = x_BTHV.squeeze(0).float(), F.softplus(dt_BTH.squeeze(0).float() + dt_bias).clamp(*dt_limit)
    v_THV = (x_THV * dt_TH[..., None]).to(k_BTHK.dtype)
    y_THV = exempt(recurrence.scan)(mixer, q_BTHK.squeeze(0), k_BTHK.squeeze(0), v_THV, dt_TH * rate_H, None)
    return (y_THV + D[:, None] * x_THV).contiguous()[None]  # Falcon-H1 takes a view of it.


def _state_space_module(
    recurrence: Recurrence,
    mixer: Any,
    _: nn.Module,
    x: Tensor,
    k: Tensor,
    q: Tensor,
    dt: Tensor,
    cache: None,
    **__: Any,
) -> Tensor:
    x, k, q = (
        own.unflatten(2, (heads, -1)) for own, heads in [(x, mixer.num_heads), (k, mixer.n_groups), (q, mixer.n_groups)]
    )
    options = {"D": mixer.D, "dt_bias": mixer.dt_bias, "dt_limit": mixer.time_step_limit}
    return _state_space(recurrence, mixer, x, dt, -mixer.A_log.float().exp(), k, q, **options).flatten(2)


STAND_INS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "causal_conv1d_forward": _convolve_module,
    "mamba2_scan_forward": _state_space_module,
    # The layers of transformers 5.17 call these two directly.
    "causal_conv1d_fn": _convolve,
    "mamba2_chunk_scan": _state_space,
}
"""By the name of the function in transformers' model code that each replaces."""
