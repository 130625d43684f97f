"""Serves one base model, in either mode: answers the service's messages, sweeps the journal, and drains."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

import torch

from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.messaging import messages
from tinsmith_store.process.settings import WorkerSettings
from tinsmith_store.store import Store
from tinsmith_store.tables import WorkerRole, WorkerState
from tinsmith_store.workers import identities
from tinsmith_store.workers.reports import Report
from tinsmith_store.workers.roster import OtherBaseError

from .base_model import LoadError
from .engine import Adapter
from .engine.config import total_memory
from .engine_thread import EngineThread
from .recovery.isolation import Isolation
from .recovery.membership import Membership
from .reporting import Reporter
from .runs.driver import Host
from .runs.drivers import Runs
from .runs.residency import Residency
from .sampling.following import Following
from .sampling.open_samples import OpenSamples
from .sampling.samplers import Samplers
from .sweeper import Sweeper

if TYPE_CHECKING:
    from .sampling.vllm.sampler import VllmSampler

logger = logging.getLogger(__name__)

TIDY_SECONDS = 1
STORAGE_THREADS = 16
LEAVE_SECONDS = 3
OFFLOAD_SHARE = 1 / 4
"""Of the host's memory, by default."""

Load = Callable[[EngineThread, Store, str], Awaitable[str | None]]
"""Gives the thread an engine for the named model, and tells the service of it. Returns its identity's id."""


class Messenger(Protocol):
    """A worker's message channel to the service and to other workers."""

    inbox: asyncio.Queue[messages.Message]
    unwanted_seconds: float
    """A sample is cancelled if its requester has sent no keep-alive for this long."""

    def send(self, message: messages.Message) -> None: ...

    @property
    def drain(self) -> Callable[[], Awaitable[None]]:
        """Waits until the backlog of unsent messages is small."""

    def ring(self, run_id: str, worker_id: str) -> None: ...


