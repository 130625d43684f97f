"""The recipes that train on a file, by their names in `tinsmith train`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..clients.service import ServiceClient
from . import distill, dpo, grpo, kto, orpo, ppo, reward, rlhf, sft
from .parts import Config, Outcome

Recipe = Callable[[Any, ServiceClient], Outcome]
RECIPES: dict[str, tuple[type[Config], Recipe, str]] = {
    "sft": (sft.SftConfig, sft.train, "Fine-tune on replies."),
    "reward": (reward.RewardConfig, reward.train, "Train a reward model on pairs."),
    "dpo": (dpo.DpoConfig, dpo.train, "Direct preference optimization on pairs."),
    "ipo": (dpo.DpoConfig, partial(dpo.train, loss="ipo"), "DPO with a squared loss, which stops at a set lead."),
    "kto": (kto.KtoConfig, kto.train, "Learn from replies that are labelled good or bad."),
    "orpo": (orpo.OrpoConfig, orpo.train, "Fine-tune and prefer in one stage, without a reference."),
    "ppo": (ppo.PpoConfig, ppo.train, "RL with a critic and an adaptive KL penalty."),
    "grpo": (grpo.GrpoConfig, grpo.train, "RL on groups of samples: GRPO, Dr. GRPO, DAPO, GSPO or CISPO."),
    "distill": (distill.DistillConfig, distill.train, "Learn from a teacher, or from the same model with a hint."),
    "rlhf": (rlhf.RlhfConfig, rlhf.train, "SFT, then a reward model, then PPO."),
}
