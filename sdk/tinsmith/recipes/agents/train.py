"""`tinsmith train agent`: GRPO over episodes, and ECHO's cross-entropy on what the environment answered."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

import tinsmith
from tinsmith.envs import Trajectory
from tinsmith.envs.template import with_turns
from tinsmith.envs.trajectory import by_opening, flatten
from tinsmith.models import open_sampler
from tinsmith.recipes.agents import record
from tinsmith.recipes.agents.curriculum import Curriculum
from tinsmith.recipes.agents.gym import require_a_turn
from tinsmith.recipes.agents.program import Program
from tinsmith.recipes.agents.scores import Groups
from tinsmith.recipes.agents.sources import POLICY, Environment, Play, Source, SourceConfig
from tinsmith.recipes.parts import Loop, Metrics, Outcome, option
from tinsmith.recipes.parts.config import LoopConfig
from tinsmith.recipes.parts.folder import saved_in
from tinsmith.recipes.parts.record import fingerprint
from tinsmith.recipes.parts.report import Report
from tinsmith.recipes.rl import metrics
from tinsmith.recipes.rl.config import IMPORTANCE_CAP


@dataclass(frozen=True, kw_only=True)
class AgentConfig(SourceConfig, LoopConfig):
    steps: int = option(40, "Updates.", low=1, free=True)
    seed: int = option(0, "Fixes the adapter and the samples.", high=2**32)
    batch_size: int = option(8, "Tasks in a step.", low=1)
    group_size: int = option(8, "Episodes of each.", low=1)
    learning_rate: float = option(3e-4, "At its peak.")
    train_role: tuple[str, ...] = option((), "NAME=MODEL is an agent's role with a run of its own, from that model.")
    echo: float = option(0.0, "ECHO's lambda: the weight of the loss on the environment's tokens.")
    importance_cap: float = option(IMPORTANCE_CAP, "Of the weight that corrects for the sampler's gap, or 0.")
    rewards: bool = option(True, "Without them, only --echo teaches.")
    max_difficulty: int | None = option(None, "Climb from --difficulty to this level.")
    promote_at: float = option(0.7, "The success rate at which the next level begins.", high=1)
    replay_share: float = option(0.25, "Of a step's tasks, for those whose outcomes were mixed.", high=0.9)
    eval_every: int = option(10, "Steps. The start and the end are always evaluated.", low=1)
    eval_tasks: int = option(48, "Of the selection split, over all levels.", low=1)
    logged_rollouts: int = option(
        16, "How many of each step's episodes to store with the run, in whole groups.", free=True
    )

    _for_env = (*SourceConfig._for_env, "echo", "rewards", "max_difficulty", "promote_at")
    _for_agent = (*SourceConfig._for_agent, "train_role")

    def __post_init__(self) -> None:
        super().__post_init__()
        if any("=" not in pair or pair.startswith(f"{POLICY}=") for pair in self.train_role):
            raise tinsmith.BadRequestError(f"train_role must be NAME=MODEL, with another name than {POLICY}")
        if not self.echo and not (self.rewards and self.group_size > 1):
            raise tinsmith.BadRequestError("nothing would teach: give --echo, or rewards and a group_size of 2 or more")
        if self.max_difficulty is not None and self.max_difficulty < (self.difficulty or 0):
            raise tinsmith.BadRequestError(f"max_difficulty is {self.max_difficulty}, which is below difficulty")

    @property
    def levels(self) -> Sequence[int | None]:
        last = self.max_difficulty
        return [self.difficulty] if last is None else range(self.difficulty or 0, last + 1)

    @property
    def trained_roles(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.train_role)

    def roles_of(self, run: str) -> list[str]:
        """The roles whose episodes a run learns from. An environment's one role has no name."""
        return [run] if run != POLICY else self.own_roles if self.agent else [""]

    def _given_roles(self) -> Sequence[str]:
        return (*self.role, *self.train_role)


@dataclass(frozen=True)
class AgentOutcome(Outcome):
    roles: dict[str, str] = field(default_factory=dict)
    """The last checkpoint of each `train_role`."""


def of_roles(groups: Groups, roles: Sequence[str]) -> Groups:
    """A group for each task and role, so that a role's reward is compared only with its own."""
    return [[episode.sides[role] for episode in group] for group in groups for role in roles]


def batch(groups: Groups, echo: float, rewards: bool = True) -> list[tinsmith.Datum]:
    """A step's datums.

    The policy loss is a mean over action tokens, and ECHO's loss over the environment's tokens. An episode that broke
    has an advantage of 0.
    """
    episodes = flatten(groups)
    actions = sum(episode.count("action") for episode in episodes if not episode.broke)
    outputs = sum(episode.count("env_output") for episode in episodes)
    data = []
    for group in groups:
        sound = [episode.reward for episode in group if not episode.broke]
        advantages = iter(tinsmith.group_advantages(sound) if rewards and sound else ())
        for episode in group:
            advantage = 0 if episode.broke else next(advantages, 0)
            for sequence in episode.sequences:
                data += _datum(sequence, advantage / max(actions, 1), echo / max(outputs, 1))
    return data


