"""The same work on one rank, on two replicas and on two shards, in turn. Every rank has one thread."""

import os
import time
from contextlib import ExitStack

from ...work import Groups, Reading, Row, Tokens
from ..ours.steps import datum, exactly, generated_tokens, update
from ..turns import Turns
from .ranks import rank_memory, serving

LAYOUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "one": (1, ()),
    "replicated": (2, ("--parallel=data", "--base-weights=replicated")),
    "sharded": (2, ("--parallel=data", "--base-weights=sharded")),
}
SETTLE_SECONDS = 0.5
"""For a service to store its snapshot, which would otherwise take a core from the next one's step."""


def run(
    turns: Turns, model: str, tiny_model: str, steps: list[list[Row]], groups: Groups, prompts: list[list[Tokens]]
) -> None:
    """A worker on the tiny model shows how much of a rank's memory is not weights."""
    os.environ["OMP_NUM_THREADS"] = "1"
    with ExitStack() as services:
        sizes, trainers = dict[str, float](), {}
        for layout, (ranks, options) in LAYOUTS.items():
            with serving(tiny_model, ranks, *options) as (_, pids):
                bare = rank_memory(pids)
            stack, pids = services.enter_context(serving(model, ranks, *options))
            for name, by_rank in rank_memory(pids).items():
                sizes[f"{name}_{layout}"] = max(size - own for size, own in zip(by_rank, bare[name], strict=True))
            trainers[layout] = stack.new_run()
        for rows, own_prompts in turns.over(zip(steps, prompts, strict=True)):
            reading = dict(sizes)
            for layout, trainer in trainers.items():
                start = time.monotonic()
                found: Reading = update(trainer, list(map(datum, rows)), "cross_entropy")
                found["step"] = time.monotonic() - start
                sampler, start = trainer.save_weights_and_get_sampling_client().result(), time.monotonic()
                samples = [
                    sampler.sample(each, groups.group_size, exactly(groups.reply_tokens)) for each in own_prompts
                ]
                found["generated"] = generated_tokens([sample.result() for sample in samples])
                found["sampling"] = time.monotonic() - start
                reading |= {f"{name}_{layout}": value for name, value in found.items()}
                time.sleep(SETTLE_SECONDS)
            turns.report(reading)
