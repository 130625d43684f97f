"""The services and models that all tests share."""

import os
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.clusters import Cluster
from tests.support.deployment import Deployment, warm_starts
from tests.support.families import FAMILIES
from tests.support.models import save_tiny_model
from tests.support.needs import lacking
from tests.support.services import Service
from tinsmith_service.local.backing import Backing, missing_programs

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

OFFLINE_TRACKERS = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
os.environ.update(OFFLINE_TRACKERS)  # Already now, since TRL imports the trackers while tests are collected.


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the developer's own service, settings or keys."""
    with pytest.MonkeyPatch.context() as patch:
        theirs = ("TINSMITH_", "AWS_", "TINKER_", "OPENAI_", "WANDB_", "MLFLOW_")
        for name in [name for name in os.environ if name.startswith(theirs)]:
            if name != "TINSMITH_REQUIRE_ALL":
                patch.delenv(name)
        for name, value in OFFLINE_TRACKERS.items():
            patch.setenv(name, value)
        patch.setenv("TINKER_TELEMETRY", "0")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("TINSMITH_HOME", str(tmp_path_factory.mktemp("default-home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def warm_workers(private_environment):
    """The server starts when the first service does."""
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            patch.setattr(Deployment, "warm_start", staticmethod(cache(lambda: stack.enter_context(warm_starts()))))
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def model(llama):
    return llama


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory):
    """Linear attention, experts and a vision tower."""
    return FAMILIES["qwen3_5_moe"].save(tmp_path_factory.mktemp("qwen3_5_moe"))


@pytest.fixture(scope="session")
def cluster_programs():
    if missing := missing_programs():
        lacking(f"cluster tests need {', '.join(missing)} on PATH; .ci/install-services installs them for make")


def _new_backing():
    # Under root, PostgreSQL runs as another user, who cannot reach pytest's own folders.
    with tempfile.TemporaryDirectory() as folder, Backing(Path(folder)) as backing:
        yield backing


@pytest.fixture(scope="session")
def backing(cluster_programs):
    yield from _new_backing()


@pytest.fixture(scope="module")
def own_backing(cluster_programs):
    """For tests that kill a server, since the shared cluster may be running on the shared ones."""
    yield from _new_backing()


@pytest.fixture(scope="session")
def embedded(llama, tmp_path_factory):
    """Shared by all tests that do not stop it."""
    with Service(llama, tmp_path_factory.mktemp("home"), "--pass-tokens=256") as service:
        yield service


@pytest.fixture(scope="session")
def sharded(llama, tmp_path_factory):
    with Service(llama, tmp_path_factory.mktemp("sharded"), "--pass-tokens=256", "--ranks=2") as service:
        yield service


@pytest.fixture(scope="session")
def hybrid(hybrid_model, tmp_path_factory):
    with Service(hybrid_model, tmp_path_factory.mktemp("hybrid"), "--pass-tokens=256") as service:
        yield service


@pytest.fixture(scope="session")
def cluster(backing, llama, tmp_path_factory):
    """The same in cluster mode. The lease is long, since tests freeze its worker without meaning to lose it."""
    home = tmp_path_factory.mktemp("cluster")
    with Cluster(backing, llama, home, "--pass-tokens=256", apis=2, lease_seconds=60) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["embedded", pytest.param("cluster", marks=pytest.mark.slow)])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def each_service(mode, request):
    return request.getfixturevalue(mode)


@pytest.fixture(scope="module")
def service(embedded):
    return embedded


@pytest.fixture
def client(service):
    with service.client() as client:
        yield client


@pytest.fixture
def new_run(client, model):
    """Runs with the same seed start with the same weights."""
    return lambda **options: client.create_lora_training_client(model, **{"rank": 4, "seed": 0} | options)
