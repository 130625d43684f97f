"""The three stages in a row: SFT, a reward model that starts from it, and PPO against that reward."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import tinsmith
from tinsmith.data import Data
from tinsmith.data.preparing import Use
from tinsmith.recipes import ppo, reward, sft
from tinsmith.recipes.parts import Config, Outcome, option, scope
from tinsmith.recipes.parts.folder import saved_in
from tinsmith.recipes.parts.models import about_model, open_alike
from tinsmith.recipes.parts.public import public_settings
from tinsmith.recipes.parts.rows import Files, read_once
from tinsmith.recipes.rl import Rewards
from tinsmith.recipes.rl.sources import open_source


@dataclass(frozen=True, kw_only=True)
class RlhfConfig(ppo.PpoConfig):
    data: Data = option(about="Pairs. They train the reward model, and PPO takes their prompts.", free=True)
    sft_data: Data | None = option(None, "Default: the chosen replies.", free=True)
    sft_steps: int | None = option(None, "Default: one pass.", low=1, free=True)
    sft_learning_rate: float = option(sft.SftConfig.learning_rate, "At its peak.")
    reward_steps: int | None = option(None, "Default: one pass.", low=1, free=True)
    reward_learning_rate: float = option(reward.RewardConfig.learning_rate, "At its peak.")
    reward_models: int = option(1, "More than one, each with its own order of rows, make an ensemble.", low=1)


def _settings(config: RlhfConfig, kind: type[Config], **changes: Any) -> dict[str, Any]:
    return {each.name: getattr(config, each.name) for each in fields(kind)} | changes


def _with_rows(config: RlhfConfig) -> RlhfConfig:
    """Read the data files once, for all stages."""
    held_out = read_once(config.eval_data, config) if config.eval_data else None
    return replace(config, data=read_once(config.data, config), eval_data=held_out)


def _check(config: RlhfConfig, service: tinsmith.ServiceClient) -> None:
    """Check all stages up front, so that a later one cannot meet a bad row, function or model, or a changed start."""
    needs: dict[Use, int] = {"pairs": 0, "prompts": config.max_tokens}
    for use, room in needs.items():
        files = Files(config, use, lambda note: None)
        base_model, renderer, limit = about_model(config, service, room)
        files.rows(renderer, limit)
    for role, model in ("critic", config.critic), ("reference", config.reference):
        if model:
            open_alike(service, role, model, base_model, renderer)
    if config.evaluator and not config.votes:
        open_source(config.evaluator, config, service, files.examples)
    if config.reward:
        Rewards(config, service, files.examples)
    for name, own, later in [("sft_steps", "sft", "reward-0"), ("reward_steps", "reward-0", "")]:
        if saved_in(config.out / later) and saved_in(config.out / own).get("steps") != getattr(config, name):
            raise tinsmith.BadRequestError(f"{name} cannot change once the next stage has begun; give another --out")


def train(config: RlhfConfig, service: tinsmith.ServiceClient) -> Outcome:
    """PPO writes to `out`, and the earlier stages to folders in it. Stages that have ended are not repeated."""
    settings, config = public_settings(config), _with_rows(config)
    _check(config, service)
    name = scope.current().name or config.out.resolve().name

    def earlier(recipe: Callable[[Any, tinsmith.ServiceClient], Outcome], stage: Config) -> str:
        label = scope.current().label
        with scope.within(name=f"{name}/{stage.out.name}", label=label and f"{label}/{stage.out.name}", sweep=None):
            return recipe(stage, service).path

    supervised = _settings(config, Config, out=config.out / "sft", eval_every=Config.eval_every)
    own: dict[str, Any] = {"data": config.sft_data, "eval_data": None} if config.sft_data else {}
    own |= {"steps": config.sft_steps, "learning_rate": config.sft_learning_rate}
    start = earlier(sft.train, sft.SftConfig(**supervised | own))

    stage: dict[str, Any] = {"model": start, "steps": config.reward_steps, "learning_rate": config.reward_learning_rate}
    first = reward.RewardConfig(**supervised | stage)
    members = [
        replace(first, out=config.out / f"reward-{n}", seed=config.seed + n) for n in range(config.reward_models)
    ]
    ensemble = ",".join(earlier(reward.train, member) for member in members)

    last = _settings(config, ppo.PpoConfig, model=start, reward=(ensemble, *config.reward))
    with scope.within(recipe="rlhf", settings=settings):
        return ppo.train(ppo.PpoConfig(**last), service)
