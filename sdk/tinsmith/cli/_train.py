"""`tinsmith train`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from ..clients.service import ServiceClient
from ..recipes import distill, dpo, grpo, kto, orpo, ppo, reward, rlhf, sft
from ..recipes.parts import Config, Outcome
from ..recipes.parts.settings import Settings
from ._exits import leaving_at_once
from .options import JSON, command_for
from .output import print_json

T = TypeVar("T", bound=Outcome)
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


def run_recipe(recipe: Callable[[Any, ServiceClient], T], config: Settings, as_json: bool) -> T:
    with leaving_at_once(), ServiceClient() as service:
        outcome = recipe(config, service)
    if as_json:
        print_json(outcome)
        return outcome
    if outcome.stopped:
        click.echo(f"stopped after step {outcome.steps}: {outcome.stopped}", err=True)
    if outcome.best_path:
        click.echo(f"best on the held-out prompts: {outcome.best_path}", err=True)
    click.echo(outcome.path)
    return outcome


train = click.Group(
    "train",
    [
        command_for(kind, name, about, partial(run_recipe, recipe), JSON)
        for name, (kind, recipe, about) in RECIPES.items()
    ],
    help="Train on your own file or environment, and print the checkpoint's path.",
)
