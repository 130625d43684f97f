"""Decides which models have a worker: those that --model names, and those that operators have added."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tinsmith.errors import (
    APIConnectionError,
    ConflictError,
    NotFoundError,
    RequestCancelledError,
    RequestFailedError,
)
from tinsmith.protocol.wire import show
from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.database.outage import STORAGE_ERRORS, cause_of
from tinsmith_store.process.settings import EngineSettings, WorkerSettings
from tinsmith_store.workers import identities

from ..core.deployment import Options, Record
from ..serving import OnChange
from . import model_options, model_rows
from .supervisor import EmbeddedWorkers, WorkerProcess

logger = logging.getLogger(__name__)


@dataclass
class _Hosted:
    process: WorkerProcess
    options: Options | None
    """None for a model that only --model names."""
    loading: asyncio.Task[None] = field(init=False)
    """A removal cancels this. It never cancels `arrival`, which stores the outcome."""
    arrival: asyncio.Task[None] = field(init=False)


class ModelHost:
    """Each change is a task of its own, so a caller that hangs up leaves none half done, and a repeat joins it."""

    def __init__(
        self,
        db: Database,
        workers: EmbeddedWorkers,
        named: Sequence[str],
        home: Path,
        worker: WorkerSettings,
        engine: EngineSettings,
    ) -> None:
        self._db, self._workers, self._named, self._home, self._own = db, workers, named, home, (worker, engine)
        self._added = model_rows.read_added(db)
        self._hosted = {name: self._prepare(name, self._added.get(name)) for name in (*named, *self._added)}
        self._failures: dict[str, str] = {}
        """Why each of the added models that have no worker failed."""
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._turn, self._started = asyncio.Lock(), asyncio.Event()
        model_rows.bury_others(db, list(self._hosted))
        for hosted in self._hosted.values():  # On offer while they load, so that clients wait out a restart.
            workers.offer(hosted.process)

    async def run(self, on_change: OnChange) -> None:
        """Raises if a model that only --model names cannot be loaded."""
        self._on_change = on_change
        self._end: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for hosted in self._hosted.values():
            hosted.loading = asyncio.create_task(self._load(hosted))
            hosted.arrival = asyncio.create_task(self._resume(hosted))
        self._started.set()
        try:
            await self._end
        finally:
            await asyncio.gather(*map(self._stop, list(self._hosted.values())))
            await asyncio.gather(*self._removals.values(), return_exceptions=True)

    def has(self, name: str) -> bool:
        return name in self._added or name in self._workers.models

    def states(self) -> list[pb.ModelState]:
        return [self._state(name) for name in dict.fromkeys([*self._hosted, *self._added, *self._removals])]

    async def add(self, name: str, options: Options, record: Record) -> None:
        model_options.check(options)
        known = await self._db.call(identities.read_model, self._db, name) is not None
        if not known:  # Runs may remember a relative name from --model.
            model_options.require_fixed_place(name)
        await self._started.wait()
        while removal := self._removals.get(name):
            await asyncio.wait([removal])
        self._require_running()
        if (hosted := self._hosted.get(name)) is None:
            self._hosted[name] = hosted = self._prepare(name, options)
            hosted.loading = asyncio.create_task(self._load(hosted))
            hosted.arrival = asyncio.create_task(self._admit(hosted, options, record, known))
        elif not model_options.agree(options, hosted.options or {}, *self._own):
            raise ConflictError(f"the service has {name} with other options; remove it first")
        await asyncio.shield(hosted.arrival)
        await self._loaded(hosted)
        if name not in self._workers.models:
            raise RequestCancelledError(f"{name} was removed as soon as it had loaded")

    async def remove(self, name: str, record: Record) -> bool:
        await self._started.wait()
        self._require_running()
        if name not in self._removals:
            if name not in self._hosted and name not in self._added:
                raise NotFoundError(f"unknown base model {show(name)}; `tinsmith models list` shows them")
            self._workers.withdraw(name)
            self._removals[name] = asyncio.create_task(self._remove(name, record))
        await asyncio.shield(self._removals[name])
        return name in self._named

    def _prepare(self, name: str, options: Options | None) -> _Hosted:
        settings = model_options.settings_for(name, options, *self._own, named=name in self._named)
        arguments = {"home": str(self._home), **settings}
        return _Hosted(WorkerProcess(name, arguments, self._workers.wakeups, partial(self._bury, name)), options)

    async def _bury(self, name: str) -> None:
        with suppress(*STORAGE_ERRORS):  # The model's next worker does it then.
            await self._db.call(model_rows.bury, self._db, name)

    async def _load(self, hosted: _Hosted) -> None:
        """Added models load last and in turn, so that each is checked against the memory that the others need."""
        first = [each.loading for each in self._hosted.values() if each.options is None]
        if hosted.options is None:
            self._require_room_for_vllm(hosted, len(first))
            await hosted.process.start(self._on_change, self._fail)
            return
        if first:
            await asyncio.wait(first)
        async with self._turn:
            beside = [each.process for each in self._hosted.values() if each.process.has_loaded]
            self._require_room_for_vllm(hosted, len(beside) + 1)
            await hosted.process.start(self._on_change, self._fail, beside)

    def _require_room_for_vllm(self, hosted: _Hosted, workers: int) -> None:
        settings, _ = self._own
        if clash := settings.vllm_clash(workers, samplers=workers):
            raise RequestFailedError(f"cannot load {hosted.process.model}: {clash}")

    async def _loaded(self, hosted: _Hosted) -> None:
        await asyncio.wait([hosted.loading])
        if hosted.loading.cancelled():
            self._require_running()
            raise RequestCancelledError(f"{hosted.process.model} was removed while it loaded")
        hosted.loading.result()

    async def _resume(self, hosted: _Hosted) -> None:
        """See a model through the service's start. An added one that fails is set aside, and keeps its runs."""
        name = hosted.process.model
        await asyncio.wait([hosted.loading])
        if hosted.loading.cancelled() or (error := hosted.loading.exception()) is None:
            return
        if hosted.options is None:
            self._fail(error)
            return
        logger.error("%s. The service goes on without it; add it again, or remove it", error)
        self._failures[name] = str(error)
        del self._hosted[name]
        self._workers.withdraw(name)
        await self._on_change()

    async def _admit(self, hosted: _Hosted, options: Options, record: Record, was_known: bool) -> None:
        """Offer a new model only once it has loaded and is stored, so that no crash strands a run of it."""
        name, began, lasting = hosted.process.model, time.time(), model_options.lasting(options)
        try:
            await self._loaded(hosted)
            await self._db.call(model_rows.add, self._db, name, lasting, record)
        except Exception as error:
            logger.warning("%s is not added: %s", name, error)
            await hosted.process.stop()
            with suppress(*STORAGE_ERRORS):
                await self._db.call(model_rows.undo_load, self._db, name, began, was_known)
            del self._hosted[name]
            raise
        self._added[name] = lasting
        self._failures.pop(name, None)
        if name not in self._removals:
            self._workers.offer(hosted.process)
            await self._on_change()

    async def _remove(self, name: str, record: Record) -> None:
        try:
            await self._on_change()
            if hosted := self._hosted.get(name):
                await self._stop(hosted)
                self._hosted.pop(name, None)
            await self._db.call(model_rows.remove, self._db, name, record)
        except STORAGE_ERRORS as error:
            self._failures[name] = f"its removal could not be stored: {cause_of(error)}"
            raise
        finally:
            del self._removals[name]
        self._added.pop(name, None)
        self._failures.pop(name, None)
        self._workers.wakeups.notify_all()
        logger.info("%s is removed", name)

    async def _stop(self, hosted: _Hosted) -> None:
        hosted.loading.cancel()
        await asyncio.wait([hosted.arrival])
        await hosted.process.stop()

    def _state(self, name: str) -> pb.ModelState:
        """Says nothing of how a model on offer stands, since its worker does."""
        hosted = self._hosted.get(name)
        options = model_options.lasting(hosted.options or {}) if hosted else self._added.get(name, {})
        state = pb.ModelState(name=name, added=name in self._added, named_at_start=name in self._named)
        state.options.MergeFrom(pb.ModelOptions(**options))
        if name in self._removals:
            state.state = "removing"
        elif hosted is None:
            state.state, state.reason = "failed", self._failures[name]
        elif name not in self._workers.models:
            state.state = "adding"
        return state

    def _fail(self, error: BaseException) -> None:
        if not self._end.done():
            self._end.set_exception(error)

    def _require_running(self) -> None:
        if self._end.done():
            raise APIConnectionError("the service is stopping")
