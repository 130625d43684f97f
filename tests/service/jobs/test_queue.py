"""The queue's rules, on both databases and with no process."""

import asyncio
import errno
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from sqlalchemy import select, update

import tinsmith
from tests.store.conftest import store  # noqa: F401
from tinsmith.v1 import jobs_pb2 as pb
from tinsmith_service.core.housekeeping import JOB_SECONDS, Housekeeping
from tinsmith_service.core.jobs import LostJobError, Queue, queue
from tinsmith_service.core.tenancy.access import Access, hash_key
from tinsmith_service.runner import scratch
from tinsmith_service.runner.attempt import Attempt
from tinsmith_store.process.settings import JobSettings, Retention
from tinsmith_store.storage.quota import stored
from tinsmith_store.tables import ApiKey, Blob, Job, JobLine, JobPiece, Tenant

run = asyncio.run


class Jobs(Queue):
    def __init__(self, store):  # noqa: F811
        super().__init__(store.db, JobSettings(tenant_jobs=2))
        self.store = store
        with store.db.write() as session:
            session.add_all([Tenant(id="a", name="a"), Tenant(id="b", name="b"), Tenant(id="c", name="c", open_runs=1)])
            session.flush()
            session.add(ApiKey(id="k", tenant_id="a", sha256=hash_key("tml-k"), role="admin"))

    def add(self, *ids, state="queued"):
        """An id begins with its tenant's."""
        for id_ in ids:
            texts = dict.fromkeys(("request_id", "request_sha256", "recipe", "name"), id_)
            owner = {"tenant_id": id_[0], "key_id": "k", "key_sha256": hash_key("tml-k")}
            blob = self.store.blobs.put("job", b"data")
            with self.store.db.write() as session:
                session.add(
                    Job(id=id_, state=state, request=b"", due_at=0, data_bytes=4, size_bytes=4, **texts, **owner)
                )
                session.flush()
                session.add(JobPiece(job_id=id_, start=0, blob=blob))

    def next(self):
        return run(self.claim((), {"offered"}))

    def change(self, id_, **values):
        with self.store.db.write() as session:
            session.execute(update(Job).filter_by(id=id_).values(values))

    def all(self, column):
        with self.store.db.read() as session:
            return session.scalars(select(column)).all()


@pytest.fixture
def jobs(store):  # noqa: F811
    return Jobs(store)


def test_tenants_take_turns_within_their_bounds(jobs):
    jobs.add("a1", "a2", "a3", "b1", "b2", "c1", "c2")
    claims = list(iter(jobs.next, None))
    assert [claim.job_id for claim in claims] == ["a1", "b1", "c1", "a2", "b2"]
    run(jobs.end(claims[0], pb.Job()))
    assert jobs.next().job_id == "a3"


def test_with_one_slot_a_long_backlog_does_not_starve_another_tenant(jobs):
    jobs.add("a1", "a2", "a3", "b1")
    order = []
    for claim in iter(jobs.next, None):
        order.append(claim.job_id)
        run(jobs.end(claim, pb.Job()))
    assert order == ["a1", "b1", "a2", "a3"]


def test_a_job_whose_model_is_away_is_passed_over(jobs):
    jobs.add("a1", "a2")
    jobs.change("a1", base_models=["offered", "away"])
    jobs.change("a2", base_models=["offered"])
    assert [claim.job_id for claim in iter(jobs.next, None)] == ["a2"]


def test_racing_runners_keep_the_bound(jobs):
    jobs.add(*(f"a{n}" for n in range(8)))

    async def race():
        return await asyncio.gather(*(jobs.claim((), set()) for _ in range(8)))

    assert sorted(claim.job_id for claim in run(race()) if claim) == ["a0", "a1"]


def test_an_attempt_that_was_replaced_can_do_nothing_more(jobs):
    jobs.add("a1")
    access, old = Access(jobs.store.db, None), jobs.next()
    caller = run(access.authenticate(old.key))
    assert (caller.tenant_id, caller.key_id, caller.role, caller.job_id) == ("a", "k", "member", "a1")
    run(jobs.save(old, blob := jobs.store.blobs.put("job", b"folder"), 6, ["path"], "path"))
    assert jobs.next() is None
    jobs.change("a1", due_at=0)
    new = jobs.next()
    assert new.folder_blob == blob
    for write in jobs.save(old, "other", 1, [], ""), jobs.renew(old, 0, ["line"]), jobs.end(old, pb.Job()):
        with pytest.raises(LostJobError):
            run(write)
    run(jobs.shut_out(new))
    with pytest.raises(LostJobError):
        run(jobs.save(new, "other", 1, [], ""))
    for claim in old, new:
        with pytest.raises(tinsmith.AuthenticationError):
            run(access.authenticate(claim.key))


