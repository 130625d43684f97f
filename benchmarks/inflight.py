"""How much fresher in-flight weights make the tokens of asynchronous RL.

python -m benchmarks.inflight

It starts a service, and runs the GRPO recipe on the same prompts and seeds: with snapshots and a buffer that is always
full, with snapshots, and with in-flight weights. Each prompt has its own limit on a reply's length, from a tenth of
the longest to all of it, so all three do the same work.
"""

import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import click
import numpy as np

import tinsmith
from tinsmith.launch import LocalService
from tinsmith.recipes import grpo
from tinsmith.recipes.rl import replies, rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEROES = ("a fox", "a sailor", "a robot", "a queen", "a baker", "a ghost", "a miner", "a goat")
PLACES = ("a forest", "a harbour", "a desert", "a castle", "a market", "a cave", "a storm", "a library")
EVAL_TOKENS = 32


def few_vowels(completion: str) -> float:
    """A reward that does not depend on a reply's length."""
    return -sum(letter in "aeiou" for letter in completion.lower()) / max(len(completion), 1)


def measure(service: tinsmith.ServiceClient, longest: int, **settings: Any) -> dict[str, float]:
    limits = np.geomspace(longest / 10, longest, 7).round().astype(int).tolist()

    def ask(sampler: Any, row: Any, count: int, config: Any, stream: Any, training: bool) -> Any:
        limited = replace(config, max_tokens=limits[3 * stream[-1] % len(limits)])
        return replies.ask(sampler, row, count, limited, stream, training)

    prompts: Any = [{"prompt": f"Write a long story about {hero} in {place}."} for hero in HEROES for place in PLACES]
    with TemporaryDirectory() as folder, mock.patch.object(rollouts, "ask", ask):
        # Nothing is dropped, so that neither side can buy freshness with lost work.
        never: dict[str, Any] = {"max_staleness": 10**6, "eval_every": 10**6, "save_every": 10**6}
        config = grpo.GrpoConfig(
            data=prompts,
            out=Path(folder),
            reward=(few_vowels,),
            max_tokens=EVAL_TOKENS,
            eval_share=0.25,
            **never,
            **settings,
        )
        grpo.train(config, service)
        first, *steps = map(json.loads, Path(folder, "metrics.jsonl").read_bytes().splitlines())
    return {
        "staleness": np.average([step["staleness"] for step in steps], weights=[step["length"] for step in steps]),
        "steps_per_minute": 60 / fmean(step["seconds"] for step in steps),
        "mean_length": fmean(step["length"] for step in steps),
        "reward_before": first["eval/reward"],
        "reward_after": steps[-1]["eval/reward"],
    }


@click.command(help=__doc__)
@click.option("--model", default=MODEL, show_default=True)
@click.option("--steps", default=36, show_default=True)
@click.option("--steps-ahead", default=4, show_default=True)
@click.option("--batch-size", default=4, show_default=True)
@click.option("--group-size", default=8, show_default=True)
@click.option("--longest", default=60, show_default=True, help="In tokens.")
@click.option("--kv-cache-tokens", type=int, help="The service's. A small cache makes samples queue.")
def main(kv_cache_tokens: int | None, **settings: Any) -> None:
    options = [f"--kv-cache-tokens={kv_cache_tokens}"] if kv_cache_tokens else []
    with (
        TemporaryDirectory() as home,
        LocalService([settings["model"]], Path(home), options) as local,
        local.client() as service,
    ):
        with mock.patch.object(rollouts, "SHEDDING", 0):
            sides = {"full buffer": measure(service, **settings)}
        sides |= {"snapshots": measure(service, **settings), "in flight": measure(service, inflight=True, **settings)}
    for name, figures in sides.items():
        click.echo(f"{name:<12}" + "  ".join(f"{figure} {value:.3f}" for figure, value in figures.items()))


if __name__ == "__main__":
    main()
