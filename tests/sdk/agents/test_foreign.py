"""Environments and endpoints that were not written for Tinsmith."""

from types import SimpleNamespace

import pytest

from tests.sdk.agents.worlds import Adder
from tests.support.commands import read_rows, tinsmith_command
from tests.support.endpoints import scripted_endpoint
from tinsmith.envs import Tasks, Trajectory
from tinsmith.envs.tasks import SPLITS
from tinsmith.envs.trajectory import by_opening

WORLDS = "tests.sdk.agents.worlds"


@pytest.mark.parametrize(
    ("types", "names"),
    [
        ({"holdout": "test", "main": "train"}, "main main holdout"),
        ({"exam": "test", "check": "validation", "main": "train"}, "main check exam"),
        ({"train": "test", "test": "train"}, "test test train"),
        ({"extra": "validation", "dev": "validation", "train": "train", "test": "test"}, "train dev test"),
        ({"easy": "validation", "hard": "validation"}, "easy easy easy"),
        ({"test": "test", "validation": "validation"}, "validation validation test"),
        ({"test": None}, "test test test"),
    ],
)
def test_splits_go_by_their_type_and_share_no_task(types, names):
    splits = [{"name": name, "type": kind} for name, kind in types.items()]
    answers = {"/list_environments": ["env"], "/env/splits": splits, "/env/num_tasks": {"num_tasks": 10}}
    tasks = Tasks(SimpleNamespace(ask=lambda route, *_: answers[route]))
    listed = [tasks.first(split, 10) for split in ("train", "selection", "test")]
    assert [own[0]["split"] for own in listed] == names.split()
    assert len({(task["split"], task["index"]) for own in listed for task in own}) == sum(map(len, listed))


def test_an_action_that_fails_a_validator_is_the_policys_fault(serve, evaluate):
    with scripted_endpoint(lambda _: "far too long") as endpoint:
        found = evaluate(serve(f"{WORLDS}:Picky"), endpoint.name, "--tasks=2")["result"]
    assert (found["endings"], found["parse_rate"]) == ({"invalid": 2}, 0)


def test_pass_at_k_is_refused_where_a_task_begins_in_several_ways(serve, evaluate):
    with scripted_endpoint(lambda _: "1") as endpoint:
        arguments = serve(f"{WORLDS}:Unseeded"), endpoint.name, "--tasks=1", "--shared-tasks"
        assert "began differently" in evaluate(*arguments, "--samples=4", fail=True)
        assert evaluate(*arguments)["result"]["scores"]["pass@1"]["mean"] == 1


@pytest.mark.parametrize("world", ["Quiz", "UnseededQuiz"])
def test_splits_that_would_share_tasks_get_their_own(serve, evaluate, tmp_path, world):
    def openings(split, *flags):
        out = tmp_path / f"{split}{len(flags)}"
        evaluate(serve(f"{WORLDS}:{world}"), endpoint.name, "--tasks=16", "--split", split, "--out", out, *flags)
        return {row["opening"] for row in read_rows(out)}

    with scripted_endpoint(lambda _: "1") as endpoint:
        train, selection, test = map(openings, SPLITS)
        assert len(train | selection | test) == len(train) + len(selection) + len(test) and len(test) > 1
        assert train & openings("test", "--shared-tasks")


@pytest.mark.parametrize(
    ("world", "said"), [("Single", "only 1 way,"), ("Restarting", "only 1 way,"), ("ListedQuiz", "split and index")]
)
def test_training_tasks_are_not_reported_as_held_out(serve, evaluate, world, said):
    with scripted_endpoint(lambda _: "1") as endpoint:
        assert said in evaluate(serve(f"{WORLDS}:{world}"), endpoint.name, "--tasks=2", fail=True)


def test_episodes_are_compared_only_with_those_that_began_alike():
    groups = [[Trajectory({}, opening) for opening in own] for own in ("aa", "aba", "bc")]
    groups[0].append(Trajectory({}, ending="timeout"))
    assert [[each.opening for each in own] for own in by_opening(groups)] == [
        ["a", "a", ""],
        ["a", "a"],
        ["b", "b"],
        ["c"],
    ]


def test_a_run_without_any_signal_ends_with_an_error(serve, service, model, tmp_path):
    flags = ["--steps=2", "--batch-size=1", "--group-size=2", "--eval-tasks=1", "--max-tokens=2", "--out", tmp_path]
    command = "train", "agent", "--env", serve(f"{WORLDS}:Hopeless"), "--model", model, *flags
    assert "nothing was trained in 2 steps" in tinsmith_command(service, *command, fail=True)


@pytest.mark.parametrize("native", [True, False])
def test_an_endpoint_gets_the_tools_unless_it_refuses_them(serve, evaluate, tmp_path, native):
    from openenv.core.env_server import create_fastapi_app, mcp_types

    def answer(body):
        if "tools" not in body:
            return "add(1, 1)"
        [function] = (tool["function"] for tool in body["tools"])
        assert (function["description"], list(function["parameters"]["properties"])) == (
            "Adds two numbers.",
            ["a", "b"],
        )
        call = {"id": "1", "type": "function", "function": {"name": function["name"], "arguments": '{"a": 2, "b": 3}'}}
        return {"content": None, "tool_calls": [call]} if native else None

    url = serve(create_fastapi_app(Adder, mcp_types.CallToolAction, mcp_types.CallToolObservation, 4))
    with scripted_endpoint(answer) as endpoint:
        evaluate(url, endpoint.name, "--tasks=1", "--shared-tasks", "--max-turns=2", "--out", tmp_path / "out")
    assert [turn["answer"] for turn in read_rows(tmp_path / "out")[0]["turns"]] == ["5" if native else "2"] * 2


def test_a_reasoning_model_gets_the_limit_by_its_own_name(serve, evaluate):
    def answer(body):
        for name, code in [("max_tokens", "unsupported_parameter"), ("temperature", "unsupported_value")]:
            if name in body:
                return {"error": {"message": "Unsupported.", "param": name, "code": code}}
        return "1" if body["max_completion_tokens"] == 7 else None

    with scripted_endpoint(answer) as endpoint:
        found = evaluate(serve(f"{WORLDS}:Digits"), endpoint.name, "--tasks=4", "--max-tokens=7")["result"]
    assert found["scores"]["pass@1"]["mean"] == 1
