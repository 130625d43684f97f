"""A simulated cluster is idle, takes its runs, steps them as fast as it can, and then has them all wait."""

import asyncio
import os
import resource
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from tinsmith._transport.writer import LONGEST_POLL_SECONDS
from tinsmith_service.local.backing import Backing, connections_for
from tinsmith_store.process.settings import StoreSettings

from ...work import Reading, Simulation
from ..turns import Turns
from .loop import Loop, policy_batch
from .plane import MODEL, Plane

T = TypeVar("T")


def run(turns: Turns, size: Simulation) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each run has a connection.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    connections = connections_for(2, size.workers, StoreSettings.database_pool)
    turns.wait()
    with tempfile.TemporaryDirectory() as folder, Backing(Path(folder), connections) as backing:
        os.environ.update(backing.environment)
        reading = simulate(backing, size)
    turns.report(reading)


def simulate(backing: Backing, size: Simulation) -> Reading:
    with Plane(size) as plane:
        plane.start(backing)
        return asyncio.run(_phases(plane, plane.keys(), size))


async def _phases(plane: Plane, keys: list[str], size: Simulation) -> Reading:
    reading: Reading = {}
    with plane.metered("idle", reading):
        await asyncio.sleep(size.watch_seconds)
    reading["idle_connections"] = plane.connections()

    batch, counts = policy_batch(size.group), Counter[str]()
    loops = [Loop(plane.url, keys[n % len(keys)], batch, size.group, counts) for n in range(size.runs)]

    async def for_all(call: Callable[[Loop], Awaitable[T]]) -> list[T]:
        return await asyncio.gather(*map(call, loops))

    with plane.metered("start", reading):
        await for_all(lambda loop: loop.start(MODEL))
    counts.clear()
    with plane.metered("busy", reading):
        for _ in range(size.steps):
            await for_all(Loop.step)
    reading |= counts

    # On a real model most runs are waiting for a pass at any time.
    plane.hold.touch()
    held = await for_all(Loop.submit_batch)
    results = asyncio.gather(*map(Loop.results, loops, held))
    # The runs began to wait together, so their polls come in waves, and a shorter watch could fall between two.
    wave_seconds = LONGEST_POLL_SECONDS * size.watch_seconds / Simulation.watch_seconds
    await asyncio.sleep(max(2 * size.watch_seconds, wave_seconds))  # Until the polls are at their longest.
    counts.clear()
    with plane.metered("waiting", reading):
        await asyncio.sleep(wave_seconds)
    reading["waiting_polls"] = counts["polls"]
    with plane.metered("scrape", reading):
        await asyncio.to_thread(plane.scrape)
    plane.hold.unlink()
    with plane.metered("release", reading):
        await results
    await for_all(Loop.close)
    return reading | plane.records() | {"connections": plane.connections()}
