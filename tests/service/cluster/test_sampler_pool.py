"""One worker that only trains, and two that only sample."""

import re

import httpx
import pytest

import tinsmith
from tests.support.clusters import Cluster
from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.engines import tokens
from tests.support.services import close, probe, probe_sampler, train, wait_for
from tests.support.visitor import Visitor
from tinsmith_service.cluster.workers import ClusterWorkers
from tinsmith_service.core import Wakeups
from tinsmith_service.core.catalog.models import Models

pytestmark = pytest.mark.slow

LONG = tinsmith.SamplingParams(max_tokens=40, seed=1, stop=[])
REWARD = """
import itertools, pathlib
calls = itertools.count()
def low(tokens):
    if next(calls) == 200:  # A quarter into the run.
        pathlib.Path({fault!r}).touch()
    return sum(token < 64 for token in tokens) / len(tokens)
"""


@pytest.fixture(scope="module")
def pool(backing, model, tmp_path_factory):
    roles, home = ["train", "sample", "sample"], tmp_path_factory.mktemp("pool")
    with Cluster(backing, model, home, roles=roles, lease_seconds=3, log_level="debug") as cluster:
        yield cluster


@pytest.fixture
def service(pool):
    with pool.client() as client:
        workers = client.create_admin_client().list_workers
        wait_for(lambda: [worker.state for worker in workers().result()] == ["ready"] * 3)
    return pool.wait_until_ready()


def has_fetched(worker, version):
    return any("fetched" in line and re.search(rf"{version}\b", line) for line in worker.log.read_text().splitlines())


def queued_tokens(service):
    page = httpx.get(f"{service.http_url}/metrics", headers={"Authorization": f"Bearer {service.key}"}, trust_env=False)
    return float(re.search(r"^tinsmith_replica_sample_tokens{.*} (.*)", page.text, re.M)[1])


def version_of(sampler):
    return sampler.sample([1], 1, LONG).result().weight_version


def reason_of(future):
    with pytest.raises(TimeoutError) as late:
        future.result(0.5)
    return str(late.value)


def drawn(futures):
    return [(future.result().weight_version, future.result().sequences[0].tokens) for future in futures]


def test_weights_reach_both_samplers_before_any_request(service, client, new_run):
    trainer = train(new_run(), [0])
    assert service.holder(trainer) is service.workers[0]
    workers = client.create_admin_client().list_workers().result()
    assert sorted(worker.role for worker in workers) == ["sample", "sample", "train"]
    sampler = trainer.save_weights_and_get_sampling_client()
    saved = train(trainer, [1]).save_weights_for_sampler("named").result()
    for position in (3, 6):
        version = f"{trainer.model_id}:v{position}"
        wait_for(lambda: all(has_fetched(worker, version) for worker in service.workers[1:]))  # noqa: B023
    named = client.create_sampling_client(saved.path)
    assert [version_of(sampler), version_of(named)] == [f"{trainer.model_id}:v{position}" for position in (3, 6)]
    assert close(probe_sampler(named), probe(trainer))


def test_requests_in_flight_keep_their_version_and_outlive_their_sampler(service, client, new_run):
    trainer = train(new_run(), [0])
    sampler, victim = trainer.save_weights_and_get_sampling_client(), service.workers[1]
    expected = drawn([sampler.sample(tokens(9, seed), 1, LONG) for seed in range(8)])
    with service.left_down(victim), service.worker_frozen(victim):
        futures = [sampler.sample(tokens(9, seed), 1, LONG) for seed in range(8)]
        wait_for(lambda: any(future.done() for future in futures))
        train(trainer, [1, 2]).save_weights_and_get_sampling_client()
        assert not all(future.done() for future in futures), "each sampler has a share"
        victim.kill()
        assert drawn(futures) == expected


def test_without_a_sampler_training_goes_on_and_the_queue_shows(service, model, new_run):
    with service.left_down(*service.workers[1:]):
        for worker in service.workers[1:]:
            worker.stop()
        trainer = train(new_run(), [0])
        future = trainer.save_weights_and_get_sampling_client().sample([1, 2, 3], 2, LONG)
        wait_for(lambda: queued_tokens(service) == 3 + 2 * 40)
        with pytest.raises(TimeoutError, match="that samples to join"):
            future.result(4)
        with Visitor(service) as visitor:
            fields = {"prompt": "Tin", "first": model, "second": model, "max_tokens": 4, "temperature": 1}
            assert "that samples to join" in visitor.sign_in(service.key).send_form("/playground", **fields).text
    assert len(future.result().sequences) == 2
    wait_for(lambda: queued_tokens(service) == 0)


def test_weights_that_died_with_the_only_trainer_wait_for_another(service, model, new_run):
    trainer, victim = train(new_run(), [0]), service.workers[0]
    expected = probe(trainer)
    with service.left_down(victim), service.fault(f"{service.worker(victim).pid}.writing-sampler"):
        sampler = trainer.save_weights_and_get_sampling_client()
        wait_for(lambda: not victim.running)
        future = sampler.sample([1, 2, 3], 2, LONG)
        wait_for(lambda: "that trains to join" in reason_of(future))
        models = Models(
            service.store, ClusterWorkers(service.store.db, service.environment["TINSMITH_REDIS_URL"], [], Wakeups())
        )
        assert models.lack_workers(f"a worker for {model} that trains to join; there is none now")
        assert not models.obstacles()
    assert len(future.result().sequences) == 2 and close(probe_sampler(sampler), expected)


def test_asynchronous_rl_learns_and_survives_the_loss_of_a_sampler(service, new_run, tmp_path):
    start = new_run(train_unembed=True).save_state("start").result().path  # A tiny model learns little without it.
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}?"} for n in range(64)])
    victim = service.workers[2]
    (tmp_path / "mine.py").write_text(
        REWARD.format(fault=str(service.faults / f"{service.worker(victim).pid}.sampling"))
    )
    flags = [f"--model={start}", f"--data={data}", f"--out={tmp_path}/out", f"--reward={tmp_path}/mine.py:low"]
    flags += ["--no-chat-template", "--steps=24", "--steps-ahead=1", "--batch-size=4", "--group-size=8"]
    flags += ["--max-tokens=6", "--learning-rate=1e-2", "--eval-share=0", "--json"]
    metrics = tmp_path / "out/metrics.jsonl"
    with service.left_down(victim):
        tinsmith_command(service, "train", "grpo", *flags)
        assert not victim.running, "it died in the middle of a request"
    lines = [line for line in read_rows(metrics) if "loss" in line]
    rewards = [line["reward"] for line in lines]
    assert len(lines) == 24 and max(line["staleness"] for line in lines) > 0
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.2
