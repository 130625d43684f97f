"""`--agent`: real processes and the real OpenAI client, against a scripted endpoint and against the service."""

import json
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.sdk.recipes.priming import prime
from tests.support.chats import assistant, user
from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.endpoints import scripted_endpoint
from tests.support.models import byte_tokenizer
from tinsmith import EpisodeLostError
from tinsmith.chat import Renderer
from tinsmith.clients.episodes import Episode
from tinsmith.envs import read_trajectories
from tinsmith.programs import starters
from tinsmith.recipes.parts import Loop

pytestmark = pytest.mark.slow

AGENTS = Path(__file__).with_name("programs.py")
TYPED_AGENT = """
from __future__ import annotations
import openai, pickle, psutil
from typing import Annotated, TypedDict, get_type_hints

class State(TypedDict):
    messages: Annotated[list, "as LangGraph wants"]

def run(task):
    openai.chat.completions.create(model="any", messages=[{"role": "user", "content": "Tin?"}])
    assert get_type_hints(State) and pickle.dumps(run)
    return psutil.REWARD
"""
RUBRIC = """
from tinsmith.envs.worlds.rubrics import Criterion, Rubric
rubric = Rubric(
    Criterion("right", lambda answer, seen: answer == seen.task["answer"], 3),
    Criterion("asked", lambda answer, seen: seen.messages[-1]["content"] == seen.task["question"]),
)
"""


@pytest.fixture
def endpoint():
    """It repeats the last word, but for 3."""

    def answer(body):
        assert body["model"] == "scripted" and body["temperature"] == 0
        if (word := body["messages"][-1]["content"].split()[-1]) == "break":
            raise ConnectionAbortedError
        return word.replace("3", "?")

    with scripted_endpoint(answer) as endpoint:
        endpoint.handle_error = lambda *_: None
        yield endpoint


@pytest.fixture
def evaluate(endpoint, tmp_path):
    def evaluate(agent, *flags, tasks=None, fail=False):
        tasks = tasks or [{"question": f"$(exit); say {n}", "answer": str(n)} for n in range(4)]
        (out := tmp_path / "out.jsonl").unlink(missing_ok=True)
        flags = ["--eval-data", write_rows(tmp_path / "tasks.jsonl", tasks), "--out", out, "--json", *flags]
        found = tinsmith_command(None, "eval", "--agent", agent, "--model", endpoint.name, *flags, fail=fail)
        return found if fail else (found, read_trajectories(out))

    return evaluate


