"""A sweep of four learning rates against the same four runs in turn, each side as a user would type it."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from tinsmith.cli.output import print_table
from tinsmith.launch import LocalService

RATES = ("1e-4", "3e-4", "1e-3", "3e-3")
NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eve", "Finn", "Gus", "Hana")
CITIES = ("Oslo", "Lima", "Rome", "Cairo", "Paris", "Delhi", "Tokyo", "Quito")


def write_rows(path: Path, count: int) -> None:
    """Short sentences, to be answered in a fixed form."""
    chance, rows = random.Random(0), []
    for _ in range(count):
        name, age, city = chance.choice(NAMES), chance.randrange(18, 90), chance.choice(CITIES)
        rows.append({"prompt": f"{name}, {age}, lives in {city}.", "completion": f"{city}|{name}|{age}"})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def tinsmith(service: LocalService, *arguments: str) -> tuple[Any, float, float]:
    """What a command prints, its seconds in all, and its seconds before it first speaks of a run."""
    command = [sys.executable, "-m", "tinsmith", *arguments, "--json"]
    variables = os.environ | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
    start = time.monotonic()
    with tempfile.TemporaryFile() as printed:
        with subprocess.Popen(command, env=variables, stdout=printed, stderr=subprocess.PIPE) as process:
            lines = [(time.monotonic() - start, line.decode()) for line in process.stderr or ()]
        seconds = time.monotonic() - start
        if process.returncode:
            raise click.ClickException("".join(line for _, line in lines))
        printed.seek(0)
        starting = next((at for at, line in lines if line.rpartition(": ")[2].startswith("run ")), seconds)
        return json.load(printed), seconds, starting


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="By name or folder.")
@click.option("--steps", type=click.IntRange(1), default=16)
@click.option("--batch-size", type=click.IntRange(1), default=8, help="The default is the recipe's.")
def main(model: str, steps: int, batch_size: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, LocalService([model], Path(scratch), ["--device=cpu"]) as service:
        write_rows(data := Path(scratch, "rows.jsonl"), 1000)
        sft = ["train", "sft", f"--model={model}", f"--data={data}", f"--batch-size={batch_size}", "--eval-rows=16"]
        tinsmith(service, *sft, "--steps=1", f"--out={scratch}/warm-up")
        sft.append(f"--steps={steps}")
        swept, *together = tinsmith(service, *sft, f"--sweep=learning-rate={','.join(RATES)}", f"--out={scratch}/rates")
        lone = [tinsmith(service, *sft, f"--learning-rate={rate}", f"--out={scratch}/{rate}") for rate in RATES]
        best = tinsmith(service, "runs", "compare", "rates")[0]["best"]

    runs = list(swept["runs"].values())
    losses = [run["metrics"]["eval/loss"] for run in runs]
    if losses != [outcome["metrics"]["eval/loss"] for outcome, *_ in lone]:
        raise click.ClickException("the two sides' held-out losses differ, so they did not do the same work")
    if best != runs[losses.index(min(losses))]["run_id"]:
        raise click.ClickException("runs compare did not name the run with the lowest held-out loss")
    results = zip(RATES, losses, runs, strict=True)
    print_table(["rate", "held-out loss", "best"], [[rate, loss, run["run_id"] == best] for rate, loss, run in results])
    in_turn = [sum(each[1] for each in lone), sum(each[2] for each in lone)]
    sides = [[total, starting, total - starting] for total, starting in (in_turn, together)]
    rows = [[name, *(f"{each:.1f} s" for each in side)] for name, side in zip(("in turn", "sweep"), sides, strict=True)]
    rows.append(["ratio", *(f"{slow / fast:.2f}" for slow, fast in zip(*sides, strict=True))])
    print_table(["four runs", "in all", "starting", "training"], rows)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.sweep")
