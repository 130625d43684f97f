"""Logs in each form that agents send, and their replay in each model's own format."""

import json
from concurrent.futures import Future
from pathlib import Path

import pytest

from tests.support.commands import tinsmith_command, write_rows
from tests.support.endpoints import scripted_endpoint
from tests.support.templates import sampled, tokenizer_for
from tinsmith import SampledSequence, SampleResponse
from tinsmith.chat import Renderer, as_text, read_messages, read_tools
from tinsmith.data import DataError, read_examples, read_records
from tinsmith.envs import Served, logs, traces
from tinsmith.recipes.agents.gym import Gym, GymConfig
from tinsmith.recipes.agents.record import rollout
from tinsmith.recipes.parts.hints import Hints, HintSettings
from tinsmith_service.api.anthropic.body import CountBody
from tinsmith_service.api.openai.responses.body import ResponseBody

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
TRACK = {"name": "track", "description": "Finds an order.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TRACK}]


def chat(n):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": f"Where is {n}?"}]
    for order in (n, n + 10):
        function = {"name": "track", "arguments": json.dumps({"order": order})}
        messages.append({"role": "assistant", "tool_calls": [{"id": f"c{order}", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": f"c{order}", "content": f"In van {order}"})
    return [*messages, {"role": "assistant", "content": "Soon."}]


def whole(n):
    return [{"messages": chat(n), "tools": TOOLS}]


def each_call(n):
    replies = {at: {"choices": [{"message": chat(n)[at]}]} for at in (4, 2, 6)}
    return [{"request": {"messages": chat(n)[:at], "tools": TOOLS}, "response": own} for at, own in replies.items()]


def anthropic(n):
    messages = [{"role": "user", "content": [{"type": "text", "text": f"Where is {n}?"}]}]
    for order in (n, n + 10):
        use = {"type": "tool_use", "id": f"c{order}", "name": "track", "input": {"order": order}}
        result = {"type": "tool_result", "tool_use_id": f"c{order}", "content": f"In van {order}"}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    tools = [{"name": "track", "description": "Finds an order.", "input_schema": SCHEMA}]
    return [{"system": "Be kind.", "messages": messages, "tools": tools, "response": {"content": "Soon."}}]


def responses(n):
    items = [{"role": "user", "content": [{"type": "input_text", "text": f"Where is {n}?"}]}]
    for order in (n, n + 10):
        call = {"call_id": f"c{order}", "name": "track", "arguments": json.dumps({"order": order})}
        items += [{"type": "reasoning"}, {"type": "function_call", **call}]
        items.append({"type": "function_call_output", "call_id": f"c{order}", "output": f"In van {order}"})
    request = {"instructions": "Be kind.", "tools": [{"type": "function", **TRACK}]}
    return [request | {"input": f"Where is {n}?", "response": {"output": items[1:3]}}, request | {"input": items}]


def recorded(form):
    return traces.record(read_records([row for n in range(3) for row in form(n)], logs.COLUMNS), 0.2)[0]


@pytest.mark.parametrize("form", [each_call, anthropic, responses])
def test_every_form_of_log_gives_the_same_replay(form):
    recording = recorded(form)
    assert recording == recorded(whole) and recording.toolsets == [TOOLS]
    [task] = recording.tasks["test"]
    assert task.messages[0] == chat(0)[0] and [call.result[:6] for call in task.calls] == ["In van"] * 2


def test_a_replay_has_the_prompt_that_serving_makes_of_the_request():
    def blocks(*texts):
        return [{"type": "text", "text": text} for text in texts]

    def as_served(row, body):
        chat = body.model_validate(row | {"model": "any"}).as_chat()
        messages = read_messages([turn.as_message() for turn in chat.messages])
        [task] = traces._conversation(record := read_records([row], logs.COLUMNS)[0])[1]
        assert task.messages == messages[: len(task.messages)] and task.calls[0].result == messages[-3]["content"]
        assert json.dumps(traces._declared(record)) == json.dumps(read_tools(chat.tools))

    [row] = anthropic(0)
    del row["response"]
    row["system"], row["messages"][0]["content"] = blocks("Be kind.", "Be brief."), blocks("Hello.", "Where is 0?")
    row["messages"][2]["content"][0] |= {"content": blocks("No van.", "No depot."), "is_error": True}
    row["tools"][0]["cache_control"] = {"type": "ephemeral"}
    as_served(row, CountBody)

    row = responses(0)[1] | {"tools": [{"strict": True, "type": "function", **dict(reversed(TRACK.items()))}]}
    row["input"] = [{"role": "system", "content": "Be brief."}, *(each for each in row["input"] if len(each) > 1)]
    as_served(row, ResponseBody)


def test_an_image_is_not_replayed_as_text():
    [row] = whole(0)
    row["messages"][1]["content"] = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    with pytest.raises(DataError, match=r"row 1: messages\[1\].content has a part of the type 'image_url'"):
        traces.record(read_records([row], logs.COLUMNS), 0.2)


class Scripted:
    """A sampler that knows only the prompts that the logged agent would have sent, and gives the logged replies."""

    def __init__(self, template):
        self.tokenizer, self.replies = tokenizer_for(template), {}
        for messages in (chat(n)[: at + 1] for n in range(3) for at in (2, 4)):
            messages = json.loads(json.dumps(messages))
            prompt = (renderer := Renderer(self.tokenizer)).prompt(messages[:-1], TOOLS)
            self.replies[tuple(prompt)] = sampled(renderer, messages[:-1], messages[-1], TOOLS)

    def get_tokenizer(self):
        return self.tokenizer

    def sample(self, prompt, count, params):
        tokens, future = self.replies[tuple(prompt)], Future()
        future.set_result(SampleResponse([SampledSequence(tokens, [0.0] * len(tokens), "stop", "")], ""))
        return future


@pytest.fixture(scope="module")
def replay(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    rows = write_rows(folder / "log.jsonl", [row for n in range(3) for row in each_call(n)])
    tinsmith_command(None, "env", "from-traces", rows, "--out", folder / "replay.json")
    return serve(str(folder / "replay.json"))


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gptoss", "gemma3"])
def test_a_model_is_given_what_the_agent_sent(replay, template):
    gym, sampler = Gym(GymConfig(env=replay)), Scripted(template)
    [[episode]] = gym.play(Served(sampler, 10**4), gym.tasks.first("test", 1))
    assert episode.success and len(episode.turns) == 2
    prompt = tuple(episode.tokens[: -len(episode.segments[-2].tokens)])
    assert sampler.replies[prompt] == episode.segments[-2].tokens
    [result] = [segment for segment in episode.segments if segment.role == "env_output" and segment.tokens]
    assert result.text == episode.turns[0].answer
    shown = [segment for segment in rollout(episode, "").segments if segment[0] != "verbatim"]
    assert [role for role, _ in shown] == ["context"] * 3 + ["tool_call", "tool_result"] * 2
    assert json.loads(shown[3][1])["name"] == "track" and shown[4][1] == result.text


@pytest.mark.slow
def test_parallel_calls_a_skill_and_a_reply_without_calls(replay, evaluate, tmp_path):
    def answer(body):
        assert body["tools"] == TOOLS and body["messages"][0]["content"] == "Be kind.\n\nBe quick."
        messages = chat(int(body["messages"][1]["content"][9]))
        calls = [*messages[2]["tool_calls"], *chat(7)[2]["tool_calls"]]
        if len(body["messages"]) == 2:
            return {"content": "", "tool_calls": [call | {"type": "function"} for call in calls]}
        assert [message["tool_call_id"] for message in body["messages"][3:]] == [call["id"] for call in calls]
        return "track(order=10)"

    with scripted_endpoint(answer) as endpoint:
        found = evaluate(replay, endpoint.name, "--system-prompt=Be quick.")["result"]
    assert found["endings"] == {"done": 1} and found["scores"]["reward"]["mean"] == 0.5


@pytest.mark.slow
def test_format_1_is_still_played_in_text(serve, evaluate):
    old = Path(__file__).parents[2] / "releases/aa0f021/files/replay.json"
    with scripted_endpoint(lambda body: "track(2)" * ("track(order" in body["messages"][0]["content"])) as endpoint:
        assert evaluate(serve(str(old)), endpoint.name)["result"]["scores"]["pass@1"]["mean"] == 1


@pytest.mark.slow
def test_the_prompts_of_a_replay_keep_its_tools_and_lose_the_skill(replay, tmp_path):
    def answer(body):
        asked.append(body["messages"])
        return chat(int(body["messages"][1]["content"][9]))[len(body["messages"])]

    asked, skill, out = [], tmp_path / "skill.md", tmp_path / "prompts.jsonl"
    skill.write_text("Be quick.")
    with scripted_endpoint(answer) as endpoint:
        flags = ["--env", replay, "--model", endpoint.name, "--skill", skill, "--tasks=1", "--out", out, "--json"]
        assert tinsmith_command(None, "data", "prompts", *flags) == {"episodes": 1, "written": 2}
    rows = read_examples(out)
    assert [(row.prompt[0]["content"], row.tools) for row in rows] == [("Be kind.", TOOLS)] * 2
    told = [Hints(HintSettings(skill=skill)).told(row).prompt for row in rows]
    assert [list(map(as_text, each)) for each in told] == [list(map(as_text, read_messages(each))) for each in asked]


@pytest.mark.slow
def test_the_prompts_of_an_environment_are_those_that_the_model_met(serve, tmp_path):
    asked, skill, out = [], tmp_path / "skill.md", tmp_path / "prompts.jsonl"
    skill.write_text("Be quick.")
    with scripted_endpoint(lambda body: asked.append(body["messages"]) or "Hm.") as endpoint:
        flags = ["--model", endpoint.name, "--skill", skill, "--system-prompt=Be kind.", "--tasks=1", "--max-turns=3"]
        tinsmith_command(None, "data", "prompts", "--env", serve("invoice"), *flags, "--out", out)
    assert "Be quick." not in out.read_text() and len(asked) == 3
    assert [Hints(HintSettings(skill=skill)).told(row).prompt for row in read_examples(out)] == asked
