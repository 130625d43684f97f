import pytest


@pytest.fixture(scope="module", params=["embedded", "cluster", pytest.param("sharded", marks=pytest.mark.slow)])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def service(each_service):
    """Every promise holds in both modes, and on a worker of two ranks."""
    return each_service
