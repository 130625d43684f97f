"""Our environments, played through OpenEnv's server by scripts."""

import json
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.endpoints import scripted_endpoint
from tinsmith.envs import Adapter, Briefing
from tinsmith.envs.tasks import SPLITS
from tinsmith.errors import BadRequestError


@pytest.fixture(scope="module")
def worlds():
    """OpenEnv takes seconds to import, which collection would pay in every process."""
    from tinsmith.envs import worlds
    from tinsmith.envs.worlds import invoice, terminal

    return SimpleNamespace(**vars(worlds) | vars(invoice) | vars(terminal))


def each_kind(worlds, difficulty):
    """A terminal at the start of a test task, for every kind of the level."""
    world = worlds.Terminal()
    seeds = {world.reset(seed, difficulty=difficulty).metadata["kind"]: seed for seed in range(2, 99, 3)}
    assert len(seeds) == len(worlds.LEVELS[difficulty])
    for seed in seeds.values():
        world.reset(seed, difficulty=difficulty)
        yield world


@pytest.mark.parametrize("difficulty", range(3))
def test_each_terminal_task_has_a_solution_and_no_other_task_shares_it(worlds, sandbox_starts, difficulty):
    for world in each_kind(worlds, difficulty):
        assert world.step(worlds.Command(command="ls")).reward == pytest.approx(0.1)
        last = world.step(worlds.Command(command=world.chore.solution))
        assert last.done and last.metadata["success"] and last.reward == pytest.approx(0.9)
    solutions = Counter(world.reset(2 + 3 * n, difficulty=difficulty) and world.chore.solution for n in range(200))
    assert max(solutions.values()) < 20


@pytest.mark.parametrize(
    "command", ["cat *", "cat */*", "rm *", "wc -l *", "mv */* .", "chmod 0 *", "mkdir EVERY_NAME"]
)
@pytest.mark.parametrize("difficulty", range(3))
def test_a_wildcard_solves_nothing(worlds, sandbox_starts, command, difficulty):
    from tinsmith.envs.worlds.chores import _NAMES

    action = worlds.Command(command=command.replace("EVERY_NAME", _NAMES["test"]))
    for world in each_kind(worlds, difficulty):
        assert not world.step(action).metadata["success"]


@pytest.mark.parametrize("name", ["Terminal", "Invoice"])
def test_splits_are_seeded_and_disjoint(worlds, name):
    world = getattr(worlds, name)()
    for level in range(3):
        tasks = [[world.reset(3 * n + split, difficulty=level).task for n in range(150)] for split in range(3)]
        assert len(set().union(*tasks)) == sum(len(set(own)) for own in tasks) > 60
        assert world.reset(4, difficulty=level).task == tasks[1][1]


def clerk(body):
    """Does the hardest level by the book."""
    _, task, *rest = (message["content"] for message in body["messages"])
    number = re.search(r"\d+", task)[0]
    if not rest:
        return f"I will call get_invoice({number}) first."
    if len(rest) == 2:
        return json.dumps({"name": "get_contract", "arguments": {"vendor": re.search(r"From (\w+)", rest[1])[1]}})
    agreed = dict(re.findall(r"(\w+) at (\d+)", rest[3]))
    lines = re.findall(r"(\d+) x (\w+) at (\d+)", rest[1])
    excess = sum(int(count) * (int(price) - int(agreed[item])) for count, item, price in lines)
    return f"dispute({number}, excess={excess})" if excess else f"approve(invoice={number})"


def test_the_invoice_rewards_the_workflow_and_not_a_guess(serve, evaluate):
    def answer(body):
        guess = "approve({})".format(re.search(r"\d+", body["messages"][1]["content"])[0])
        return clerk(body) if body["model"] == "scripted" else guess

    with scripted_endpoint(answer) as endpoint:
        flags = ["--against", f"{endpoint.url}#guesser", "--difficulty=2", "--tasks=12"]
        found = evaluate(serve("invoice"), endpoint.name, *flags)
    assert {score["mean"] for score in found["result"]["scores"].values()} == {1}
    guessed = found["against"]["scores"]
    assert guessed["pass@1"]["mean"] == guessed["rubric/evidence"]["mean"] == 0 < guessed["rubric/decision"]["mean"] < 1
    assert found["difference"]["pass@1"]["mean"] == 1 and found["difference"]["pass@1"]["p_value"] < 0.01


