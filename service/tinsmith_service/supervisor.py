"""Embedded mode's workers: one child process for each base model, restarted whenever it dies."""

import asyncio
import itertools
import json
import logging
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict

from tinsmith.errors import InternalServerError, TinsmithError
from tinsmith.v1 import sampling_pb2
from tinsmith_store import messages

from .core import Wakeups
from .settings import Settings

logger = logging.getLogger(__name__)

MAX_SAMPLE_ATTEMPTS = 4
MAX_FIRST_LOADS = 3
STOP_SECONDS = 20
MAX_RESTART_DELAY = 30


class WorkerProcess:
    def __init__(self, model: str, settings: Settings, wakeups: Wakeups) -> None:
        self._model, self._settings, self._wakeups = model, settings, wakeups
        self.obstacle: str | None = f"the worker for {model} to load it"
        self._ready = asyncio.Event()
        self._pipe: messages.Pipe | None = None
        self._samples: dict[int, asyncio.Future[bytes | None]] = {}
        self._tickets = itertools.count()

    def send(self, message: messages.Message) -> None:
        if self._pipe is not None:
            self._pipe.send(message)

    async def sample(self, tenant_id: str, has_adapter: bool, body: bytes) -> sampling_pb2.SampleOutcome:
        for _ in range(MAX_SAMPLE_ATTEMPTS):
            while not self._ready.is_set():
                await self._ready.wait()
            ticket = next(self._tickets)
            self._samples[ticket] = asyncio.get_running_loop().create_future()
            self.send(messages.StartSample(ticket, tenant_id, has_adapter, body))
            try:
                if (outcome := await self._samples[ticket]) is not None:
                    return sampling_pb2.SampleOutcome.FromString(outcome)
            except asyncio.CancelledError:
                self.send(messages.CancelSample(ticket))
                raise
            finally:
                del self._samples[ticket]
        error = InternalServerError(f"the worker died {MAX_SAMPLE_ATTEMPTS} times while it had this request")
        return sampling_pb2.SampleOutcome(error=error.to_proto())

    async def supervise(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Runs until cancelled. Raises if the model has never loaded and more restarts would not mend that."""
        has_loaded, failures = False, 0
        while True:
            loaded, load_error, code = await self._run_once(on_change)
            has_loaded |= loaded
            failures = 0 if loaded else failures + 1
            cause = load_error or (f"signal {-code}" if code < 0 else f"exit code {code}")
            if not has_loaded and (load_error or code > 0):
                raise TinsmithError(f"cannot load {self._model}: {cause}")
            if not has_loaded and failures == MAX_FIRST_LOADS:
                raise TinsmithError(
                    f"cannot load {self._model}: its worker ended {failures} times with {cause}; memory may be short"
                )
            logger.warning("the worker for %s ended (%s); starting another", self._model, cause)
            self.obstacle = f"the worker for {self._model} to restart (the last one ended with {cause})"
            await asyncio.sleep(min(0.25 * (2 ** min(failures, 10) - 1), MAX_RESTART_DELAY))

    async def _run_once(self, on_change: Callable[[], Awaitable[None]]) -> tuple[bool, str | None, int]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await self._spawn(theirs.fileno())
        self._pipe = pipe = await messages.Pipe.over(ours)
        loaded, load_error = False, None
        try:
            while message := await pipe.receive():
                match message:
                    case messages.Loaded():
                        loaded, self.obstacle = True, f"the worker for {self._model} to resume unfinished work"
                    case messages.Ready():
                        self.obstacle = None
                        self._ready.set()
                        logger.info("%s is ready (worker process %d)", self._model, process.pid)
                        await on_change()
                    case messages.LoadFailed(reason):
                        load_error = reason
                    case messages.Progress(run_id):
                        self._wakeups.notify(run_id)
                    case messages.SampleEnded(ticket, body):
                        self._end_sample(ticket, body)
        finally:
            self._ready.clear()
            self.obstacle = f"the worker for {self._model} to restart"
            for ticket in self._samples:
                self._end_sample(ticket, None)
            pipe.close()  # A worker takes this as its cue to snapshot and exit.
            await on_change()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), STOP_SECONDS)
            if process.returncode is None:
                process.kill()
        return loaded, load_error, await process.wait()

    def _end_sample(self, ticket: int, outcome: bytes | None) -> None:
        if ticket in self._samples and not self._samples[ticket].done():
            self._samples[ticket].set_result(outcome)

    async def _spawn(self, pipe: int) -> asyncio.subprocess.Process:
        settings = {
            "pipe": pipe,
            "home": str(self._settings.home),
            "model": self._model,
            "worker": asdict(self._settings.worker),
            "engine": asdict(self._settings.engine),
        }
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "tinsmith_worker", json.dumps(settings)),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[pipe],
            env={name: value for name, value in os.environ.items() if name != "TINSMITH_ADMIN_KEY"},
            start_new_session=True,  # Ctrl-C goes to the service alone, which then stops its workers in order.
        )


class EmbeddedWorkers:
    def __init__(self, settings: Settings, wakeups: Wakeups) -> None:
        self.models = settings.models
        self.processes = {model: WorkerProcess(model, settings, wakeups) for model in settings.models}

    def obstacle(self, model: str) -> str | None:
        if model not in self.processes:
            return f"the service to be started with --model {model}"
        return self.processes[model].obstacle

    def wake(self, model: str, run_id: str) -> None:
        self.processes[model].send(messages.Wake(run_id))

    def release(self, model: str, run_id: str) -> None:
        if model in self.processes:
            self.processes[model].send(messages.Release(run_id))

    async def sample(
        self, model: str, tenant_id: str, has_adapter: bool, request: sampling_pb2.SampleRequest
    ) -> sampling_pb2.SampleOutcome:
        return await self.processes[model].sample(tenant_id, has_adapter, request.SerializeToString())
