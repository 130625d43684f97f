"""The host's work in a decode step, through the path that a GPU takes, with the model stubbed out.

Run it with `python -m benchmarks.host_step`. It needs Triton, and no GPU. The vocabulary is tiny, because the work on
logits is the device's. The host's only work that grows with the vocabulary is the noise, which is timed by itself.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import LoraSpec, SampleJob, SamplingOptions
from tinsmith_worker.engine.attention.cached_attention import KvCache, Span
from tinsmith_worker.engine.attention.latent import LatentLayers
from tinsmith_worker.engine.config import Budgets
from tinsmith_worker.engine.kernels.cuda.graphs import DecodeGraphs
from tinsmith_worker.engine.kernels.cuda.lora import GroupedLora
from tinsmith_worker.engine.layers.softmaxes import Softmaxes
from tinsmith_worker.engine.lora.adapter import Layout, initial_adapter
from tinsmith_worker.engine.lora.routes import Router
from tinsmith_worker.engine.model.backends import PackedBackend
from tinsmith_worker.engine.model.operators import Operators
from tinsmith_worker.engine.model.routing import Routing
from tinsmith_worker.engine.recurrent.chunked import Scans
from tinsmith_worker.engine.sampling.draw import next_noise
from tinsmith_worker.engine.sampling.sampler import Sampler
from tinsmith_worker.engine.sampling.sequence import Results, Sample

CPU = torch.device("cpu")
CACHES = ("dense", "sliding", "recurrent")
SITES = [Site("layer", "attn", 16, 16)]
VOCAB, LARGE_VOCAB = 16, 150_000
WINDOW, PASS_TOKENS = 1024, 8192


class Stub(PackedBackend):
    """Builds and sends every table of a decode step, and computes nothing."""

    def __init__(self, recurrent: bool) -> None:
        self.recurrent, self.recurrence, self.latents = recurrent, Scans(), LatentLayers(torch.nn.Module())
        self.routing, self.softmaxes = Routing(Router()), Softmaxes()
        self.replay = DecodeGraphs(self, GroupedLora(SITES, CPU), _raise)

    def extend_eagerly(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        return torch.zeros(sum(span.rows for span in spans), 1)

    def forward(self, tokens_T: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.zeros(len(tokens_T), 1)

    def logits(self, features_RD: Tensor, routes: Any) -> Tensor:
        return torch.zeros(len(features_RD), VOCAB)


def step_ms(cache: str, sequences: int, context: int, steps: int) -> float:
    """Each sequence has a request and a prompt of its own, and as many requests again wait for a place."""
    window = WINDOW if cache == "sliding" else 0
    prefills = sequences * context // PASS_TOKENS + sequences
    new = prefills + steps + 8
    slots = sequences * (context + new) + PASS_TOKENS
    window_slots = window and sequences * 2 * window + PASS_TOKENS
    budgets = Budgets(PASS_TOKENS, slots, sequences, 0, 1024, window_slots, 2 * sequences * (cache == "recurrent"))
    checked = SimpleNamespace(
        backend=Stub(cache == "recurrent"),
        model=SimpleNamespace(vocab_size=VOCAB, device=CPU, operators=Operators()),
        cache_shape=SimpleNamespace(window=window),
    )
    sampler = Sampler(cast(Any, checked), budgets, {VOCAB}, str)
    sampler.looks_ahead = True
    adapter, random = initial_adapter(Layout(LoraSpec(32), SITES), 0, CPU), np.random.default_rng(0)
    for seed in range(2 * sequences):
        sampler.submit(SampleJob(random.integers(VOCAB, size=context), 1, SamplingOptions(new, seed), adapter))
    while sum(len(sample.tokens) > context + 2 for sample in sampler.scheduler.running) < sequences:
        sampler.step()
    milliseconds = _mean_ms(sampler.step, steps)
    assert sum(len(sample.tokens) > context + steps for sample in sampler.scheduler.running) == sequences
    return milliseconds


def noise_ms(sequences: int, steps: int) -> float:
    job = SampleJob(np.arange(1), sequences, SamplingOptions(2 * steps))
    samples = [Sample(job, Results.awaited_by(job), index) for index in range(sequences)]

    def step() -> None:
        next_noise(samples, LARGE_VOCAB)
        for sample in samples:
            sample.noise.pop()

    return _mean_ms(step, steps)


def _mean_ms(step: Callable[[], None], steps: int) -> float:
    started = time.process_time()
    for _ in range(steps):
        step()
    return (time.process_time() - started) / steps * 1000


def _raise(error: Exception) -> None:
    raise error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 1024, 4096, 16384], help="prompt lengths")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"Mean CPU time of a decode step of {args.sequences} sequences, in ms")
    print(f"{'context':>10}" + "".join(f"{cache:>11}" for cache in CACHES))
    for context in args.contexts:
        times = (step_ms(cache, args.sequences, context, args.steps) for cache in CACHES)
        print(f"{context:>10,}" + "".join(f"{own:>11.2f}" for own in times), flush=True)
    print(f"The noise for a vocabulary of {LARGE_VOCAB:,} takes {noise_ms(args.sequences, args.steps):.2f} ms a step.")


if __name__ == "__main__":
    main()
