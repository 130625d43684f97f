"""Runs and samplers leave a worker's memory and come back, as a user of the SDK sees it."""

import psutil
import pytest

import tinsmith
from tests.support.engines import tokens
from tests.support.services import ADAM, PROBE, Service, batch, close, probe, probe_sampler, train, wait_for
from tinsmith_store.tables import Run, Sampler

ONE_TOKEN = tinsmith.SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def service(model, tmp_path_factory):
    """Two runs fit the device, and two with a gradient fit host memory. Only a move to storage makes a snapshot."""
    options = ["--resident-runs=2", "--offload-mib=0.16", "--snapshot-seconds=1000"]
    with Service(model, tmp_path_factory.mktemp("cramped"), *options) as service:
        yield service


def row(service, table, key):
    with service.store.db.read() as session:
        return session.get(table, key)


def test_the_longest_idle_runs_go_to_host_memory_then_storage_and_come_back_exactly(service, new_run):
    expected = [probe(train(new_run(), [seed, seed + 1, seed + 2])) for seed in range(6)]
    runs = []
    for seed in range(6):
        runs.append(train(new_run(), [seed]))
        runs[seed].forward_backward(batch(seed + 1), "cross_entropy").result()
        probe(runs[0])
    assert [row(service, Run, run.model_id).state_position for run in runs] == [0, 3, 3, 0, 0, 0]

    for seed in (4, 3, 2, 1, 0, 5):  # The first two are in host memory.
        assert runs[seed].optim_step(ADAM).result().metrics["step:max"] == 2
        assert probe(train(runs[seed], [seed + 2])) == expected[seed]


@pytest.mark.parametrize(("others", "stored"), [(2, False), (6, True)])
def test_the_failure_mark_comes_back(service, new_run, others, stored):
    marked = train(new_run(), [0])
    marked.forward_backward(batch(1), "cross_entropy")
    with pytest.raises(tinsmith.BadRequestError):
        marked.forward_backward([], "cross_entropy").result()
    probe(marked)
    for seed in range(others):
        train(new_run(), [seed])
    assert (row(service, Run, marked.model_id).state_blob is not None) == stored
    with pytest.raises(tinsmith.RequestFailedError, match="data is empty"):
        marked.optim_step(ADAM).result()


def test_a_run_with_endless_work_gives_up_its_place(client, new_run):
    hogs = [new_run() for _ in range(2)]
    data = batch(0, size=100, length=250)
    for _ in range(40):
        for hog in hogs:
            hog.forward_backward(data, "cross_entropy").future()  # Or its failure would be logged as unread.
            hog.zero_grad().future()
    last = [hog.zero_grad() for hog in hogs]
    wait_for(lambda: all("comes before" in future.waiting_for for future in last))
    probe(new_run())
    assert not any(future.future().done() for future in last)
    for hog in hogs:
        client.create_rest_client().delete_training_run(hog.model_id).result()


def test_more_runs_than_places_recover_from_a_crash_with_their_samplers(service, new_run):
    reference = new_run()
    weights = [probe(train(reference, [step])) for step in range(4)]
    runs = [train(new_run(), [0]) for _ in range(7)]
    with service.fault("full-disk"):
        samplers = [run.save_weights_and_get_sampling_client().result() for run in runs[-2:]]
        with service.worker_frozen():
            for step in range(1, 4):
                for run in runs:
                    run.forward_backward(batch(step), "cross_entropy")
                    run.optim_step(ADAM)
            wait_for(lambda: all(row(service, Run, run.model_id).last_position >= 8 for run in runs))
            service.kill_worker()
    assert [row(service, Sampler, sampler.weight_version).blob for sampler in samplers] == [None, None]
    assert close([probe_sampler(sampler) for sampler in samplers], [weights[0]] * 2)
    assert close([probe(run) for run in runs], [weights[3]] * 7)


def test_more_samplers_at_once_than_there_is_room_for(new_run):
    trainer, samplers, expected = new_run(), [], []
    for step in range(20):
        expected.append(probe(train(trainer, [step])))
        samplers.append(trainer.save_weights_and_get_sampling_client())
    futures = [sampler.compute_logprobs(PROBE) for sampler in samplers * 2]
    assert close([future.result()[1:] for future in futures], expected * 2)


def test_a_replaced_sampler_loses_its_prefixes_and_a_reference_in_use_keeps_them(new_run):
    def cached(sampler):
        return sampler.sample(tokens(30), 1, ONE_TOKEN).result().prompt_cache_hit_tokens

    trainer = new_run()
    reference = trainer.save_weights_and_get_sampling_client()
    assert [cached(reference), cached(reference)] == [0, 29]
    hits = []
    for step in range(8):
        assert cached(train(trainer, [step]).save_weights_and_get_sampling_client()) == 0
        hits.append(cached(reference))
    assert hits == [0] + [29] * 7


def test_a_sampler_for_each_step_leaves_memory_flat(service, new_run):
    trainer, processes = new_run(rank=256), [psutil.Process(service.process.pid), service.worker()]

    def memory_after(steps):
        for _ in range(steps):
            trainer.forward_backward(batch(0, size=1), "cross_entropy")
            trainer.optim_step(tinsmith.AdamParams(1e-5))
            trainer.save_weights_and_get_sampling_client().sample([1, 2], 1, ONE_TOKEN).result()
        return sum(process.memory_info().rss for process in processes)

    before = memory_after(10)
    assert memory_after(60) - before < 25e6  # The adapters of these steps take 75 MB.
