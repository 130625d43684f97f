"""A run's training state, and the AdamW step from one state to the next."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..errors import EngineError, NonFiniteError
from .adapter import Adapter

MOST_PIECES, LEAST_PIECE = 64, 1 << 16
"""A step works on pieces of the flat tensors, so that its temporaries are small beside an adapter."""


@dataclass(frozen=True)
class AdamSettings:
    learning_rate: float
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0
    """Zero turns clipping off."""


class SpreadMoments(Protocol):
    """Adam's two moments, of which each data rank holds a range. They are never written."""

    def read(self, moment: int, start: int, stop: int) -> Tensor:
        """A range of `exp_avg` (0) or of `exp_avg_sq` (1), in host memory. Any thread may call this."""


@dataclass(frozen=True)
class TrainState:
    """Unless it is `disposable`, no tensor here is ever written, so a reference keeps a state as it is."""

    adapter: Adapter
    gradient: Tensor | None = None
    """The sum since the last step, flat like the adapter."""
    exp_avg: Tensor | None = None
    exp_avg_sq: Tensor | None = None
    step: int = 0
    disposable: bool = False
    """Says that nothing will read this state after a step from it succeeds, so the step may overwrite its moments."""
    spread: SpreadMoments | None = None
    """On data ranks, this takes the place of `exp_avg` and `exp_avg_sq`."""

    def gathered(self) -> "TrainState":
        """The state with whole moments. Those that were spread are then in host memory."""
        if self.spread is None:
            return self
        exp_avg, exp_avg_sq = (self.spread.read(moment, 0, self.adapter.layout.size) for moment in (0, 1))
        return replace(self, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, spread=None)

    def without_gradient(self) -> "TrainState":
        return replace(self, gradient=None)


def all_finite(tensor: Tensor) -> bool:
    # Any NaN or infinity shows in the min or max, and this needs no mask of the tensor's size.
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())


class Factors(NamedTuple):
    """The scalars of one step."""

    clip: float
    avg_rate: float
    beta2: float
    avg_sq_rate: float
    root_correction: float
    eps: float
    step_size: float
    decay: float


AdamUpdate = Callable[[Tensor, Tensor, Tensor, Tensor, Factors], Tensor | None]
"""Returns new weights, and advances the two moments in place. If anything would overflow, it only returns None."""


def plain_update(
    weights: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, factors: Factors
) -> Tensor | None:
    new_weights, scratch = torch.empty_like(weights), weights.new_empty(3, _piece_size(weights))

    def advance(own: Tensor, avg: Tensor, avg_sq: Tensor) -> None:
        own = own if factors.clip == 1 else torch.mul(own, factors.clip, out=scratch[0, : len(own)])
        avg.lerp_(own, factors.avg_rate)
        avg_sq.mul_(factors.beta2).addcmul_(own, own, value=factors.avg_sq_rate)

    extremes = []
    for new, old, own, old_avg, old_avg_sq in _pieces(new_weights, weights, gradient, exp_avg, exp_avg_sq):
        avg, avg_sq = scratch[1, : len(own)].copy_(old_avg), scratch[2, : len(own)].copy_(old_avg_sq)
        advance(own, avg, avg_sq)
        extremes.append(avg_sq.max())
        update = avg.div_(avg_sq.sqrt_().div_(factors.root_correction).add_(factors.eps)).mul_(factors.step_size)
        extremes += torch.mul(old, factors.decay, out=new).sub_(update).aminmax()
    if not all_finite(torch.stack(extremes)):
        return None
    # From here on no memory is allocated, so the step cannot fail halfway.
    for piece in _pieces(gradient, exp_avg, exp_avg_sq):
        advance(*piece)
    return new_weights


def _piece_size(flat: Tensor) -> int:
    return min(len(flat), max(LEAST_PIECE, len(flat) // MOST_PIECES))


def _pieces(*flats: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(flat.split(_piece_size(flat)) for flat in flats), strict=True)


def adamw_step(
    state: TrainState, settings: AdamSettings, update: AdamUpdate = plain_update
) -> tuple[TrainState, float]:
    """The next state as `torch.optim.AdamW` makes it, and the gradient's norm before clipping.

    If this raises, nothing has changed. The weights are always new, since a sampler may hold the old ones.
    """
    gradient, factors, norm = prepare_step(state, settings)
    exp_avg, exp_avg_sq = (
        torch.zeros_like(gradient) if moment is None else moment if state.disposable else moment.clone()
        for moment in (state.exp_avg, state.exp_avg_sq)
    )
    if (weights := update(state.adapter.flat, gradient, exp_avg, exp_avg_sq, factors)) is None:
        raise overflow(norm, settings)
    return TrainState(Adapter(state.adapter.layout, weights), None, exp_avg, exp_avg_sq, state.step + 1), norm


def prepare_step(state: TrainState, settings: AdamSettings) -> tuple[Tensor, Factors, float]:
    """The gradient, the step's scalars, and the gradient's norm. The rest of a step is element by element."""
    gradient = state.gradient
    if gradient is None:
        raise EngineError("there is no gradient: no forward_backward has succeeded since the last step")
    norms = [torch.linalg.vector_norm(piece, dtype=torch.float64) for (piece,) in _pieces(gradient)]
    norm = torch.linalg.vector_norm(torch.stack(norms)).item()
    if not math.isfinite(norm):
        raise NonFiniteError(f"the gradient's norm is {norm}")

    step = state.step + 1
    factors = Factors(
        clip=settings.grad_clip_norm / (norm + 1e-6) if 0 < settings.grad_clip_norm < norm + 1e-6 else 1.0,
        avg_rate=1 - settings.beta1,
        beta2=settings.beta2,
        avg_sq_rate=1 - settings.beta2,
        root_correction=math.sqrt(1 - settings.beta2**step),
        eps=settings.eps,
        step_size=settings.learning_rate / (1 - settings.beta1**step),
        decay=1 - settings.learning_rate * settings.weight_decay,
    )
    return gradient, factors, norm


def overflow(norm: float, settings: AdamSettings) -> NonFiniteError:
    return NonFiniteError(
        f"the update overflows float32 (gradient norm {norm:.3g}, learning_rate {settings.learning_rate:.3g})"
    )
