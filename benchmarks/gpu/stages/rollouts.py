"""Long replies with `top_p`, to prompts that arrive while others decode."""

import time
from collections import deque

import numpy as np

from tinsmith_worker.engine import Adapter, Engine, LoraSpec, SampleJob, SamplingOptions

from ..models import QWEN2_7B
from ..ours import load
from ..report import Report
from ..workloads import ALPHA, RANK, clock

TARGET = 0.8 * 6300
"""Tokens a second on an H100: within 20% of a published rate of vLLM for a 7B model."""
ARRIVALS_A_SECOND = 64


def run(report: Report) -> None:
    engine = load(report, QWEN2_7B, report.dtype)
    adapter = engine.new_state(LoraSpec(RANK, ALPHA, train_unembed=False), seed=0).adapter
    counts, prompt_tokens, reply_tokens = ((2, 5), 4, 6) if report.toy else ((64, 256), 128, 2000)

    def sample(count: int, length: int) -> float:
        prompts = np.random.default_rng([count, length]).integers(engine.model.vocab_size, size=(count, prompt_tokens))
        return _sample(engine, adapter, prompts, length)

    report.note("warm_up_seconds", sample(counts[-1], reply_tokens // 6))  # It compiles kernels and captures graphs.
    for count in counts:
        rate = count * reply_tokens / sample(count, reply_tokens)
        verdict = {} if report.toy else {"target": TARGET, "met": rate >= TARGET}
        report.note(f"{count} x {reply_tokens}", {"tokens_per_second": rate} | verdict)


def _sample(engine: Engine, adapter: Adapter, prompts: np.ndarray, length: int) -> float:
    """Seconds from the first arrival to the last token."""
    options = (SamplingOptions(length, seed, top_p=0.95, stop_at_eos=False) for seed in range(len(prompts)))
    jobs = [SampleJob(prompt, 1, own, adapter) for prompt, own in zip(prompts, options, strict=True)]
    waiting, started = deque(enumerate(jobs)), clock(engine.model.device)
    while waiting or engine.busy:
        while waiting and waiting[0][0] <= (time.perf_counter() - started) * ARRIVALS_A_SECOND:
            engine.submit(waiting.popleft()[1])
        if engine.busy:
            engine.step()
    seconds = clock(engine.model.device) - started
    if any(len(job.future.result(0).completions[0].tokens) != length for job in jobs):
        raise RuntimeError(f"a reply has fewer than {length} tokens")
    return seconds
