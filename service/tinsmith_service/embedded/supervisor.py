"""Embedded mode's workers: one child process for each base model, restarted whenever it dies."""

import asyncio
import itertools
import json
import logging
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tinsmith.errors import NotFoundError, RequestFailedError
from tinsmith.v1.sampling_pb2 import SampleOutcome
from tinsmith_store.messaging import messages
from tinsmith_store.messaging.frames import Pipe
from tinsmith_store.messaging.pieces import Assembly
from tinsmith_store.tables import WorkerRole

from ..core.deployment import OnProgress, SampleOrder, WorkerLostError
from ..core.training.wakeups import Wakeups

logger = logging.getLogger(__name__)

MAX_FIRST_LOADS = 3
STOP_SECONDS = 20
MAX_RESTART_DELAY = 30
KILL_FIRST = "1000"


class WorkerProcess:
    def __init__(
        self, model: str, arguments: Mapping[str, Any], wakeups: Wakeups, on_exit: Callable[[], Awaitable[None]]
    ) -> None:
        self.model, self._arguments, self._wakeups, self._on_exit = model, arguments, wakeups, on_exit
        self._loaded, self._withdrawn = asyncio.Event(), False
        self._supervising: asyncio.Task[None] | None = None
        self.obstacle: str | None = f"the worker for {model} to load it"
        self._ready, self._worker_id = asyncio.Event(), ""
        self._pipe: Pipe | None = None
        self._samples: dict[str, asyncio.Future[SampleOutcome | None]] = {}
        self._arriving: dict[str, Assembly] = {}
        self._streamed: dict[str, OnProgress] = {}
        self._tickets = itertools.count()

    @property
    def has_loaded(self) -> bool:
        return self._loaded.is_set()

    async def start(
        self,
        on_change: Callable[[], Awaitable[None]],
        on_fault: Callable[[BaseException], None],
        beside: Sequence["WorkerProcess"] = (),
    ) -> None:
        """Return once the model has loaded, or raise why it cannot. From then on, restart the worker until `stop`.

        The first load leaves the workers `beside` it the memory that they need.
        """

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and self.has_loaded:
                on_fault(error)

        neighbours = {each.model: each._arguments["engine"] for each in beside}
        self._supervising = asyncio.create_task(self._supervise(on_change, neighbours))
        self._supervising.add_done_callback(ended)
        loading = asyncio.create_task(self._loaded.wait())
        try:
            await asyncio.wait([self._supervising, loading], return_when=asyncio.FIRST_COMPLETED)
        finally:
            loading.cancel()
        if not self.has_loaded:
            self._supervising.result()

    async def stop(self) -> None:
        """Return once the worker has snapshot its runs and exited."""
        if task := self._supervising:
            if not task.cancelling():  # A second cancellation would end the wait for the process.
                task.cancel()
            await asyncio.wait([task])

    def withdraw(self) -> None:
        """End the open samples, and those that wait for the worker."""
        self._withdrawn = True
        self._ready.set()
        for ticket in self._samples:
            self._end_sample(ticket, _gone(self.model))

    def send(self, message: messages.ToWorker) -> None:
        if self._pipe is not None:
            self._pipe.send(message)

    async def sample(self, order: SampleOrder) -> SampleOutcome:
        while not (self._ready.is_set() or self._withdrawn):
            await self._ready.wait()
        if self._withdrawn:
            return _gone(self.model)
        worker_id, ticket = self._worker_id, f"service/{next(self._tickets)}"
        self._samples[ticket] = asyncio.get_running_loop().create_future()
        self._arriving[ticket] = Assembly()
        if order.on_progress:
            self._streamed[ticket] = order.on_progress
        self.send(order.message(ticket))
        try:
            if (outcome := await self._samples[ticket]) is None:
                raise WorkerLostError(worker_id, ticket)
            return outcome
        except asyncio.CancelledError:
            self.send(messages.CancelSample(ticket))
            raise
        finally:
            del self._samples[ticket], self._arriving[ticket]
            self._streamed.pop(ticket, None)

    async def _supervise(self, on_change: Callable[[], Awaitable[None]], neighbours: Mapping[str, Any]) -> None:
        """Runs until cancelled. Raises if the model has never loaded and more restarts would not mend that."""
        failures, most_loads = 0, 1 if neighbours else MAX_FIRST_LOADS
        while True:
            loaded, load_error, code = await self._run_once(on_change, {} if self.has_loaded else neighbours)
            await self._on_exit()
            failures = 0 if loaded else failures + 1
            cause = load_error or (f"signal {-code}" if code < 0 else f"exit code {code}")
            if not self.has_loaded and (load_error or code > 0):
                raise RequestFailedError(f"cannot load {self.model}: {cause}")
            if not self.has_loaded and failures == most_loads:
                ended = f"ended {failures} times" if failures > 1 else "ended"
                raise RequestFailedError(
                    f"cannot load {self.model}: its worker {ended} with {cause}; memory may be short"
                )
            logger.warning("the worker for %s ended (%s); starting another", self.model, cause)
            self.obstacle = f"the worker for {self.model} to restart (the last one ended with {cause})"
            await asyncio.sleep(min(0.25 * (2 ** min(failures, 10) - 1), MAX_RESTART_DELAY))

    async def _run_once(
        self, on_change: Callable[[], Awaitable[None]], neighbours: Mapping[str, Any]
    ) -> tuple[bool, str | None, int]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await self._spawn(theirs.fileno(), neighbours)
        if neighbours:
            _set_oom_score(process.pid, KILL_FIRST)
        self._pipe = pipe = await Pipe.over(ours)
        loaded, load_error = False, None
        try:
            while message := await pipe.receive():
                match message:
                    case messages.Ready(worker_id):
                        loaded, self._worker_id, self.obstacle = True, worker_id, None
                        self._ready.set()
                        self._loaded.set()
                        if neighbours:
                            _set_oom_score(process.pid)
                        logger.info("%s is ready (worker process %d)", self.model, process.pid)
                        await on_change()
                    case messages.Draining():
                        loaded, self.obstacle = True, f"the worker for {self.model} to drain and restart"
                        self._ready.clear()
                        self._loaded.set()
                        await on_change()
                    case messages.LoadFailed(reason):
                        load_error = reason
                    case messages.Progress(run_id, position):
                        self._wakeups.notify(run_id, position)
                    case messages.SampleProgress(ticket) if ticket in self._streamed:
                        self._streamed[ticket](message)
                    case messages.SampleEnded(ticket) if ticket in self._arriving:
                        self._add_piece(message)
        finally:
            self._ready.clear()
            self.obstacle = f"the worker for {self.model} to restart"
            for ticket in self._samples:
                self._end_sample(ticket, None)
            pipe.close()  # A worker takes this as its cue to snapshot and exit.
            await on_change()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), STOP_SECONDS)
            if process.returncode is None:
                process.kill()
                await process.wait()
        return loaded, load_error, await process.wait()

    def _add_piece(self, message: messages.SampleEnded) -> None:
        if (outcome := self._arriving[message.ticket].add(message)) is not None:
            self._end_sample(message.ticket, outcome)

    def _end_sample(self, ticket: str, outcome: SampleOutcome | None) -> None:
        if ticket in self._samples and not self._samples[ticket].done():
            self._samples[ticket].set_result(outcome)

    async def _spawn(self, pipe: int, neighbours: Mapping[str, Any]) -> asyncio.subprocess.Process:
        settings = {"pipe": pipe, "model": self.model, "neighbours": neighbours, **self._arguments}
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "tinsmith_worker", json.dumps(settings)),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[pipe],
            env={name: value for name, value in os.environ.items() if name != "TINSMITH_ADMIN_KEY"},
            start_new_session=True,  # Ctrl-C goes to the service alone, which then stops its workers in order.
        )


