"""Computes a loss, always a sum, and its metrics from the model's outputs and the client's inputs.

Row i of every input belongs to position i. The input named `logprobs` holds the sampler's logprobs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.protocol.losses import LOSSES, Loss

from ..layers.sums import row_sums
from . import policy, preference, supervised
from .policy import Config, PolicyRows, reference_kl, value_loss
from .preference import Replies, preference_sums

Inputs = Mapping[str, Tensor]
Sums = dict[str, Tensor]
_NOT_NUMBERS = "target_tokens", "draws"


class Outputs(NamedTuple):
    """The model's outputs for each target. Anything that was not computed is 0."""

    logprobs: Tensor
    """Under the distribution that the token was drawn from, if the datum's draws say which that was."""
    entropy: Tensor
    values: Tensor
    model_logprobs: Tensor
    """Under the model's distribution at the loss's temperature, as a reference's are."""


def complete_inputs(loss: Loss, config: Config, inputs: Mapping[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """One datum's inputs as flat float32 arrays with defaults filled in, and five more masks.

    `counted` marks the rows that metrics average over, `needed` those whose logprob the main term reads, `read`
    those that any term reads, `steering` those whose logits can have a gradient, and `compared` those whose model
    logprob is read.
    """
    flat = {name: value.astype(np.float32).ravel() for name, value in inputs.items() if name not in _NOT_NUMBERS}
    zeros, ones = np.zeros(rows, np.float32), np.ones(rows, np.float32)
    if loss.family == "supervised":
        counted = needed = steering = flat["weights"] != 0
    elif loss.family == "policy":
        # Without a mask, a row whose logprob and advantage are both zero is taken to be part of the prompt.
        counted = flat["mask"] != 0 if "mask" in flat else (flat["logprobs"] != 0) | (flat["advantages"] != 0)
        flat = {"mask": ones, "loss_weights": ones, "sequence_ratio_mask": counted.astype(np.float32)} | flat
        needed = flat["mask"] != 0 if loss.reads_prompt else counted | (flat["sequence_ratio_mask"] != 0)
        penalised = loss.penalises_all or config.get("ref_kl_coeff") or config.get("entropy_coeff")
        steering = needed if penalised else (flat["mask"] != 0) & (flat["advantages"] != 0)
    else:
        if loss.scores_last_token:
            flat["mask"] = (np.arange(rows) == rows - 1).astype(np.float32)
        flat["label"] = ones * flat.get("label", 1)
        flat = {"mask": ones, "loss_weights": ones, "weights": zeros, "ref_logprobs": zeros} | flat
        counted = flat["mask"] != 0
        needed = steering = zeros != 0 if loss.reads_head else counted | (flat["weights"] != 0)
    taught = flat.get("cross_entropy_weights", zeros) != 0
    masks = {"counted": counted, "needed": needed, "read": needed | taught, "steering": steering | taught}
    return flat | masks | {"compared": taught | (counted & ("ref_logprobs" in flat))}


@dataclass(frozen=True)
class Totals:
    """Sums and maxima from which a job's metrics follow, however it was cut into passes."""

    values: Mapping[str, float] = field(default_factory=dict)

    def __add__(self, other: "Totals") -> "Totals":
        merged = dict(self.values)
        for name, value in other.values.items():
            before = merged.get(name, 0.0)
            merged[name] = max(before, value) if name.endswith(":max") else before + value
        return Totals(merged)

    def metrics(self) -> dict[str, float]:
        count = max(self.values["loss_tokens:sum"], 1)
        return {name: value / count if name.endswith(":mean") else value for name, value in self.values.items()}


def compute_loss(name: str, config: Config, outputs: Outputs, inputs: Inputs, datums: int) -> tuple[Tensor, Sums]:
    """The loss, and the values for its `Totals`.

    `inputs` holds the result of `complete_inputs`, plus `datum`, each row's datum index.
    """
    loss = LOSSES[name]
    sums: Sums = {}
    if loss.family == "supervised":
        terms = inputs["weights"] * supervised.FUNCTIONS[name](outputs.logprobs, config)
    elif loss.family == "policy":
        terms = _policy_terms(name, config, outputs, inputs, sums) * inputs["loss_weights"]
        if "cross_entropy_weights" in inputs:
            taught = -inputs["cross_entropy_weights"] * outputs.model_logprobs
            terms, sums["cross_entropy:sum"] = terms + taught, row_sums(taught.double())
    elif loss.family == "value":
        terms = _value_terms(config, outputs, inputs, sums) * inputs["loss_weights"]
    else:
        replies = _replies(outputs, inputs, datums)
        terms, rewards = preference.FUNCTIONS[name](replies, config)
        terms, sums = terms * config["scale"], preference_sums(loss.paired, replies, rewards)
    total = row_sums(terms.double())
    return total, {"loss:sum": total, "loss_tokens:sum": inputs["counted"].sum(), **sums}


def _policy_terms(name: str, config: Config, outputs: Outputs, inputs: Inputs, sums: Sums) -> Tensor:
    counted = inputs["counted"]
    # Rows that the loss does not read get ratio 1, so that their padding cannot overflow.
    log_ratio = (outputs.logprobs - inputs["logprobs"]).where(inputs["needed"], 0)
    gaps, weights = log_ratio.detach().where(counted, 0), inputs["mask"]
    if cap := config.get("importance_cap"):
        # The ratio is split in two. Only the policy's own change is clipped, and the rest becomes a capped weight.
        old = inputs.get("old_logprobs", outputs.logprobs.detach())
        importance = (old - inputs["logprobs"]).where(inputs["needed"], 0).exp()
        log_ratio, weights = (outputs.logprobs - old).where(inputs["needed"], 0), weights * importance.clamp(max=cap)
        sums["truncated_fraction:mean"] = ((importance > cap) & counted).sum()
    rows = PolicyRows(outputs.logprobs, log_ratio, inputs["advantages"], inputs["sequence_ratio_mask"], inputs["datum"])
    objective, clipped = policy.FUNCTIONS[name](rows, config)
    terms, entropy = -objective * weights, outputs.entropy * counted
    sums["entropy:mean"] = row_sums(entropy)
    sums["clip_fraction:mean"] = (torch.zeros_like(counted) if clipped is None else clipped & counted).sum()
    sums |= {"sampler_kl:mean": -row_sums(gaps), "sampler_gap:mean": row_sums(gaps.abs())}
    sums["sampler_gap:max"] = gaps.abs().max()
    if config.get("entropy_coeff"):
        terms = terms - config["entropy_coeff"] * entropy
    if "ref_logprobs" in inputs:
        kl = reference_kl(rows, (inputs["ref_logprobs"] - outputs.model_logprobs).where(counted, 0), config)
        sums["ref_kl:mean"] = row_sums(kl)
        terms = terms + config["ref_kl_coeff"] * kl if config["ref_kl_coeff"] else terms
    if "returns" in inputs:
        terms = terms + config["value_coeff"] * _value_terms(config, outputs, inputs, sums)
    return terms


def _value_terms(config: Config, outputs: Outputs, inputs: Inputs, sums: Sums) -> Tensor:
    terms, clipped = value_loss(outputs.values, inputs["values"], inputs["returns"], config["value_clip"])
    terms = terms * inputs["counted"]
    sums |= {"value_loss:mean": row_sums(terms), "value_clip_fraction:mean": (clipped & inputs["counted"]).sum()}
    return terms


def _replies(outputs: Outputs, inputs: Inputs, datums: int) -> Replies:
    def total(rows: Tensor, weights: Tensor = inputs["mask"]) -> Tensor:
        return rows.new_zeros(datums, dtype=torch.float64).index_add(0, inputs["datum"], rows.double() * weights)

    return Replies(
        logprob=total(outputs.logprobs),
        log_ratio=total(outputs.logprobs - inputs["ref_logprobs"]),
        length=total(inputs["mask"]),
        weighted_logprob=total(outputs.logprobs, inputs["weights"]),
        score=total(outputs.values),
        desirable=total(inputs["label"]) > 0,
    )