def assert_ended(pids):
    def alive(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_client_made_on_import_reaches_each_episode_in_turn(evaluate, endpoint, monkeypatch):
    monkeypatch.setenv("TINSMITH_JUDGE_API_KEY", "theirs")
    found, episodes = evaluate(f"{AGENTS}:ask", "--samples=2", "--temperature=0", "--concurrency=2")
    assert found["result"]["scores"]["pass@2"]["mean"] == 0.75 and endpoint.keys == {"Bearer theirs"}
    assert [episode.segments[0].text for episode in episodes] == [episode.task["question"] for episode in episodes]
    assert [episode.segments[1].text for episode in episodes] == list("001122??")
    pids = {episode.scores["pid"] for episode in episodes}
    assert len(pids) <= 2
    assert_ended(pids)


def test_a_thread_that_outlives_its_episode_does_not_join_the_next(evaluate, endpoint):
    waiting, over = threading.Semaphore(0), threading.Event()

    def answer(body):
        if body["messages"][0]["content"] == "wait":
            waiting.release()
            over.wait()
        else:
            waiting.acquire()
        return "ok"

    endpoint.answer = answer
    _, episodes = evaluate(f"{AGENTS}:straggle", "--concurrency=1", "--tasks=2")
    over.set()
    assert len({episode.scores["pid"] for episode in episodes}) == 2


def test_an_async_function_against_another_model(evaluate):
    with scripted_endpoint(lambda _: "1") as other:
        found, _ = evaluate(f"{AGENTS}:ask_async", "--against", other.name, "--concurrency=1")
    assert found["difference"]["pass@1"]["mean"] == 0.5


def test_an_agents_file_loads_as_it_does_under_python(evaluate, tmp_path):
    (tmp_path / "psutil.py").write_text("REWARD = 1")  # An installed package has this name too.
    (tmp_path / "my.agent.py").write_text(TYPED_AGENT)
    _, [episode] = evaluate(f"{tmp_path}/my.agent.py:run", "--tasks=1")
    assert (episode.error, episode.reward) == ("", 1)


def test_a_command_gets_no_keys_and_leaves_no_child(evaluate, monkeypatch):
    for name in ("TINSMITH_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_API_KEY", "TOOL_KEY"):
        monkeypatch.setenv(name, "secret")
    _, episodes = evaluate(shlex.join([sys.executable, str(AGENTS)]))
    assert [(episode.reward, episode.scores["secrets"]) for episode in episodes] == [(1, 1)] * 3 + [(0, 1)]
    assert_ended([episode.scores["pid"] for episode in episodes])


def test_an_answer_is_scored(evaluate, tmp_path):
    (tmp_path / "rubric.py").write_text(RUBRIC)
    (tmp_path / "rewards.py").write_text("def echoed(completion, question):\n    return question.endswith(completion)")
    with scripted_endpoint(lambda body: "No" if "Reply: ?" in body["messages"][0]["content"] else "Yes") as judge:
        sources = ["answer", f"2:{tmp_path}/rewards.py:echoed", f"judge:{judge.name}"]
        flags = [f"--rubric={tmp_path}/rubric.py:rubric", *(f"--reward={source}" for source in sources)]
        _, [first, *_, last] = evaluate(f"{AGENTS}:answer", *flags)
    assert (first.reward, last.reward) == (5, 0.25)
    assert last.scores == {"answer": 0, "echoed": 0, "judge": 0, "right": 0, "asked": 1}


@pytest.mark.parametrize("forks", [True, False], ids=["linux", "macos"])
def test_how_an_episode_goes_wrong(evaluate, tmp_path, monkeypatch, forks):
    monkeypatch.setattr(starters, "FORKS", forks)
    expected = {
        "-3": ("done", -3, ""),
        "{": ("failed", -6, "JSONDecodeError"),
        "NaN": ("failed", -6, "finite"),
        "null": ("failed", -6, "give --reward or --rubric"),
        "die": ("failed", -6, "code 3"),
        "loop": ("failed", -6, "--max-turns"),
        "before": ("crash", -6, "KeyError"),
        "offline": ("crash", -6, "no database"),
        "caught": ("crash", -6, "server failed"),
        "hang": ("timeout", -6, "within 5 s"),
        "1": ("done", 1, ""),
    }
    tasks = [{"how": how, "pids": str(tmp_path / "pids")} for how in expected]
    found, episodes = evaluate(f"{AGENTS}:misbehave", "--timeout=5", "--max-turns=3", "--concurrency=1", tasks=tasks)
    for episode, (ending, reward, said) in zip(episodes, expected.values(), strict=True):
        assert (episode.ending, episode.reward) == (ending, reward) and said in episode.error
    assert "return json.loads(how)" in found["result"]["log"]
    assert_ended((tmp_path / "pids").read_text().split())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_the_command(endpoint, tmp_path, number):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"how": "hang", "pids": str(pids := tmp_path / "pids")}])
    flags = ["--agent", f"{AGENTS}:misbehave", "--model", endpoint.name, "--eval-data", tasks]
    start = "import signal; signal.signal(2, signal.default_int_handler); from tinsmith.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", start, "eval", *flags]) as command:
        while not (pids.exists() and pids.read_text()):
            assert command.poll() is None
            time.sleep(0.05)
        children = [child.pid for child in psutil.Process(command.pid).children(recursive=True)]
        command.send_signal(number)
    assert len(children) == 3 and command.returncode == (130 if number == signal.SIGINT else -number)
    assert_ended(children)


@pytest.mark.parametrize(
    ("agent", "flag", "said"),
    [
        (f"{AGENTS}:absent", "--seed=0", "has no function or class absent"),
        ("no-such-program --fast", "--seed=0", "neither FILE.py:FUNCTION nor a command"),
        ("echo 1", "--seed=0", "OPENAI_BASE_URL"),
        ("sh -c 'echo out of tin >&2; exit 4'", "--seed=0", "code 4\nout of tin"),
        ("true", "--difficulty=0", "--difficulty does not apply with --agent"),
        ("true", "--template-option=a=1", "--template-option does not apply with --agent"),
        ("true", "--env=http://127.0.0.1:1", "either --env or --agent"),
        ("true", "--role=agent=m", "two roles named"),
    ],
)
def test_what_cannot_run(evaluate, agent, flag, said):
    assert said in evaluate(agent, flag, fail=True)


@pytest.fixture(scope="module")
def primed(embedded):
    """It says a digit or a capital, and stops."""
    chats = [[user(f"{prompt}?"), assistant(reply)] for prompt in "abcd" for reply in "1XQZ"]
    return prime(embedded, [reply for chat in chats for reply in Renderer(byte_tokenizer()).replies(chat)])