def test_a_resumed_pipeline_keeps_its_last_stages_checkpoint(jobs):
    jobs.add("a1")
    claim = jobs.next()
    for named, latest in (["sft"], "sft"), (["sft"], ""), (["sft", "ppo"], "ppo"), (["sft", "ppo"], "sft"):
        run(jobs.save(claim, "blob", 1, named, latest))
    assert jobs.all(Job.checkpoint_path) == ["ppo"]


def test_only_crashes_without_progress_count(jobs):
    jobs.add("a1")
    crash = tinsmith.InternalServerError("crash")
    for ending in [crash, crash, *[None, tinsmith.APIConnectionError("outage")] * 3]:
        run(jobs.end(jobs.next(), ending))
    for _ in range(3):
        run(jobs.save(claim := jobs.next(), "blob", 1, ["the same"], ""))
        run(jobs.end(claim, crash))
    assert jobs.all(Job.state) == ["failed"]


def test_a_quota_is_waited_for_until_another_job_ends_but_not_for_ever(jobs):
    jobs.add("a1", "a2")
    refusal, (first, second) = tinsmith.QuotaExceededError("open_runs", retry_after=600), iter(jobs.next, None)
    run(jobs.end(first, refusal))
    assert jobs.next() is None
    run(jobs.end(second, pb.Job()))
    jobs.change("a1", refused_since=time.time() - queue.REFUSED_SECONDS - 60)
    run(jobs.end(jobs.next(), refusal))
    assert sorted(jobs.all(Job.state)) == ["failed", "finished"]


def test_the_log_keeps_its_newest_lines_once_and_counts_them(jobs, monkeypatch):
    monkeypatch.setattr(queue, "KEPT_LINES", 3)
    jobs.add("a1")
    claim = jobs.next()
    for first, lines in (0, "ab"), (0, "abc"), (3, "dé"):
        run(jobs.renew(claim, first, list(lines)))
    assert sorted(jobs.all(JobLine.text)) == ["c", "d", "é"]
    assert jobs.all(stored("a").c.size_bytes) == [4 + 4]


def test_the_log_says_once_why_the_data_cannot_be_fetched(jobs):
    jobs.add("a1")
    core, blobs = SimpleNamespace(leftovers=SimpleNamespace(clear=AsyncMock())), Mock()
    blobs.get.side_effect = OSError(errno.ENOSPC, "No space left on device")

    async def wait_and_stop():
        attempt = asyncio.create_task(Attempt(core, blobs, jobs, await jobs.claim((), set()), 512).run())
        while blobs.get.call_count < 3 and not attempt.done():
            await asyncio.sleep(0.01)
        attempt.cancel()
        await asyncio.wait([attempt])

    run(wait_and_stop())
    assert jobs.all(JobLine.text) == ["waiting for the runner to fetch the job's data: No space left on device"]


def test_housekeeping_collects_abandoned_uploads_and_old_jobs(jobs):
    jobs.add("a-old", "a-new", "a-queued")
    jobs.add("b-abandoned", state="uploading")
    for claim in [jobs.next(), jobs.next()]:
        run(jobs.save(claim, jobs.store.blobs.put("job", b"folder"), 6, [], ""))
        run(jobs.renew(claim, 0, [claim.job_id]))
        run(jobs.end(claim, pb.Job()))
    jobs.change("a-old", ended_at=time.time() - JOB_SECONDS - 1)
    Housekeeping(jobs.store, Retention(blob_grace_seconds=0)).sweep()
    assert sorted(jobs.all(Job.id)) == ["a-new", "a-queued"] and jobs.all(JobLine.text) == ["a-new"]
    assert sorted(map(jobs.store.blobs.get, jobs.all(Blob.key))) == [b"data", b"folder"]


def test_only_the_folders_of_dead_runners_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / f"{scratch.PREFIX}dead/out").mkdir(parents=True)
    with scratch.scratch_folder() as live:
        (live / "data").touch()
        scratch.remove_abandoned()
        assert list(tmp_path.iterdir()) == [live]
