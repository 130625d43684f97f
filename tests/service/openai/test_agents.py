"""Programs on the official clients and on agent frameworks, against a checkpoint that reasons and calls a tool."""

import asyncio
import json
from typing import Literal

import httpx
import jsonschema
import openai
import pydantic
import pytest

import tinsmith
from tests.support.chats import CALL, TOOLS, assistant, tool, user
from tests.support.services import Service
from tests.support.templates import save_model_for, source_of

pytestmark = pytest.mark.slow

QUESTION = "Somebody needs to know how many rivets are left in the storeroom today."
THOUGHT, ANSWER = "I must look.", "There are 41."
CHAT = [user(QUESTION), assistant("", reasoning_content=THOUGHT, tool_calls=[CALL]), tool("41")]
CHAT += [assistant(ANSWER, reasoning_content="Now I know.")]
SCHEMA = {"type": "object", "properties": {"part": {"type": "string"}}, "required": ["part"]}
SCHEMA["additionalProperties"] = False
STOCK = {"name": "stock", "description": "Counts what is left.", "strict": True}
GREEDY = {"temperature": 0}
CONTEXT = 2560

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Order(pydantic.BaseModel):
    """The checkpoint was never taught to write this."""

    metal: Literal["tin", "iron"]
    rush: bool


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The model sees only the last few words, so each framework's own wording of the tools makes no difference."""
    folder = tmp_path_factory.mktemp("agents")
    size = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "max_position_embeddings": CONTEXT}
    with Service(
        save_model_for("qwen3", "mistral", folder / "model", sliding_window=32, **size), folder / "home"
    ) as own:
        yield own


@pytest.fixture(scope="module")
def checkpoint(service):
    with service.client() as client:
        trainer = client.create_lora_training_client(service.model, rank=16, seed=0)
        data = tinsmith.datums_from_messages(trainer.get_tokenizer(), CHAT)
        for _ in range(100):
            trainer.forward_backward(data, "cross_entropy")
            trainer.optim_step(tinsmith.AdamParams(4e-3))
        return trainer.save_weights_for_sampler("agent").result().path


@pytest.fixture(autouse=True)
def environment(service, monkeypatch):
    """All that is changed for a program. The frameworks are imported after this, with their tracing off."""
    addresses = {"OPENAI_BASE_URL": f"{service.http_url}/v1", "ANTHROPIC_BASE_URL": service.http_url}
    keys = {"OPENAI_API_KEY": service.key, "ANTHROPIC_API_KEY": service.key}
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    for name, value in (addresses | keys | quiet).items():
        monkeypatch.setenv(name, value)


def stock(part: str) -> int:
    """Counts what is left."""
    return {"rivet": 41}[part]


def on_chat_completions(model, stream):
    with openai.OpenAI() as client:

        def ask(messages, **options):
            if not stream:
                return client.chat.completions.parse(model=model, messages=messages, **GREEDY, **options).choices[0]
            with client.chat.completions.stream(model=model, messages=messages, **GREEDY, **options) as events:
                return events.get_final_completion().choices[0]

        messages, tools = [user(QUESTION)], [{"type": "function", "function": STOCK | {"parameters": SCHEMA}}]
        while (choice := ask(messages, tools=tools)).finish_reason == "tool_calls":
            [call] = choice.message.tool_calls
            result = str(stock(**call.function.parsed_arguments))
            messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        return choice.message.content, ask([user(QUESTION)], response_format=Order).message.parsed


