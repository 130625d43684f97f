"""A long poll for an operation, when no message ever comes."""

import asyncio
from unittest import mock

import pytest
from sqlalchemy import update

from tests.support.rows import add_run
from tinsmith.errors import NotFoundError, RequestCancelledError
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.core import Wakeups
from tinsmith_service.core.training import waits
from tinsmith_service.core.training.statuses import Statuses
from tinsmith_store.runs import journal
from tinsmith_store.tables import Operation, Run, Status

COMPUTING = "the worker for m to compute it"


@pytest.fixture
def workers():
    return mock.Mock(**{"obstacle.return_value": None})


@pytest.fixture
def poll(store, workers, monkeypatch):
    """Returns the status of the first operation in `ids`. `meanwhile` is called once the poll has read it."""

    async def main(seconds, meanwhile, tenant_id, run_id, ids):
        polls = waits.Waits(store.db, workers, Wakeups(), Statuses(store.blobs, workers))
        request = pb.WaitOperationsRequest(run_id=run_id, operation_ids=ids, timeout_seconds=seconds)
        waiting = asyncio.create_task(polls.wait(mock.Mock(tenant_id=tenant_id), request))
        while not (workers.obstacle.called or waiting.done()):
            await asyncio.sleep(0.005)
        meanwhile()
        return (await asyncio.wait_for(waiting, 30))[0]

    for name, seconds in {"RECHECK_SECONDS": 0.02, "NEWS_SECONDS": 0.05, "TICK_SECONDS": 0.001}.items():
        monkeypatch.setattr(waits, name, seconds)
    return lambda seconds, meanwhile=lambda: None, tenant_id="t", run_id="r", ids=("r:1:1",): asyncio.run(
        main(seconds, meanwhile, tenant_id, run_id, ids)
    )


def change(store, **columns):
    with store.db.write() as session:
        session.execute(update(Operation).where(Operation.position == 1).values(columns))


def test_it_finds_a_result_whose_message_was_lost(store, poll):
    assert poll(3600, lambda: change(store, status=Status.DONE, result=b"")).HasField("result")


def test_it_finds_that_a_later_operation_was_cancelled(store, poll):
    def cancel():
        with store.db.write() as session:
            assert journal.cancel(session, session.get(Run, "r"), ["r:1:2"], RequestCancelledError("cancelled"))

    assert poll(3600, cancel, ids=["r:1:2", "r:1:1"]).error.message == "cancelled"


def test_it_returns_when_the_worker_is_held_up(store, poll):
    assert poll(3600, lambda: change(store, error_message="the storage")).waiting_for == "the storage"


def test_it_returns_when_the_workers_have_gone(workers, poll):
    assert poll(3600, lambda: workers.obstacle.configure_mock(return_value="a worker")).waiting_for == "a worker"


def test_without_news_it_reads_the_operation_only_at_its_start_and_end(store, poll):
    with mock.patch.object(store.db, "look_up", wraps=store.db.look_up) as look_up:
        assert (poll(0.5).waiting_for, look_up.call_count) == (COMPUTING, 2)


def test_it_shows_an_operation_only_to_its_tenant_and_under_its_run(store, poll):
    add_run(store, "s")
    with pytest.raises(NotFoundError, match="there is no run"):
        poll(0, tenant_id="other")
    with pytest.raises(NotFoundError, match="run s has no operation"):
        poll(0, run_id="s")
