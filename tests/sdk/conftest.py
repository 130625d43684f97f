import uuid

import pytest

import tinsmith


class Tenant:
    """A tenant of one test's own, so that its quotas and lists are nobody else's."""

    def __init__(self, service, operator):
        self._service, self._operator, self.name = service, operator, f"t-{uuid.uuid4().hex[:12]}"
        self.key = operator.create_api_key(self.name, role="admin").result()
        self.client = self.connect()
        self.rest, self.admin = self.client.create_rest_client(), self.client.create_admin_client()
        self.environment = {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": self.key.key}

    def connect(self, key=None, **options):
        return tinsmith.ServiceClient(base_url=self._service.url, api_key=key or self.key.key, **options)

    def new_run(self, client=None):
        return (client or self.client).create_lora_training_client(self._service.model, rank=4, seed=0)

    def limit(self, **quotas):
        return self._operator.set_quotas(self.name, **quotas).result()


@pytest.fixture
def base(client, model):
    return client.create_sampling_client(base_model=model)


@pytest.fixture
def operator(client):
    return client.create_admin_client()


@pytest.fixture
def tenant(service, operator):
    tenant = Tenant(service, operator)
    with tenant.client:
        yield tenant


@pytest.fixture
def sent(monkeypatch):
    """`sent(client, METHOD)` gives a list of the requests that the client sends from then on.

    `before(request)` runs before each leaves.
    """

    def watch(client, name, before=lambda request: None):
        stub, requests = client._connection.stub, []
        method = getattr(stub, name)

        def note(request):
            requests.append(request)
            before(request)
            return request

        def call(request, **options):
            return method(map(note, request) if name == "SampleStream" else note(request), **options)

        monkeypatch.setattr(stub, name, call)
        return requests

    return watch
