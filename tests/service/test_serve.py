"""`tinsmith serve` as an operator meets it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import tinsmith
from tests.support.models import save_tiny_model
from tests.support.services import Service, batch, get, probe, train, wait_for
from tests.support.vllm import have_ended
from tinsmith.cli import main
from tinsmith.launch import LocalService
from tinsmith_service.home import advertised, locked

SERVE = [sys.executable, "-m", "tinsmith", "serve", "--http-port=0", "--grpc-port=0"]
API = "tinsmith.v1.TinsmithService"


def is_serving(url, name):
    with grpc.insecure_channel(url.removeprefix("grpc://")) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
    return response.status == response.SERVING


@contextmanager
def serving(model, home):
    process = subprocess.Popen([*SERVE, f"--model={model}", f"--home={home}"])
    try:
        wait_for((home / "address.json").exists)
        yield process, json.loads((home / "address.json").read_text())
    finally:
        process.terminate()
        process.wait()


@pytest.mark.slow
def test_a_first_start_makes_a_key_that_a_local_sdk_finds(model, tmp_path):
    home = tmp_path / "a home?#%20"
    with serving(model, home) as (process, urls):
        assert get(urls["http"] + "/healthz") == (200, {"status": "alive"})
        waiting = {"status": "waiting", "waiting_for": {model: f"the worker for {model} to load it"}}
        assert get(urls["http"] + "/readyz") == (503, waiting)
        assert (is_serving(urls["grpc"], ""), is_serving(urls["grpc"], API)) == (True, False)

        with tinsmith.ServiceClient(base_url=urls["grpc"]) as client:  # It waits for the model by itself.
            trainer = train(client.create_lora_training_client(model, rank=2), [0])
            weights = probe(trainer)
        assert get(urls["http"] + "/readyz") == (200, {"status": "ready"})
        assert is_serving(urls["grpc"], API)
        listening = [c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
        assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 2

        key = (home / "admin.key").read_text().strip()
        assert key.startswith("tml-")
        assert (home / "admin.key").stat().st_mode & 0o777 == 0o600
        assert not any(key.encode() in path.read_bytes() for path in home.glob("tinsmith.db*"))
        [worker] = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
        assert not worker.is_running()

    with serving(model, home) as (process, urls):
        with tinsmith.ServiceClient(base_url=urls["grpc"], api_key=key) as client:
            assert probe(client.attach_training_client(trainer.model_id)) == weights
        [worker] = psutil.Process(process.pid).children()
        process.kill()
        wait_for(lambda: have_ended([worker]))


def open_to_others(paths):
    return [path for path in paths if path.stat().st_mode & 0o077]


def left_open(home):
    """As a service leaves a folder that it found, under the usual umask."""
    (home / "cluster").mkdir(parents=True)
    folders = [home / name for name in ("blobs", "local", "cluster/s3")]
    files = [home / name for name in ("tinsmith.db", "tinsmith.db-wal", "admin.key", "lock", "service.log")]
    for path in *folders, *files:
        path.mkdir() if path in folders else path.touch()
        path.chmod(0o755)
    return [*folders, *files]


def test_a_service_elsewhere_makes_the_default_home_private(tmp_path, monkeypatch):
    monkeypatch.setenv("TINSMITH_HOME", str(default := tmp_path / "default"))
    (tmp_path / "admin.key").write_text("tml-tin")
    with locked(tmp_path), advertised(tmp_path, "grpc://127.0.0.1:1", "http://127.0.0.1:2", 1):
        assert (default / "local/1.key").read_text() == "tml-tin"
        assert not open_to_others([default, default / "local"])


def test_data_that_was_left_open_is_closed_in_the_home_and_in_the_default_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TINSMITH_HOME", str(tmp_path / "default"))
    data = [*left_open(tmp_path / "default"), *left_open(home := tmp_path / "home")]
    (other := home / "notes.txt").touch()
    other.chmod(0o644)
    with locked(home), advertised(home, "grpc://127.0.0.1:1", "http://127.0.0.1:2", 1):
        assert open_to_others([*data, other]) == [other]


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path]).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def fill(folder):
    with suppress(OSError), (folder / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_a_home_needs_no_room_to_be_taken_again_and_a_new_one_says_that_the_disk_is_full(small_disk):
    def start(home, port):
        urls = {"grpc": f"grpc://127.0.0.1:{port}", "http": "http://127.0.0.1:2"}
        with locked(home), advertised(home, *urls.values(), port):
            assert json.loads((home / "address.json").read_text()) == urls
        assert not (home / "address.json").exists()

    start(small_disk / "used", 10000)
    fill(small_disk)
    start(small_disk / "used", 1)
    with pytest.raises(tinsmith.TinsmithError, match=f"cannot write in {small_disk / 'new'}: the disk is full"):
        start(small_disk / "new", 1)


def test_reflection_describes_the_api(service):
    with grpc.insecure_channel(service.url.removeprefix("grpc://")) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert API in database.get_services()
        assert "SubmitOperations" in [
            method.name for method in database.FindFileContainingSymbol(API).service[0].method
        ]


@pytest.mark.slow
def test_what_stops_a_start_is_said_without_a_traceback(service, model, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "corrupt").mkdir()
    (tmp_path / "corrupt" / "tinsmith.db").write_text("not a database, whatever its name says")
    grpc_port, http_port = (url.rpartition(":")[2] for url in (service.url, service.http_url))
    for options, environment, words in [
        ([f"--model={model}", f"--home={service.home}"], {}, "another service is running"),
        ([f"--model={model}", f"--grpc-port={grpc_port}"], {}, "--grpc-port"),
        ([f"--model={model}", f"--http-port={http_port}"], {}, "--http-port"),
        ([f"--model={model}", f"--home={tmp_path / 'corrupt'}"], {}, "cannot open the database"),
        ([f"--model={model}"], {"TINSMITH_ADMIN_KEY": "secret"}, "must be `tml-`"),
        ([f"--model={tmp_path / 'empty'}"], {}, f"cannot load {tmp_path / 'empty'}"),
    ]:
        command = [*SERVE, f"--home={tmp_path / 'home'}", *options]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert result.returncode == (2 if environment else 1)
        assert words in result.stderr
        assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_worker_that_is_killed_at_every_first_load_ends_the_service(model, tmp_path):
    service = Service(model, tmp_path).start()
    try:
        for _ in range(3):
            service.kill_worker()
        assert service.process.wait(30) == 1
    finally:
        service.stop()
    assert "3 times with signal 9; memory may be short" in service.log.read_text()


@pytest.mark.slow
def test_two_models_one_on_the_plain_path_and_without_a_tokenizer(model, tmp_path):
    hybrid = save_tiny_model("jamba", tmp_path / "hybrid", tokenizer=False)
    with LocalService([model, hybrid], tmp_path / "home") as service, service.client() as client:
        for name in (model, hybrid):
            trainer = client.create_lora_training_client(name, rank=4)
            before, after = (train(trainer, [0]).forward(batch(0), "cross_entropy").result() for _ in range(2))
            assert after.metrics["loss:sum"] < before.metrics["loss:sum"]
        sampler = trainer.save_weights_and_get_sampling_client()
        samples = sampler.sample([1, 2, 3], 2, tinsmith.SamplingParams(max_tokens=6)).result()
        output = trainer.forward(tinsmith.datums_from_samples([1, 2, 3], samples, [1, 1]), "ppo").result()
        assert output.metrics["sampler_gap:max"] < 1e-4
        with pytest.raises(tinsmith.BadRequestError, match="no tokenizer"):
            sampler.sample([1], 1, tinsmith.SamplingParams(stop="x")).result()
        with pytest.raises(tinsmith.NotFoundError, match="no tokenizer"):
            sampler.get_tokenizer()
    assert service.log.read_text().count("plain path") == 1
    assert not open_to_others([service.home, service.log])


def test_the_cli_makes_a_key_for_a_new_tenant(service, model):
    environment = {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
    key = CliRunner().invoke(main, ["keys", "create", "--tenant", "lab"], env=environment).output.strip()
    with tinsmith.ServiceClient(base_url=service.url, api_key=key) as client:
        run_id = client.create_lora_training_client(model).model_id
        assert client.create_rest_client().get_training_run(run_id).result().model_owner == "lab"
    refusal = CliRunner().invoke(main, ["keys", "create", "--tenant", "x"], env=environment | {"TINSMITH_API_KEY": key})
    assert (refusal.exit_code, refusal.output) == (3, "Error: only an admin key can create keys\n")