def on_responses(model, stream):
    with openai.OpenAI(_strict_response_validation=True) as client:

        def ask(items, **options):
            if not stream:
                return client.responses.parse(model=model, input=items, **GREEDY, **options)
            with client.responses.stream(model=model, input=items, **GREEDY, **options) as events:
                return events.get_final_response()

        items, tools = [user(QUESTION)], [{"type": "function", **STOCK, "parameters": SCHEMA}]
        while (call := (response := ask(items, tools=tools)).output[-1]).type == "function_call":
            result = str(stock(**json.loads(call.arguments)))
            items += [*response.output, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
        return response.output_text, ask(QUESTION, text_format=Order).output_parsed


def on_messages(model, stream):
    import anthropic

    with anthropic.Anthropic(_strict_response_validation=True) as client:

        def ask(messages, **options):
            options |= {"model": model, "messages": messages, "max_tokens": 4096, "extra_body": GREEDY}
            if not stream:
                return client.messages.parse(**options)
            with client.messages.stream(**options) as events:
                return events.get_final_message()

        messages, tools = [user(QUESTION)], [STOCK | {"input_schema": SCHEMA}]
        while (reply := ask(messages, tools=tools)).stop_reason == "tool_use":
            call = reply.content[-1]
            result = {"type": "tool_result", "tool_use_id": call.id, "content": str(stock(**call.input))}
            messages += [{"role": "assistant", "content": reply.content}, user([result])]
        return reply.content[-1].text, ask([user(QUESTION)], output_format=Order).parsed_output


def on_the_agents_sdk(model, stream, chat=False):
    import agents

    async def run(**options):
        settings = agents.ModelSettings(**GREEDY)
        agent = agents.Agent(
            "Storekeeper", instructions="Be brief.", model=f"openai/{model}", model_settings=settings, **options
        )
        # A client of its own, since the SDK's shared one would outlive this test's event loop.
        async with openai.AsyncOpenAI() as client:
            provider = agents.MultiProvider(openai_client=client, **{"openai_use_responses": False} if chat else {})
            config = agents.RunConfig(model_provider=provider)
            if not stream:
                return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
            return result.final_output

    return asyncio.run(run(tools=[agents.function_tool(stock)])), asyncio.run(run(output_type=Order))


def on_the_agents_sdk_with_chat(model, stream):
    return on_the_agents_sdk(model, stream, chat=True)


def on_langchain(model, stream, make=None, method="json_schema", **options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    chat = (make or ChatOpenAI)(model=model, streaming=stream, **options or GREEDY)
    state = create_agent(chat, [stock], system_prompt="Be brief.").invoke({"messages": [user(QUESTION)]})
    return state["messages"][-1].text, chat.with_structured_output(Order, method=method).invoke(QUESTION)


def on_langchain_with_responses(model, stream):
    return on_langchain(model, stream, use_responses_api=True, **GREEDY)


def on_langchain_with_anthropic(model, stream):
    from langchain_anthropic import ChatAnthropic

    return on_langchain(model, stream, ChatAnthropic, "function_calling", model_kwargs={"extra_body": GREEDY})


KEEP_REASONING = [on_chat_completions, on_responses, on_messages, on_the_agents_sdk]
KEEP_REASONING += [on_langchain_with_responses, on_langchain_with_anthropic]
DROP_REASONING = [on_the_agents_sdk_with_chat, on_langchain]


@both_ways
@pytest.mark.parametrize("program", KEEP_REASONING + DROP_REASONING)
def test_a_tool_round_trip_and_a_structured_reply(checkpoint, program, stream):
    answer, order = program(checkpoint, stream)
    assert answer == ANSWER and isinstance(order, Order)


@pytest.mark.parametrize("program", KEEP_REASONING)
def test_a_reply_that_is_sent_back_is_the_same_conversation(service, checkpoint, monkeypatch, program):
    with service.client() as client, client.create_sampling_client(checkpoint).open_episode() as episode:
        for name, value in episode.environment.items():
            monkeypatch.setenv(name, value)
        program("any", stream=True)
        first, second, _ = episode.finish().calls
    asked = [*first.prompt, *first.tokens]
    assert list(second.prompt[: len(asked)]) == asked


def test_an_agent_with_the_sdks_default_model_and_settings_runs_in_an_episode(service, checkpoint):
    import agents

    async def run(episode):
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            config = agents.RunConfig(model_provider=agents.MultiProvider(openai_client=client))
            return await agents.Runner.run(agents.Agent("Buyer", output_type=Order), QUESTION, run_config=config)

    with service.client() as client, client.create_sampling_client(checkpoint).open_episode(seed=0) as episode:
        assert isinstance(asyncio.run(run(episode)).final_output, Order)


@pytest.mark.parametrize("template", ["qwen3_coder", "llama3_1", "mistral_large_4"])
def test_a_random_model_makes_the_call_that_is_forced(service, template):
    """Mistral's markers are spelled out here, since the tokenizer lacks them."""
    schema = Order.model_json_schema()
    tools = [*TOOLS, {"type": "function", "function": {"name": "order", "parameters": schema}}]
    source = source_of(template).replace("<|eot_id|>", "<|im_end|>").replace("</s>", "<|im_end|>")
    options = {"tools": tools, "tool_choice": tools[1] | {"function": {"name": "order"}}, "n": 4, "seed": 0}
    with openai.OpenAI() as client:
        completion = client.chat.completions.create(
            model=service.model,
            messages=[user("Buy some.")],
            max_tokens=300,
            extra_body={"chat_template": source, "thinking_token_budget": 0},
            **options,
        )
    for choice in completion.choices:
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "order")
        jsonschema.validate(json.loads(call.function.arguments), schema)


def test_tools_with_a_format_allow_a_call_or_the_json(checkpoint):
    tools = [{"type": "function", "function": STOCK | {"parameters": SCHEMA}}]
    with openai.OpenAI() as client:
        options = {"model": checkpoint, "tools": tools, "response_format": Order, **GREEDY}
        [called] = client.chat.completions.parse(messages=CHAT[:1], **options).choices
        [answered] = client.chat.completions.parse(messages=CHAT[:1], tool_choice="none", **options).choices
    assert (called.message.reasoning_content, called.finish_reason) == (THOUGHT, "tool_calls")
    assert answered.message.reasoning_content == THOUGHT and isinstance(answered.message.parsed, Order)


@pytest.fixture
def claude():
    import anthropic

    with anthropic.Anthropic(max_retries=0, _strict_response_validation=True) as client:
        yield client


@both_ways
def test_why_a_message_stops(claude, service, checkpoint, stream):
    def ask(content=QUESTION, *more, model=checkpoint, max_tokens=200, **options):
        options |= {"model": model, "max_tokens": max_tokens, "messages": [user(content), *more], "extra_body": GREEDY}
        if not stream:
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as events:
            return events.get_final_message()

    stopped = ask(stop_sequences=["zinc", "look"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "look")
    assert stopped.content[0].thinking.strip() == "I must"
    assert ask(max_tokens=3).stop_reason == "max_tokens"
    full = ask("x" * (CONTEXT - 100) + QUESTION)
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.cache_read_input_tokens + full.usage.output_tokens == CONTEXT

    call = {"type": "tool_use", "id": "c1", "name": "stock", "input": {"part": "rivet"}}
    result = user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "41"}]}])
    begun = [{"type": "thinking", "thinking": "Now I know.", "signature": ""}, {"type": "text", "text": "There"}]
    ended = ask(QUESTION, assistant([call]), result, assistant(begun))
    assert ([block.text for block in ended.content], ended.stop_reason) == ([" are 41."], "end_turn")


