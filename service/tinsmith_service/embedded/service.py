"""Puts the embedded service together."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tinsmith_store.disk import FULL
from tinsmith_store.process.settings import EngineSettings, JobSettings, ListenSettings, Retention, WorkerSettings
from tinsmith_store.store import Store
from tinsmith_store.tables import WorkerRole

from ..core import Core, Wakeups
from ..home import ensure_admin_key, locked
from ..runner.runner import Runner
from ..serving import serve
from .keeper import HomeKeeper
from .model_host import ModelHost
from .store import opened_store
from .supervisor import EmbeddedWorkers


class LocalCalls:
    def __init__(self) -> None:
        self._second, self._counts = 0, Counter[str]()

    async def count(self, tenant_id: str, second: int) -> int:
        if second != self._second:
            self._second, self._counts = second, Counter()
        self._counts[tenant_id] += 1
        return self._counts[tenant_id]


class Workers(EmbeddedWorkers):
    """Also reports a full disk as an obstacle, so that health checks, futures and the dashboard say why work waits."""

    keeper: HomeKeeper

    def obstacle(self, model: str, worker_id: str | None = None, role: WorkerRole | None = None) -> str | None:
        # A save that does not fit holds up only its own run, and says so itself.
        if self.keeper.full if role is None else self.keeper.stopped:
            return f"the service's storage: {FULL}"
        return super().obstacle(model, worker_id, role)


def run(
    models: Sequence[str],
    home: Path,
    listen: ListenSettings,
    retention: Retention,
    jobs: JobSettings,
    worker: WorkerSettings,
    engine: EngineSettings,
) -> None:
    with locked(home), opened_store(home) as (db, blobs):
        wakeups, keeper = Wakeups(), HomeKeeper(db, blobs, retention)
        workers = Workers(wakeups)
        workers.keeper = keeper
        host = ModelHost(db, workers, models, home, worker, engine)
        store = Store(db, blobs)
        core = Core(store, workers, wakeups, LocalCalls(), retention, sample_mib=listen.sample_mib, host=host)
        ensure_admin_key(home, core.keys)
        runner = Runner(core, store, jobs)
        runner.queue.forget_leases()
        core.jobs.on_queued = runner.wake
        asyncio.run(serve(core, listen, [host.run, keeper.run, runner.run], home))
