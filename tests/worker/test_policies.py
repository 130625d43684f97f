"""The rules for who keeps a place in memory, which the SDK shows only in part."""

import asyncio
from unittest import mock

import pytest
import torch

from tinsmith.protocol.ids import weight_version
from tinsmith_worker.engine import EngineError
from tinsmith_worker.runs.residency import Residency
from tinsmith_worker.runs.turns import Turns
from tinsmith_worker.sampling.sampler_cache import SamplerCache
from tinsmith_worker.sampling.samplers import Samplers


class Tracked:
    size_bytes = 10

    def __init__(self, offload_fails=False):
        self.place, self._offload_fails = "storage", offload_fails

    async def _move(self, place):
        await asyncio.sleep(0)
        self.place = place

    async def load(self):
        await self._move("device")

    async def offload(self):
        if self._offload_fails:
            raise MemoryError
        await self._move("host")

    async def store(self):
        await self._move("storage")


def test_no_tier_overflows_while_two_hundred_runs_work_and_some_are_deleted():
    async def main():
        residency, runs = Residency(16, 320), [Tracked(offload_fails=n % 31 == 0) for n in range(200)]
        peaks, done = {"device": 0, "host": 0}, []

        async def work(index, run):
            try:
                for _ in range(3):
                    async with residency.turn(run, f"tenant {index % 3}"):
                        for _ in range(index % 4 + 1):
                            await asyncio.sleep(0)
                            assert run.place == "device"
                        for tier in peaks:
                            peaks[tier] = max(peaks[tier], sum(other.place == tier for other in runs))
                    if index % 10 == 0:
                        tasks[(index + 17) % 200].cancel()
                done.append(index)
            except asyncio.CancelledError:
                residency.remove(run)
                runs.remove(run)

        tasks = [asyncio.create_task(work(*pair)) for pair in enumerate(runs)]
        await asyncio.gather(*tasks)
        assert peaks["device"] == 16
        assert 30 <= peaks["host"] <= 33  # One may be on its way back to the device.
        assert {index for index in range(200) if index % 10 != 7} <= set(done) != set(range(200))

    asyncio.run(main())


@pytest.mark.parametrize("places", [2, 16])
def test_one_tenants_endless_work_leaves_a_place_for_another(places):
    async def main():
        residency = Residency(places, 0)

        async def hog():
            async with residency.turn(Tracked(), "big"):
                await asyncio.Event().wait()

        hogs = [asyncio.create_task(hog()) for _ in range(20)]
        await asyncio.sleep(0)
        async with asyncio.timeout(30), residency.turn(small := Tracked(), "small"):
            assert small.place == "device"
        assert not any(task.done() for task in hogs)

    asyncio.run(main())


def test_a_run_that_does_not_fit_displaces_idle_ones_and_waits_for_busy_ones():
    class Large(Tracked):
        async def load(self):
            if sum(run.place == "device" for run in idle) > self.beside:
                raise MemoryError
            await super().load()

    async def visit(residency, run, beside=None):
        run.beside = beside
        async with residency.turn(run, "tenant"):
            return run.place

    async def main():
        residency = Residency(16, 0)
        for run in idle:
            await visit(residency, run)
        assert await visit(residency, Large(), beside=1) == "device"
        assert [run.place for run in idle] == ["storage", "storage", "device"]
        async with residency.turn(idle[2], "busy"):
            waiting = asyncio.create_task(visit(residency, Large(), beside=0))
            for _ in range(50):
                await asyncio.sleep(0)
            assert not waiting.done()
        assert await waiting == "device"
        with pytest.raises(MemoryError):
            await visit(residency, Large(), beside=-1)

    idle = [Tracked() for _ in range(3)]
    asyncio.run(main())


def test_tenants_take_turns_and_a_shared_place_is_not_kept_for_ever():
    async def main():
        turns, order = Turns(1), []

        async def visit(key):
            async with turns.take(key, tenant=key[0]):
                order.append(key)
                await asyncio.sleep(0)

        await asyncio.gather(*map(visit, ["a1", "a1", "a2", "a3", "a1", "a4", "b1", "b2"]))
        return order

    assert asyncio.run(main()) == ["a1", "a1", "a2", "b1", "a3", "b2", "a1", "a4"]


@pytest.mark.parametrize(
    ("used", "most_loads", "most_held"),
    [
        (lambda step: [step], 0, 1),
        (lambda step: [step, 0], 1, 3),
        (lambda step: [max(step - 1, 0)], 1, 4),
        (lambda step: [step, 0] if step % 2 else [step], 1, 3),
    ],
    ids=["on-policy", "reference", "one-step-behind", "reference-every-other-step"],
)
def test_a_loop_holds_few_versions_and_does_not_reload_them(used, most_loads, most_held):
    held, loads = set(), 0
    cache = SamplerCache(16, held.remove)
    for step in range(1000):
        held.add(f"r:v{step}")
        cache.add(f"r:v{step}", "weights")
        for version in (f"r:v{n}" for n in used(step)):
            with cache.pinned(version):
                if cache.get(version) is None:
                    loads += 1
                    held.add(version)
                    cache.add(version, "weights")
        assert len(held) <= most_held
    assert loads == most_loads


def test_each_resident_run_keeps_its_sampler_and_none_is_dropped_under_a_job():
    dropped = []
    cache = SamplerCache(3, dropped.append)
    for version in ["a:v1", "b:v1", "c:v1"]:
        cache.add(version, "weights")
    with cache.pinned("c:v1"):
        for step in range(2, 5):
            cache.add(f"c:v{step}", "weights")
        assert dropped == ["c:v2", "c:v3"]
    cache.get("a:v1")
    cache.add("d:v1", "weights")
    cache.release("a")
    assert dropped[2:] == ["c:v1", "b:v1", "a:v1"]


def test_weights_that_are_not_stored_are_looked_for_only_while_a_request_waits():
    async def scenario():
        store = mock.Mock(**{"db.call_small": mock.AsyncMock(return_value=None)})
        samplers = Samplers(store, mock.Mock(), lambda *_: None, runs=4)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05), samplers.weights("run:v1", "tenant"):
                pass
        [search] = samplers._loading.values()
        assert (await asyncio.wait([search], timeout=30))[0] and not samplers._loading

    asyncio.run(scenario())


def test_weights_that_do_not_fit_displace_idle_ones_and_wait_for_busy_ones():
    async def main():
        def placed(engine):
            if len(samplers.cache) >= places:
                raise torch.OutOfMemoryError("no room")
            return mock.Mock()

        async def call(function, *args):
            return function(*args)

        samplers, places, state = Samplers(mock.Mock(), mock.Mock(call=call), None, 8), 2, mock.Mock(placed=placed)
        samplers.cache = cache = SamplerCache(8, (dropped := []).append)
        idle, busy, new = (weight_version(run, 1) for run in ("idle", "busy", "new"))
        cache.add(busy, "weights")
        cache.add(idle, "weights")
        with pytest.raises(torch.OutOfMemoryError):  # A prefetch displaces nothing.
            await samplers._place(new, state)
        with cache.pinned(new):
            with cache.pinned(busy):
                await samplers._place(new, state)
                assert dropped == [idle]
                places, waiting = 1, asyncio.create_task(samplers._place(new, state))
                await asyncio.sleep(0)
                assert dropped == [idle] and not waiting.done()
            await waiting
            assert dropped == [idle, busy]
            places = 0
            with pytest.raises(EngineError, match="no memory left for this sampler's weights"):
                await samplers._place(new, state)

    asyncio.run(main())
