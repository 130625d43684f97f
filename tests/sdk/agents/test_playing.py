"""Episodes against OpenEnv's real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import read_rows
from tests.support.endpoints import scripted_endpoint
from tests.support.models import EOS, byte_tokenizer
from tinsmith import SamplingParams
from tinsmith.chat import Renderer
from tinsmith.envs import Adapter, Served, Server, Trajectory, Unparsable, read_trajectories
from tinsmith.envs.session import EnvTimeoutError
from tinsmith.envs.template import Template
from tinsmith.recipes.agents.record import rollout

DIGITS, MOODY = "tests.sdk.agents.worlds:Digits", "tests.sdk.agents.worlds:Moody"


class Shouting(Adapter):
    def parse(self, reply):
        if reply == "boom":
            raise ZeroDivisionError
        return {"wrong" if reply == "wrong" else "text": reply}

    def render(self, observation):
        return [("env_output", "HEARD")]


def test_a_trajectory_keeps_sampled_tokens_and_gives_each_a_role(serve, evaluate, service, client, model, tmp_path):
    flags = ["--tasks=3", "--samples=4", "--max-tokens=6"]
    for name in ("first", "again"):
        evaluate(serve(DIGITS), model, *flags, "--out", tmp_path / name, service=service)
    episodes, tokenizer = read_trajectories(f"{tmp_path}/first"), byte_tokenizer()
    assert [each.tokens for each in episodes] == [each.tokens for each in read_trajectories(tmp_path / "again")]
    assert len({tuple(each.tokens) for each in episodes}) == 12

    sampler, actions = client.create_sampling_client(base_model=model), []
    for episode in episodes:
        whole = sampler.compute_logprobs(episode.tokens).result()
        drawn = [logprob for segment in episode.segments for logprob in segment.logprobs]
        assert [lp for lp, own in zip(whole, episode.mask("action"), strict=True) if own] == pytest.approx(
            drawn, abs=1e-4
        )
        actions += [segment for segment in episode.segments if segment.role == "action"]
    assert any(tokenizer.encode(action.text) != action.tokens for action in actions), "text would not give them back"

    long = next(each for each in episodes if len(each.turns) == 2 and all(turn.action for turn in each.turns))
    said = [(segment.role, segment.text) for segment in long.segments if segment.role in ("env_output", "warning")]
    assert said == [("env_output", "ok <|end|>"), ("warning", "\n!")] * 2
    assert long.count("env_output") == 20 and EOS not in long.segments[7].tokens
    assert "".join(segment.text for segment in long.segments[:5]) == tokenizer.apply_chat_template(
        [{"role": "system", "content": "Reply with only the text."}, {"role": "user", "content": long.opening}],
        tokenize=False,
        add_generation_prompt=True,
    )


def test_a_later_turn_computes_only_what_is_new(new_run):
    sampler, episode = new_run().save_weights_and_get_sampling_client(), Trajectory({})
    policy, params = Served(sampler, 256), SamplingParams(max_tokens=6, seed=0)
    policy.begin(episode, "Be brief.", "Name a metal.")
    policy.act(episode, params)
    known = len(episode.tokens) - 1  # The last token was drawn, and never read.
    policy.observe(episode, [("env_output", "Another.")])
    assert sampler.sample(episode.tokens, 1, params).result().prompt_cache_hit_tokens == known


def test_a_full_context_ends_the_episode(serve, evaluate, service, model):
    found = evaluate(serve(DIGITS), model, "--tasks=2", "--max-tokens=190", service=service)
    assert found["result"]["endings"] == {"context": 2}
    said = evaluate(serve(DIGITS), model, "--tasks=2", "--max-tokens=250", service=service, fail=True)
    assert "250 more exceed a context of 256" in said


def test_crashes_and_timeouts_end_one_episode_each(serve, evaluate):
    with scripted_endpoint(lambda _: "1") as endpoint:
        found = evaluate(serve(MOODY), endpoint.name, "--tasks=9", "--timeout=1.5")["result"]
    kinds = {kind: found["scores"][f"kind/{kind}"] for kind in ("sound", "crash", "timeout")}
    assert [score["mean"] for score in kinds.values()] == [1, 0, 0]
    assert found["endings"] == {kind.replace("sound", "done"): score["tasks"] for kind, score in kinds.items()}
    assert "out of tin" in str(found["errors"])


def test_more_episodes_than_sessions(serve, evaluate):
    with scripted_endpoint(lambda _: "1") as endpoint:
        assert evaluate(serve(DIGITS, 2), endpoint.name, "--tasks=24")["result"]["endings"] == {"done": 24}


def test_a_server_that_others_have_filled(serve):
    url = serve(DIGITS, 1)
    with Server(url).session({}):
        waiting = Server(url, timeout=0.5)
        with ThreadPoolExecutor(8) as threads:
            asked = [threads.submit(waiting.session({}).__enter__) for _ in range(8)]
    assert all(isinstance(future.exception(), EnvTimeoutError) for future in asked)


def test_a_bad_observation_is_not_the_policys_fault(serve, evaluate):
    with scripted_endpoint(lambda _: "boom") as endpoint:
        assert evaluate(serve("tests.sdk.agents.worlds:Fragile"), endpoint.name, "--tasks=1")["result"]["endings"] == {
            "crash": 1
        }


@pytest.mark.parametrize("schema", [{"properties": None, "required": None}, {"properties": {"from": None, "to": True}}])
def test_odd_tools(schema):
    adapter = Adapter({}, [{"name": "fly", "input_schema": schema}])
    action = adapter.parse('fly(from="in=A", to="B")')
    assert action["arguments"] == {"from": "in=A", "to": "B"} and adapter.parse(adapter.show(action)) == action
    assert "fly(" in adapter.instructions(adapter.descriptions())


def test_an_adapter_of_ones_own_and_bad_actions(serve, evaluate, tmp_path):
    def answer(body):
        return body["model"] if len(body["messages"]) == 2 else "1"

    flags = ["--tasks=1", "--shared-tasks", "--adapter", f"{__file__}:Shouting"]
    with scripted_endpoint(answer) as endpoint:
        found = evaluate(serve(DIGITS), f"{endpoint.url}#wrong", *flags, "--out", tmp_path / "out")["result"]
        crashed = evaluate(serve(DIGITS), f"{endpoint.url}#boom", *flags)["result"]
    assert (found["parse_rate"], found["scores"]["pass@1"]["mean"]) == (0.5, 1)
    [episode] = read_rows(tmp_path / "out")
    assert [each["role"] for each in episode["segments"][2:]] == ["action", "warning", "action", "env_output"]
    assert episode["turns"][1]["answer"] == "HEARD" and "ZeroDivisionError" in str(crashed["errors"])


def test_mcp_tools(serve, evaluate, tmp_path):
    from openenv.core.env_server import create_fastapi_app, mcp_types

    from tests.sdk.agents.worlds import Adder

    def answer(body):
        assert "add(a: integer, b: integer): Adds two numbers." in body["messages"][0]["content"]
        return ["add(2, b=3)", 'add("x")', "hello"][len(body["messages"]) // 2 - 1]

    url = serve(create_fastapi_app(Adder, mcp_types.CallToolAction, mcp_types.CallToolObservation, 4))
    with scripted_endpoint(answer) as endpoint:
        evaluate(url, endpoint.name, "--tasks=1", "--shared-tasks", "--max-turns=3", "--out", tmp_path / "out")
    good, bad, none = (turn["answer"] for turn in read_rows(tmp_path / "out")[0]["turns"])
    assert good == "5" and "valid integer" in bad and "no valid action" in none
    [episode] = read_trajectories(tmp_path / "out")
    written, call, result, *_, unparsed, warning = rollout(episode, "").segments[2:]
    assert (call, result) == (("tool_call", '{"name": "add", "arguments": {"a": 2, "b": 3}}'), ("tool_result", "5"))
    assert (written, unparsed, warning) == (("action", "add(2, b=3)"), ("action", "hello"), ("warning", none))


@pytest.mark.parametrize(
    ("fields", "reply", "action"),
    [
        ({"command": "string"}, "Sure:\n```bash\nls -a\n```\nThat lists them.", {"command": "ls -a"}),
        ({"command": "string"}, '{"command": "ls"}', {"command": "ls"}),
        ({"command": "string"}, "<think>`rm`?</think>\n```sh \nls\n```", {"command": "ls"}),
        ({"command": "string"}, """echo '{"command": "x"}'""", {"command": """echo '{"command": "x"}'"""}),
        ({"command": "string"}, "  ", None),
        ({"x": "number"}, "About -.5", {"x": -0.5}),
        ({"x": "number"}, "1,200e-3.", {"x": 1.2}),
        ({"column": "integer"}, "I take column 3.", {"column": 3}),
        ({"column": "integer"}, "the middle", None),
        ({"column": "integer"}, "board: [[0, ", None),
        ({"column": "integer"}, "Not 2 but 3", None),
        ({"column": "integer"}, "In Connect4, 3. Yes, 3!", {"column": 3}),
        ({"x": "integer", "y": "integer"}, 'Go {"x": 1, "y": 2} now', {"x": 1, "y": 2}),
        ({"x": "integer", "y": "integer"}, "1, 2", None),
    ],
)
def test_the_default_parser(fields, reply, action):
    adapter = Adapter({"properties": {name: {"type": kind} for name, kind in fields.items()}, "required": list(fields)})
    if action is None:
        with pytest.raises(Unparsable):
            adapter.parse(reply)
    else:
        assert adapter.parse(reply) == action == adapter.parse(adapter.show(action))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--difficulty=7"], "difficulty is 7; it must be from 0 to 1"),
        (["--reset=[]"], "must be a JSON object"),
        (["--env=localhost:80"], "must be a URL"),
        (["--adapter=Mine"], "is no adapter"),
        (["--skill=absent.md"], "cannot read absent.md"),
    ],
)
def test_bad_settings_fail_before_any_episode(serve, evaluate, flags, said):
    with scripted_endpoint(lambda _: "1") as endpoint:
        assert said in evaluate(serve(DIGITS), endpoint.name, *flags, fail=True)
        assert not endpoint.keys


def test_literal_text_leaves_the_shared_tokenizer_alone():
    """Another thread may be in the middle of encoding a chat template with it."""
    tokenizer = byte_tokenizer()
    assert len(Template(Renderer(tokenizer)).text("env_output", "<|end|>").tokens) == 7
    assert tokenizer.backend_tokenizer.encode("<|end|>").ids == [EOS]
