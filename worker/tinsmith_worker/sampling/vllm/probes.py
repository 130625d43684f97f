"""The engine's side of the check: adapters that are strong enough to be missed, and its logprobs under them.

Axes: P some positions in a passage, K the tokens that the base model finds likeliest at each.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tinsmith.protocol.adapter_files import Site

from ...engine import Adapter, LoraSpec, SampleJob, SampleResult, SamplingOptions
from ...engine.lora.adapter import Layout, initial_adapter
from ...engine.probe.text import passages
from ...engine_thread import EngineThread

TOKENS, STRIDE, CANDIDATES = 33, 4, 8
SPEC = LoraSpec(rank=2, alpha=4, expert_rank=1)
FIRST_DEVIATION, TRIES = 0.05, 5


class Probe(NamedTuple):
    adapter: Adapter
    """In host memory."""
    logprobs_PK: np.ndarray


class Probes:
    """They are kept, so that a restarted server is checked quickly."""

    candidates_PK: np.ndarray
    blank: Probe
    """Its adapter changes nothing."""

    def __init__(self, thread: EngineThread, tolerance: float | None) -> None:
        self._thread, engine = thread, thread.engine
        self.tolerance = tolerance or (1e-3 if engine.model.dtype == torch.float32 else 0.15)
        self._effect = max(0.2, 3 * self.tolerance)
        """How far an adapter should move the logprobs, on average."""
        self.tokens = passages(engine.tokenizer, engine.model.vocab_size, 1, TOKENS, 0)[0]
        self.rows_P = np.arange(STRIDE - 1, TOKENS - 1, STRIDE)
        self.sites = list(filter(SPEC.rank_at, engine.sites))
        """Those that a new run can train."""
        self._made: dict[frozenset[Site], Probe] = {}
        self._versions = (f"vllm-check-{number}" for number in itertools.count())

    async def prepare(self) -> None:
        top = (await self.score(None, self.tokens, top=CANDIDATES)).prompt_top
        assert top
        self.candidates_PK = top.tokens[self.rows_P]
        adapter = await self._thread.call(_random_adapter, self._thread.engine.sites, self.sites[:1], 0)
        self.blank = Probe(adapter, top.logprobs[self.rows_P])

    async def on(self, sites: Collection[Site]) -> Probe:
        if (key := frozenset(sites)) not in self._made:
            deviation, targets = FIRST_DEVIATION, np.full((TOKENS - 1, CANDIDATES), -1)
            targets[self.rows_P] = self.candidates_PK
            for _ in range(TRIES):
                adapter = await self._thread.call(_random_adapter, self._thread.engine.sites, key, deviation)
                found = (await self.score(adapter, self.tokens, targets)).target_logprobs
                assert found is not None
                probe = Probe(adapter, found[self.rows_P])
                if (effect := float(np.abs(probe.logprobs_PK - self.blank.logprobs_PK).mean())) >= self._effect:
                    break
                deviation *= min(1.5 * self._effect / max(effect, 1e-9), 8)
            self._made[key] = probe
        return self._made[key]

    async def score(
        self, adapter: Adapter | None, tokens: np.ndarray, targets: np.ndarray | None = None, top: int = 0
    ) -> SampleResult:
        engine, version = self._thread.engine, next(self._versions)
        if adapter:
            flat = adapter.flat
            placed = await self._thread.call(engine.place, lambda: flat.to(engine.model.device), flat.nbytes)
            adapter = Adapter(adapter.layout, placed)
        options = SamplingOptions(0, scored_prompt_tokens=len(tokens) - 1, top_prompt_logprobs=top, record_draws=False)
        try:
            return await self._thread.submit(SampleJob(tokens, 1, options, adapter, version, targets=targets))
        finally:
            self._thread.call(engine.forget, version)


def _random_adapter(all_sites: Sequence[Site], active: Collection[Site], deviation: float) -> Adapter:
    """It has whole parts of the model, as a run's does, since vLLM joins some layers. Only `active` have an effect."""
    parts = {(site.part, bool(site.experts)) for site in active}
    ranks = [SPEC.rank_at(site) * ((site.part, bool(site.experts)) in parts) for site in all_sites]
    adapter, random = initial_adapter(Layout(SPEC, all_sites, ranks), 0, torch.device("cpu")), np.random.default_rng(1)
    for site in adapter.layout.sites:
        if site in active:
            b = adapter.matrices[site.name][1]
            b.numpy()[...] = random.normal(0, deviation, tuple(b.shape))
    return adapter