def test_thinking_is_turned_off_or_cut_short(claude, checkpoint):
    def thinking(**config):
        options = {"model": checkpoint, "max_tokens": 20, "messages": CHAT[:1], "extra_body": GREEDY}
        blocks = claude.messages.create(thinking=config, **options).content
        return [block.thinking for block in blocks if block.type == "thinking"]

    assert thinking(type="adaptive") == [THOUGHT] and thinking(type="disabled") == []
    assert thinking(type="enabled", budget_tokens=7) == ["I must"]


def test_a_response_that_is_cut_off_is_incomplete(checkpoint):
    with openai.OpenAI(_strict_response_validation=True) as client:
        events = list(
            client.responses.create(model=checkpoint, input=QUESTION, max_output_tokens=6, stream=True, **GREEDY)
        )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response, deltas = events[-1].response, [event.delta for event in events if event.type.endswith(".delta")]
    assert (events[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert "".join(deltas) == response.output[0].content[0].text == "I mu"
    assert response.usage.output_tokens_details.reasoning_tokens == 4


@pytest.mark.parametrize("system", ["", "Be brief."])
@pytest.mark.parametrize("show", [None, False])
def test_the_model_sees_the_schema_of_its_answer(service, system, show):
    schema, asked = {"type": "boolean", "description": "Is it étain?"}, [user(QUESTION)]
    named, lead = {"name": "tin", "schema": schema}, [{"role": "system", "content": system}] * bool(system)
    form = {"type": "json_schema", "json_schema": named}
    bodies = {
        "chat/completions": {"messages": lead + asked, "response_format": form},
        "responses": {"instructions": system, "input": asked, "text": {"format": {"type": "json_schema", **named}}},
        "messages": {"messages": asked, "max_tokens": 1, "output_format": {"type": "json_schema", "schema": schema}},
    }
    bodies["messages"] |= {"system": system} if system else {}
    shown = 'Give your answer as JSON that fits this schema:\n{"type": "boolean", "description": "Is it étain?"}'
    if show is None:
        lead = [{"role": "system", "content": f"{system}\n\n{shown}".strip()}]

    with service.client() as client:
        sampler = client.create_sampling_client(base_model=service.model)
        expected = tinsmith.chat_prompt(sampler.get_tokenizer(), lead + asked).to_ints()
        for route, body in bodies.items():
            with sampler.open_episode(max_tokens=1) as episode:
                key, body = {"x-api-key": episode.api_key}, body | {"model": "any", "show_schema": show}
                httpx.post(f"{episode.base_url}/{route}", json=body, headers=key, timeout=60).raise_for_status()
                assert list(episode.finish().calls[0].prompt) == expected


def test_every_route_makes_the_same_prompt(service, claude):
    chat, function = [{"role": "system", "content": "Be brief."}, *CHAT[:3]], TOOLS[0]["function"]
    items = [CHAT[0], {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]}]
    items += [{"type": "function_call", "call_id": "c", "name": "stock", "arguments": '{"part":"rivet"}'}]
    items += [{"type": "function_call_output", "call_id": "c", "output": "41"}]
    blocks = [{"type": "thinking", "thinking": THOUGHT, "signature": ""}]
    blocks += [{"type": "tool_use", "id": "c", "name": "stock", "input": {"part": "rivet"}}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "41", "cache_control": {"type": "ephemeral"}}
    own = {"name": "stock", "description": function["description"], "input_schema": function["parameters"]}
    message = {"system": "Be brief.", "messages": [CHAT[0], assistant(blocks), user([result])], "tools": [own]}
    response = {"instructions": "Be brief.", "input": items, "tools": [{"type": "function", **function}]}
    bodies = {"chat/completions": {"messages": chat, "tools": TOOLS}, "responses": response}
    bodies["messages"] = message | {"max_tokens": 1}

    with service.client() as client:
        sampler = client.create_sampling_client(base_model=service.model)
        expected = tinsmith.chat_prompt(sampler.get_tokenizer(), chat, tools=TOOLS).to_ints()
        for route, body in bodies.items():
            with sampler.open_episode(max_tokens=1) as episode:
                key = {"x-api-key": episode.api_key}
                httpx.post(f"{episode.base_url}/{route}", json=body | {"model": "any"}, headers=key).raise_for_status()
                assert list(episode.finish().calls[0].prompt) == expected
    assert claude.messages.count_tokens(model=service.model, **message).input_tokens == len(expected)
