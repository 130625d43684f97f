"""GRPO: sample a group for each prompt, and push towards the replies that beat their group."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

import tinsmith
from tinsmith.recipes.parts import Outcome, Run, option
from tinsmith.recipes.rl import Group, Monitor, Reply, Rewards, RlConfig, Rollouts, metrics
from tinsmith.recipes.rl.importance import correction
from tinsmith.recipes.rl.replies import minibatches


class Variant(NamedTuple):
    loss: tinsmith.LossFnType
    clip: tuple[float, float]
    mean_over: Literal["replies", "tokens", "max_tokens"]
    divides_by_std: bool = True
    needs_contrast: bool = False
    """If set, a group whose rewards are all equal is replaced by a new one (DAPO's dynamic sampling)."""


VARIANTS = {
    "grpo": Variant("ppo", (0.8, 1.2), "replies"),
    "dr_grpo": Variant("ppo", (0.8, 1.2), "max_tokens", divides_by_std=False),
    "dapo": Variant("ppo", (0.8, 1.28), "tokens", needs_contrast=True),
    "gspo": Variant("gspo", (1 - 3e-4, 1 + 4e-4), "replies"),
    "cispo": Variant("cispo", (0.0, 5.0), "tokens"),
}


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(RlConfig):
    variant: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo"] = option("grpo", "Sets the clipping and the means.")
    batch_size: int = option(4, "Prompts in a step.", low=1)
    group_size: int = option(8, "Samples of each prompt.", low=2)
    learning_rate: float = option(3e-4, "At its peak.")
    clip_low: float | None = option(None, "The lower bound on the ratio. Default: the variant's.", high=1)
    clip_high: float | None = option(None, "The upper bound. Default: the variant's.", low=1)
    kl_coeff: float = option(0.0, "Of the KL from the reference, in the loss.")
    overlong_tokens: int = option(0, "DAPO's penalty: it grows to 1 over this many tokens before --max-tokens.")


class Item(NamedTuple):
    reply: Reply
    advantage: float
    frozen: np.ndarray | None
    """The reference's logprobs, if the loss has a KL term."""


def advantages(config: GrpoConfig, group: Group) -> list[float]:
    free, ramp = config.max_tokens - config.overlong_tokens, config.overlong_tokens or 1
    rewards = [reply.reward - max(reply.length - free, 0) / ramp for reply in group]
    return tinsmith.group_advantages(rewards, normalize=VARIANTS[config.variant].divides_by_std)


def batch(config: GrpoConfig, items: Sequence[Item]) -> tuple[list[tinsmith.Datum], dict[str, float | str]]:
    variant, mean_length = VARIANTS[config.variant], fmean(item.reply.length for item in items)
    data = []
    for reply, advantage, frozen in items:
        if advantage or config.kl_coeff or config.entropy_coeff:  # Otherwise the reply has no gradient.
            lengths = {"replies": reply.length, "tokens": mean_length, "max_tokens": config.max_tokens}
            weight = 1 / lengths[variant.mean_over] / len(items)
            rows = {"advantages": advantage, "loss_weights": weight}
            data.append(reply.datum(**rows, ref_logprobs=None if frozen is None else frozen[-reply.length :]))
    return data, {
        "clip_low_threshold": variant.clip[0] if config.clip_low is None else config.clip_low,
        "clip_high_threshold": variant.clip[1] if config.clip_high is None else config.clip_high,
        "ref_kl_coeff": config.kl_coeff,
        "ref_kl_estimator": "k3_weighted",
        "entropy_coeff": config.entropy_coeff,
        "temperature": config.temperature,
    }


def train(config: GrpoConfig, service: tinsmith.ServiceClient) -> Outcome:
    with Run("grpo", config, service, "prompts", room=config.max_tokens) as run:
        variant, rewards = VARIANTS[config.variant], Rewards(config, service, run.files.examples)
        reference = run.reference(config.reference, config.temperature)
        monitor, trainer = Monitor(run, config, rewards, reference), run.trainer()
        rollouts = Rollouts(run, config, trainer, rewards)

        for step in run.steps(lambda: monitor.evaluate(trainer)):
            groups = rollouts.take(lambda group: not variant.needs_contrast or any(advantages(config, group)))
            replies = [reply for group in groups for reply in group]
            frozen: Sequence[np.ndarray | None] = [None] * len(replies)
            if config.kl_coeff:
                frozen = known = reference.logprobs([reply.sequence for reply in replies])
                run.log({"kl": fmean(reply.log_ratio(own).sum() for reply, own in zip(replies, known, strict=True))})
            items = list(map(Item, replies, (each for group in groups for each in advantages(config, group)), frozen))

            corrected = correction(config, trainer, replies)
            batches = [batch(config, part) for part in minibatches(items, config, step)]
            updates = [
                run.update(trainer, data, variant.loss, options | corrected) for data, options in batches if data
            ]
            run.log(metrics.of_updates(updates))
        return run.outcome()
