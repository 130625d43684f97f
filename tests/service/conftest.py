import uuid

import pytest


@pytest.fixture
def tenant_name():
    """Of a tenant that is one test's own."""
    return f"t-{uuid.uuid4().hex[:12]}"