@pytest.fixture
def train(service, primed, tmp_path):
    def train(agent, *flags, fail=False, letters="abc"):
        rows = [{"question": f"{letter}?", "split": "train"} for letter in letters]
        tasks = write_rows(tmp_path / "tasks.jsonl", [*rows, {"question": "d?", "split": "test"}])
        sizes = ["--batch-size=2", "--learning-rate=3e-3", "--concurrency=4", "--schedule=constant", "--json"]
        given = ["--agent", f"{AGENTS}:{agent}", "--data", tasks, "--model", primed, "--out", tmp_path / "out"]
        return tinsmith_command(service, "train", "agent", *given, *sizes, *flags, fail=fail)

    return train


def test_it_learns_and_resumes(train, client, tmp_path):
    train("digits", "--steps=2")
    assert "task file's SHA-256" in train("digits", "--steps=6", letters="ab", fail=True)
    outcome = train("digits", "--steps=6")
    _, first, *_, last = lines = read_rows(tmp_path / "out/metrics.jsonl")
    assert last["success"] > first["success"] + 0.3 and last["ended/failed"] < first["ended/failed"]
    assert max(line.get("sampler_gap", 0) for line in lines) < 1e-4 and "sampler_gap" in first
    episodes = read_trajectories(tmp_path / "out/trajectories/step-1.jsonl")
    assert {episode.reward for episode in episodes if episode.ending == "failed"} == {-4}
    whole = next(episode for episode in episodes if episode.success)
    roles = [[segment.role for segment in sequence.segments] for sequence in whole.sequences]
    assert roles == [["context", "action"] * 2, ["context", "action"]]
    assert "sum up" in str(client.create_rest_client().list_rollouts(outcome["run_id"]).result())
    assert "--echo does not apply" in train("digits", "--echo=0.1", fail=True)


def test_an_overflow_is_penalised_and_a_lost_record_is_not_trained_on(train, tmp_path, monkeypatch):
    metrics = train("overflow", "--steps=1")["metrics"]
    assert 0 < metrics["ended/failed"] == 16 * (1 - metrics["reward"]) and metrics["grad_norm"] > 0

    def finish(episode, finish=Episode.finish):
        if (record := finish(episode)).overflowed:
            raise EpisodeLostError("it expired")
        return record

    monkeypatch.setattr(Episode, "finish", finish)
    assert "nothing was trained" in train("overflow", "--steps=1", "--out", tmp_path / "lost", fail=True)
    assert read_rows(tmp_path / "lost/metrics.jsonl")[1]["ended/lost"] == metrics["ended/failed"]


@pytest.mark.parametrize("runs", [1, 2])
def test_each_role_is_compared_only_with_itself(train, primed, model, client, tmp_path, monkeypatch, runs):
    taught = {}

    def update(loop, trainer, data, loss, options, update=Loop.update):
        for datum in data:
            prompt, reply = byte_tokenizer().decode(datum.model_input.to_ints()).split("assistant\n")
            better = sum(datum.loss_fn_inputs["advantages"].tolist()) > 0
            taught.setdefault((prompt.split("?")[0][-1], better), set()).add((trainer.model_id, reply))
        return update(loop, trainer, data, loss, options)

    monkeypatch.setattr(Loop, "update", update)
    second = "--role=two" if runs == 1 else f"--train-role=two={primed}"
    outcome = train("duel", "--steps=1", "--role=one", second, f"--role=user={model}")
    path = outcome["roles"].get("two", outcome["path"])
    assert taught["a", True] == {(outcome["run_id"], "1")} and taught["b", True] == {(path.split("/")[2], "X")}
    assert len(taught) == 4 and len({path, outcome["path"]}) == runs
    assert client.create_sampling_client(path).weight_version
    metrics = outcome["metrics"]
    assert metrics["reward"] == metrics["reward/one"] < 10 < metrics["reward/two"] and "reward/user" not in metrics
    assert max(metrics["sampler_gap"], metrics.get("sampler_gap/two", 0)) < 1e-4


def test_the_guides_agent_pays_for_the_depot_that_holds_the_order(evaluate, endpoint, tmp_path):
    def answer(body):
        said = body["messages"][-1]["content"]
        held = re.search(r"held in (\w+),", said)  # It misses a depot that comes last.
        name, arguments = "call", {"city": held and held[1]}
        if order := re.search(r"\d+", said):
            name, arguments = "track", {"order": int(order[0])}
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        }

    example, endpoint.answer = Path(__file__).parents[3] / "examples/support", answer
    subprocess.run([sys.executable, example / "make_data.py"], cwd=tmp_path, check=True)
    _, episodes = evaluate(f"{example}/agent.py:run", "--concurrency=2", tasks=read_rows(tmp_path / "tasks.jsonl")[:8])
    assert [each.success for each in episodes] == [
        not each.task["status"].endswith(each.task["depot"]) for each in episodes
    ]
    assert {each.success for each in episodes} == {True, False}
