"""Assembles a worker for cluster mode, and runs it until a signal stops it."""

import asyncio
import logging
import os
import signal
from functools import partial
from typing import NoReturn

from tinsmith_store.connect import check_redis, open_store
from tinsmith_store.database.postgres import Postgres
from tinsmith_store.messaging import interests, messages, queues, replies
from tinsmith_store.process.settings import (
    EngineSettings,
    LeaseSettings,
    ProbeSettings,
    RedisSettings,
    StoreSettings,
    WorkerSettings,
)
from tinsmith_store.tables import WorkerRole, WorkerState
from tinsmith_store.workers import roster

from .host.probes import Readings, serve_probes
from .host.process import importing_torch, run_and_exit
from .ranks.follower import follow
from .ranks.place import take_place
from .recovery.membership import Membership

logger = logging.getLogger(__name__)

QUIET_SECONDS = 5
"""A worker tests its subscription less often than an API does, since each test wakes every worker."""


class QueueLink:
    unwanted_seconds = 30.0

    def __init__(self, redis_url: str, address: str, role: WorkerRole) -> None:
        app, loop, self._role = queues.make_app(redis_url), asyncio.get_running_loop(), role
        self._workers, self._apis = queues.to_workers(redis_url), replies.to_apis(redis_url)
        self.drain = self._apis.drain
        self.inbox: asyncio.Queue[messages.Message] = asyncio.Queue()
        hear = self.inbox.put_nowait
        queues.receive(app, address, lambda message: loop.call_soon_threadsafe(hear, message))
        channels = [replies.WORKERS] if role == WorkerRole.TRAIN else [replies.WORKERS, replies.SAMPLERS]
        on_gap, on_failure = partial(hear, messages.Sweep()), partial(hear, messages.Deaf())
        subscriber = replies.Subscriber(channels, hear, on_gap, on_failure, quiet_seconds=QUIET_SECONDS)
        self._news = asyncio.create_task(subscriber.run(redis_url))

    def send(self, message: messages.Message) -> None:
        match message:
            case messages.SampleProgress(ticket) | messages.SampleEnded(ticket) | messages.SampleUnknown(ticket):
                self._apis.send(ticket.partition("/")[0], message)
            case messages.Progress(run_id):
                self._apis.send(interests.channel_of(run_id), message)
            case messages.WeightsStored() | messages.Rewound():
                self._apis.send(replies.SAMPLERS, message)
            case messages.Sweep():
                self._apis.send(replies.WORKERS, message)
            case messages.Ready() if self._role != WorkerRole.BOTH:  # The roles may be split only now.
                self._apis.send(replies.EVERYONE, message)
                self.send(messages.Sweep())
            case _:
                self._apis.send(replies.EVERYONE, message)

    def ring(self, run_id: str, worker_id: str) -> None:
        self._workers.send(roster.address_of(worker_id), messages.Wake(run_id))

    def flush(self) -> None:
        self._workers.flush()
        self._apis.flush()


def run(
    model: str,
    role: str,
    store_settings: StoreSettings,
    redis: RedisSettings,
    lease: LeaseSettings,
    probe: ProbeSettings,
    settings: WorkerSettings,
    engine: EngineSettings,
) -> NoReturn:
    # Exit at once on SIGTERM until the worker has joined, since there is nothing to drain. As PID 1 in a container, the
    # process would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    samples = role != WorkerRole.TRAIN
    place = take_place(model, engine, samples, under_torchrun="TORCHELASTIC_RUN_ID" in os.environ)
    if place.rank:
        follow(model, engine, samples, place)
    check_redis(redis)
    store = open_store(store_settings)
    offer = roster.Offer(model, WorkerRole(role), place.ranks)
    membership = Membership(Postgres(store_settings.database_url, 1), offer, lease.lease_seconds)
    readings = Readings(model)
    if probe.health_port is not None:
        serve_probes(probe.host, probe.health_port, lambda: membership.state == WorkerState.READY, readings)
    with importing_torch(engine.device):
        from .base_model import LoadError, load_and_publish
        from .ranks.team import Team
        from .worker import Worker

    async def serve() -> int:
        link, stop = QueueLink(redis.redis_url, membership.address, offer.role), asyncio.Event()
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, stop.set)
        worker = Worker(store, link, membership, settings)
        team = Team(place, engine, samples, trains=role != WorkerRole.SAMPLE)
        readings.report = lambda: worker.report
        try:
            await worker.run(partial(load_and_publish, team), stop, lease.drain_seconds)
        except LoadError as error:
            logger.error("cannot load %s: %s", model, error)
            return 1
        link.send(messages.Sweep())  # It may have left orphans, and another worker may be a lookout now.
        link.flush()
        team.part()
        return 0

    run_and_exit(serve)
