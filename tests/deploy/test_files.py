"""The files in deploy/ agree with the program that they start. deploy/check holds them against their own tools."""

import json
import os
import re
import tomllib
from http.client import HTTPConnection
from pathlib import PurePosixPath
from unittest.mock import Mock
from urllib.parse import urlsplit

import click
import pytest
import yaml

from tests.deploy.containers import ROOT, compose_services, deployed, dockerfile, in_image, kubernetes_objects, pods
from tests.support.commands import tinsmith_command
from tinsmith.cli import main
from tinsmith_service.api.http import create_app
from tinsmith_service.local import relay
from tinsmith_service.local.program import free_port
from tinsmith_worker.host.probes import Readings, serve_probes
from tinsmith_worker.worker import OFFLOAD_SHARE

DEPLOYED = deployed()
ALL = [in_image("api"), in_image("worker"), *DEPLOYED]


def for_each(containers):
    return pytest.mark.parametrize("container", containers, ids=lambda container: container.name)


def command_of(container):
    command, args = main, list(container.args)
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), args.pop(0))
        assert command, f"{container.args} is no command"
    return command, args


@pytest.fixture
def settings(container, monkeypatch, tmp_path):
    """What the CLI makes of the container's arguments and environment."""
    for name in [name for name in os.environ if name.startswith("TINSMITH_")]:
        monkeypatch.delenv(name)
    for name, value in container.env.items():
        if str(PurePosixPath(value).parent) in container.mounts:
            (value := tmp_path / name).touch()
        elif value in container.mounts:
            value = tmp_path
        monkeypatch.setenv(name, str(value))
    command, args = command_of(container)
    return command.make_context(command.name, args).params


@pytest.fixture(scope="module")
def serves():
    """For each command, whether it answers a GET of a path."""
    serve_probes("127.0.0.1", port := free_port(), lambda: True, Readings(""))

    def worker(path):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status == 200

    return {"api": create_app(Mock()).openapi()["paths"].__contains__, "worker": worker}


@for_each(ALL)
def test_the_cli_takes_every_argument_and_variable(container, settings):
    known = {option.envvar for option in command_of(container)[0].params}
    if container.args[0] == "api":
        known.add("TINSMITH_ADMIN_KEY")
    # One environment serves all commands, and the migration has no use for Redis.
    if container.args[0] == "db":
        known.add("TINSMITH_REDIS_URL")
    assert {name for name in container.env if name.startswith("TINSMITH_")} <= known
    assert container.image == ("worker" if container.args[0] == "worker" else "api")


@for_each(ALL)
def test_open_ports_are_listened_on(container, settings):
    assert set(container.ports) <= {settings.get(f"{name}_port") for name in ("http", "grpc", "health")}
    assert not container.ports or settings["host"] == "0.0.0.0"


@for_each([container for container in DEPLOYED if container.args[0] in ("api", "worker")])
def test_probes_reach_a_route(container, settings, serves):
    assert container.probes
    for url in map(urlsplit, container.probes):
        assert url.scheme == ("https" if settings.get("tls_cert") else "http")
        assert url.port == (settings.get("http_port") or settings["health_port"])
        assert serves[container.args[0]](url.path)


@for_each([container for container in DEPLOYED if container.args[0] == "api"])
def test_the_api_stays_in_service_without_a_worker(container):
    assert {urlsplit(url).path for url in container.probes} == {"/healthz"}


@for_each([container for container in DEPLOYED if container.args[0] == "worker"])
def test_a_worker_has_a_model_its_folders_and_time_to_drain(container, settings):
    assert len(settings["model"]) == 1
    assert {"/tmp", "/cache"} <= set(container.mounts)
    assert container.grace_seconds > settings["drain_seconds"]


QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
PUBLISHED = {"Qwen/Qwen3-8B": QWEN3_8B | {"model_type": "qwen3", "dtype": "bfloat16", "tie_word_embeddings": False}}


def in_bytes(quantity):
    return int(quantity.removesuffix("Gi")) << 30


@for_each([each for each in DEPLOYED if each.gpu_mib and "--device=cpu" not in each.args])
def test_a_workers_resources_fit_its_model_and_its_runs(container, settings, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[settings["model"][0]]))
    flags = [
        f"--gpu={container.gpu_mib / 1024}GiB",
        f"--role={settings['role']}",
        f"--runs={settings['resident_runs']}",
    ]
    plan = tinsmith_command(None, "plan", f"--model={tmp_path}", "--ranks=1", *flags, "--json")
    [found], requests, limits = plan["estimates"], container.resources["requests"], container.resources["limits"]
    assert found["least"] <= plan["memory_bytes"] and limits["nvidia.com/gpu"] == 1
    assert found["context_length"] == QWEN3_8B["max_position_embeddings"]
    memory = in_bytes(limits["memory"])
    assert found["host"] + OFFLOAD_SHARE * memory <= memory == in_bytes(requests["memory"])
    # The model is downloaded to an emptyDir, and whatever is on its way to S3 goes through a file there too.
    assert found["weights"] + found["host"] <= in_bytes(requests["ephemeral-storage"])
    if settings["role"] == "sample":
        [metric] = kubernetes_objects("pool")["HorizontalPodAutoscaler", "tinsmith-sampler"]["spec"]["metrics"]
        target = 1000 * int(metric["external"]["target"]["averageValue"].removesuffix("k"))
        assert 0.75 < target / found["kv_tokens_beside_adapters"] <= 1