def _datum(episode: Trajectory, advantage: float, weight: float) -> list[tinsmith.Datum]:
    """The episode as a datum, up to its last token with loss, or nothing. A position has its target token's role."""
    mask, weights = episode.mask("action")[1:], episode.mask("env_output")[1:] * weight
    if not len(taught := np.flatnonzero((mask * advantage != 0) | (weights != 0))):
        return []
    tokens, logprobs, end = episode.tokens, np.zeros_like(mask), taught[-1] + 1
    logprobs[mask > 0] = [logprob for segment in episode.segments for logprob in (segment.drawn or segment).logprobs]
    rows = {"mask": mask, "logprobs": logprobs, "advantages": mask * advantage, "cross_entropy_weights": weights}
    inputs = {name: row[:end] for name, row in rows.items()}
    starts = accumulate((len(segment.tokens) for segment in episode.segments), initial=0)
    kept = (segment for segment, start in zip(episode.segments, starts, strict=False) if start <= end)
    if draws := [segment.drawn.draws.to_numpy() for segment in kept if segment.drawn]:
        inputs["draws"] = np.concatenate(draws)
    return [tinsmith.Datum(tokens[:end], {"target_tokens": tokens[1 : end + 1], **inputs})]


def env_loss(trainer: tinsmith.TrainingClient, episodes: Sequence[Trajectory]) -> Metrics:
    """The cross-entropy in nats per environment token. Empty if the episodes have no such tokens."""
    if not (data := batch([episodes], echo=1, rewards=False)):
        return {}
    return {"env_loss": trainer.forward(data, "ppo", skip_unused_logprobs=True).result().metrics["cross_entropy:sum"]}


def train(config: AgentConfig, service: tinsmith.ServiceClient) -> AgentOutcome:
    with (Program if config.agent else Environment)(config, service) as source:
        return _train(config, service, source)


def _train(config: AgentConfig, service: tinsmith.ServiceClient, source: Source) -> AgentOutcome:
    levels, starts = config.levels, {POLICY: config.model, **config.trained_roles}
    files = source.prepare(source.tasks.at("train", 0, levels[-1]))
    renderers = {
        name: with_turns(config.renderer(open_sampler(service, start).get_tokenizer()))
        for name, start in starts.items()
    }
    count = source.tasks.count("selection", config.eval_tasks)
    held_out = [source.tasks.at("selection", index, levels[index % len(levels)]) for index in range(count)]
    digests = source.digests | config.template_digests()

    with Loop(Report("agent"), config, service, config.steps, digests) as run:
        run.record.held_out_fingerprint = fingerprint(held_out)
        for name, content in files.items():
            (config.out / name).write_bytes(content)
        trainers, state = {}, run.state.setdefault("curriculum", {})
        for name, start in starts.items():
            run.chat_format = renderers[name].chat_format()
            trainers[name] = run.trainer(name, start)
        curriculum = Curriculum(source.tasks, levels, config.promote_at, config.replay_share, state)

        def play() -> Play:
            samplers = {name: trainer.save_weights_and_get_sampling_client() for name, trainer in trainers.items()}
            return source.in_training(samplers, renderers[POLICY])

        def evaluate() -> Metrics:
            require_a_turn(episodes := flatten(play()(held_out, 1, 0, 0)))
            record.warn_of_mishaps(run, episodes)
            return record.outcomes(episodes) | env_loss(trainers[POLICY], record.first_held_out(run, episodes))

        for step in run.steps(evaluate):
            tasks = curriculum.take(config.batch_size, np.random.default_rng([config.seed, step]))
            run.log({"difficulty": curriculum.level or 0})
            groups = play()(tasks, config.group_size, 1, step)
            curriculum.record(groups)
            record.keep(run, groups, config.logged_rollouts)

            for name, trainer in trainers.items():
                data = batch(of_roles(by_opening(groups), config.roles_of(name)), config.echo, config.rewards)
                updates = [run.update(trainer, data, "ppo", {"importance_cap": config.importance_cap})] if data else []
                suffix = "" if name == POLICY else f"/{name}"
                run.log({metric + suffix: value for metric, value in metrics.of_updates(updates).items()})
                if config.echo and updates and updates[0]["cross_entropy:sum"]:
                    run.log({"env_loss": updates[0]["cross_entropy:sum"] / config.echo})
        paths = {role: saved_in(config.out)["checkpoints"][role] for role in config.trained_roles}
        run.state.setdefault("given", {}).update({path: path for path in paths.values()})
        return AgentOutcome(**vars(run.outcome()), roles=paths)
