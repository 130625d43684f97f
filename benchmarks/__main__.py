"""`make bench`: `rl-step` on Tinsmith and on TRL, one after the other."""

import os
from importlib.metadata import version

import click
from rich.console import Console
from rich.table import Table

from .measure import measure
from .workload import RlStep


@click.command(context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Timed steps, after one to warm up.")
def main(model: str, repeats: int) -> None:
    """Run nothing else meanwhile: both sides use every core."""
    console = Console(markup=False, highlight=False)
    work = RlStep(model, steps=1 + repeats)
    console.print(
        f"rl-step: {work.prompts} fresh prompts of {work.prompt_tokens} tokens, {work.group_size} samples each of "
        f"{work.reply_tokens} tokens, one update.\n{model}, float32, rank {work.rank}, {os.cpu_count()} CPU cores."
    )
    table = Table("", "Median step", "Each step", "Warm-up", "Peak memory")
    medians = []
    for side, title in [("ours", "Tinsmith"), ("trl_peer", f"TRL {version('trl')} GRPOTrainer")]:
        console.print(f"Running {title}")
        result = measure(side, work)
        medians.append(result.median_seconds)
        table.add_row(
            title,
            f"{result.median_seconds:.1f} s",
            " ".join(f"{seconds:.1f}" for seconds in result.step_seconds),
            f"{result.warm_up_seconds:.1f} s",
            f"{result.peak_bytes / 1e9:.1f} GB",
        )
    console.print(table)
    console.print(f"Tinsmith is {medians[1] / medians[0]:.2f}x as fast.", style="bold")


main(prog_name="python -m benchmarks")
