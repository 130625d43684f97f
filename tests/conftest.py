import os

import pytest
import torch
from hypothesis import settings

from tests.support.models import save_tiny_model
from tests.support.services import Service

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

LONGEST_FIRST = ["test_demo.py", "test_suite.py", "test_02_durable.py", "test_serve.py"]


def pytest_configure(config):
    """Side by side, test processes and their services get a thread each: spinning OpenMP pools starve each other."""
    if hasattr(config, "workerinput"):
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """So that both processes finish together."""
    rank = {name: index for index, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: rank.get(item.path.name, len(rank)))


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the developer's own service or key."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TINSMITH_URL", "TINSMITH_API_KEY", "TINSMITH_ADMIN_KEY"):
            patch.delenv(name, raising=False)
        patch.setenv("TINSMITH_HOME", str(tmp_path_factory.mktemp("default-home")))
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def service(model, tmp_path_factory):
    """Shared by all tests that do not stop it."""
    with Service(model, tmp_path_factory.mktemp("home"), "--pass-tokens=256") as service:
        yield service


@pytest.fixture
def client(service):
    with service.client() as client:
        yield client


@pytest.fixture
def new_run(client, model):
    """Runs with the same seed start with the same weights."""
    return lambda **options: client.create_lora_training_client(model, **{"rank": 4, "seed": 0} | options)
