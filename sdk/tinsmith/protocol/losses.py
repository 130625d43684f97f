"""The table of losses. The SDK, the service's validation and the engine all read it, so it imports none of them.

A new loss needs its name and its row here, and a function of the same name in the engine's `losses` package.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

LossFnType = Literal[
    "cross_entropy",
    "importance_sampling",
    "ppo",
    "cispo",
    "dro",
    "gspo",
    "stable_reinforce",
    "value",
    "bradley_terry",
    "dpo",
    "ipo",
    "kto",
    "orpo",
]


@dataclass(frozen=True)
class Loss:
    family: Literal["supervised", "policy", "value", "preference"]
    """Losses of a family have the same kind of function in the engine, and the same metrics."""
    required: tuple[str, ...]
    """The inputs that every datum must have."""
    optional: tuple[str, ...] = ()
    defaults: Mapping[str, float] = field(default_factory=dict)
    """The numeric options, with their defaults. No option may be negative."""
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The string options, with their allowed values. The first value is the default."""
    positive: tuple[str, ...] = ()
    """The numeric options that must be greater than 0."""
    per_token: bool = True
    """A token's gradient depends on no other token, so a datum's logits can be computed in chunks."""
    paired: bool = False
    """Whether datums alternate between chosen and rejected. A pair is never split."""
    several_targets: bool = False
    """Whether the loss also takes `target_tokens` of shape `[tokens, k]`."""
    scores_last_token: bool = False
    """Whether the loss reads the scalar head at a datum's last token, and has no targets."""
    penalises_all: bool = False
    """For a policy loss: a token whose advantage is 0 has a gradient too."""
    reads_prompt: bool = False
    """For a policy loss: without a `mask`, its penalty also covers the prompt's tokens."""
    masked_by_spans: bool = False
    """For a policy loss: if a datum has no `mask` but says which of its spans were sampled, those are the mask."""
    warning: str = ""
    """The service logs this when the loss is first used."""

    @property
    def reads_head(self) -> bool:
        """Whether the loss reads the run's scalar head instead of computing logits."""
        return "target_tokens" not in self.required

    def completed(self, config: Mapping[str, float | str]) -> dict[str, float | str]:
        return {**self.defaults, **{name: words[0] for name, words in self.choices.items()}, **config}


def policy(*inputs: str, **defaults: float) -> Loss:
    """A policy loss with these further optional inputs and options."""
    return Loss(
        "policy",
        ("target_tokens", "logprobs", "advantages"),
        ("mask", *inputs, "loss_weights", "ref_logprobs", "cross_entropy_weights", "draws", "old_logprobs"),
        {"temperature": 1.0} | defaults | {"ref_kl_coeff": 0.0, "entropy_coeff": 0.0, "importance_cap": 0.0},
        {"ref_kl_estimator": ("k3", "k3_weighted")},
        positive=("temperature",),
    )


def preference(*inputs: str, **defaults: float) -> Loss:
    """A loss over pairs of whole replies, which needs these inputs."""
    return Loss("preference", inputs, defaults=defaults, per_token=False, paired=True)


_REFERENCED = "target_tokens", "mask", "ref_logprobs"
LOSSES: Mapping[str, Loss] = {
    "cross_entropy": Loss("supervised", ("target_tokens", "weights"), ("draws",), several_targets=True),
    "importance_sampling": policy(),
    "ppo": policy(
        "returns", "values", clip_low_threshold=0.8, clip_high_threshold=1.2, value_coeff=0.1, value_clip=0.2
    ),
    "cispo": policy(clip_low_threshold=0.0, clip_high_threshold=4.0),
    "dro": replace(policy(beta=0.05), penalises_all=True, reads_prompt=True),
    "gspo": replace(
        policy("sequence_ratio_mask", clip_low_threshold=1 - 3e-4, clip_high_threshold=1 + 4e-4), per_token=False
    ),
    "stable_reinforce": replace(
        policy(kl_coeff=0.01),
        choices={"kl_estimator": ("k1", "k3"), **policy().choices},
        penalises_all=True,
        masked_by_spans=True,
        warning="stable_reinforce is an approximation: Tinker has not published its main term, so results will "
        "differ from Tinker's; docs/losses.md gives the formula used here",
    ),
    "value": Loss("value", ("returns", "values"), ("mask", "loss_weights"), {"value_clip": 0.2}),
    "bradley_terry": replace(preference(margin=0.0, center_coeff=0.0, scale=1.0), scores_last_token=True),
    "dpo": preference(*_REFERENCED, beta=0.1, scale=1.0),
    "ipo": replace(preference(*_REFERENCED, beta=0.1, scale=1.0), positive=("beta",)),
    "kto": replace(
        preference(*_REFERENCED, "label", beta=0.1, scale=1.0, kl=0.0, desirable_weight=1.0, undesirable_weight=1.0),
        paired=False,
    ),
    "orpo": preference("target_tokens", "mask", "weights", beta=0.1, scale=1.0),
}

UNKNOWN = Loss("policy", ("target_tokens",))
"""Stands in for an unknown loss name until validation refuses it."""