class Worker:
    # Made once the engine has chosen its device.
    _runs: Runs
    _samplers: Samplers
    _following: Following
    _samples: OpenSamples
    _reporter: Reporter
    _sweeper: Sweeper

    def __init__(self, store: Store, link: Messenger, membership: Membership, settings: WorkerSettings) -> None:
        self._store, self._link, self._membership, self._settings = store, link, membership, settings
        self._thread, self._role = EngineThread(), membership.offer.role
        self._serving = False
        self._vllm: VllmSampler | None = None

    @property
    def report(self) -> Report | None:
        return self._reporter.latest if self._serving else None

    async def run(self, load: Load, stop: asyncio.Event, drain_seconds: float) -> None:
        """Work until `stop` is set or an operator asks, then hand the runs over.

        Raises what `load` does, or `LoadError` if the service knows another model by the name or vLLM is of no use.
        """
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(STORAGE_THREADS, "storage"))
        await self._membership.join()
        keep = asyncio.create_task(self._membership.keep(self._drop_all))
        tasks = [
            keep,
            asyncio.create_task(self._serve(load, stop)),
            asyncio.create_task(self._drain(stop, drain_seconds)),
        ]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        # After a failure while serving, skip the orderly leave, so that the work in flight is treated as suspect.
        failures = [error for task in done if (error := task.exception())]
        turned_away = next((error for error in failures if isinstance(error, OtherBaseError)), None)
        if turned_away or not (self._serving and failures):
            load_error = str(turned_away or failures[0]) if failures else None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._membership.leave(load_error), LEAVE_SECONDS)
        if self._vllm:
            await self._vllm.close()
        if turned_away:
            raise LoadError(turned_away.message)
        for task in done:
            task.result()

    async def _serve(self, load: Load, stop: asyncio.Event) -> None:
        self._membership.base_id = await load(self._thread, self._store, self._membership.model)
        if self._settings.uses_vllm and self._role != WorkerRole.TRAIN:
            await self._start_vllm()
        self._assemble()
        await self._membership.become(WorkerState.READY)
        await self._sweeper.sweep(stop)
        if not stop.is_set():
            self._link.send(messages.Ready(self._membership.id))
        async with asyncio.TaskGroup() as group:
            group.create_task(self._sweeper.keep_sweeping(stop))
            group.create_task(self._keep_tidying())
            while True:
                self._handle(await self._link.inbox.get())

    async def _start_vllm(self) -> None:
        from .sampling.vllm.sampler import VllmSampler  # Other workers need not wait for its HTTP client to load.

        db, offer = self._store.db, self._membership.offer
        model = await retry_on_outage(lambda: db.call(identities.read_model, db, offer.base_model))
        assert model
        try:
            self._vllm = VllmSampler(self._settings, self._thread, model, offer.ranks)
            await self._vllm.start()
        except Exception as error:
            raise LoadError(f"vLLM cannot be its sampler: {error}") from None

    def _assemble(self) -> None:
        settings, thread, link = self._settings, self._thread, self._link
        if settings.offload_mib is not None:
            host_bytes = int(settings.offload_mib * 2**20)
        elif thread.engine.model.device.type == "cpu":
            host_bytes = 0  # On a CPU, host memory is the device's memory, so offloading would free nothing.
        else:
            host_bytes = int(total_memory(torch.device("cpu")) * OFFLOAD_SHARE)
        isolation, residency = Isolation(thread, self._membership), Residency(settings.resident_runs, host_bytes)
        host = Host(
            self._store,
            thread,
            residency,
            isolation,
            settings.snapshot_seconds,
            on_weights=self._keep_weights,
            on_published=lambda version: self._following.note(version),
            on_stored=self._announce_weights,
            on_progress=lambda run_id, position: link.send(messages.Progress(run_id, position)),
            on_placed=link.ring,
            on_rewound=self._forget_weights,
        )
        self._runs = Runs(host, self._membership)
        self._samplers = Samplers(self._store, thread, self._runs.unstored_weights, settings.resident_runs)
        self._following = Following(self._store.db, self._samplers)
        self._samples = OpenSamples(
            self._membership.model,
            thread,
            self._vllm.submit if self._vllm else thread.submit,
            self._samplers,
            self._following,
            isolation,
            link.send,
            link.drain,
        )
        self._reporter = Reporter(thread, residency, self._samplers, self._samples, self._vllm)
        self._sweeper = Sweeper(self._store.db, self._membership, self._runs, self._reporter)
        self._serving = True

    def _keep_weights(self, version: str, adapter: Adapter) -> None:
        if self._role != WorkerRole.TRAIN:
            self._samplers.cache.add(version, adapter)

    def _forget_weights(self, run_id: str) -> None:
        self._samplers.cache.release(run_id)
        self._link.send(messages.Rewound(run_id))

    def _announce_weights(self, version: str) -> None:
        """Broadcast that weights are stored.

        This wakes every worker, so it is done only when training and sampling have separate workers.
        """
        if self._sweeper.split_roles:
            self._link.send(messages.WeightsStored(self._membership.model, version))

    def _handle(self, message: messages.Message) -> None:
        match message:
            case messages.Deleted(run_id):
                self._samplers.cache.release(run_id)
                self._runs.drop(run_id)
            case messages.Rewound(run_id):
                self._samplers.cache.release(run_id)
            case messages.StartSample():
                self._samples.start(message)
            case messages.CancelSample(ticket):
                self._samples.cancel(ticket)
            case messages.KeepSamples(tickets):
                self._samples.keep(tickets)
            case messages.WeightsStored(model, version) if model == self._membership.model:
                self._samplers.note_stored(version, new_runs=self._role == WorkerRole.SAMPLE)
                self._following.note(version)
            case _:
                self._sweeper.handle(message)

    async def _keep_tidying(self) -> None:
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            self._samplers.cache.trim()
            self._samples.cancel_unwanted_for(self._link.unwanted_seconds)

    def _drop_all(self) -> None:
        if self._serving:
            self._runs.drop_all()
            self._samples.cancel_unwanted_for(0)

    async def _drain(self, stop: asyncio.Event, seconds: float) -> None:
        await stop.wait()
        if not self._serving:
            return
        logger.info("draining")
        self._link.send(messages.Draining())
        try:
            async with asyncio.timeout(seconds):
                await self._membership.become(WorkerState.DRAINING)
                await self._runs.hand_over()
                await self._samples.finish()
        except TimeoutError:
            logger.warning("the drain was cut short after %g s; other workers will repeat what is left", seconds)
