"""A run's training state, and the AdamW step from one state to the next."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .adapter import Adapter
from .errors import EngineError, NonFiniteError


@dataclass(frozen=True)
class AdamSettings:
    learning_rate: float
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0
    """Zero turns clipping off."""


@dataclass(frozen=True)
class TrainState:
    """No tensor here is ever written, so a failed step changes nothing and a snapshot needs no copy."""

    adapter: Adapter
    gradient: Tensor | None = None
    """The sum since the last step, flat like the adapter."""
    exp_avg: Tensor | None = None
    exp_avg_sq: Tensor | None = None
    step: int = 0

    def without_gradient(self) -> "TrainState":
        return replace(self, gradient=None)


def all_finite(tensor: Tensor) -> bool:
    # The extremes carry any NaN or infinity, and need no mask of the tensor's size.
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())


def adamw_step(state: TrainState, settings: AdamSettings) -> tuple[TrainState, float]:
    """The next state as `torch.optim.AdamW` makes it, and the gradient's norm before clipping."""
    gradient = state.gradient
    if gradient is None:
        raise EngineError("there is no gradient: no forward_backward has succeeded since the last step")
    norm = torch.linalg.vector_norm(gradient, dtype=torch.float64).item()
    if not math.isfinite(norm):
        raise NonFiniteError(f"the gradient's norm is {norm}")
    if 0 < settings.grad_clip_norm < norm + 1e-6:
        gradient = gradient * (settings.grad_clip_norm / (norm + 1e-6))

    step = state.step + 1
    exp_avg = torch.zeros_like(gradient) if state.exp_avg is None else state.exp_avg
    exp_avg_sq = torch.zeros_like(gradient) if state.exp_avg_sq is None else state.exp_avg_sq
    exp_avg = exp_avg.lerp(gradient, 1 - settings.beta1)
    exp_avg_sq = (exp_avg_sq * settings.beta2).addcmul_(gradient, gradient, value=1 - settings.beta2)
    denominator = exp_avg_sq.sqrt().div_(math.sqrt(1 - settings.beta2**step)).add_(settings.eps)
    update = (exp_avg / denominator).mul_(settings.learning_rate / (1 - settings.beta1**step))
    weights = (state.adapter.flat * (1 - settings.learning_rate * settings.weight_decay)).sub_(update)
    if not (all_finite(weights) and all_finite(exp_avg_sq)):
        raise NonFiniteError(
            f"the update overflows float32 (gradient norm {norm:.3g}, learning_rate {settings.learning_rate:.3g})"
        )
    return TrainState(Adapter(state.adapter.layout, weights), None, exp_avg, exp_avg_sq, step), norm
