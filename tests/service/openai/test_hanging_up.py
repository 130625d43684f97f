"""Streams are live, and a client that leaves frees its work, in both modes."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

import openai
import pytest
from sqlalchemy import func, select

from tests.support.deployment import wait_for
from tinsmith.protocol.wire import CheckpointPath
from tinsmith_store.tables import Checkpoint, Reservation, Tenant


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


def reserved(service, tenant):
    with service.store.db.read() as session:
        query = select(func.sum(Reservation.tokens)).join(Tenant, Tenant.id == Reservation.tenant_id)
        return session.scalar(query.where(Tenant.name == tenant)) or 0


def sampled(service, tenant):
    with service.client() as client:
        return sum(usage.sampled_tokens for usage in client.create_admin_client().get_usage(tenant).result())


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_before_the_first_token(service, connect, model, tenant_name, stream):
    key = service.new_key(tenant_name, queued_tokens=30)
    body = {"model": model, "prompt": ["Hello", "World"], "max_tokens": 10, "extra_body": {"ignore_eos": True}}
    api = connect(key, replica=-1)
    with service.worker_frozen():
        with closing(http.client.HTTPConnection(urlsplit(service.http_url).netloc)) as connection:
            sent = {"model": model, "prompt": body["prompt"], "max_tokens": 10, "stream": stream}
            connection.request("POST", "/v1/completions", json.dumps(sent), {"Authorization": f"Bearer {key}"})
            wait_for(lambda: reserved(service, tenant_name) == 30)
            with pytest.raises(openai.RateLimitError) as raised:
                api.completions.create(**body, stream=True)
            assert raised.value.response.headers["retry-after"] == "1" and raised.value.code == "rate_limit_exceeded"
            assert "x-should-retry" not in raised.value.response.headers
            if stream:
                with connection.getresponse() as response:
                    assert response.readline().startswith(b": waiting for the worker")
        wait_for(lambda: not reserved(service, tenant_name))
    assert api.completions.create(**body).usage.completion_tokens == sampled(service, tenant_name) == 20


def test_tokens_come_as_they_are_drawn_and_count_if_the_client_leaves(service, connect, model, tenant_name):
    api = connect(service.new_key(tenant_name, queued_tokens=10**7))
    options = {"n": 4000, "max_tokens": 250, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    with api.completions.create(model=model, prompt="Hi", stream=True, **options) as stream:
        received = sum(len(next(stream).choices[0].logprobs.tokens) for _ in range(5))
    wait_for(lambda: not reserved(service, tenant_name))
    assert 5 <= received <= sampled(service, tenant_name) < 4000 * 250


def test_a_failure_after_the_stream_began_is_an_event(service, api, new_run):
    path = new_run().save_state("spoiled").result().path
    with service.store.db.read() as session:
        blob = session.scalar(select(Checkpoint.blob).where(Checkpoint.run_id == CheckpointPath.parse(path).run_id))
    service.overwrite_blob(blob, b"nonsense")
    with pytest.raises(openai.APIStatusError) as whole:
        api.completions.create(model=path, prompt="Hi")
    assert whole.value.response.headers["x-should-retry"] == "false"
    stream = api.completions.create(model=path, prompt="Hi", stream=True)
    with pytest.raises(openai.APIError) as streamed:
        next(stream)
    assert streamed.value.body == whole.value.body
    with pytest.raises(openai.APIError) as responded:
        list(api.responses.create(model=path, input="Hi", stream=True))
    assert responded.value.body == whole.value.body
    message = {"model": path, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "stream": True}
    *_, name, data = api.post("/messages", cast_to=str, body=message).strip().splitlines()
    assert name == "event: error"
    assert json.loads(data.removeprefix("data: "))["error"]["message"] == whole.value.body["message"]
