"""Quotas hold under racing requests, in a cluster across replicas."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from sqlalchemy import func, select, update

import tinsmith
from tests.support.services import ADAM, batch, journal_bytes, stored_bytes, train, wait_for
from tinsmith._transport import encode
from tinsmith.errors import from_proto
from tinsmith.protocol.wire import ERROR_TRAILER
from tinsmith.v1 import common_pb2, sampling_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.tables import Operation, Reservation, Run, Tenant, Usage

BATCH_TOKENS = 45
EIGHT = tinsmith.SamplingParams(max_tokens=8, stop=[])


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


@pytest.fixture
def limited(service, tenant_name):
    """`limited(**quotas)` gives a key and a client for each replica."""
    with ExitStack() as stack:

        def connect(**quotas):
            key = service.new_key(tenant_name, **quotas)
            return key, [stack.enter_context(tinsmith.ServiceClient(base_url=url, api_key=key)) for url in service.urls]

        yield connect


def race(work, items):
    """Returns the results and the refusals."""

    def attempt(item):
        try:
            return work(item)
        except grpc.RpcError as error:
            return from_proto(common_pb2.Error.FromString(dict(error.trailing_metadata())[ERROR_TRAILER]))
        except tinsmith.QuotaExceededError as error:
            return error

    with ThreadPoolExecutor(len(items)) as pool:
        ends = list(pool.map(attempt, items))
    refusals = [end for end in ends if isinstance(end, tinsmith.QuotaExceededError)]
    return [end for end in ends if end not in refusals], refusals


def spread(clients, count):
    return list(itertools.islice(itertools.cycle(clients), count))


def open_runs(clients, model, count):
    return [client.create_lora_training_client(model, rank=4) for client in spread(clients, count)]


def test_open_runs(limited, model):
    _, clients = limited(open_runs=3)
    opened, refusals = race(lambda client: client.create_lora_training_client(model, rank=4), spread(clients, 12))
    assert (len(opened), {refusal.limit for refusal in refusals}) == (3, {3})
    assert all(600 < refusal.retry_after <= 660 and "open_runs is 3" in str(refusal) for refusal in refusals)

    for trainer in opened:
        clients[0].create_rest_client().release_training_run(trainer.model_id).result()
    open_runs(clients, model, 2)
    resumed, refusals = race(lambda trainer: trainer.zero_grad().result(), opened)
    assert (len(resumed), len(refusals)) == (1, 2)
    attached, _ = race(lambda trainer: clients[0].attach_training_client(trainer.model_id), opened)
    assert len(attached) == 1


def test_a_batch_that_could_not_reopen_its_run_stops_the_step_and_a_step_that_could_not_does_no_harm(limited, model):
    _, [client, *_] = limited(open_runs=1)
    trainer, release = open_runs([client], model, 1)[0], client.create_rest_client().release_training_run

    def refused_while_released(call):
        trainer.forward_backward(batch(0), "cross_entropy").result()
        release(trainer.model_id).result()
        [other] = open_runs([client], model, 1)
        with pytest.raises(tinsmith.QuotaExceededError, match="open_runs"):
            call().result()
        release(other.model_id).result()

    refused_while_released(lambda: trainer.optim_step(ADAM))
    assert trainer.optim_step(ADAM).result().metrics["step:max"] == 1
    refused_while_released(lambda: trainer.forward_backward(batch(1), "cross_entropy"))
    with pytest.raises(tinsmith.RequestFailedError, match=r"applied nothing.*open_runs"):
        client.attach_training_client(trainer.model_id).optim_step(ADAM).result()


def test_a_run_with_queued_work_stays_open_when_it_is_released(service, limited, model):
    _, [client, *_] = limited(open_runs=1)
    trainer = client.create_lora_training_client(model, rank=4)
    with service.worker_frozen():
        queued = trainer.zero_grad()
        wait_for(lambda: "the worker" in queued.waiting_for)
        client.create_rest_client().release_training_run(trainer.model_id).result()
        with pytest.raises(tinsmith.QuotaExceededError):
            client.create_lora_training_client(model, rank=4)
    queued.result()
    client.create_lora_training_client(model, rank=4)


def test_tokens_per_day(service, limited, model, tenant_name):
    sample_tokens, limit = 5 + 5 * EIGHT.max_tokens, 7 * BATCH_TOKENS + 44
    assert sample_tokens == BATCH_TOKENS
    _, clients = limited(tokens_per_day=limit)
    trainers = open_runs(clients, model, 8)
    samplers = [client.create_sampling_client(base_model=model) for client in spread(clients, 8)]
    work = [lambda run=run: run.forward_backward(batch(0), "cross_entropy") for run in trainers]
    work += [lambda sampler=sampler: sampler.sample([1] * 5, 5, EIGHT) for sampler in samplers]
    done, refusals = race(lambda start: start().result(), work)
    assert (len(done), {refusal.limit for refusal in refusals}) == (7, {limit})
    assert all(abs((time.time() + refusal.retry_after + 60) % 86400 - 60) < 60 for refusal in refusals)
    [usage] = clients[0].create_admin_client().get_usage().result()
    assert usage.prefill_tokens + usage.sampled_tokens + usage.trained_tokens == 7 * BATCH_TOKENS

    [trainer] = open_runs(clients, model, 1)
    with pytest.raises(tinsmith.QuotaExceededError, match=f"tokens_per_day is {limit}.*midnight"):
        trainer.forward_backward(batch(0), "cross_entropy").result()
    with pytest.raises(tinsmith.RequestFailedError, match=r"applied nothing.*tokens_per_day"):
        trainer.optim_step(ADAM).result()
    trainer.save_state("still-possible").result()
    with service.store.db.write() as session:  # A day passes.
        tenant_id = session.scalar(select(Tenant.id).where(Tenant.name == tenant_name))
        session.execute(update(Usage).where(Usage.tenant_id == tenant_id).values(hour=Usage.hour - 86400))
    train(trainer, [0])


@pytest.mark.parametrize("size", [(3, 16), (20, 226)], ids=["inline", "in blobs"])
@pytest.mark.slow
def test_queued_tokens(service, limited, model, size):
    tokens = size[0] * (size[1] - 1)
    key, clients = limited(queued_tokens=5 * tokens)
    runs = [trainer.model_id for trainer in open_runs(clients, model, 8)]
    bundle = [encode.batch(batch(0, *size), "cross_entropy", None)[0] for _ in range(2)]
    bundle[0].sequence, bundle[1].sequence = 1, 2

    def submit(place):
        with service.raw(key, place[1]) as call:
            return call("SubmitOperations", pb.SubmitOperationsRequest(run_id=place[0], epoch=1, operations=bundle))

    places = list(zip(runs, spread(service.urls, 8), strict=True))
    with service.worker_frozen():
        _, refusals = race(submit, places)
        assert {(type(r), r.limit, r.retry_after) for r in refusals} == {(tinsmith.RateLimitError, 5 * tokens, 0.5)}
        with service.store.db.read() as session:
            assert session.scalar(select(func.count()).where(Operation.run_id.in_(runs))) == 5
        blobs = service.store.blobs.stored_keys()
        race(submit, places)
        assert service.store.blobs.stored_keys() == blobs
    wait_for(lambda: not race(submit, places)[1])
    with service.store.db.read() as session:
        assert set(session.scalars(select(Run.last_position).where(Run.id.in_(runs)))) == {2}


def test_samples_share_the_queue_and_a_dead_replicas_hold_lapses(service, limited, model, tenant_name):
    key, [client, *_] = limited(queued_tokens=100)
    request = sampling_pb2.SampleRequest(
        sampler_id=f"base:{model}", prompt=encode.tokens([1]), params={"max_tokens": 29}
    )

    def reservations():
        with service.store.db.read() as session:
            own = Reservation.tenant_id == Tenant.id, Tenant.name == tenant_name
            return session.scalars(select(Reservation).where(*own)).all()

    with service.raw(key) as call, service.worker_frozen():
        stream = call("SampleStream", iter([pb.SampleStreamRequest(requests=dict.fromkeys(range(5), request))]))
        assert [outcome.error.limit for outcome in next(stream).outcomes.values()] == [100, 100]
        [held, *_] = reservations()
        stream.cancel()
    wait_for(lambda: not reservations())

    with service.store.db.write() as session:
        session.add(Reservation(id=tenant_name, tenant_id=held.tenant_id, tokens=100, expires_at=time.time() + 1.5))
    step = client.create_lora_training_client(model, rank=4).zero_grad()
    wait_for(lambda: "queued_tokens is 100" in step.waiting_for)
    step.result()
    with pytest.raises(tinsmith.QuotaExceededError, match="alone counts 161") as refusal:
        client.create_sampling_client(base_model=model).sample([1], 20, EIGHT).result()
    assert refusal.value.retry_after is None


def test_storage_bytes(service, limited, model):
    def journals():
        return sum(journal_bytes(service, trainer.model_id) for trainer in trainers)

    _, clients = limited()
    trainers, rest = open_runs(clients, model, 8), clients[0].create_rest_client()
    path = trainers[0].save_state("first", ttl_seconds=5000).result().path
    [size] = [checkpoint.size_bytes for checkpoint in rest.list_user_checkpoints().result().checkpoints]
    limited(storage_bytes=(limit := int(3.75 * size)))  # Journals count too.
    saved, refusals = race(lambda trainer: trainer.save_state("raced").result(), trainers)
    assert (len(saved), {refusal.limit for refusal in refusals}) == (2, {limit})
    assert all(4900 < refusal.retry_after <= 5000 for refusal in refusals)
    assert stored_bytes(clients[0]) == 3 * size + journals()

    trainers[0].save_state("first", overwrite=True).result()
    blobs = service.store.blobs.stored_keys()
    with pytest.raises(tinsmith.QuotaExceededError, match="delete runs or checkpoints") as refusal:
        trainers[0].save_state("more").result()
    assert refusal.value.retry_after is None
    assert not any(key.startswith("checkpoint") for key in service.store.blobs.stored_keys() - blobs)
    with pytest.raises(tinsmith.QuotaExceededError, match="storage_bytes"):
        clients[0].create_training_client_from_state(path)

    rest.delete_checkpoint_from_tinker_path(saved[0].path).result()
    heir = clients[0].create_training_client_from_state(path)
    rest.delete_checkpoint_from_tinker_path(path).result()  # The heir keeps the file, and so the bytes.
    assert stored_bytes(clients[0]) == 2 * size + journals()
    rest.delete_training_run(heir.model_id).result()
    for name in ("more", "and-more"):
        trainers[0].save_state(name).result()


def test_calls_per_second(service, limited):
    key, _ = limited(calls_per_second=2)

    def call(url):
        with service.raw(key, url) as call:
            return call("ListRuns", pb.ListRunsRequest())

    first = int(time.time())
    answered, refusals = race(call, spread(service.urls, 24))
    assert 2 <= len(answered) <= 2 * (int(time.time()) - first + 1)
    assert all(refusal.limit == 2 and 0 < refusal.retry_after <= 1 for refusal in refusals)
    with service.raw(key) as call:
        for _ in range(8):
            with pytest.raises(grpc.RpcError, match="there is no run"):
                call("ReleaseRun", pb.ReleaseRunRequest(run_id="none"))
