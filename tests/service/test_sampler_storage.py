"""An RL loop takes a small, fixed space, and keeps the samplers that it still has."""

import gc
import os
import pickle
import subprocess
import sys
import time

import pytest
from sqlalchemy import select, update

import tinsmith
from tests.support.rows import row
from tests.support.services import probe_sampler, stored_bytes, train, wait_for
from tinsmith._transport import encode, holds
from tinsmith.v1 import sampling_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.core.housekeeping import Housekeeping
from tinsmith_store.process.settings import Retention
from tinsmith_store.storage import expiry
from tinsmith_store.tables import Sampler

FOUR = tinsmith.SamplingParams(max_tokens=4)


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


@pytest.fixture
def no_collector():
    """A cycle would keep a sampler until Python's rare full collection."""
    gc.disable()
    yield
    gc.enable()


def samplers_of(service, trainer):
    with service.store.db.read() as session:
        return set(session.scalars(select(Sampler.id).where(Sampler.run_id == trainer.model_id)))


def test_a_sampler_closes_when_its_client_is_dropped_but_not_under_an_open_request(service, new_run, no_collector):
    trainer = new_run()
    reference = trainer.save_weights_and_get_sampling_client()
    with service.worker_frozen():
        samples = [trainer.save_weights_and_get_sampling_client().sample([1, 2], 2, FOUR) for _ in range(5)]
        trainer.save_weights_and_get_sampling_client()
    assert len({sample.result().sequences[0].weight_version for sample in samples}) == 5
    trainer.zero_grad().result()
    wait_for(lambda: samplers_of(service, trainer) == {reference.weight_version})


def test_published_weights_last_as_long_as_a_sampler_follows_them(service, new_run, no_collector):
    trainer, housekeeping = new_run(), Housekeeping(service.store, Retention())
    follower = trainer.save_weights_and_get_sampling_client(kind="inflight")
    for step in range(3):
        last = train(trainer, [step]).save_weights_and_get_sampling_client(kind="inflight").weight_version
        wait_for(lambda last=last: not row(service.store, Sampler, last).held_until)
    housekeeping.expire_weights()
    with service.store.db.write() as session:
        expiry.expire_samplers(session, 2**40, Sampler.run_id == trainer.model_id)
    assert samplers_of(service, trainer) == {follower.weight_version, last}
    assert probe_sampler(follower) == probe_sampler(trainer.save_weights_and_get_sampling_client())
    del follower
    wait_for(lambda: housekeeping.expire_weights() or not samplers_of(service, trainer))


def test_one_that_others_may_have_outlives_its_client(service, model, monkeypatch):
    monkeypatch.setenv("TINSMITH_API_KEY", service.key)
    with service.client() as client:
        trainer = train(client.create_lora_training_client(model, rank=4), [0])
        own, shared = (trainer.save_weights_and_get_sampling_client() for _ in range(2))
        named, sent = trainer.save_weights_and_get_sampling_client("named"), pickle.dumps(shared)
        expected = probe_sampler(own)
        kept = {shared.weight_version, named.weight_version}
    assert samplers_of(service, trainer) == kept
    assert row(service.store, Sampler, shared.weight_version).held_until < time.time()
    assert probe_sampler(pickle.loads(sent)) == expected


def test_each_program_has_a_hold_of_its_own_which_ends_when_it_exits(service, new_run, no_collector):
    program = """
import pickle, sys, tinsmith
shared = pickle.loads(bytes.fromhex(sys.argv[1]))
trainer = tinsmith.ServiceClient().create_lora_training_client(sys.argv[2], rank=1)
print((own := trainer.save_weights_and_get_sampling_client()).weight_version, flush=True)
input()
"""
    sampler = new_run().save_weights_and_get_sampling_client()
    command = [sys.executable, "-c", program, pickle.dumps(sampler).hex(), service.model]
    environment = os.environ | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        its_own = other.stdout.readline().strip()
        wait_for(lambda: len(row(service.store, Sampler, sampler.weight_version).holds or ()) == 2)
        other.communicate("\n")
    assert row(service.store, Sampler, its_own) is None
    shared = row(service.store, Sampler, sampler.weight_version)
    assert list(shared.holds) == [""] and shared.held_until > time.time()


def test_a_held_sampler_outlasts_the_idle_time(service, new_run, monkeypatch):
    monkeypatch.setattr(holds, "RENEW_SECONDS", 0.05)
    sampler = new_run().save_weights_and_get_sampling_client().result()
    with service.store.db.write() as session:
        session.execute(update(Sampler).where(Sampler.id == sampler.weight_version).values(last_used_at=0))
    first = row(service.store, Sampler, sampler.weight_version).held_until
    wait_for(lambda: row(service.store, Sampler, sampler.weight_version).held_until > first)
    Housekeeping(service.store, Retention()).expire_weights()
    assert probe_sampler(sampler)


def test_under_a_quota_the_longest_unused_go_and_only_a_hoarder_is_refused(service, model, new_run):
    sampler = new_run().save_weights_and_get_sampling_client()
    limit = 12 * row(service.store, Sampler, sampler.weight_version).size_bytes
    key = service.new_key("frugal", storage_bytes=limit)
    with service.client(key) as client, service.raw(key) as call:
        run_id = client.create_lora_training_client(model, rank=4).model_id

        def freeze():  # As Tinker's client does, which never says what it holds.
            request = pb.SubmitOperationsRequest(run_id=run_id, operations=[{"freeze_weights": {}}])
            ids = [call("SubmitOperations", request).statuses[0].id]
            wait = pb.WaitOperationsRequest(run_id=run_id, operation_ids=ids, timeout_seconds=30)
            return wait_for(lambda: call("WaitOperations", wait).statuses[0].result.sampler_id)

        def use(sampler_id):
            fields = {"prompt": encode.tokens([1]), "params": {"max_tokens": 1}}
            call("Sample", sampling_pb2.SampleRequest(sampler_id=sampler_id, **fields))

        reference, made = freeze(), []
        for _ in range(30):
            made.append(freeze())
            use(reference)
            use(made[-1])
            assert stored_bytes(client) < 1.3 * limit  # A snapshot may just have come on top.
        hoarder = client.attach_training_client(run_id)
        left = samplers_of(service, hoarder) - {reference}
        assert 4 <= len(left) < 12 and left == set(made[-len(left) :])

        hoard = []
        with pytest.raises(tinsmith.QuotaExceededError, match=r"storage_bytes.*let go of some"):
            for _ in range(13):
                hoard.append(hoarder.save_weights_and_get_sampling_client().result())
        assert len(hoard) >= 4 and all(map(probe_sampler, hoard))


def test_rollouts_keep_to_a_share_of_the_quota(service, model):
    with service.tenant("writer", storage_bytes=80_000) as client:
        trainer = client.create_lora_training_client(model, rank=4)
        for step in range(100):
            trainer.log_rollouts(step, [tinsmith.Rollout([("action", "x" * 1000)])]).result()
        assert 10_000 <= stored_bytes(client) < 11_500
