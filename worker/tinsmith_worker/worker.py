"""Serves one base model: answers the service's messages and sweeps the journal."""

import asyncio
import logging
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch

from tinsmith.v1 import sampling_pb2, service_pb2
from tinsmith_store import messages
from tinsmith_store.lease import runs_with_work
from tinsmith_store.store import Store
from tinsmith_store.tables import Model

from . import translate
from .driver import Host, RunDriver
from .engine import EngineConfig
from .engine.config import total_memory
from .engine_thread import EngineThread
from .residency import Residency
from .samplers import Samplers
from .settings import WorkerSettings

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 3
STOP_SECONDS = 15


class Worker:
    _host: Host
    """Made once the engine has chosen its device."""

    def __init__(self, store: Store, pipe: messages.Pipe, model: str, settings: WorkerSettings) -> None:
        self._store, self._pipe, self._model, self._settings = store, pipe, model, settings
        self._thread = EngineThread()
        self._samplers = Samplers(store, self._thread, self._wake, settings.resident_runs)
        self._drivers: dict[str, RunDriver] = {}
        self._samples: dict[int, asyncio.Task[None]] = {}
        self._inbox: asyncio.Queue[messages.Message] = asyncio.Queue()

    async def run(self, config: EngineConfig) -> None:
        """Work until the service closes the pipe or dies, then snapshot what has changed."""
        tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._serve(config))]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        if stops := [asyncio.create_task(driver.stop()) for driver in self._drivers.values()]:
            await asyncio.wait(stops, timeout=STOP_SECONDS)
        for task in done:
            task.result()

    async def _listen(self) -> None:
        while message := await self._pipe.receive():
            self._inbox.put_nowait(message)

    async def _serve(self, config: EngineConfig) -> None:
        try:
            await self._thread.load(self._model, config)
            await asyncio.to_thread(self._publish_model)
        except Exception as error:
            self._pipe.send(messages.LoadFailed(f"{type(error).__name__}: {error}"))
            return
        self._host = self._make_host()
        self._pipe.send(messages.Loaded())
        # Nothing else runs yet, so a crash here can be laid at one operation's door.
        for run_id in await asyncio.to_thread(runs_with_work, self._store, self._model):
            await self._wake(run_id).settled.wait()
        self._host.serving.set()
        self._pipe.send(messages.Ready())
        async with asyncio.TaskGroup() as group:
            group.create_task(self._sweep())
            while True:
                self._handle(await self._inbox.get())

    def _make_host(self) -> Host:
        settings = self._settings
        if settings.offload_mib is not None:
            host_bytes = int(settings.offload_mib * 2**20)
        elif self._thread.engine.model.device.type == "cpu":
            host_bytes = 0  # It is the device's own memory, so a move would free nothing.
        else:
            host_bytes = total_memory(torch.device("cpu")) // 4
        residency, on_weights = Residency(settings.resident_runs, host_bytes), self._samplers.cache.add
        return Host(self._store, self._thread, residency, settings.snapshot_seconds, on_weights, self._report_progress)

    def _handle(self, message: messages.Message) -> None:
        match message:
            case messages.Wake(run_id):
                self._wake(run_id)
            case messages.Release(run_id):
                self._samplers.cache.release(run_id)
                if run_id in self._drivers:
                    self._drivers[run_id].task.cancel()
            case messages.StartSample(ticket):
                self._samples[ticket] = task = asyncio.create_task(self._sample(message))
                task.add_done_callback(lambda _: self._samples.pop(ticket))
            case messages.CancelSample(ticket) if ticket in self._samples:
                self._samples[ticket].cancel()

    async def _sweep(self) -> None:
        """Finds the work whose doorbell was lost, or whose first try met a storage error."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._samplers.cache.trim()
            self._drivers = {run_id: driver for run_id, driver in self._drivers.items() if not driver.task.done()}
            for run_id in await asyncio.to_thread(runs_with_work, self._store, self._model):
                self._wake(run_id)

    def _wake(self, run_id: str) -> RunDriver:
        driver = self._drivers.get(run_id)
        if driver is None or driver.task.done():
            driver = self._drivers[run_id] = RunDriver(self._host, run_id)
        driver.wake()
        return driver

    def _report_progress(self, run_id: str) -> None:
        self._pipe.send(messages.Progress(run_id))

    async def _sample(self, message: messages.StartSample) -> None:
        request = sampling_pb2.SampleRequest.FromString(message.body)
        tenant = message.tenant_id
        weights = self._samplers.weights(request.sampler_id, tenant) if message.has_adapter else nullcontext()
        try:
            async with weights as adapter:
                result = await self._thread.submit(translate.sample_job(request, adapter, tenant))
            outcome = sampling_pb2.SampleOutcome(response=translate.sample_response(request, result))
        except Exception as error:
            outcome = sampling_pb2.SampleOutcome(error=translate.public_error(error).to_proto())
        self._pipe.send(messages.SampleEnded(message.ticket, outcome.SerializeToString()))

    def _publish_model(self) -> None:
        engine, blob = self._thread.engine, None
        if engine.tokenizer is not None:
            with tempfile.TemporaryDirectory() as folder:
                engine.tokenizer.save_pretrained(folder)
                paths = (path for path in Path(folder).rglob("*") if path.is_file())
                files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
            blob = self._store.blobs.put("tokenizer", service_pb2.GetTokenizerResponse(files=files).SerializeToString())
        limits = {"vocab_size": engine.model.vocab_size, "context_length": engine.context_length}
        with self._store.db.write() as session:
            session.merge(Model(name=self._model, tokenizer_blob=blob, **limits))
        logger.info("%s is loaded on %s in %s", self._model, engine.model.device, engine.model.dtype)
