"""`--ranks` and torchrun: a worker of two processes, as a user sees it."""

import signal
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.clusters import Cluster
from tests.support.deployment import Deployment
from tests.support.ranks import LAYOUTS
from tests.support.services import ADAM, Service, batch, close, probe, probe_sampler, train, wait_for
from tinsmith.errors import TinsmithError
from tinsmith_service.local.program import Program, free_port

pytestmark = pytest.mark.slow


def start_run(client, model):
    return client.create_lora_training_client(model, rank=4, seed=0)


def second_rank(service):
    [child] = service.worker().children()
    return service.worker_behind(child.pid)


def test_a_checkpoint_moves_from_two_ranks_to_one_and_back(model, tmp_path, new_run):
    """Each time with a gradient that has not been applied yet."""
    path = None
    for step, ranks in enumerate([2, 1, 2]):
        with Service(model, tmp_path, f"--ranks={ranks}") as service, service.client() as client:
            assert [worker.ranks for worker in client.create_admin_client().list_workers().result()] == [ranks]
            if path:
                trainer = client.create_training_client_from_state_with_optimizer(path)
                trainer.optim_step(ADAM)
            else:
                trainer = start_run(client, model)
            train(trainer, [2 * step]).forward_backward(batch(2 * step + 1), "cross_entropy")
            path = trainer.save_state("moved").result().path
            assert close(probe(trainer), probe(train(new_run(), range(2 * step + 1))))


@pytest.mark.parametrize("victim", [second_rank, Service.worker])
def test_killing_a_rank_ends_the_other_and_loses_no_step(sharded, model, victim):
    with sharded.client() as client:
        expected = probe(train(start_run(client, model), range(12)))
        trainer = train(start_run(client, model), range(4))
        sampler, before = trainer.save_weights_and_get_sampling_client(), probe(trainer)
        ranks, doomed = [sharded.worker(), second_rank(sharded)], victim(sharded)
        doomed.suspend()  # So that the steps cannot end before it does.
        for seed in range(4, 12):
            trainer.forward_backward(batch(seed), "cross_entropy")
            last = trainer.optim_step(ADAM)
        doomed.kill()
        assert not psutil.wait_procs(ranks, 60)[1]
        assert last.result().metrics["step:max"] == 12
        assert close(probe(trainer), expected) and close(probe_sampler(sampler), before)


@pytest.mark.parametrize("layout", ["replicas", "fsdp"])
def test_killing_a_data_rank_loses_no_step_and_no_bit(model, tmp_path, layout):
    """The run begins from a checkpoint of one rank's, and its own goes back there."""

    def steps(trainer, seeds):
        for seed in seeds:
            trainer.forward_backward(batch(seed, size=8), "cross_entropy")
            last = trainer.optim_step(ADAM)
        return last

    def resumed(client):
        return client.create_training_client_from_state_with_optimizer(path)

    with Service(model, tmp_path) as service, service.client() as client:
        path = train(start_run(client, model), range(2)).save_state("one").result().path
    flags = "--pass-tokens=64", "--snapshot-seconds=0.02", *LAYOUTS[layout]
    with Service(model, tmp_path, *flags) as service, service.client() as client:
        undisturbed, trainer = resumed(client), resumed(client)
        steps(undisturbed, range(2, 10)).result()
        steps(trainer, range(2, 5)).result()
        ranks = [service.worker(), doomed := second_rank(service)]
        doomed.suspend()  # So that the steps cannot end before it does.
        last = steps(trainer, range(5, 9))
        doomed.kill()
        assert not psutil.wait_procs(ranks, 60)[1]
        assert last.result().metrics["step:max"] == 9
        path = trainer.save_state("two").result().path
        steps(trainer, [9])
        expected = probe(undisturbed)
        assert probe(trainer) == expected
    with Service(model, tmp_path) as service, service.client() as client:
        steps(trainer := resumed(client), [9])
        assert close(probe(trainer), expected)


def test_a_layout_that_cannot_be_is_refused_by_name(model, tmp_path):
    flags = "--ranks=2", "--parallel=data", "--tensor-ranks=3"
    with pytest.raises(TinsmithError, match="--tensor-ranks is 3, which does not"), Service(model, tmp_path, *flags):
        pass


def test_a_frozen_rank_does_not_outlive_its_worker(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Deployment, "warm_start", None)  # So that it is rank 0's own child.
    with Service(model, tmp_path, "--ranks=2") as service:
        (frozen := second_rank(service)).suspend()
        try:
            service.kill_worker()
            wait_for(lambda: not frozen.is_running(), 10)
        finally:
            with suppress(psutil.NoSuchProcess):
                frozen.kill()


def test_ranks_listen_on_loopback_alone(sharded):
    ranks = [sharded.worker(), second_rank(sharded)]
    listening = [each for rank in ranks for each in rank.net_connections() if each.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_a_model_that_does_not_load_is_named_once(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 64}')
    with (
        pytest.raises(TinsmithError, match=r"cannot load .*model.safetensors"),
        Service(str(folder), tmp_path, "--ranks=2"),
    ):
        pass


@pytest.mark.parametrize("parallel", ["tensor", "data"])
def test_two_torchrun_nodes_are_one_worker(backing, model, tmp_path, new_run, parallel):
    """Neither torchrun knows of the other's ranks, so only their pulse can end them together."""
    with Cluster(backing, model, tmp_path, workers=0, lease_seconds=3, GLOO_SOCKET_IFNAME="lo") as cluster:
        port = free_port()

        def start_nodes():
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
            worker = ["-m", "tinsmith", "worker", f"--model={model}", "--device=cpu", f"--parallel={parallel}"]
            nodes = [
                Program(
                    "node", [*torchrun, f"--master-port={port}", f"--node-rank={n}", *worker], log, cluster.environment
                )
                for n, log in enumerate([tmp_path / "0.log", tmp_path / "1.log"])
            ]
            cluster.programs += nodes
            return [node.start() for node in nodes]

        def rank_of(node):
            return cluster.worker_behind(psutil.Process(node.process.pid).children()[0].pid)

        with cluster.client() as client:
            nodes, workers = start_nodes(), client.create_admin_client().list_workers
            wait_for(lambda: [(each.state, each.ranks) for each in workers().result()] == [("ready", 2)])
            trainer = train(start_run(client, model), range(2))
            rank_of(nodes[1]).kill()
            assert all(node.process.wait(60) for node in nodes)

            nodes = start_nodes()
            assert close(probe(train(trainer, [2, 3])), probe(train(new_run(), range(4))))
            rank_of(nodes[0]).send_signal(signal.SIGTERM)
            assert [node.process.wait(60) for node in nodes] == [0, 0], "a drain is no failure"
