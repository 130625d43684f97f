"""A stand-in for the engine. A pass waits a set time, and then ends every job with results of the right shape."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np
import torch

from tinsmith.protocol.adapter_files import Site
from tinsmith_store.database.dialects import upsert
from tinsmith_store.store import Store
from tinsmith_store.tables import Model
from tinsmith_worker.base_model import SITE_FIELDS, VERSION
from tinsmith_worker.engine import (
    AdamSettings,
    Adapter,
    Completion,
    Engine,
    LoraSpec,
    SampleJob,
    SampleResult,
    TrainJob,
    TrainResult,
    TrainState,
)
from tinsmith_worker.engine.errors import settle
from tinsmith_worker.engine.lora.adapter import Layout
from tinsmith_worker.engine.model.operators import Operators
from tinsmith_worker.engine_thread import EngineThread

from ...work import TINY_VOCABULARY

CONTEXT_LENGTH = 4096


class TimedEngine:
    device = torch.device("cpu")
    sites = (Site("attention", "attn", 32, 32), Site("mlp", "mlp", 32, 32), Site("head", "unembed", 32, 32))
    """Adapters are a few kilobytes, so that storage time depends on the number of calls and not on bytes."""
    kv_use, unheard_seconds = SimpleNamespace(active=0, cached=0, limit=CONTEXT_LENGTH), 0.0
    kernels = SimpleNamespace(active=(), inactive={})
    tokenizer, vocab_size = None, TINY_VOCABULARY
    dtype, operators, fallback_reason = torch.float32, Operators(why_plain="no model runs"), None

    def __init__(self, pass_seconds: float, hold: Path) -> None:
        """No job ends while the file `hold` exists."""
        self.model, self._pass_seconds, self._hold = self, pass_seconds, hold
        self._jobs: list[TrainJob | SampleJob] = []

    async def load(self, thread: EngineThread, store: Store, name: str) -> None:
        await thread.load(lambda: cast(Engine, self))
        await asyncio.to_thread(_publish, store, name)

    def new_state(self, spec: LoraSpec, seed: int) -> TrainState:
        layout = Layout(spec, self.sites)
        return TrainState(Adapter(layout, torch.zeros(layout.size)))

    def place(self, make: Callable[[], object], size_bytes: int) -> object:
        return make()

    def conform(self, state: TrainState, spec: LoraSpec) -> TrainState:
        return state

    def optim_step(self, state: TrainState, settings: AdamSettings) -> tuple[TrainState, float]:
        """The norm is 1 if a batch came before, so that a client can check the order."""
        flat = state.adapter.flat
        return TrainState(state.adapter, None, flat, flat, state.step + 1), float(state.gradient is not None)

    def submit(self, job: TrainJob | SampleJob) -> None:
        self._jobs.append(job)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def step(self) -> None:
        time.sleep(self._pass_seconds)
        while self._hold.exists():
            time.sleep(1)
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            if isinstance(job, TrainJob):
                settle(job.future, _trained(job))
            else:
                settle(job.future, _sampled(job))

    def pause_sampling(self, paused: bool) -> None:
        pass

    def forget(self, version: str) -> None:
        pass


def _trained(job: TrainJob) -> TrainResult:
    job.run.state = replace(job.run.state, gradient=job.run.state.adapter.flat)
    logprobs = [np.full(len(datum.tokens), -1, np.float32) for datum in job.datums]
    tokens = sum(map(len, logprobs))
    return TrainResult({"loss:sum": tokens, "loss_tokens:sum": tokens}, logprobs)


def _sampled(job: SampleJob) -> SampleResult:
    length = job.options.max_tokens
    reply = Completion(np.ones(length, np.int64), np.full(length, -1, np.float32), False, None)
    return SampleResult([reply] * job.count, np.zeros(0, np.float32), None, 0)


def _publish(store: Store, name: str) -> None:
    sites = [{field: getattr(site, field) for field in SITE_FIELDS} for site in TimedEngine.sites]
    anatomy = {"version": VERSION, "model_type": name, "sites": sites, "tables": {}, "tied": False}
    row = {"name": name, "vocab_size": TINY_VOCABULARY, "context_length": CONTEXT_LENGTH, "anatomy": anatomy}
    with store.db.write() as session:
        session.execute(upsert(store.db.engine.dialect, Model).values(row).on_conflict_do_nothing())
