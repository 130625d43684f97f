"""`tinsmith train agent`: GRPO over episodes, and ECHO's cross-entropy on what the environment answered."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

import numpy as np

import tinsmith
from tinsmith.envs import Served, Trajectory
from tinsmith.envs.template import with_turns
from tinsmith.envs.trajectory import by_opening, flatten
from tinsmith.models import context_length, open_sampler
from tinsmith.recipes.agents import record
from tinsmith.recipes.agents.curriculum import Curriculum
from tinsmith.recipes.agents.gym import Gym, GymConfig, require_a_turn
from tinsmith.recipes.agents.scores import Groups
from tinsmith.recipes.parts import Loop, Metrics, Outcome, option
from tinsmith.recipes.parts.config import LoopConfig
from tinsmith.recipes.parts.report import Report
from tinsmith.recipes.rl import metrics


@dataclass(frozen=True, kw_only=True)
class AgentConfig(GymConfig, LoopConfig):
    steps: int = option(40, "Updates.", low=1, free=True)
    seed: int = option(0, "Fixes the adapter and the samples.", high=2**32)
    batch_size: int = option(8, "Tasks in a step.", low=1)
    group_size: int = option(8, "Episodes of each.", low=1)
    learning_rate: float = option(3e-4, "At its peak.")
    echo: float = option(0.0, "ECHO's lambda: the weight of the loss on the environment's tokens.")
    sweep_echo: tuple[float, ...] = option((), "Train a run for each such lambda at once, in folders of --out.")
    rewards: bool = option(True, "Without them, only --echo teaches.")
    max_difficulty: int | None = option(None, "Climb from --difficulty to this level.")
    promote_at: float = option(0.7, "The success rate at which the next level begins.", high=1)
    replay_share: float = option(0.25, "Of a step's tasks, for those whose outcomes were mixed.", high=0.9)
    eval_every: int = option(10, "Steps. The start and the end are always evaluated.", low=1)
    eval_tasks: int = option(48, "Of the selection split, over all levels.", low=1)
    logged_rollouts: int = option(
        16, "How many of each step's episodes to store with the run, in whole groups.", free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(self.sweep_echo or [self.echo]) and not (self.rewards and self.group_size > 1):
            raise tinsmith.BadRequestError("nothing would teach: give --echo, or rewards and a group_size of 2 or more")
        if self.echo and self.sweep_echo:
            raise tinsmith.BadRequestError("give echo or sweep_echo, and not both")
        if self.max_difficulty is not None and self.max_difficulty < (self.difficulty or 0):
            raise tinsmith.BadRequestError(f"max_difficulty is {self.max_difficulty}, which is below difficulty")

    @property
    def levels(self) -> Sequence[int | None]:
        last = self.max_difficulty
        return [self.difficulty] if last is None else range(self.difficulty or 0, last + 1)


def batch(groups: Groups, echo: float, rewards: bool = True) -> list[tinsmith.Datum]:
    """A step's datums.

    The policy loss is a mean over action tokens, and ECHO's loss over the environment's tokens. An episode that crashed
    or timed out has an advantage of 0.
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
            data += _datum(episode, advantage / max(actions, 1), echo / max(outputs, 1))
    return data


def _datum(episode: Trajectory, advantage: float, weight: float) -> list[tinsmith.Datum]:
    """The episode as a datum, up to its last token with loss, or nothing. A position has its target token's role."""
    mask, weights = episode.mask("action")[1:], episode.mask("env_output")[1:] * weight
    if not len(taught := np.flatnonzero((mask * advantage != 0) | (weights != 0))):
        return []
    tokens, logprobs, end = episode.tokens, np.zeros_like(mask), taught[-1] + 1
    logprobs[mask > 0] = [logprob for segment in episode.segments for logprob in segment.logprobs]
    rows = {"mask": mask, "logprobs": logprobs, "advantages": mask * advantage, "cross_entropy_weights": weights}
    inputs = {name: row[:end] for name, row in rows.items()}
    return [tinsmith.Datum(tokens[:end], {"target_tokens": tokens[1 : end + 1], **inputs})]


def env_loss(trainer: tinsmith.TrainingClient, episodes: Sequence[Trajectory]) -> Metrics:
    """The cross-entropy in nats per environment token. Empty if the episodes have no such tokens."""
    if not (data := batch([episodes], echo=1, rewards=False)):
        return {}
    return {"env_loss": trainer.forward(data, "ppo", skip_unused_logprobs=True).result().metrics["cross_entropy:sum"]}


def train(config: AgentConfig, service: tinsmith.ServiceClient, gym: Gym | None = None, label: str = "") -> Outcome:
    if config.sweep_echo:
        raise tinsmith.BadRequestError("sweep_echo makes several runs; call sweep")
    gym, levels = gym or Gym(config), config.levels
    gym.arena.check(gym.tasks.at("train", 0, levels[-1]))
    start = open_sampler(service, config.model)
    context = context_length(service, start.get_base_model())
    renderer = with_turns(config.renderer(start.get_tokenizer()))
    count = gym.tasks.count("selection", config.eval_tasks)
    held_out = [gym.tasks.at("selection", index, levels[index % len(levels)]) for index in range(count)]
    system = gym.briefing.text(gym.arena.adapter).encode(errors="replace")
    digests = {"system prompt": hashlib.sha256(system).hexdigest()} | config.template_digests()

    with Loop(Report("agent", label), config, service, config.steps, digests) as run:
        (config.out / "system_prompt.txt").write_bytes(system)
        run.chat_format = renderer.chat_format()
        trainer, state = run.trainer(), run.state.setdefault("curriculum", {})
        curriculum = Curriculum(gym.tasks, levels, config.promote_at, config.replay_share, state)

        def policy() -> Served:
            return Served(trainer.save_weights_and_get_sampling_client(), context, lambda _: renderer)

        def evaluate() -> Metrics:
            require_a_turn(episodes := flatten(gym.play(policy(), held_out)))
            return record.outcomes(episodes) | env_loss(trainer, record.first_held_out(run, episodes))

        for step in run.steps(evaluate):
            tasks = curriculum.take(config.batch_size, np.random.default_rng([config.seed, step]))
            run.log({"difficulty": curriculum.level or 0})
            groups = gym.play(policy(), tasks, config.group_size, temperature=1, round=step)
            curriculum.record(groups)
            record.keep(run, groups, config.logged_rollouts)

            data = batch(by_opening(groups), config.echo, config.rewards)
            updates = [run.update(trainer, data, "ppo")] if data else []
            run.log(metrics.of_updates(updates))
            if config.echo and updates and updates[0]["cross_entropy:sum"]:
                run.log({"env_loss": updates[0]["cross_entropy:sum"] / config.echo})
        return run.outcome()


def sweep(config: AgentConfig, service: tinsmith.ServiceClient) -> dict[float, Outcome]:
    """Train a run for each `sweep_echo` value at once.

    They share the worker's passes and the environment's capacity.
    """
    runs = {
        echo: replace(config, echo=echo, sweep_echo=(), out=config.out / f"echo-{echo}") for echo in config.sweep_echo
    }
    gym, threads = Gym(config), ThreadPoolExecutor(len(runs))
    started = {threads.submit(train, own, service, gym, f"echo {echo}"): echo for echo, own in runs.items()}
    threads.shutdown(wait=False)
    for future in as_completed(started):  # One failure does not cut the others short.
        say, error = Report("agent", f"echo {started[future]}").say, future.exception()
        say(f"failed: {error}" if error else f"ended with {future.result().path}", warning=bool(error))
    return {echo: future.result() for future, echo in started.items()}
