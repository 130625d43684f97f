import pytest


@pytest.fixture(scope="module")
def service(each_service):
    """Every promise holds in both modes."""
    return each_service
