"""What training calls take and return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .inputs import TensorData


@dataclass(frozen=True)
class AdamParams:
    """One step of AdamW, as in torch. `grad_clip_norm` bounds the global norm; 0 turns that off."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


@dataclass(frozen=True)
class ForwardBackwardOutput:
    loss_fn_output_type: str
    loss_fn_outputs: list[dict[str, TensorData]]
    """For each datum, `logprobs` shaped like its `target_tokens`, and `entropy` and `values` where asked for."""
    metrics: dict[str, float]


@dataclass(frozen=True)
class OptimStepResponse:
    metrics: dict[str, float]

    @property
    def grad_norm(self) -> float:
        """The gradient's global norm before clipping."""
        return self.metrics["unclipped_grad_l2:mean"]


@dataclass(frozen=True)
class Rollout:
    """One sampled episode, for people to read."""

    segments: Sequence[tuple[str, str]]
    """Each a role, such as `context` or `action`, and its text. `segments_from_messages` makes them from a chat."""
    reward: float | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    group: str = ""
    """The same for rollouts that are compared with each other."""
    weight_version: str = ""
    step: int = 0
    """`log_rollouts` sets it."""


@dataclass(frozen=True)
class SaveWeightsResponse:
    path: str


@dataclass(frozen=True)
class SaveWeightsForSamplerResponse:
    path: str


@dataclass(frozen=True)
class SaveWeightsExternalResponse:
    path: str