@for_each([each for each in DEPLOYED if each.args[0] == "runner"])
def test_a_runner_has_a_folder_and_memory_for_its_jobs(container, settings):
    assert "/tmp" in container.mounts
    if container.name.startswith("kubernetes"):
        assert in_bytes(container.resources["limits"]["memory"]) > settings["job_slots"] * settings["job_mib"] << 20


def test_the_build_context_holds_what_the_wheel_needs():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = {package.split("/")[0] for package in config["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]}
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    assert set(admitted) == {*folders, config["project"]["readme"], "pyproject.toml", "constraints.txt"}
    for image, extras in [("api", "api"), ("worker", "worker,cuda")]:
        assert re.findall(r"/src\[(.*)]", dockerfile(image)) == [extras]
        assert image in config["project"]["optional-dependencies"]


@pytest.mark.parametrize("overrides", [(), ("compose.gpu.yaml", "compose.tls.yaml")], ids=["alone", "overridden"])
def test_compose_publishes_on_loopback_only(overrides):
    ports = [port for service in compose_services(*overrides).values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_the_service_leads_to_the_api_and_sets_no_variables():
    objects = kubernetes_objects("base")
    service, api = objects["Service", "tinsmith-api"]["spec"], objects["Deployment", "tinsmith-api"]["spec"]["template"]
    assert [pod for pod in pods(objects) if service["selector"].items() <= pod["metadata"]["labels"].items()] == [api]
    assert objects["PodDisruptionBudget", "tinsmith-api"]["spec"]["selector"]["matchLabels"] == service["selector"]
    names = {port["name"] for port in api["spec"]["containers"][0]["ports"]}
    assert {port["targetPort"] for port in service["ports"]} == names
    assert all(pod["spec"]["enableServiceLinks"] is False for pod in pods(objects))


@for_each([each for each in DEPLOYED if each.args[0] == "api" and each.name.startswith("kubernetes")])
def test_keys_cross_a_kubernetes_network_only_encrypted(container, settings):
    assert settings["tls_cert"] and settings["tls_key"]


def test_no_pod_but_the_api_takes_connections():
    objects = kubernetes_objects("pool")
    policies = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    for labels in (pod["metadata"]["labels"] for pod in pods(objects)):
        own = [each for each in policies if each["podSelector"]["matchLabels"].items() <= labels.items()]
        ports = {port["port"] for each in own for rule in each.get("ingress", []) for port in rule["ports"]}
        assert own and ports == ({"http", "grpc"} if labels["app.kubernetes.io/name"] == "tinsmith-api" else set())


def test_composes_object_store_is_reached_only_through_the_relay_that_syncs_its_volume():
    services = compose_services()
    host, port, socket, folder = services["s3"]["command"]
    assert services["s3"]["entrypoint"] == ["python", "-m", relay.__name__]
    assert services["api"]["environment"]["TINSMITH_S3_ENDPOINT_URL"] == f"http://s3:{port}" and host == "0.0.0.0"
    assert {f"-dir={folder}", f"-s3.localSocket={socket}"} <= set(services["seaweedfs"]["command"])
    assert services["seaweedfs"]["network_mode"] == "none"
    assert services["seaweedfs"]["volumes"] == [f"s3:{folder}"] and services["s3"]["volumes"] == [f"s3:{folder}:ro"]


def test_the_pools_samplers_are_the_bases_workers_and_scale_by_their_model():
    objects = kubernetes_objects("pool")
    trainer, sampler = (objects["Deployment", f"tinsmith-{name}"]["spec"] for name in ("worker", "sampler"))
    roles = [each["template"]["spec"]["containers"][0].pop("env")[0]["value"] for each in (trainer, sampler)]
    assert roles == ["train", "sample"]
    assert sampler["template"]["spec"] == trainer["template"]["spec"]
    [rule] = yaml.safe_load((ROOT / "deploy/prometheus/autoscaling.yaml").read_text())["groups"][0]["rules"]
    [metric] = objects["HorizontalPodAutoscaler", "tinsmith-sampler"]["spec"]["metrics"]
    assert metric["external"]["metric"]["name"] == rule["record"]
    assert ("Namespace", rule["labels"]["namespace"]) in objects
    model = re.search(r'model="(.*?)"', rule["expr"])[1]
    assert f"--model={model}" in sampler["template"]["spec"]["containers"][0]["args"]
