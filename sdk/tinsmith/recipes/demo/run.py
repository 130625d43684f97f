"""Starts a throwaway service, runs the loop on it, and shows what happened."""

import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

import tinsmith
from tinsmith.launch import LocalService
from tinsmith.systems import require_linux

from . import loop
from .task import INSTRUCTION, Problem, problems

HELD_OUT = 50
SHOWN = 5
BAR_WIDTH = 40

Replies = Sequence[tuple[str, bool]]


def run_demo(model: str, steps: int, seed: int, stay: bool = False) -> None:
    require_linux("tinsmith demo")
    # Model output is text, never markup.
    console = Console(markup=False, highlight=False, emoji=False)
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwind, so that the service stops too.
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tinsmith-demo-")))
        console.print(f"Starting a service with {model} (the first run downloads it)", soft_wrap=True)
        with console.status("Loading the model"):
            service = stack.enter_context(LocalService([model], home))
        console.print(f"Watch it at {service.http_url}/#key={service.key}", soft_wrap=True)
        console.print(f'Serving on {service.url}. The task: "{INSTRUCTION}"\n')
        client = stack.enter_context(service.client())
        trainer = client.create_lora_training_client(model, rank=16, seed=seed, user_metadata={"name": "demo"})

        held_out = problems(HELD_OUT, seed, held_out=True)
        with console.status("Answering held-out messages before training"):
            before = loop.answer(trainer, held_out)
        _train_with_progress(console, trainer, steps, seed)
        with console.status("Answering them again"):
            after = loop.answer(trainer, held_out)

        console.print(_examples(held_out, before, after))
        console.print(
            f"Held-out accuracy on {HELD_OUT} messages: {_accuracy(held_out, before):.0%} before, "
            f"{_accuracy(held_out, after):.0%} after",
            style="bold",
        )
        for gaps in client.create_rest_client().get_metrics(trainer.model_id, "service/sampler_gap").result().values():
            console.print(f"The largest sampler_gap, between sampled and trained logprobs, was {max(gaps.values()):g}")
        console.print(f"That took {time.monotonic() - started:.0f} s. The loop is in {loop.__file__}", soft_wrap=True)
        if stay:
            trainer.save_weights_for_sampler("trained").result()
            console.print("The dashboard stays up until Ctrl-C. Its playground has the trained weights.")
            threading.Event().wait()


def _train_with_progress(console: Console, trainer: tinsmith.TrainingClient, steps: int, seed: int) -> None:
    columns = TextColumn("GRPO"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    mark = "█" if console.encoding.startswith("utf") else "#"
    console.print("step  mean reward", style="bold")
    with Progress(*columns, console=console) as progress:
        for step, reward in enumerate(progress.track(loop.train(trainer, steps, seed), total=steps), 1):
            console.print(f"{step:4}  {reward:.2f} {mark * round(reward * BAR_WIDTH)}")


def _examples(held_out: Sequence[Problem], before: Replies, after: Replies) -> Table:
    table = Table("Held-out message", "Before", "After", show_lines=True)
    for problem, *replies in list(zip(held_out, before, after, strict=True))[:SHOWN]:
        table.add_row(problem.message, *(" ".join(text.split()) + ("" if ended else "...") for text, ended in replies))
    return table


def _accuracy(held_out: Sequence[Problem], replies: Replies) -> float:
    return sum(problem.is_correct(*reply) for problem, reply in zip(held_out, replies, strict=True)) / len(held_out)
