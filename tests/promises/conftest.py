import pytest


@pytest.fixture(
    scope="module",
    params=["embedded", "cluster", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sharded", "hybrid"))],
)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def model(mode, request):
    return request.getfixturevalue("hybrid_model" if mode == "hybrid" else "llama")


@pytest.fixture(scope="module")
def gap(mode):
    """The most by which a sampler's logprob may differ from the trainer's."""
    return 1e-5 if mode == "sharded" else 0


@pytest.fixture(scope="module")
def service(each_service):
    """Every promise holds in both modes, on a worker of two ranks, and on a hybrid mixture of experts."""
    return each_service
