"""In-flight requests share the limited places for a tenant's weights with its other requests."""

import asyncio
from contextlib import AsyncExitStack
from unittest import mock

from tinsmith.protocol.ids import weight_version
from tinsmith_worker.sampling.following import Following
from tinsmith_worker.sampling.samplers import MIN_ROOM, Samplers


def test_a_steady_flow_of_inflight_requests_does_not_starve_a_snapshot():
    async def main():
        db = mock.Mock(call_small=mock.AsyncMock(side_effect=lambda _, db, run_id: weight_version(run_id, 1)))
        samplers = Samplers(mock.Mock(), mock.Mock(), mock.Mock(), MIN_ROOM)
        following, published = Following(db, samplers), [weight_version(f"run-{n}", 1) for n in range(2 * MIN_ROOM)]

        async def use(weights):
            async with weights as found:
                return found

        async with AsyncExitStack() as running:
            for version in published:
                samplers.cache.add(version, version)
                await running.enter_async_context(following.weights(version, "t"))
            running.enter_context(samplers.cache.pinned(snapshot := weight_version("run-other", 1)))
            samplers.cache.add(snapshot, "frozen")
            waiting = asyncio.create_task(use(samplers.weights(snapshot, "t")))
            await asyncio.sleep(0)
            assert not waiting.done()
            with samplers.cache.pinned(published[0]):  # There is no storage to read it from again.
                both = asyncio.gather(waiting, use(following.weights(published[0], "t")))
                frozen, moving = await asyncio.wait_for(both, 5)
            assert (frozen, moving.latest.version) == ("frozen", published[0])

    asyncio.run(main())
