"""Recovery from running out of memory: the same work again, after most of what was free has been taken away."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinsmith_worker.engine import AdamSettings, Engine, LoraSpec, Run, SampleJob, SamplingOptions, TrainJob

from ..models import QWEN3_8B
from ..ours import datums, load
from ..report import Report
from ..workloads import ALPHA, LEARNING_RATE, RANK, Work

LEFT_BYTES = 1 << 28
FEW_ROWS = 30
"""Larger passes meet the shortage."""


def run(report: Report) -> None:
    engine, work = load(report, QWEN3_8B, report.dtype), Work.on(QWEN3_8B, report.toy)
    sides = {"sampling": _sample, "training": _train}
    expected = {name: side(engine, work) for name, side in sides.items()}
    # Passes of other sizes round differently. The sampler's passes differ from the trainer's anyway, and set the scale.
    gap = np.abs(expected["sampling"] - expected["training"]).mean()
    report.note("sampler_gap", noise := max(float(gap), 1e-5))
    for name, side in sides.items():
        with report.attempt(name):
            with _shortage(engine) as failures:
                short = side(engine, work)
            errors = [float(np.abs(own - expected[name]).mean()) for own in (short, side(engine, work))]
            report.note(name, {"failed_allocations": failures[0], "error": errors[0], "error_afterwards": errors[1]})
            report.require(failures[0] > 0, f"{name} never ran out of memory")
            report.require(max(errors) <= 2 * noise, f"the results of {name} differ by more than rounding")


def _train(engine: Engine, work: Work) -> np.ndarray:
    """The logprobs of some long rows."""
    lora_run = Run(engine.new_state(LoraSpec(RANK, ALPHA), seed=0))
    engine.submit(job := TrainJob(lora_run, datums(work.long_batch(0)), "cross_entropy"))
    engine.drain()
    engine.optim_step(lora_run.state, AdamSettings(LEARNING_RATE))
    return np.concatenate(job.future.result(0).logprobs)


def _sample(engine: Engine, work: Work) -> np.ndarray:
    """The same logprobs, from samples that continue those rows."""
    options = SamplingOptions(work.reply_tokens, stop_at_eos=False, scored_prompt_tokens=work.long_tokens)
    jobs = [SampleJob(row.tokens, work.group_size, options) for row in work.long_batch(0)]
    for job in jobs:
        engine.submit(job)
    engine.drain()
    results = [job.future.result(0) for job in jobs]
    work.require_replies([len(c.tokens) for own in results for c in own.completions], len(jobs) * work.group_size)
    return np.concatenate([own.prompt_logprobs for own in results])


@contextmanager
def _shortage(engine: Engine) -> Iterator[list[int]]:
    """Yields a list, whose element counts the allocations that failed once the block has ended."""
    failures = [0]
    if engine.model.device.type == "cuda":
        before = torch.cuda.memory_stats()["num_ooms"]
        ballast: list[Tensor] = []

        def take(_: Any, inputs: tuple[Tensor]) -> None:
            """In the middle of a pass, when the engine has already judged what is free."""
            if inputs[0].numel() <= FEW_ROWS:
                return
            hook.remove()
            torch.cuda.empty_cache()
            ballast.append(torch.empty(torch.cuda.mem_get_info()[0] - LEFT_BYTES, dtype=torch.uint8, device="cuda"))

        hook = engine.model.stock.get_input_embeddings().register_forward_pre_hook(take)
        with hook:
            yield failures
        ballast.clear()
        failures[0] = torch.cuda.memory_stats()["num_ooms"] - before
        return

    def refuse(_: Any, inputs: tuple[Tensor]) -> None:
        """Linux would kill the process instead of failing an allocation."""
        if inputs[0].numel() > FEW_ROWS:
            failures[0] += 1
            raise torch.OutOfMemoryError(f"out of memory for {inputs[0].numel()} rows")

    with engine.model.stock.get_input_embeddings().register_forward_pre_hook(refuse):
        yield failures
