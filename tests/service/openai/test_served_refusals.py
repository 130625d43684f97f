"""What the completion routes refuse, whom they serve, and what they list."""

import asyncio
import re
import threading
from functools import partial
from types import SimpleNamespace

import httpx
import openai
import pytest
from openai.types import Model
from sqlalchemy import select, update

from tests.support.models import CHAT_TEMPLATE, CONTEXT
from tinsmith.v1.checkpoints_pb2 import UpdateCheckpointRequest
from tinsmith_service.api.gate import Gate
from tinsmith_service.api.http import create_app
from tinsmith_service.api.openai import bodies
from tinsmith_service.api.openai.responses.body import ResponseBody
from tinsmith_service.core import Core, Wakeups
from tinsmith_service.embedded.service import LocalCalls
from tinsmith_store.process.settings import Retention
from tinsmith_store.tables import Sampler

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "f"}}
UNIQUE = {"name": "set", "schema": {"type": "array", "uniqueItems": True}, "strict": True}
BROKEN_CALL = {"function": {"name": "f", "arguments": "{"}}


def text(api, model, **options):
    return api.completions.create(model=model, prompt="Hello", max_tokens=2, extra_body=options)


def chat(api, model, **options):
    return api.chat.completions.create(model=model, messages=HELLO, max_tokens=2, extra_body=options)