def _set_oom_score(pid: int, score: str | None = None) -> None:
    """Tell Linux whom to kill if memory runs out. Without a `score`, the worker and its ranks get the service's own."""
    with suppress(OSError):
        score = score or Path("/proc/self/oom_score_adj").read_text()
        Path(f"/proc/{pid}/oom_score_adj").write_text(score)
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            _set_oom_score(int(child), score)


def _gone(model: str) -> SampleOutcome:
    error = NotFoundError(f"the base model {model} is no longer served; an operator can add it again")
    return SampleOutcome(error=error.to_proto())


class EmbeddedWorkers:
    """The workers of the models on offer."""

    def __init__(self, wakeups: Wakeups) -> None:
        self.wakeups = wakeups
        self._processes: dict[str, WorkerProcess] = {}
        """Replaced and never changed, since threads read it."""

    @property
    def models(self) -> Sequence[str]:
        return tuple(self._processes)

    def offer(self, process: WorkerProcess) -> None:
        self._processes = self._processes | {process.model: process}

    def withdraw(self, model: str) -> None:
        if process := self._processes.get(model):
            self._processes = {name: each for name, each in self._processes.items() if name != model}
            process.withdraw()

    def obstacle(self, model: str, worker_id: str | None = None, role: WorkerRole | None = None) -> str | None:
        if (process := self._processes.get(model)) is None:
            return f"an operator to add the model {model}"
        return process.obstacle

    def tell(self, model: str, worker_id: str | None, message: messages.ToWorker) -> None:
        if process := self._processes.get(model):
            process.send(message)

    def announce(self, run_id: str) -> None:
        self.wakeups.notify(run_id)

    def follow(self, run_id: str) -> None:
        """Does nothing, since the pipe brings the progress of every run."""

    async def sample(self, order: SampleOrder) -> SampleOutcome:
        process = self._processes.get(order.model)
        return await process.sample(order) if process else _gone(order.model)
