"""An in-flight sampler stands for the newest weights that its run has published."""

import asyncio
from unittest import mock

import pytest

from tests.support.rows import row
from tinsmith.errors import NotFoundError
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.core.housekeeping import Housekeeping
from tinsmith_service.core.sampling.long_samples import LongSamples
from tinsmith_service.core.sampling.samplers import Samplers
from tinsmith_store.process.settings import IdleSettings, Retention
from tinsmith_store.tables import Sampler

CALLER = mock.Mock(tenant_id="t")


@pytest.fixture
def samplers(store):
    return Samplers(store.db, mock.AsyncMock(), IdleSettings())


def add(store, **rows):
    with store.db.write() as session:
        session.add_all(Sampler(id=id_, run_id="r", position=at, **own) for at, (id_, own) in enumerate(rows.items()))


@pytest.mark.parametrize("newest_blob", [None, "newest"])
def test_it_needs_the_trainer_only_while_the_newest_published_weights_are_not_stored(store, samplers, newest_blob):
    other_blob = None if newest_blob else "other"
    early, newest = ({"inflight": True, "blob": blob} for blob in (other_blob, newest_blob))
    add(store, early=early, newest=newest, snapshot={"blob": other_blob})
    sources = asyncio.run(samplers.find(CALLER, {"early", "snapshot"}))
    assert (sources["early"].stored, sources["snapshot"].stored) == (bool(newest_blob), bool(other_blob))


def test_one_that_is_closed_while_followed_keeps_its_weights_and_nothing_opens_it_again(store, samplers):
    add(store, early={"inflight": True}, newest={"inflight": True})

    async def close_and_use():
        await samplers.close(CALLER, pb.CloseSamplersRequest(sampler_ids=["newest"]))
        await samplers.hold(CALLER, pb.HoldSamplersRequest(sampler_ids=["newest"]))
        await samplers._note_use({"newest"})
        LongSamples(store.db)._mark([], {"newest": 1.0}, set())
        return await samplers.find(CALLER, {"early", "newest"})

    sources, housekeeping = asyncio.run(close_and_use()), Housekeeping(store, Retention())
    assert sources["early"].inflight and isinstance(sources["newest"], NotFoundError)
    housekeeping.expire_weights()
    assert row(store, Sampler, "newest").held_until == 0
    asyncio.run(samplers.close(CALLER, pb.CloseSamplersRequest(sampler_ids=["early"])))
    housekeeping.expire_weights()
    assert row(store, Sampler, "newest") is None
