"""The SDK and the command on Windows' CPython under Wine, against a service on Linux, whose results are the oracle."""

import gzip
import json
import signal
import subprocess

import psutil
import pytest

from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.deployment import wait_for
from tests.support.jobs import assert_same
from tests.support.wine import PYTHON, Windows, wine_running

pytestmark = pytest.mark.slow

TEXT = "Zinn ist weich, 锡 🥫"
ROWS = [{"prompt": f"{TEXT} {number}?", "completion": f"é{number}", "answer": str(number)} for number in range(12)]
# A reward runs inside the recipe's process, so it can hold the recipe at an exact point.
REWARD = """
import itertools, os, pathlib, time
calls = itertools.count(1)
def first(tokens):
    if next(calls) == 10 and "HOLD" in os.environ:
        pathlib.Path("held").touch()
        while pathlib.Path("held").exists():
            time.sleep(0.05)
    return tokens[0] / 256
"""
AGENT = """
import json, os, subprocess, sys, time, urllib.request

def run(task):
    print("锡", file=sys.stderr)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", "left behind"])
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": task["how"]}], "max_tokens": 2})
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body.encode()).read()
    if task["how"] == "die":
        os._exit(3)
    if task["how"] == "hang":
        open("held", "w").close()
        time.sleep(600)
    return {"reward": 1, "scores": {"keys": int("TINSMITH_API_KEY" in os.environ)}}

if __name__ == "__main__":
    print(json.dumps(run(json.load(sys.stdin))))
"""


@pytest.fixture(scope="module")
def wine():
    with wine_running():
        yield


@pytest.fixture
def windows(wine, embedded):
    with (windows := Windows(embedded)).temporary:
        yield windows


def running_in(windows, word=""):
    """The Python processes that a test started, which are those in its folder."""
    found = (each.info | {"process": each} for each in psutil.process_iter(["cwd", "cmdline"]))
    own = [each for each in found if each["cwd"] == str(windows.folder.resolve()) and each["cmdline"]]
    return [each["process"] for each in own if "python.exe" in each["cmdline"][0] and word in " ".join(each["cmdline"])]


def send(windows, word, number):
    """Wine turns SIGINT into Ctrl-C. The interpreter is the one of the processes that is not the launcher."""
    [interpreter] = [each for each in running_in(windows, word) if "Scripts" not in each.cmdline()[0]]
    interpreter.send_signal(number)


def held(windows, process):
    wait_for(lambda: (windows.folder / "held").exists() or process.poll() is not None, 200)
    assert process.poll() is None, process.communicate()


def test_what_needs_linux_says_so(windows):
    listing = windows.tinsmith("--help")
    assert "serve       Needs Linux" in listing and "train " in listing
    assert "tinsmith serve needs Linux" in windows.tinsmith("serve", "--model", "any", code=1)
    assert "tinsmith demo needs Linux" in windows.tinsmith("demo", code=1)
    script = "from tinsmith.envs.sandbox import *\ntry: require_sandbox()\nexcept SandboxError as error: print(error)"
    assert "bubblewrap, which needs Linux" in windows.python("-c", script)


def test_a_closed_pipe_ends_a_command_quietly(windows):
    script = """
import subprocess, sys
command = subprocess.Popen([sys.executable, "-m", "tinsmith", "completion", "fish"], stdout=-1, stderr=-1)
command.stdout.close()
print(command.stderr.read(), command.wait())
"""
    assert windows.python("-c", script).strip() == "b'' 1"