def test_rubrics(worlds):
    from openenv.core import rubrics
    from openenv.core.env_server import Observation

    class Half(rubrics.Rubric):
        def forward(self, action, observation):
            return 0.5

    with scripted_endpoint(lambda body: "Yes" if "tin" in body["messages"][0]["content"] else "No") as judge:
        metal = worlds.judged(judge.name, lambda action, _: f"Is {action} a metal?")
        rubric = worlds.Rubric(
            worlds.Criterion("short", lambda action, _: len(action) < 5, weight=0, gate=1),
            worlds.Criterion("metal", metal, weight=3),
            worlds.Criterion("theirs", Half()),
        )
        seen = Observation()
        assert [rubric(action, seen) for action in ("tin", "oak", "tin foil")] == [3.5 / 4, 0.5 / 4, 0]
    assert seen.metadata["scores"] == {"short": 0, "metal": 1, "theirs": 0.5}
    with pytest.raises(BadRequestError, match="criterion big gave 2"):
        worlds.Rubric(worlds.Criterion("big", lambda *_: 2))("", seen)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("tinsmith.envs.worlds:World", "abstract"),
        ("tests.sdk.agents.worlds:Adder", "is no tinsmith"),
        ("forge", "give terminal"),
    ],
)
def test_what_cannot_be_served(name, said):
    assert said in tinsmith_command(None, "env", "serve", name, "--port=0", fail=True)


def logged(number):
    call = {"id": "c", "type": "function", "function": {"name": "track", "arguments": json.dumps({"order": number})}}
    return {
        "messages": [
            {"role": "user", "content": f"Where is order {number}?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": f"In van {number * 2}"},
            {"role": "assistant", "content": "It is on its way."},
        ]
    }


def test_a_replay_of_traces(serve, evaluate, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    traces, replay = write_rows(tmp_path / "log.jsonl", [*map(logged, range(10)), chat]), tmp_path / "orders.json"
    counts = tinsmith_command(None, "env", "from-traces", traces, "--out", replay, "--json")
    assert list(counts.values()) == [1, 6, 2, 2, 1, 1]
    assert "exists" in tinsmith_command(None, "env", "from-traces", traces, "--out", replay, fail=True)

    def answer(body):
        task, *rest = (message["content"] for message in body["messages"])
        assert body["tools"][0]["function"]["parameters"]["properties"] == {"order": {"type": "integer"}}
        return logged(int(task[15:-1]) if rest else -1)["messages"][1] | {"content": ""}

    met = []
    with scripted_endpoint(answer) as endpoint:
        for split in SPLITS:
            found = evaluate(serve(str(replay)), endpoint.name, "--split", split, "--out", tmp_path / split)["result"]
            assert (found["scores"]["pass@1"]["mean"], found["scores"]["rubric/precision"]["mean"]) == (1, 0.5)
            met += read_rows(tmp_path / split)
    assert sorted(episode["turns"][1]["answer"] for episode in met) == sorted(f"In van {2 * n}" for n in range(10))
    assert {"role": "warning", "text": "The log has no result for that call."}.items() <= met[0]["segments"][3].items()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda turns: turns.pop(1), "log.jsonl:2: messages[1] is the result of no call"),
        (lambda turns: turns[1]["tool_calls"][0]["function"].update(arguments="{"), "arguments that are a JSON object"),
        (lambda turns: turns[0].update(role="robot"), "messages[0].role"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, change, said):
    rows = list(map(logged, range(4)))
    change(rows[1]["messages"])
    traces = write_rows(tmp_path / "log.jsonl", rows)
    assert said in tinsmith_command(None, "env", "from-traces", traces, "--out", tmp_path / "out.json", fail=True)
    assert not (tmp_path / "out.json").exists()


@pytest.mark.slow
def test_the_docs_example_through_the_real_command(evaluate):
    example = Path(__file__).parents[3] / "examples/agents/tickets.py"
    command = [Path(sys.executable).with_name("tinsmith"), "env", "serve", f"{example}:Tickets", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            with scripted_endpoint(lambda _: "Billing") as endpoint:
                scores = evaluate(url, endpoint.name, "--tasks=12")["result"]["scores"]
        finally:
            server.terminate()
    assert url.startswith("http://127.0.0.1:")
    assert [scores[f"kind/{desk}"]["mean"] for desk in ("billing", "shipping", "repairs")] == [1, 0, 0]


@pytest.mark.usefixtures("worlds")
def test_the_guides_warm_start_has_the_environments_prompts():
    examples = Path(__file__).parents[3] / "examples/agents"
    tickets = runpy.run_path(str(examples / "tickets.py"))
    system = Briefing().text(Adapter(tickets["Route"].model_json_schema()))
    question = tickets["Tickets"]().reset(0).task.partition('"')[0]
    held_out = re.compile("|".join([*tickets["GOODS"]["selection"], *tickets["GOODS"]["test"]]))
    chats = [[message["content"] for message in row["messages"]] for row in read_rows(examples / "tickets.jsonl")]
    assert all(own == system and task.startswith(question) and not held_out.search(task) for own, task, _ in chats)
    assert {desk for *_, desk in chats} == set(tickets["TROUBLES"])
