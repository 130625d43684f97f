"""The smallest operations, each awaited before the next."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import tinsmith

from ..turns import Turns
from .stack import Stack, computing, stack_for
from .steps import ADAM, exactly, text_datum


def run(turns: Turns, model: str, round_trips: int, steps: int) -> None:
    on_stack(turns, stack_for(model), round_trips, steps)


def on_stack(turns: Turns, stack: Stack, round_trips: int, steps: int) -> None:
    trainer = stack.new_run()
    sampler = trainer.save_weights_and_get_sampling_client().result()
    operations: dict[str, Callable[[], tinsmith.APIFuture[Any]]] = {
        "forward_backward": lambda: trainer.forward_backward([text_datum([1, 2])], "cross_entropy"),
        "optim_step": lambda: trainer.optim_step(ADAM),
        "sample": lambda: sampler.sample([1], 1, exactly(1)),
    }
    for _ in turns.over(range(steps)):
        trips: dict[str, list[tuple[float, float]]] = {name: [] for name in operations}
        for name, operation in [*operations.items()] * round_trips:
            start = time.monotonic()
            operation().result()
            trips[name].append((start, time.monotonic()))
        calls, reading = stack.engine_calls(), {}
        for name, each in trips.items():
            reading[f"{name}_seconds"] = statistics.median(end - start for start, end in each)
            reading[f"{name}_overhead"] = statistics.median(
                end - start - computing(calls, start, end) for start, end in each
            )
        turns.report(reading)
