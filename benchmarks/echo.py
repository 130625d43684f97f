"""Whether ECHO helps on a task of two turns: find a file in the terminal, then use the path that was printed.

python -m benchmarks.echo OUT

It needs a running service and `tinsmith env serve terminal`. Level 2 is too hard for a small model, so every run
starts from the same few steps of SFT. It prints a line for that start and for each run. The same command resumes.
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import click

import tinsmith
from tinsmith.envs import read_trajectories
from tinsmith.envs.worlds.terminal import Command, Terminal
from tinsmith.recipes import sft, sweep
from tinsmith.recipes.agents import train
from tinsmith.recipes.agents.evaluate import EvalConfig, evaluate
from tinsmith.recipes.agents.gym import Gym, GymConfig

LEVEL, DEMONSTRATIONS, SFT_STEPS, GROUP = 2, 64, 12, 4
LAMBDAS = (0.0, 0.005, 0.05)


def demonstration(system: str, seed: int) -> dict[str, Any]:
    world = Terminal()
    world.reset(seed, difficulty=LEVEL)
    search = f"find . -name {world.chore.request.split()[0]}"
    found = world.step(Command(command=search)).model_dump()["output"]
    turns = [world.chore.request, search, found, world.chore.solution]
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=True)]
    return {"messages": [{"role": "system", "content": system}, *messages]}


def warm_start(service: tinsmith.ServiceClient, gym: Gym, model: str, out: Path) -> str:
    system, data = gym.briefing.text(gym.arena.adapter), out / "demonstrations.jsonl"
    rows = [demonstration(system, task["seed"]) for task in gym.tasks.first("train", DEMONSTRATIONS)]
    data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    config = sft.SftConfig(model=model, data=data, out=out / "start", steps=SFT_STEPS, schedule="constant")
    return sft.train(config, service).path


def success(service: tinsmith.ServiceClient, playing: dict[str, Any], model: str, tasks: int) -> float:
    """On the test split, by sampling. Greedy play gets whole kinds of task right or wrong, which hides small gains."""
    config = EvalConfig(**playing, model=model, tasks=tasks, temperature=1)
    return evaluate(config, service).result.scores["pass@1"].mean


def gradient_norms(service: tinsmith.ServiceClient, start: str, run: Path) -> dict[str, float]:
    """Of each term alone, on a run's first step. ECHO's is at a lambda of 1."""
    episodes = read_trajectories(run / "trajectories" / "step-1.jsonl")
    groups = [episodes[first : first + GROUP] for first in range(0, len(episodes), GROUP)]
    trainer, norms = service.create_training_client_from_state(start), {}
    for name, data in (("policy_norm", train.batch(groups, 0)), ("echo_norm", train.batch(groups, 1, rewards=False))):
        trainer.forward_backward(data, "ppo", skip_unused_logprobs=True).result()
        norms[name] = trainer.optim_step(tinsmith.AdamParams(learning_rate=0)).result().grad_norm
    service.create_rest_client().delete_training_run(trainer.model_id).result()
    return norms


def course(run: Path) -> dict[str, float]:
    first, *steps = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {
        "env_loss_before": first["eval/env_loss"],
        "env_loss": steps[-1]["eval/env_loss"],
        "training_success": fmean(step["success"] for step in steps),
        "largest_norm": max(step.get("grad_norm", 0) for step in steps),
    }


def say(**figures: float) -> None:
    click.echo(json.dumps({name: round(value, 4) for name, value in figures.items()}))


@click.command(help=__doc__)
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--env", default="http://127.0.0.1:8100", show_default=True)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--seed", "seeds", type=click.IntRange(0), multiple=True, default=[0, 1, 2], show_default=True)
@click.option("--steps", type=click.IntRange(1), default=20, show_default=True)
@click.option("--test-tasks", type=click.IntRange(1), default=96, show_default=True)
def main(out: Path, env: str, model: str, seeds: tuple[int, ...], steps: int, test_tasks: int) -> None:
    service = tinsmith.ServiceClient()
    playing: dict[str, Any] = {"env": env, "difficulty": LEVEL, "max_turns": 2, "max_tokens": 20}
    out.mkdir(parents=True, exist_ok=True)
    start = warm_start(service, Gym(GymConfig(**playing)), model, out)
    say(success=success(service, playing, start, test_tasks))
    for seed in seeds:
        config = train.AgentConfig(
            **playing,
            model=start,
            out=out / f"seed-{seed}",
            seed=seed,
            steps=steps,
            batch_size=6,
            group_size=GROUP,
            learning_rate=2e-4,
            schedule="constant",
            eval_tasks=16,
        )
        swept = sweep.train(train.train, config, service, {"echo": LAMBDAS})
        for error in swept.errors.values():
            raise error
        for echo, (name, outcome) in zip(LAMBDAS, swept.outcomes.items(), strict=True):
            run = config.out / name
            say(seed=seed, echo=echo, success=success(service, playing, outcome.path, test_tasks), **course(run))
        say(seed=seed, **gradient_norms(service, start, run))


if __name__ == "__main__":
    main()
