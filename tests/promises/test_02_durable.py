"""Acknowledged means durable: after any crash the run goes on by itself, and its samplers keep working."""

import re
import threading

import pytest
from sqlalchemy import select

import tinsmith
from tests.support.clusters import Cluster
from tests.support.engines import tokens
from tests.support.ranks import LAYOUTS
from tests.support.services import (
    ADAM,
    DEADLY,
    DEADLY_TOKEN,
    Service,
    batch,
    probe,
    probe_sampler,
    train,
    wait_for,
)
from tinsmith_store.tables import Operation, Run, Sampler

SEEDED = tinsmith.SamplingParams(max_tokens=20, seed=1, stop=[])


@pytest.fixture(
    scope="module",
    params=["embedded", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cluster", *LAYOUTS, "hybrid"))],
)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def deploy(mode, model, request, tmp_path_factory):
    def deploy(*options, **more):
        if mode != "cluster":
            return Service(model, tmp_path_factory.mktemp("fragile"), *LAYOUTS.get(mode, ()), *options, **more)
        backing = request.getfixturevalue("backing")
        return Cluster(backing, model, tmp_path_factory.mktemp("fragile"), *options, lease_seconds=4, **more)

    return deploy


@pytest.fixture(scope="module")
def fragile(deploy):
    """It snapshots only when it stops in order, so every crash is followed by a replay, and that on two threads."""
    with deploy("--snapshot-seconds=1000", threads=2) as service:
        yield service


def start_run(client, model):
    return client.create_lora_training_client(model, rank=4, seed=0)


def snapshot_position(service, trainer):
    with service.store.db.read() as session:
        return session.get(Run, trainer.model_id).state_position


def wait_until_journalled(service, trainer, count):
    def journalled():
        with service.store.db.read() as session:
            return session.get(Run, trainer.model_id).last_position >= count

    wait_for(journalled)


def test_twenty_steps_through_three_kinds_of_crash_are_bit_for_bit(fragile, model):
    def restart_in_order():
        fragile.stop()
        assert snapshot_position(fragile, trainer) > 0
        fragile.start()

    def restart_after_kill():
        fragile.kill_everything()
        fragile.start()

    with fragile.client() as client:
        expected = probe(train(start_run(client, model), range(20)))
        trainer, samplers = start_run(client, model), []
        crashes = {3: fragile.kill_worker, 8: restart_in_order, 14: restart_after_kill}
        for step in range(20):
            trainer.forward_backward(batch(step), "cross_entropy").result()
            if step in crashes:  # With a gradient pending, and a sampler just opened.
                sampler = trainer.save_weights_and_get_sampling_client()
                samplers.append((sampler, sampler.sample([1, 2, 3], 4, SEEDED).result().sequences))
                crashes[step]()
            assert trainer.optim_step(ADAM).result().metrics["step:max"] == step + 1
        assert probe(trainer) == expected
        for sampler, sequences in samplers:
            again = sampler.sample([1, 2, 3], 4, SEEDED).result().sequences
            assert [(s.tokens, s.logprobs) for s in again] == [(s.tokens, s.logprobs) for s in sequences]


@pytest.mark.slow
def test_an_rl_loop_survives_kills_in_the_middle_of_its_passes(fragile, model, gap):
    """Its groups share prompts, and its second turns continue from a cache that the kills empty."""

    def rollout(sampler, prompt):
        params = tinsmith.SamplingParams(max_tokens=6, seed=len(prompt), stop=[])
        response = sampler.sample(prompt, 4, params).result()
        return response.sequences[0].tokens, tinsmith.datums_from_samples(prompt, response, [1, -1, 0.5, -0.5])

    def loop(kills):
        def kill(point, step):
            if (point, step) in kills:
                (fragile.faults / f"{fragile.worker().pid}.{point}").touch()

        trainer, replies = start_run(client, model), []
        for step in range(3):
            sampler, prompt = trainer.save_weights_and_get_sampling_client(), tokens(20, seed=step).tolist()
            reply, first = rollout(sampler, prompt)
            kill("sampling", step)
            last, second = rollout(sampler, [*prompt, *reply, 1, 2])
            replies += [reply, last]
            kill("training", step)
            assert trainer.forward_backward(first + second, "ppo").result().metrics["sampler_gap:max"] <= gap
            trainer.optim_step(ADAM).result()
        return replies, probe(trainer)

    with fragile.client() as client:
        expected, disturbed = loop([]), loop([("sampling", 1), ("training", 2)])
    assert disturbed == expected
    assert not [*fragile.faults.glob("*.sampling"), *fragile.faults.glob("*.training")], "a kill did not happen"


def test_a_replay_does_not_merge_calls_that_were_awaited(fragile, model):
    with fragile.client() as client:
        runs = start_run(client, model), start_run(client, model)
        for trainer in runs:
            for step in range(4):
                trainer.forward_backward(batch(step), "cross_entropy").result()
        runs[0].optim_step(ADAM).result()
        expected = probe(runs[0])
        fragile.kill_worker()
        runs[1].optim_step(ADAM).result()
        assert probe(runs[1]) == expected


def test_work_in_flight_and_recorded_failures_survive_a_kill(fragile, model):
    with fragile.client() as client:
        expected = probe(train(start_run(client, model), range(20)))
        trainer, marked = train(start_run(client, model), range(5)), start_run(client, model)
        path = trainer.save_state("once").result().path
        client.create_rest_client().delete_checkpoint_from_tinker_path(path).result()
        marked.forward_backward(batch(0), "cross_entropy")
        with pytest.raises(tinsmith.BadRequestError):
            marked.forward_backward([], "cross_entropy").result()
        base = client.create_sampling_client(base_model=model)

        with fragile.fault("slow-load"), fragile.worker_frozen():
            sample = base.sample([1, 2, 3], 4, SEEDED)
            futures = [
                future
                for step in range(5, 20)
                for future in (trainer.forward_backward(batch(step), "cross_entropy"), trainer.optim_step(ADAM))
            ]
            wait_until_journalled(fragile, trainer, 41)
            fragile.kill_worker()
            wait_for(lambda: re.search("worker for .* to (restart|join|load it)", futures[0].waiting_for))

        assert futures[-1].result().metrics["step:max"] == 20
        assert probe(trainer) == expected
        assert [len(sequence.tokens) for sequence in sample.result().sequences] == [20] * 4
        assert client.create_rest_client().list_checkpoints(trainer.model_id).result().checkpoints == []
        with pytest.raises(tinsmith.RequestFailedError, match="data is empty"):
            marked.optim_step(ADAM).result()


@pytest.mark.slow
def test_a_batch_repeated_after_the_client_gave_up_waiting_is_not_counted_twice(fragile, model):
    with tinsmith.ServiceClient(base_url=fragile.url, api_key=fragile.key, retry_seconds=0.2) as client:
        trainer = start_run(client, model)
        with fragile.worker_frozen():
            gradient = trainer.forward_backward(batch(0), "cross_entropy")
            wait_for(lambda: "the worker" in gradient.waiting_for)
            fragile.kill_everything()
        with pytest.raises(tinsmith.APIConnectionError):
            gradient.result()
        fragile.start().wait_until_ready()
        # gRPC pauses up to a second between tries to connect, which is longer than this client's patience.
        wait_for(lambda: client.create_rest_client().get_server_capabilities().future().exception() is None)
        trainer.forward_backward(batch(0), "cross_entropy")
        with pytest.raises(tinsmith.RequestFailedError, match=r"applied nothing.*gave up"):
            trainer.optim_step(ADAM).result()


def test_an_unforeseen_error_in_a_restore_fails_the_call(fragile, model):
    with fragile.client() as client:
        trainer = start_run(client, model)
        blob = fragile.store.blobs.put("snapshot", b"not safetensors")
        with fragile.store.db.write() as session:
            session.get(Run, trainer.model_id).state_blob = blob
        with pytest.raises(tinsmith.InternalServerError, match="could not be restored"):
            probe(trainer)


@pytest.mark.slow
def test_a_sampler_whose_weights_were_never_stored_is_rebuilt(fragile, model):
    with fragile.client() as client:
        trainer = train(start_run(client, model), range(3))
        with fragile.fault("full-disk"):
            sampler = trainer.save_weights_and_get_sampling_client()
            expected = probe_sampler(sampler)
            train(trainer, [3])
            save = trainer.save_state("no-room-yet")
            wait_for(lambda: "storage: No space left" in save.waiting_for)
            fragile.kill_worker()
        with fragile.store.db.read() as session:
            assert session.get(Sampler, sampler.weight_version).blob is None
        assert probe_sampler(sampler) == expected
        assert probe(client.create_training_client_from_state(save.result().path)) == probe(trainer)
        assert probe(trainer) == probe(train(start_run(client, model), range(4)))


@pytest.mark.slow
def test_an_operation_that_keeps_killing_its_worker_is_failed_alone(fragile, model):
    """Two of its deaths are preset, for time. tests/service/cluster/test_failover.py goes through all of them."""
    with fragile.client() as client, fragile.fault("deadly", DEADLY_TOKEN):
        path = train(start_run(client, model), [1]).save_state("start").result().path
        deadly, neighbour = (client.create_training_client_from_state_with_optimizer(path) for _ in range(2))
        with fragile.worker_frozen():
            futures = [
                deadly.forward_backward(DEADLY, "cross_entropy"),
                neighbour.forward_backward(batch(2), "cross_entropy"),
            ]
            wait_until_journalled(fragile, deadly, 1)
            wait_until_journalled(fragile, neighbour, 1)
            with fragile.store.db.write() as session:
                session.get(Operation, f"{deadly.model_id}:1:1").attempts = 2
        with pytest.raises(tinsmith.InternalServerError, match="died 3 times"):
            futures[0].result()
        with pytest.raises(tinsmith.RequestFailedError, match="applied nothing"):
            deadly.optim_step(ADAM).result()
        neighbour.optim_step(ADAM).result()
        assert probe(train(deadly, [2])) == probe(neighbour) == probe(train(start_run(client, model), [1, 2]))


def test_a_replay_that_keeps_killing_its_worker_fails_that_run_alone(fragile, model):
    """Its earlier deaths are preset, for time."""
    with fragile.client() as client:
        deadly, neighbour = start_run(client, model), train(start_run(client, model), [0])
        deadly.forward_backward(DEADLY, "cross_entropy").result()
        with fragile.fault("deadly", DEADLY_TOKEN):
            with fragile.worker_frozen():
                step = deadly.optim_step(ADAM)
                wait_until_journalled(fragile, deadly, 2)
                with fragile.store.db.write() as session:
                    run = session.get(Run, deadly.model_id)
                    run.deaths, run.replay_attempts, run.fence = 2, 2, run.fence + 1
            with pytest.raises(tinsmith.InternalServerError, match="died 3 times while replaying it alone"):
                step.result()
            assert probe(train(neighbour, [1])) == probe(train(start_run(client, model), [0, 1]))
        assert deadly.optim_step(ADAM).result().metrics["step:max"] == 1


@pytest.mark.slow
def test_kills_among_snapshots_lose_no_step_of_any_run(deploy, model):
    with deploy("--snapshot-seconds=0.02") as service, service.client() as client:
        expected = probe(train(start_run(client, model), range(20)))
        trainers = [start_run(client, model) for _ in range(3)]
        threads = [threading.Thread(target=train, args=(trainer, range(20))) for trainer in trainers]
        for thread in threads:
            thread.start()
        for position in (8, 24):
            wait_for(lambda position=position: snapshot_position(service, trainers[0]) >= position)
            service.kill_worker()
        for thread in threads:
            thread.join()
        for trainer in trainers:
            assert probe(trainer) == expected
        with service.store.db.read() as session:
            query = select(Operation.request).where(Operation.run_id == trainers[0].model_id, Operation.position <= 24)
            assert set(session.scalars(query)) == {None}
