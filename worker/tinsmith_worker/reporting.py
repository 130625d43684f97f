"""Measures a worker's memory use and load, notes its kernels, and publishes them to the database."""

import asyncio
import logging
import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from resource import getpagesize
from typing import TYPE_CHECKING, Any

import torch

from tinsmith_store.database import Database
from tinsmith_store.database.outage import STORAGE_ERRORS, cause_of
from tinsmith_store.workers import reports
from tinsmith_store.workers.reports import Report

from .engine.config import total_memory
from .engine_status import describe_engine
from .engine_thread import EngineThread
from .recovery.membership import Membership
from .runs.residency import Residency
from .sampling.open_samples import OpenSamples
from .sampling.samplers import Samplers

if TYPE_CHECKING:
    from .sampling.vllm.sampler import VllmSampler

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 2


class Reporter:
    """Reads the engine's counters without waiting for its thread, so that a long pass does not delay a report."""

    def __init__(
        self,
        thread: EngineThread,
        residency: Residency,
        samplers: Samplers,
        samples: OpenSamples,
        vllm: "VllmSampler | None",
    ) -> None:
        self._thread, self._residency, self._samplers, self._samples = thread, residency, samplers, samples
        self._vllm = vllm
        self._device = device = thread.engine.model.device
        self._name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._memory_limit = total_memory(device)
        self._read_at = self._published_at = -math.inf
        self._busy_seconds = 0.0
        self._published: tuple[str, Report] | None = None
        self.latest = Report()

    async def keep_publishing(self, db: Database, membership: Membership) -> None:
        while True:
            await asyncio.sleep(PAUSE_SECONDS)
            await self.publish(db, membership.id)

    async def publish(self, db: Database, worker_id: str) -> None:
        """Take a reading, and write it if it has news or if one is due."""
        now = time.monotonic()
        self.latest = report = self._read(now, asdict(describe_engine(self._thread.engine)))
        news = worker_id, replace(report, pass_seconds=0)  # That a long pass goes on is no news.
        if news != self._published or now - self._published_at >= reports.LONGEST_PAUSE_SECONDS:
            try:
                await db.call(reports.publish, db, worker_id, report)
            except STORAGE_ERRORS as error:
                logger.debug("cannot report: %s", cause_of(error))
            else:
                self._published, self._published_at = news, now

    def _read(self, now: float, engine: dict[str, Any]) -> Report:
        cache, (busy_seconds, pass_seconds) = self._thread.engine.kv_use, self._thread.busy_seconds()
        busy_ratio = (busy_seconds - self._busy_seconds) / (now - self._read_at)
        self._read_at, self._busy_seconds = now, busy_seconds
        server = self._vllm.server if self._vllm else None
        return Report(
            device=self._name,
            memory_bytes=self._memory() >> 20 << 20,  # Rounded, so that an idle worker has nothing new to write.
            memory_limit_bytes=self._memory_limit,
            kv_active_tokens=cache.active,
            kv_cached_tokens=cache.cached,
            kv_limit_tokens=cache.limit,
            resident_runs=self._residency.resident,
            resident_runs_limit=self._residency.places,
            resident_samplers=len(self._samplers.cache),
            busy_ratio=round(min(max(busy_ratio, 0), 1), 2),
            pass_seconds=round(max(pass_seconds, self._thread.engine.unheard_seconds), 1),
            vllm_up=int(server is not None),
            vllm_adapters=len(server.adapters) if server else 0,
            vllm_served_requests=self._vllm.served if self._vllm else 0,
            vllm_unserved_requests=self._vllm.unserved if self._vllm else 0,
            samples=self._samples.by_tenant(),
            engine=engine,
        )

    def _memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.memory_reserved(self._device)
        statm = Path("/proc/self/statm")
        return int(statm.read_text().split()[1]) * getpagesize() if statm.exists() else 0
