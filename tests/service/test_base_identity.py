"""Other weights or another tokenizer under a model's name, as an operator meets them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from sqlalchemy import select, update

from tests.support.adapters import gap, load, stock_logprobs
from tests.support.clusters import TINSMITH, Cluster
from tests.support.deployment import Deployment, wait_for
from tests.support.hub import NAME, Hub
from tests.support.models import save_tiny_model
from tests.support.services import Service, close, probe, probe_sampler, train
from tinsmith.errors import BadRequestError, TinsmithError
from tinsmith.v1.text_pb2 import TokenizeRequest
from tinsmith_service.local.program import Program, free_port
from tinsmith_store.tables import Model, Worker

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(model, tmp_path):
    return Path(shutil.copytree(model, tmp_path / "model"))


def fine_tune(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"] *= -1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def swap_a_and_b(folder):
    rules = json.loads((file := folder / "tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(rules))


def start_run(client, model):
    return train(client.create_lora_training_client(str(model), rank=4, seed=0), [1])


def refusal(model, home, *options):
    with pytest.raises(TinsmithError, match="cannot load") as raised, Service(str(model), home, *options):
        pass
    return str(raised.value).rpartition("cannot load")[2]


def way_to_accept(text):
    return "--accept-base=" + re.findall(r"--accept-base (\w+:\w+)", text)[-1]


def tokens_of(service, text):
    with service.raw() as call:
        return list(call("Tokenize", TokenizeRequest(base_model=service.model, text=text)).tokens)


def test_a_changed_model_is_refused_until_that_change_is_accepted(model, folder, tmp_path):
    with Service(str(folder), home := tmp_path / "home") as service, service.client() as client:
        run_id, before = (trainer := start_run(client, folder)).model_id, probe(trainer)
    fine_tune(folder)
    said = refusal(folder, home)
    assert "differs in its weights from" in said
    with Service(str(folder), home, accept := way_to_accept(said)) as service, service.client() as client:
        assert gap(probe(client.attach_training_client(run_id)), before) > 0.1
    swap_a_and_b(folder)
    assert "differs in its tokenizer from" in refusal(folder, home, accept)
    shutil.copytree(model, folder, dirs_exist_ok=True)
    assert "differs in its weights from" in refusal(folder, home, accept)


def test_a_run_goes_on_under_another_quantization_only_if_that_is_accepted(folder, tmp_path):
    with Service(str(folder), home := tmp_path / "home") as service, service.client() as client:
        run_id, before = (trainer := start_run(client, folder)).model_id, probe(trainer)
    said = refusal(folder, home, "--quantize=int8")
    assert "differs in its quantization (--quantize is int8, not unset)" in said
    with Service(str(folder), home, "--quantize=int8", way_to_accept(said)) as service, service.client() as client:
        assert 1e-4 < gap(probe(client.attach_training_client(run_id)), before) < 0.3


def test_the_same_model_is_served_in_any_way_and_writes_nothing(folder, tmp_path):
    with Service(str(folder), home := tmp_path / "home") as service, service.client() as client:
        run_id, before = (trainer := start_run(client, folder)).model_id, probe(trainer)
    stock = load(folder)
    (folder / "model.safetensors").unlink()
    stock.save_pretrained(folder, max_shard_size="20KB")
    (folder / "README.md").write_text("Now in shards.")
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))
    service = Service(str(folder), home, "--ranks=2", "--dtype=bfloat16")
    with service.fault("full-disk"):
        try:
            service.start()
            wait_for(lambda: service.log.read_text().count("is ready") == 2 or "for storage" in service.log.read_text())
            assert "waiting for storage" not in service.log.read_text()
            with service.client() as client:
                assert gap(probe(client.attach_training_client(run_id)), before) < 0.3
        finally:
            service.stop()
    assert len(list((home / "blobs").glob("tokenizer-*"))) == 1


def test_a_model_without_runs_or_an_identity_adopts_what_it_meets(folder, tmp_path):
    with Service(str(folder), home := tmp_path / "home") as service:
        a, b = tokens_of(service, "ab")
        swap_a_and_b(folder)
        service.kill_worker()
        wait_for(lambda: tokens_of(service, "ab") == [b, a])
        with service.client() as client:
            start_run(client, folder)
        with service.store.db.write() as session:  # As the migration leaves a released service's row.
            session.execute(update(Model).values(identity=None))
        fine_tune(folder)
        [blob] = (home / "blobs").glob(f"*{_tokenizer_blob(service)}")
        blob.unlink()
        service.kill_worker()
        wait_for(lambda: service.log.read_text().count("is ready") == 3)
        with service.client() as client:
            sampler = client.create_sampling_client(base_model=str(folder))
            assert sampler.get_tokenizer().encode("ab") == [b, a], "a lost tokenizer is stored again"
            fine_tune(folder)
            service.kill_worker()
            waiting = sampler.compute_logprobs([1, 2, 3])
            wait_for(lambda: "differs in its weights" in waiting.waiting_for)
            fine_tune(folder)
            assert len(waiting.result()) == 3


def _tokenizer_blob(service):
    with service.store.db.read() as session:
        return session.scalar(select(Model.tokenizer_blob))


def test_workers_that_disagree_never_serve_together(backing, folder, tmp_path):
    def states():
        with cluster.store.db.read() as session:
            return list(session.scalars(select(Worker.state).order_by(Worker.started_at)))

    def start_worker(name, *options):
        cluster.programs.append(cluster.program(name, "worker", f"--model={folder}", "--device=cpu", *options))
        return cluster.programs[-1].start()

    with Cluster(backing, str(folder), tmp_path, workers=0, lease_seconds=60) as cluster, cluster.client() as client:
        old, lapsed = start_worker("old"), start_worker("lapsed", "--lease-seconds=1")
        wait_for(lambda: states().count("ready") == 2)
        a, b = tokens_of(cluster, "ab")
        fine_tune(folder)
        swap_a_and_b(folder)
        refused = start_worker("refused")
        assert refused.process.wait(90) == 1
        said = refused.log.read_text()
        assert "differs in its weights and its tokenizer from the model of that name that other workers serve" in said

        before = probe(trainer := start_run(client, folder))
        with cluster.worker_frozen(lapsed):
            with cluster.worker_frozen(old):
                new = start_worker("new", way_to_accept(said))
                wait_for(lambda: "waiting for the workers of the model before" in new.log.read_text())
                wait_for(lambda: states().count("ready") == 1)
                assert (states()[-1], tokens_of(cluster, "ab")) == ("loading", [a, b])
            assert old.process.wait(90) == 0
            assert gap(after := probe(trainer), before) > 0.1
            assert tokens_of(cluster, "ab") == [b, a]
        assert lapsed.process.wait(90) == 1 and "its identity has changed" in lapsed.log.read_text()
        assert states().count("ready") == 1 and close(probe(trainer), after)


def test_ranks_with_different_folders_refuse_to_be_one_worker(backing, model, tmp_path):
    with Cluster(backing, "model", tmp_path, apis=1, workers=0, GLOO_SOCKET_IFNAME="lo") as cluster:
        torchrun = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        torchrun |= cluster.environment | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank in "01":
            shutil.copytree(model, (host := tmp_path / rank) / "model")
            command = [*TINSMITH, "worker", "--model=model", "--device=cpu"]
            cluster.programs.append(Program(rank, command, host / "log", torchrun | {"RANK": rank}, cwd=host))
        fine_tune(tmp_path / "1" / "model")
        first, second = (program.start() for program in cluster.programs[-2:])
        wait_for(lambda: not (first.running or second.running) or "is loaded" in first.log.read_text())
        assert "rank 1 has another model of that name than rank 0: other weights" in first.log.read_text()


def test_a_hub_model_stays_at_its_revision_and_exports_name_it(model, folder, tmp_path, monkeypatch):
    def use_cache(name):
        for variable, value in hub.environment(tmp_path / name).items():
            monkeypatch.setenv(variable, value)

    monkeypatch.setattr(Deployment, "warm_start", None)
    with Hub() as hub:
        first, home = hub.push(model), tmp_path / "home"
        use_cache("first")
        with Service(NAME, home) as service, service.client() as client:
            before, tokens = probe(trainer := start_run(client, NAME)), tokens_of(service, "ab")
            path = trainer.save_state("saved").result().path
        swap_a_and_b(Path(save_tiny_model("llama", folder, num_hidden_layers=3)))
        second = hub.push(folder)

        use_cache("empty")
        hub.asked_for.clear()
        with Service(NAME, home, "--ranks=2") as service, service.client() as client:
            assert close(probe_sampler(client.create_sampling_client(path)), before)
            rest = client.create_rest_client()
            adapter = rest.export_checkpoint(path, tmp_path / "adapter").result()
            config = json.loads((adapter / "adapter_config.json").read_text())
            assert config["revision"] == first
            assert close(
                probe_sampler(client.create_sampling_client(rest.import_adapter(adapter).result().path)), before
            )
            (adapter / "adapter_config.json").write_text(json.dumps(config | {"revision": second}))
            with pytest.raises(BadRequestError, match=f"this service has {first}"):
                rest.import_adapter(adapter).result()
            moved = rest.export_checkpoint(path, tmp_path / "moved", base_model="mirror/tiny").result()
            assert "revision" not in json.loads((moved / "adapter_config.json").read_text())
            access = os.environ | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
            merge = [*TINSMITH, "checkpoint", "export", path, merged := tmp_path / "merged", "--merge"]
            subprocess.run(merge, env=access, check=True)
        assert set(hub.asked_for) == {first}
        assert gap(stock_logprobs(load(merged)), before) < 1e-4
        assert json.loads((merged / "tokenizer.json").read_text())["model"]["vocab"]["a"] == tokens[0]

        said = refusal(NAME, home, f"--revision={NAME}@main")
        assert "its weights and its config (num_hidden_layers is 3, not 2) and its tokenizer" in said
