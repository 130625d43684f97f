import pytest

from tests.support.ranks import LAYOUTS
from tests.support.services import Service


@pytest.fixture(
    scope="module",
    params=["embedded", "cluster", *(pytest.param(name, marks=pytest.mark.slow) for name in (*LAYOUTS, "hybrid"))],
)
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def replicas(llama, tmp_path_factory):
    with Service(llama, tmp_path_factory.mktemp("replicas"), "--pass-tokens=256", *LAYOUTS["replicas"]) as service:
        yield service


@pytest.fixture(scope="session")
def fsdp(llama, tmp_path_factory):
    with Service(llama, tmp_path_factory.mktemp("fsdp"), "--pass-tokens=256", *LAYOUTS["fsdp"]) as service:
        yield service


@pytest.fixture(scope="module")
def model(mode, request):
    return request.getfixturevalue("hybrid_model" if mode == "hybrid" else "llama")


@pytest.fixture(scope="module")
def gap(mode):
    """The most by which a sampler's logprob may differ from the trainer's."""
    return 1e-5 if mode == "sharded" else 0


@pytest.fixture(scope="module")
def service(each_service):
    """Every promise holds in both modes, on two ranks in each layout, and on a hybrid mixture of experts."""
    return each_service
