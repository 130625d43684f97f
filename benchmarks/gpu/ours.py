"""The workloads on the engine, with its default settings."""

import gc
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tinsmith_worker.engine import (
    AdamSettings,
    Datum,
    Engine,
    EngineConfig,
    LoraSpec,
    Run,
    SampleJob,
    SamplingOptions,
    TrainJob,
)

from .models import Model
from .report import Report
from .workloads import ALPHA, LEARNING_RATE, RANK, Row, Work, advantages, clock, measure

CLIP = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}
OPTIONAL = {"chunked_scan"}
"""It needs flash-linear-attention, which refuses some versions of Triton."""


def load(report: Report, model: Model, dtype: torch.dtype) -> Engine:
    """The stage fails unless the model is on the fast path, with every kernel that suits it."""
    stock = (model.toy() if report.toy else model).build(report.device, dtype)
    started = clock(report.device)
    engine = Engine(stock, None, EngineConfig(device=str(report.device)))
    kernels, seconds = engine.kernels, clock(report.device) - started
    off = {name: why for name, why in kernels.inactive.items() if name not in model.unsuited}
    report.note(model.name, {"load_seconds": seconds, "on": kernels.active, "off": off, "chosen": kernels.choices.made})
    report.require(not engine.fallback_reason, f"{model.name} is on the plain path: {engine.fallback_reason}")
    for name in off.keys() - OPTIONAL:
        report.require(kernels.choices.made.get(name) == "cublas", f"{name} is off for {model.name}: {off[name]}")
    return engine


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def datums(rows: Sequence[Row]) -> list[Datum]:
    count = sum(len(row.tokens) - row.prompt_length for row in rows)
    return [
        Datum(t[:-1], {"target_tokens": t[1:], "weights": (np.arange(1, len(t)) >= prompt_length) / count})
        for t, prompt_length in rows
    ]


def measure_alone(report: Report, model: Model) -> "Ours":
    """For a model that the baseline cannot train fairly."""
    work = Work.on(model, report.toy)
    ours = measure(side := Ours(report, model, work), work, report, "ours")
    report.note("tokens_per_second", {name: work.tokens(name) / seconds for name, seconds in ours.seconds.items()})
    return side


class Ours:
    def __init__(self, report: Report, model: Model, work: Work) -> None:
        self._work, self._device = work, report.device
        self.engine = load(report, model, report.dtype)
        self._run = Run(self.engine.new_state(LoraSpec(RANK, ALPHA, train_unembed=False), seed=0))
        self._sampler_gap = 0.0
        """The largest mean difference in any step between the sampler's logprobs and the trainer's."""

    def checks(self) -> dict[str, float]:
        return {"sampler_gap": self._sampler_gap}

    def sft(self, rows: Sequence[Row]) -> float:
        return self._update(TrainJob(self._run, datums(rows), "cross_entropy", all_logprobs=False))["loss:sum"]

    def rl_step(self, prompts: np.ndarray) -> None:
        metrics = self._update(TrainJob(self._run, self._rollouts(prompts), "ppo", CLIP, all_logprobs=False))
        self._sampler_gap = max(self._sampler_gap, metrics["sampler_gap:mean"])

    def routing_gaps(self, prompts: np.ndarray) -> dict[str, dict[str, float]]:
        """The gap between sampler and trainer on one step's samples, with their recorded experts and without."""
        replayed, gaps = self._rollouts(prompts), {}
        for name, examples in ("replayed", replayed), ("free", [replace(own, experts={}) for own in replayed]):
            self.engine.submit(job := TrainJob(self._run, examples, "ppo", CLIP, backward=False, all_logprobs=False))
            self.engine.drain()
            gaps[name] = {kind: job.future.result(0).metrics[f"sampler_gap:{kind}"] for kind in ("mean", "max")}
        return gaps

    def _rollouts(self, prompts: np.ndarray) -> list[Datum]:
        jobs = self._submit(prompts, self._work.group_size)
        self.engine.drain()
        results = [job.future.result(0) for job in jobs]
        groups = [result.completions for result in results]
        self._work.require_replies([len(c.tokens) for own in groups for c in own], len(jobs) * self._work.group_size)
        replies = np.array([[completion.tokens for completion in group] for group in groups])
        examples, zeros = [], np.zeros(prompts.shape[1] - 1)
        for prompt, result, own in zip(prompts, results, advantages(replies) / replies.size, strict=True):
            for completion, advantage in zip(result.completions, own, strict=True):
                tokens = np.concatenate([prompt, completion.tokens])
                inputs = {
                    "target_tokens": tokens[1:],
                    "logprobs": np.concatenate([zeros, completion.logprobs]),
                    "advantages": np.concatenate([zeros, np.full(len(completion.tokens), advantage)]),
                }
                examples.append(Datum(tokens[:-1], inputs, result.experts_of(completion)))
        return examples

    def decode(self, prompts: np.ndarray) -> float:
        jobs = self._submit(prompts, 1)
        self.engine.step()  # The prompts fit one pass.
        started = clock(self._device)
        self.engine.drain()
        seconds = clock(self._device) - started
        self._work.require_replies([len(job.future.result(0).completions[0].tokens) for job in jobs], len(prompts))
        return seconds

    def _submit(self, prompts: np.ndarray, count: int) -> list[SampleJob]:
        state, jobs = self._run.state, []
        for seed, prompt in enumerate(prompts):
            options = SamplingOptions(self._work.reply_tokens, seed, stop_at_eos=False)
            jobs.append(SampleJob(prompt, count, options, state.adapter, version=str(state.step)))
            self.engine.submit(jobs[-1])
        return jobs

    def _update(self, job: TrainJob) -> dict[str, float]:
        self.engine.submit(job)
        self.engine.drain()
        metrics = job.future.result(0).metrics
        self.engine.forget(str(self._run.state.step))
        settings = AdamSettings(LEARNING_RATE, beta2=0.999, eps=1e-8, grad_clip_norm=1.0)
        self._run.state, _ = self.engine.optim_step(self._run.state, settings)
        return metrics