def test_files_are_read_as_on_linux(windows, embedded, model):
    (shards := windows.folder / "shards").mkdir()
    lines = ["prompt,completion,answer", *(f'"{row["prompt"]}",{row["completion"]},1' for row in ROWS)]
    (shards / "a.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (shards / "B.jsonl.gz").write_bytes(gzip.compress(json.dumps(ROWS[0] | {"prompt": f"First, {TEXT}"}).encode()))
    there = windows.tinsmith("data", "check", windows.path("shards/*"), "--model", model)
    here = tinsmith_command(embedded, "data", "check", shards / "*", "--model", model)
    assert there.strip().replace(windows.path("shards") + "\\", f"{shards}/") == here
    assert f"First, {TEXT}" in there
    assert "datasets extra" in windows.tinsmith("data", "check", "owner/name:test", code=1)


def test_a_prompt_stays_as_it_was_typed_or_piped(windows, embedded, model):
    (windows.folder / "a file for the star to match").touch()
    flags = ["--model", model, "--max-tokens=12", "--temperature=1", "--seed=1", "--json"]
    assert windows.tinsmith("sample", "*", *flags) == tinsmith_command(embedded, "sample", "*", *flags)
    piped = windows.tinsmith("sample", *flags, given=TEXT.encode("utf-8-sig"))
    assert piped == tinsmith_command(embedded, "sample", TEXT, *flags)


def test_a_recipe_is_stopped_and_killed_and_ends_as_on_linux(windows, embedded, model, tmp_path):
    data, out = write_rows(windows.folder / "rows.jsonl", ROWS), windows.folder / "out"
    (windows.folder / "mine.py").write_text(REWARD)
    flags = ["--model", model, "--steps=7", "--batch-size=2", "--group-size=2", "--max-tokens=4", "--save-every=2"]
    flags += ["--eval-share=0", "--learning-rate=3e-3", "--rank=4", "--reward=answer", "--json"]
    own = ["--data", windows.path("rows.jsonl"), "--out=out", f"--reward=2:{windows.path('mine.py')}:first"]
    command = ["train", "grpo", *flags, *own]

    held(windows, process := windows.start("-m", "tinsmith", *command, HOLD="1"))
    assert "another recipe is writing" in windows.tinsmith(*command, code=5)
    send(windows, "grpo", signal.SIGINT)
    (windows.folder / "held").unlink()
    assert b"saving after this step" in process.communicate()[1] and process.returncode == 130
    assert json.loads((out / "state.json").read_bytes())["step"] == 3

    held(windows, process := windows.start("-m", "tinsmith", *command, HOLD="1"))
    send(windows, "grpo", signal.SIGKILL)
    process.communicate()
    assert json.loads((out / "state.json").read_bytes())["step"] == 4

    there = windows.tinsmith(*command)
    own = ["--data", data, "--out", tmp_path / "out", f"--reward=2:{windows.folder}/mine.py:first"]
    tinsmith_command(embedded, "train", "grpo", *flags, *own)
    rewards = [[line.get("reward") for line in read_rows(each / "metrics.jsonl")] for each in (out, tmp_path / "out")]
    assert rewards[0] == pytest.approx(rewards[1]) and len(set(rewards[0])) > 4

    windows.tinsmith("checkpoint", "export", there["path"], windows.path("adapter"))
    tinsmith_command(embedded, "checkpoint", "export", there["path"], tmp_path / "adapter")
    assert contents(windows.folder / "adapter") == contents(tmp_path / "adapter")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_sweep_from_a_settings_file(windows, model):
    write_rows(windows.folder / "rows.jsonl", ROWS)
    settings = f"# {TEXT}\r\ndata = '''{windows.path('rows.jsonl')}'''\r\nsteps = 2\r\neval-share = 0.3\r\n"
    (windows.folder / "sft.toml").write_bytes(settings.encode("utf-8-sig"))
    flags = ["--model", model, "--config=sft.toml", "--out=rates", "--sweep=learning-rate=1e-9,1e-2"]
    best = windows.tinsmith("train", "sft", *flags).strip()
    assert best in (windows.folder / "rates/learning-rate-0.01/state.json").read_text()


def test_a_detached_job_ends_as_a_local_run_on_linux(windows, embedded, model, tmp_path):
    data, flags = write_rows(windows.folder / "rows.jsonl", ROWS), ["--model", model, "--steps=2", "--rank=4"]
    job_id = windows.tinsmith("train", "sft", *flags, "--data", windows.path("rows.jsonl"), "--detach").strip()
    job = windows.tinsmith("jobs", "follow", job_id, "--json")
    windows.tinsmith("jobs", "download", job_id, "job")
    local = tinsmith_command(embedded, "train", "sft", *flags, "--data", data, "--out", tmp_path, "--json")
    assert_same(embedded, job, windows.folder / "job", local, tmp_path)


def test_ctrl_c_ends_a_wait_for_a_future(windows):
    script = "from tinsmith.futures import *\ntry: open('held', 'w').close(); APIFuture(Promise()).result()\n"
    held(windows, process := windows.start("-c", script + "except KeyboardInterrupt: print('interrupted')"))
    send(windows, "Promise", signal.SIGINT)
    assert process.communicate(timeout=60)[0].strip() == b"interrupted"


def test_a_second_ctrl_c_ends_any_wait_of_a_command(windows):
    script = """
import threading
from tinsmith.cli import main
main.command("wait")(lambda: (open("held", "w").close(), threading.Event().wait()))
main(["wait"])
"""
    (windows.folder / "wait.py").write_text(script)
    held(windows, process := windows.start("wait.py"))
    for _ in range(2):
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        send(windows, "wait.py", signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130


def test_a_file_is_replaced_once_its_reader_lets_go(windows):
    script = """
import pathlib, threading
from tinsmith.systems.files import put_in_place
(draft := pathlib.Path("draft")).write_bytes(b"new"), (path := pathlib.Path("state")).write_bytes(b"old")
reader = path.open("rb")
try:
    draft.replace(path)
except PermissionError:
    threading.Timer(0.3, reader.close).start()
    put_in_place(draft, path)
    print(path.read_bytes())
"""
    assert windows.python("-c", script).strip() == "b'new'"


def test_formulas_need_the_math_extra_and_are_graded_within_limits(windows, model):
    write_rows(windows.folder / "rows.jsonl", [*ROWS, {"prompt": "x + x?", "answer": "2x"}])
    said = windows.tinsmith("train", "grpo", "--model", model, "--data=rows.jsonl", "--out=out", code=1)
    assert "rows.jsonl:13" in said and "math extra" in said
    # Wine 8 does not tell another process's processor time, so the limit on memory has to end the tower of powers.
    script = """
from tinsmith.recipes.rl import algebra_script, answers
print(answers.grade("x + x", "2x"), answers.grade("3x", "2x"))
algebra_script.BYTES = 2**20
print(answers.grade("$9^{9^{9^9}}$", "2x"))
"""
    assert windows.python("-c", script, math=True).split() == ["1.0", "0.0", "0.0"]
    wait_for(lambda: not running_in(windows))


@pytest.mark.parametrize("kind", ["function", "command"])
def test_an_agent_plays_and_leaves_no_process(windows, model, kind):
    (windows.folder / "agent.py").write_text(AGENT)
    program = "Z:" + str(PYTHON).replace("/", "\\")
    agent = f"{windows.path('agent.py')}:run" if kind == "function" else f'"{program}" "{windows.path("agent.py")}"'
    command = ["eval", "--agent", agent, "--model", model, "--eval-data=tasks.jsonl", "--concurrency=1"]
    write_rows(windows.folder / "tasks.jsonl", [{"how": how} for how in ("well", "die", "again")])
    windows.tinsmith(*command, "--out=episodes.jsonl")
    episodes = read_rows(windows.folder / "episodes.jsonl")
    assert [episode["ending"] for episode in episodes] == ["done", "failed", "done"]
    assert episodes[0]["scores"] == {"keys": 0} and episodes[1]["log"] == "锡" and "code 3" in episodes[1]["error"]
    wait_for(lambda: not running_in(windows))

    write_rows(windows.folder / "tasks.jsonl", [{"how": "hang"}])
    held(windows, process := windows.start("-m", "tinsmith", *command))
    assert running_in(windows, "left behind")
    send(windows, "--eval-data", signal.SIGKILL if kind == "function" else signal.SIGINT)
    process.communicate(timeout=60)
    wait_for(lambda: not running_in(windows))
