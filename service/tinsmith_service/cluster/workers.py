"""An API replica's view of the cluster's workers, and the samples that it has in progress on them."""

import asyncio
import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import select

from tinsmith.v1.sampling_pb2 import SampleOutcome
from tinsmith_store.database import Database
from tinsmith_store.database.outage import STORAGE_ERRORS
from tinsmith_store.database.statement import Statement
from tinsmith_store.messaging import messages, queues, replies
from tinsmith_store.messaging.interests import Interests, channel_of
from tinsmith_store.messaging.pieces import Assembly
from tinsmith_store.tables import Model, WorkerRole, WorkerState
from tinsmith_store.workers import roster
from tinsmith_store.workers.roster import Member

from ..core.deployment import OnProgress, SampleOrder, WorkerLostError
from ..core.training.wakeups import Wakeups
from ..serving import OnChange
from .peers import RedisPeers
from .spreading import Spreader

REFRESH_SECONDS = 1
REMIND_SECONDS = 2

_MODELS = Statement(select(Model.name))


@dataclass
class _OpenSample:
    worker_id: str
    message: messages.StartSample
    outcome: asyncio.Future[SampleOutcome]
    on_progress: OnProgress | None
    arriving: Assembly = field(default_factory=Assembly)


class ClusterWorkers:
    def __init__(self, db: Database, redis_url: str, listed: Sequence[str], wakeups: Wakeups) -> None:
        """If `listed` is empty, the replica offers every model that any worker has or has had."""
        self._db, self._redis_url, self._listed, self._wakeups = db, redis_url, listed, wakeups
        self._to_workers, self._to_apis = queues.to_workers(redis_url), replies.to_apis(redis_url)
        self.peers = RedisPeers(self._to_apis)
        self._address, self._tickets = self.peers.address, itertools.count()
        self._open: dict[str, _OpenSample] = {}
        self._interests = Interests()
        self._stale, self._changed = asyncio.Event(), asyncio.Event()
        self.models, self._members = self._read()
        self._by_role, self._spreader = _ready_by_role(self._members.values()), Spreader()

    def obstacle(self, model: str, worker_id: str | None = None, role: WorkerRole | None = None) -> str | None:
        if self._ready(model, role):
            holder = self._members.get(worker_id or "")
            return "another worker to take over from one that is silent" if holder and holder.silent else None
        worker = f"a worker for {model} that {role}s" if self._ready(model, None) else f"a worker for {model}"
        coming = (member for member in self._members.values() if member.base_model == model and not member.silent)
        if any(member.state == WorkerState.LOADING and role in _takes(member) for member in coming):
            return f"{worker} to load it"
        return f"{worker} to join; there is none now"

    def tell(self, model: str, worker_id: str | None, message: messages.ToWorker) -> None:
        if worker_id is None and (ready := self._ready(model, WorkerRole.TRAIN)):
            worker_id = random.choice(ready)  # That worker places the run, and forwards the message.
        if worker_id is not None:
            self._send(worker_id, message)

    def announce(self, run_id: str) -> None:
        self._wakeups.notify(run_id)
        self._to_apis.send(channel_of(run_id), messages.Progress(run_id))

    def follow(self, run_id: str) -> None:
        self._interests.add(run_id)

    async def sample(self, order: SampleOrder) -> SampleOutcome:
        while not (pool := self._pool(order)):
            await self._changed.wait()
        with self._spreader.place(order, pool) as worker_id:
            return await self._sample_on(worker_id, order)

    def _pool(self, order: SampleOrder) -> list[str]:
        """Returns the workers that may take this sample.

        A run's samples go to the run's own worker or to sampling-only workers, and to any other only if none of those
        is ready to sample.
        """
        ready = self._ready(order.model, WorkerRole.SAMPLE)
        if order.run_id is None:
            return ready
        return [id_ for id_ in ready if id_ == order.worker_id or self._members[id_].role == WorkerRole.SAMPLE] or ready

    async def _sample_on(self, worker_id: str, order: SampleOrder) -> SampleOutcome:
        ticket = f"{self._address}/{next(self._tickets)}"
        self._open[ticket] = sample = _OpenSample(worker_id, order.message(ticket), asyncio.Future(), order.on_progress)
        self._send(worker_id, sample.message)
        try:
            return await sample.outcome
        except asyncio.CancelledError:
            self._send(worker_id, messages.CancelSample(ticket))
            raise
        finally:
            del self._open[ticket]

    async def run(self, on_change: OnChange) -> None:
        async with asyncio.TaskGroup() as group:
            on_gap = self._wakeups.notify_all
            group.create_task(replies.listen(self._redis_url, self._address, self._handle, on_gap, self._interests))
            group.create_task(self._keep_reminding())
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stale.wait(), REFRESH_SECONDS)
                self._stale.clear()
                with suppress(*STORAGE_ERRORS):  # During an outage, keep the last view of the workers.
                    await self._refresh()
                    await on_change()

    def _handle(self, message: messages.Message) -> None:
        match message:
            case messages.Progress(run_id, position):
                self._wakeups.notify(run_id, position)
            case messages.Ready() | messages.Draining():
                self._stale.set()
            case messages.PollSample() | messages.SamplePolled():
                self.peers.handle(message)
            case messages.SampleProgress(ticket) if ticket in self._open and (show := self._open[ticket].on_progress):
                show(message)
            case messages.SampleEnded(ticket) if ticket in self._open and not self._open[ticket].outcome.done():
                if (outcome := self._open[ticket].arriving.add(message)) is not None:
                    self._open[ticket].outcome.set_result(outcome)
            case messages.SampleUnknown(ticket) if ticket in self._open and not self._open[ticket].outcome.done():
                self._send(self._open[ticket].worker_id, self._open[ticket].message)

    async def _refresh(self) -> None:
        self.models, members = await self._db.call(self._read)
        if members == self._members:
            return
        self._members, self._by_role = members, _ready_by_role(members.values())
        for ticket, sample in self._open.items():
            if sample.worker_id not in members and not sample.outcome.done():
                sample.outcome.set_exception(WorkerLostError(sample.worker_id, ticket))
        self._changed.set()
        self._changed = asyncio.Event()

    def _read(self) -> tuple[Sequence[str], dict[str, Member]]:
        with self._db.direct() as direct:
            members = {member.id: member for member in roster.members(direct)}
            known = {row.name for row in _MODELS.run(direct)} | {member.base_model for member in members.values()}
        return self._listed or sorted(known), members

    async def _keep_reminding(self) -> None:
        """Periodically tells each worker which samples this replica still waits for.

        That reveals messages which Redis has lost. When the reminders stop, workers know that this replica has died.
        """
        while True:
            await asyncio.sleep(REMIND_SECONDS)
            tickets: dict[str, list[str]] = defaultdict(list)
            for ticket, sample in self._open.items():
                tickets[sample.worker_id].append(ticket)
            for worker_id, waiting in tickets.items():
                self._send(worker_id, messages.KeepSamples(waiting))

    def _ready(self, model: str, role: WorkerRole | None) -> list[str]:
        return self._by_role.get((model, role), [])

    def _send(self, worker_id: str, message: messages.ToWorker) -> None:
        self._to_workers.send(roster.address_of(worker_id), message)


def _takes(member: Member) -> tuple[str | None, ...]:
    """None stands for any role."""
    return (None, WorkerRole.TRAIN, WorkerRole.SAMPLE) if member.role == WorkerRole.BOTH else (None, member.role)


def _ready_by_role(members: Iterable[Member]) -> dict[tuple[str, str | None], list[str]]:
    ready = defaultdict(list)
    for member in members:
        if member.state == WorkerState.READY and not member.silent:
            for role in _takes(member):
                ready[member.base_model, role].append(member.id)
    return ready
