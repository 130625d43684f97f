"""The record of failed samples stays small in a flood and outlasts an outage, on both databases."""

import asyncio
import errno
import logging
import time
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from sqlalchemy import select, update

import tinsmith
from tests.store.conftest import store  # noqa: F401
from tinsmith_service.core.housekeeping import Housekeeping
from tinsmith_service.core.sampling import failed_samples
from tinsmith_service.core.sampling.failed_samples import MOST_GROUPS, MOST_MESSAGES, FailedSamples
from tinsmith_service.core.sampling.long_samples import stopped_error
from tinsmith_store.process.settings import Retention
from tinsmith_store.tables import SampleFailure

OWNER, OTHER = SimpleNamespace(tenant_id="t"), SimpleNamespace(tenant_id="other")
BAD = tinsmith.BadRequestError("it is bad")


class Record(FailedSamples):
    def __init__(self, store):  # noqa: F811
        super().__init__(store.db, SimpleNamespace(models=["m"]))
        self.store = store

    def fail(self, error, tenant_id="t", run_id=None):
        order = SimpleNamespace(tenant_id=tenant_id, model="m", run_id=run_id, sampler_id="base:m")
        self.note(order, error.to_proto())

    def rows(self):
        with self.store.db.read() as session:
            return session.scalars(select(SampleFailure).order_by(SampleFailure.last_at)).all()

    async def settled(self):
        """Returns once the present minute, which these tests shorten, is stored."""
        await asyncio.wait_for(self._saving, 60)
        return self.rows()


@pytest.fixture
def record(store, monkeypatch):  # noqa: F811
    monkeypatch.setattr(failed_samples, "GROUP_SECONDS", 0.05)
    monkeypatch.setattr(failed_samples, "SAVE_SECONDS", 0.01)
    return Record(store)


def test_a_flood_is_counted_in_few_rows_and_lines_and_displaces_nothing_else(record, caplog, monkeypatch):
    monkeypatch.setattr(failed_samples, "KEPT_ROWS", 150)
    caplog.set_level(logging.INFO, "tinsmith_service")

    async def flood():
        for number in range(5000):
            sampler_id = f"run-{number}:v1" if number else "\0:v1"
            record.note_refusal(OWNER, sampler_id, tinsmith.BadRequestError(f"\0{number}"))
        record.fail(tinsmith.InternalServerError("it broke"))
        record.note_refusal(OTHER, "base:m", BAD)
        return await record.settled()

    rows = asyncio.run(flood())
    assert (len(rows), sum(row.samples for row in rows)) == (MOST_GROUPS + 1 + 2, 5002)
    assert len(caplog.records) == MOST_MESSAGES + 2
    assert [row.error_message for row in rows[-2:]] == ["it broke", "it is bad"]
    kept = Counter((row.tenant_id, row.error_code) for row in asyncio.run(flood()))
    assert sorted(kept.values()) == [2, 2, 150]


def test_cancellations_and_requests_to_ask_again_are_not_failures(record):
    async def note():
        for error in tinsmith.RequestCancelledError("no"), stopped_error(), tinsmith.RateLimitError("later"):
            record.fail(error)
        record.note_refusal(OWNER, "base:m", tinsmith.APIConnectionError("the model is loading"))
        record.note_refusal(OWNER, "base:m", tinsmith.QuotaExceededError("used up"))
        return await record.settled()

    assert [row.error_message for row in asyncio.run(note())] == ["used up"]


def test_a_failure_on_another_tenants_run_stays_off_that_run(record):
    async def note():
        record.note_refusal(OWNER, "r:v1", BAD)
        record.note_refusal(OTHER, "r:v1", BAD)
        record.fail(BAD, "other", "r")
        return await record.settled()

    found = {(row.tenant_id, row.run_id, row.base_model) for row in asyncio.run(note())}
    assert found == {("t", "r", "m"), ("other", None, ""), ("other", None, "m")}


def test_failures_during_an_outage_are_stored_once_after_it_and_expire(record, monkeypatch):
    write, attempts = record.store.db.write, []

    @contextmanager
    def unsure():
        with write() as session:
            yield session
        attempts.append(1)
        raise OSError(errno.EIO, "the commit's answer was lost")

    async def note():
        with monkeypatch.context() as patch:
            patch.setattr(record.store.db, "write", unsure)
            count = 0
            while len(attempts) < 3:
                record.fail(BAD)
                count += 1
                await asyncio.sleep(0.005)
        return count, await record.settled()

    count, rows = asyncio.run(note())
    assert sum(row.samples for row in rows) == count
    with write() as session:
        session.execute(update(SampleFailure).filter_by(id=rows[0].id).values(last_at=time.time() - 8 * 86400))
    Housekeeping(record.store, Retention()).sweep()
    assert [row.id for row in record.rows()] == [row.id for row in rows[1:]]
