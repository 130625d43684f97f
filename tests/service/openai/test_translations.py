"""What the Responses API and Anthropic's API refuse, and in which shape."""

import re

import httpx
import pydantic
import pytest

from tests.support.chats import assistant, user
from tinsmith_service.api.anthropic.body import CountBody
from tinsmith_service.api.openai.bodies import ChatBody
from tinsmith_service.api.openai.responses.body import ResponseBody

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT = {"type": "tool_result", "tool_use_id": "c"}
TOOL = {"name": "f", "input_schema": {}}
UNIQUE = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}


@pytest.fixture(scope="module")
def post(service, model):
    with httpx.Client(base_url=f"{service.http_url}/v1", headers={"x-api-key": service.key}, timeout=60) as client:
        yield lambda route, body, **options: client.post(route, json={"model": model} | body, **options)


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not stored, so send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "input[0]", "not stored"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "only functions that the client runs"),
        ({"input": [user([{"type": "input_image"}])]}, "input[0].content[0].type", "text only"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]", "offered by /v1/chat/completions"),
        ({"truncation": "auto"}, "truncation", "does not offer"),
        ({"input": [user("Hi")] * 1001}, None, "at most 1000"),
    ],
)
def test_a_response_is_refused(post, options, param, cause):
    answer = post("/responses", {"input": "Hi", "stream": True} | options)
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (400, param) and cause in error["message"]


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"max_tokens": None}, "invalid_request_error", "max_tokens"),
        ({"messages": [user([IMAGE])]}, "invalid_request_error", "'image'"),
        ({"messages": [user("Hi"), assistant([RESULT])]}, "invalid_request_error", "cannot have a tool_result"),
        ({"messages": [user("x" * 300)]}, "invalid_request_error", "^prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", "the client defines"),
        ({"tool_choice": {"type": "tool"}}, "invalid_request_error", "tool_choice.name"),
        ({"thinking": {"type": "enabled"}}, "invalid_request_error", "budget_tokens"),
        ({"output_config": {"format": UNIQUE}}, "invalid_request_error", "uniqueItems"),
        ({"model": "claude"}, "not_found_error", "claude"),
    ],
)
def test_a_message_is_refused(post, options, kind, cause):
    answer = post("/messages", {"messages": [user("Hi")], "max_tokens": 5, "stream": True} | options)
    assert answer.status_code == (404 if kind == "not_found_error" else 400) and answer.json()["type"] == "error"
    assert answer.json()["error"]["type"] == kind and re.search(cause, answer.json()["error"]["message"])


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        (ResponseBody, {"input": "Hi", "include": [1] * 5000}),
        (CountBody, {"messages": [user("Hi")], "tools": [TOOL | {"input_examples": [1] * 5000}]}),
        (ChatBody, {"messages": [user("Hi")], "logit_bias": {f"t{n}": 1 for n in range(5000)}}),
    ],
)
def test_a_long_list_of_mistakes_is_one_error(shape, body):
    """Bodies are validated on the event loop, where millions of errors would take a minute."""
    with pytest.raises(pydantic.ValidationError) as raised:
        shape.model_validate(body | {"model": "any"})
    assert raised.value.error_count() == 1


def test_a_budget_for_thinking_is_accepted_by_a_model_that_does_not_think(post):
    body = {"messages": [user("Hi")], "max_tokens": 5, "thinking": {"type": "enabled", "budget_tokens": 2}}
    assert [block["type"] for block in post("/messages", body).json()["content"]] == ["text"]


def test_a_wrong_key_in_anthropics_shape(post):
    answer = post("/messages", {}, headers={"x-api-key": "tml-wrong"})
    assert (answer.status_code, answer.json()["error"]["type"]) == (401, "authentication_error")