BAD = [
    (text, {"min_tokens": 5}, "'min_tokens' is 5: this service does not offer that"),
    (text, {"frequency_penalty": 2.5}, "'frequency_penalty' is 2.5"),
    (text, {"logit_bias": {"tin": 2}}, "logit_bias"),
    (text, {"logit_bias": {"259": 2}}, "a token id in logit_bias is 259"),
    (text, {"logit_bias": dict.fromkeys(range(4097), 1)}, "it has 4097 tokens"),
    (text, {"suffix": "end"}, "suffix"),
    (text, {"best_of": 3}, "best_of is 3"),
    (text, {"max_token": 3}, "unknown field 'max_token'"),
    (text, {"n": 0}, "'n' is 0"),
    (text, {"n": True}, "'n' is True"),
    (text, {"seed": 2**63}, "seed"),
    (text, {"temperature": -1}, "temperature is -1"),
    (text, {"temperature": 10**400}, "temperature"),
    (text, {"top_k": -2}, "top_k is -2"),
    (text, {"logprobs": True}, "logprobs"),
    (text, {"stop": [""]}, r"length of stop\[0\]"),
    (text, {"stop": 5}, "'stop' is 5"),
    (text, {"stop_token_ids": [259]}, "259, outside the vocabulary"),
    (text, {"max_tokens": CONTEXT}, "exceed the context length of 256"),
    (text, {"prompt": ""}, "prompt is empty"),
    (text, {"prompt": []}, "prompt is empty"),
    (text, {"prompt": None}, "must be a string, a list of token ids"),
    (text, {"prompt": ["a", [1]]}, "must be a string, a list of token ids"),
    (text, {"prompt": [1, 2.5]}, "must be a string, a list of token ids"),
    (text, {"prompt": [[1], [2, 259]]}, r"prompt\[1\]\[1\] is 259"),
    (text, {"prompt": [2**70]}, "outside the vocabulary"),
    (text, {"prompt": "x" * 300}, "prompt has 300 tokens"),
    (text, {"prompt": ["a", "b"], "n": 6000}, "n times the number of prompts is 12000"),
    (text, {"n": 500, "max_tokens": 200, "logprobs": 100}, "the reply could hold 10100000 logprobs"),
    (text, {"model": "a\0b"}, "NUL"),
    (text, {"model": "tinsmith://nonsense"}, "not a checkpoint path"),
    (chat, {"tool_choice": "required"}, "there are no tools"),
    (chat, {"tool_choice": "any"}, "'tool_choice' is 'any'"),
    (chat, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "names 'g'"),
    (chat, {"tools": [{"type": "function", "function": {}}]}, r"tools\[0\] has no name"),
    (chat, {"tools": [{"type": "web_search"}]}, r"tools\[0\].type"),
    (chat, {"chat_template_kwargs": {"messages": []}}, "'messages' cannot be an option"),
    (
        chat,
        {"messages": [*HELLO, {"role": "assistant", "tool_calls": [BROKEN_CALL]}]},
        "arguments is '{', which is not",
    ),
    (chat, {"response_format": {"type": "json_schema"}}, "'response_format.json_schema' is missing"),
    (chat, {"response_format": {"type": "json_schema", "json_schema": UNIQUE}}, "uniqueItems"),
    (chat, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
    (chat, {"max_completion_tokens": 3}, "differ"),
    (chat, {"messages": []}, "messages"),
    (chat, {"messages": [{"role": "critic", "content": "4"}]}, r"messages\[0\].role"),
    (chat, {"messages": [{"role": "user", "content": [IMAGE]}]}, "'image_url': this service takes text only"),
    (chat, {"messages": [{"role": "user"}]}, r"messages\[0\].content is None"),
    (chat, {"stream_options": {"include_usag": True}}, "include_usag"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_are_refused_by_name_before_any_stream(api, model, stream):
    for route, options, cause in BAD:
        with pytest.raises(openai.BadRequestError) as raised:
            route(api, **{"model": model, "stream": stream} | options)
        assert raised.value.type == "invalid_request_error" and re.search(cause, raised.value.body["message"])


def test_errors_have_openais_codes(connect, api, model):
    for ask, status, code, param in [
        (lambda: chat(api, model, max_tokens=CONTEXT), 400, "context_length_exceeded", None),
        (lambda: text(api, model, prompt="x" * 300), 400, "context_length_exceeded", None),
        (lambda: api.responses.create(model=model, input="x" * 10_000), 400, "context_length_exceeded", None),
        (lambda: chat(api, model, messages=[{"content": "Hi"}]), 400, "missing_required_parameter", "messages[0].role"),
        (lambda: chat(api, model, tin=1), 400, "unknown_parameter", "tin"),
        (lambda: chat(api, model, n=0), 400, "invalid_value", "n"),
        (lambda: api.post("/chat/completions", cast_to=object, content=b"{"), 400, "bad_request", None),
        (lambda: chat(api, "gpt-4o"), 404, "model_not_found", "model"),
        (lambda: chat(connect("tml-wrong"), model), 401, "invalid_api_key", None),
    ]:
        with pytest.raises(openai.APIStatusError) as raised:
            ask()
        error = raised.value
        assert (error.status_code, error.code, error.param, error.type) == (
            status,
            code,
            param,
            "invalid_request_error",
        )


def test_neutral_and_harmless_options_change_nothing(api, model):
    shared = {"user": "ada", "frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "stop": None, "n": None}
    plain = text(api, model, seed=1).choices
    assert text(api, model, seed=1, best_of=1, suffix=None, repetition_penalty=1.0, **shared).choices == plain
    extras = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "store": True, "metadata": {}}
    extras |= {"reasoning_effort": "low", "verbosity": "low", "prompt_cache_retention": "24h", "service_tier": "flex"}
    assert chat(api, model, seed=1, **extras, **shared).choices == chat(api, model, seed=1).choices


def test_an_effort_is_accepted_by_a_model_that_always_reasons(api, model):
    always = {"seed": 1, "chat_template": CHAT_TEMPLATE + "{# </think> #}"}
    assert chat(api, model, reasoning_effort="low", **always).choices == chat(api, model, **always).choices


def test_a_stop_string_goes_with_a_format(api, model):
    form = {"type": "json_schema", "json_schema": {"name": "metal", "schema": {"const": "tin ore"}}}
    for stop, content in ("Observation:", '"tin ore"'), (" ore", '"tin'):
        [choice] = chat(api, model, response_format=form, stop=stop, max_tokens=30).choices
        assert (choice.message.content.strip(), choice.finish_reason) == (content, "stop")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (bodies.CompletionBody, openai.types.completion_create_params.CompletionCreateParamsStreaming),
        (ResponseBody, openai.types.responses.response_create_params.ResponseCreateParamsStreaming),
        (bodies.ChatBody, openai.types.chat.completion_create_params.CompletionCreateParamsStreaming),
    ],
)
def test_every_option_of_the_official_client_is_known(ours, theirs):
    assert set(theirs.__annotations__) <= set(ours.model_fields)


def test_keys(service, connect, model, tenant_name):
    with pytest.raises(openai.AuthenticationError):
        connect("tml-wrong").models.list()
    reader = connect(service.new_key(tenant_name, role="read_only"))
    assert reader.models.retrieve(model).id == model
    with pytest.raises(openai.PermissionDeniedError):
        chat(reader, model)


def test_models_are_the_base_models_and_the_tenants_sampler_checkpoints(service, connect, model, tenant_name):
    key = service.new_key(tenant_name)
    with service.client(key) as client:
        trainer = client.create_lora_training_client(model, rank=4)
        old, new = (trainer.save_weights_for_sampler(name).result().path for name in ("old", "new"))
        state = trainer.save_state("state").result().path
    api, stranger = connect(key), connect(service.new_key(f"{tenant_name}-2"))
    listed = list(api.models.list())
    assert [(each.id, each.parent) for each in listed] == [(model, None), (new, model), (old, model)]
    for each in listed:
        Model.model_validate(each.to_dict())
        assert api.models.retrieve(each.id) == each and each.max_model_len == CONTEXT
    assert api.models.retrieve(old.replace("tinsmith://", "tinker://")).id == old
    assert text(api, state, seed=0).choices == text(api, new, seed=0).choices

    for missing in (old, f"{old}-not", "gpt-4o", "org/name:tag"):
        for use in (stranger.models.retrieve, lambda name: chat(stranger, name)):
            with pytest.raises(openai.NotFoundError, match=missing):
                use(missing)
    with service.raw(key) as call:
        call("UpdateCheckpoint", UpdateCheckpointRequest(path=old, public=True))
    assert text(stranger, old, seed=0).choices == text(api, old, seed=0).choices
    assert [each.id for each in stranger.models.list()] == [model]


def test_a_quota_says_whether_to_retry(service, connect, model, tenant_name):
    api = connect(service.new_key(tenant_name, queued_tokens=20))
    for options, cause in ({"max_tokens": 30}, "alone counts 35"), ({"prompt": ["Hello"] * 3}, "together count 21"):
        with pytest.raises(openai.RateLimitError, match=cause) as raised:
            text(api, model, **options)
        assert raised.value.response.headers["x-should-retry"] == "false"
        assert raised.value.code == raised.value.type == "insufficient_quota"
    assert len(text(api.with_options(max_retries=5), model, prompt=["Hello"] * 2).choices) == 2
    with service.client() as client:
        [usage] = client.create_admin_client().get_usage(tenant_name).result()
    assert usage.prefill_tokens == 10


@pytest.mark.parametrize("route", ["completions", "samples"])
def test_a_long_prompt_waits_for_its_tenants_turn_to_tokenize(service, model, route):
    """Or two such requests would hold both threads on which every tenant's requests are checked."""
    workers = SimpleNamespace(models=[model], obstacle=lambda *_, **__: None)
    core, free = Core(service.store, workers, Wakeups(), LocalCalls(), Retention()), threading.Event()

    async def main():
        caller, transport = await core.access.authenticate(service.key), httpx.ASGITransport(create_app(Gate(core)))
        async with httpx.AsyncClient(transport=transport, headers={"X-API-Key": service.key}) as http:
            ask = partial(http.post, f"http://127.0.0.1/v1/{route}", json={"model": model, "prompt": "x" * 5000})
            assert "has 5000 tokens" in (await ask()).text
            earlier = asyncio.create_task(core.texts.in_turn(caller, 1 << 20, free.wait))
            done, _ = await asyncio.wait([later := asyncio.create_task(ask())], timeout=0.2)
            free.set()
            await asyncio.gather(earlier, later)
            assert not done

    asyncio.run(main())


def test_a_checkpoint_in_use_is_opened_without_a_write(service, checkpoint, sampler):
    row, db = Sampler.id == sampler.weight_version, service.store.db

    def last_used_after_opening():
        with service.client() as client:
            client.create_sampling_client(checkpoint)
        with db.read() as session:
            return session.scalar(select(Sampler.last_used_at).where(row))

    with db.write() as session:
        session.execute(update(Sampler).where(row).values(last_used_at=1))
    assert 1 < last_used_after_opening() == last_used_after_opening()
