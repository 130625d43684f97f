"""A sweep's runs equal lone ones, whatever happens to the others, and every run says what it was for."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from click.testing import CliRunner

import tinsmith
from tests.support.commands import read_rows, tinsmith_command
from tests.support.services import probe
from tinsmith.cli import main
from tinsmith.recipes import dpo, grpo, ppo, rlhf, sft, sweep
from tinsmith.recipes.parts import Run, display
from tinsmith.recipes.parts.peers import Peers

slow = pytest.mark.slow
RL = {"max_tokens": 3, "group_size": 2, "reward": "tests.sdk.recipes.rewards:first_token", "eval_rows": 2}
RECIPES = {
    "sft": (sft.train, sft.SftConfig, {}),
    "dpo": (dpo.train, dpo.DpoConfig, {}),
    "grpo": (grpo.train, grpo.GrpoConfig, RL),
    "ppo": (ppo.train, ppo.PpoConfig, RL),
    "rlhf": (rlhf.train, rlhf.RlhfConfig, RL | {"sft_steps": 1, "reward_steps": 1}),
}


@pytest.fixture
def recipe(model, pairs, tmp_path):
    def recipe(method, out="out", **changes):
        train, kind, own = RECIPES[method]
        small = {"model": model, "data": pairs, "chat_template": False, "steps": 3, "batch_size": 2, "rank": 2}
        return train, kind(**small | own | changes, out=tmp_path / out)

    return recipe


@pytest.fixture
def command(service, model, pairs, tmp_path):
    """The arguments and the environment of a small `tinsmith train`."""

    def command(method, *flags, out="out"):
        small = ["--model", model, "--data", pairs, "--no-chat-template", "--batch-size=2", "--rank=2"]
        arguments = map(str, ["train", method, *small, "--out", tmp_path / out, *flags])
        return {"args": list(arguments), "env": {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}}

    return command


def result(client, path, folder):
    lines = [line | {"seconds": 0} for line in read_rows(folder / "metrics.jsonl")]
    weights = probe(trainer := client.create_training_client_from_state(path))
    client.create_rest_client().delete_training_run(trainer.model_id).result()
    return lines, weights


def runs_of(rest):
    return rest.list_training_runs(limit=100).result().training_runs


@slow
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_each_run_equals_its_lone_run_bit_for_bit(recipe, client, method):
    train, config = recipe(method)
    grid = {"learning_rate": [1e-3, 1e-2], "seed": [0, 1]}
    swept, results = sweep.train(train, config, client, grid), []
    for name, own in sweep.members(config, grid).items():
        lone = replace(own, out=config.out / "lone" / name)
        results.append(result(client, swept.outcomes[name].path, own.out))
        assert results[-1] == result(client, train(lone, client).path, lone.out)
    assert len({str(each) for each in results}) == 4


@slow
def test_the_command_prints_the_best_checkpoint(command, service, tmp_path):
    rates = command("sft", "--steps=4", "--sweep=learning-rate=1e-6,1e-2,1e-4", out="best-of-three")
    done = CliRunner().invoke(main, **rates)
    states = {path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("*/*/state.json")}
    losses = {name: read_rows(tmp_path / "best-of-three" / name / "metrics.jsonl")[-1]["eval/loss"] for name in states}
    assert (done.exit_code, len(losses), min(losses, key=losses.get)) == (0, 3, "learning-rate-0.01")
    assert done.stdout == states["learning-rate-0.01"]["checkpoints"]["policy"] + "\n"
    assert re.search(r"^learning-rate-0.0001: step 2/4, [\d.]+ s\S+, 0:00:\d\d left: loss", done.stderr, re.M)
    table = tinsmith_command(service, "runs", "compare", "best-of-three")
    assert table.splitlines()[0] in done.stderr and "best-of-three/learning-rate-0.01" in table.splitlines()[-1]


@slow
def test_a_deleted_run_does_not_cost_the_others_result(recipe, tenant, capfd):
    train, config = recipe("sft", steps=1)
    [first] = sweep.train(train, config, tenant.client, {"seed": [0]}).outcomes.values()
    tenant.rest.delete_training_run(first.run_id).result()
    assert sweep.train(train, config, tenant.client, {"seed": [0, 1]}).best == "seed-1"
    assert "seed-0: Warning: its run has been deleted" in capfd.readouterr().err


@slow
def test_rows_that_can_be_read_only_once_reach_every_run(recipe, client, pairs):
    train, config = recipe("sft", out="a " * 20 + "name", data=iter(read_rows(pairs)), steps=1)
    swept = sweep.train(train, config, client, {"max_length": [50, 60]})
    assert (len(swept.outcomes), swept.errors) == (2, {})


@slow
def test_no_run_starts_unless_all_can(recipe, tenant):
    train, config = recipe("grpo", temperature=0.5)
    for grid in [{"reward": ["length", "missing.py:f"]}, {"model": [config.model, "none"]}, {"max_length": [50, 2]}]:
        with pytest.raises(tinsmith.TinsmithError, match=r"missing\.py|none|the limit is 2"):
            sweep.train(train, config, tenant.client, grid)
    assert runs_of(tenant.rest) == []


@slow
@pytest.mark.parametrize(("method", "setting"), [("ppo", "critic"), ("rlhf", "critic"), ("rlhf", "reference")])
def test_no_run_starts_if_a_later_model_is_missing(recipe, tenant, model, method, setting):
    with pytest.raises(tinsmith.TinsmithError, match="missing"):
        sweep.train(*recipe(method), tenant.client, {setting: [model, "missing"]})
    assert runs_of(tenant.rest) == []


@slow
def test_one_failure_does_not_stop_the_others(command, client):
    rewards = ",".join(f"tests.sdk.recipes.rewards:{name}" for name in ("broken", "first_token"))
    flags = ["--steps=2", "--max-tokens=3", "--group-size=2", "--eval-rows=2", f"--sweep=reward={rewards}"]
    done = CliRunner().invoke(main, **command("grpo", *flags, out="one-fails"))
    assert done.exit_code == 1 and done.stdout.startswith("tinsmith://") and "1 of 2 runs failed" in done.stderr
    runs = {run.ending: run for run in runs_of(client.create_rest_client()) if run.record.sweep == "one-fails"}
    assert runs.keys() == {"finished", "failed"} and "broken gave nan" in runs["failed"].ending_reason


@slow
@pytest.mark.parametrize(("method", "critic", "limit"), [("ppo", True, 3), ("rlhf", False, 1)])
def test_runs_wait_for_a_place(recipe, tenant, model, method, critic, limit):
    tenant.limit(open_runs=limit)
    train, config = recipe(method, steps=1, critic=model if critic else None)
    swept = sweep.train(train, config, tenant.client, {"seed": [0, 1]})
    assert (len(swept.outcomes), swept.errors) == (2, {})
    records = {(run.record.name, run.record.recipe, run.record.role, run.ending) for run in runs_of(tenant.rest)}
    others = [("", "ppo", "critic")] if critic else [("/sft", "sft", "policy"), ("/reward-0", "reward", "reward")]
    for stage, *rest in [("", method, "policy"), *others]:
        assert (f"out/seed-1{stage}", *rest, "finished") in records


@slow
def test_a_run_that_needs_more_than_the_quota_fails(recipe, tenant, model):
    tenant.limit(open_runs=1)
    swept = sweep.train(*recipe("ppo", critic=model), tenant.client, {"seed": [0, 1]})
    assert [type(error) for error in swept.errors.values()] == [tinsmith.QuotaExceededError] * 2


# A reward runs inside the sweep's process. Each run loads a copy, and the first to get this far sends the signal.
REWARD = """
import itertools, os
calls = itertools.count(1)
def first(tokens):
    if next(calls) == 15 and (number := os.environ.pop("SIGNAL", None)):
        os.kill(os.getpid(), int(number))
    return tokens[0] / 256
"""


@slow
@pytest.mark.parametrize(("signal", "code"), [(2, 130), (9, -9)], ids=["Ctrl-C", "kill"])
def test_a_sweep_resumes_with_more_values(command, tenant, tmp_path, signal, code):
    client = tenant.client
    (tmp_path / "mine.py").write_text(REWARD)
    flags = [f"--reward={tmp_path}/mine.py:first", "--max-tokens=3", "--group-size=2", "--eval-rows=2", "--steps=7"]
    flags += ["--json", "--sweep=learning-rate=1e-3,1e-2", f"--save-every={2 if signal == 9 else 100}"]
    first = command("grpo", *flags, out=(out := f"signal-{signal}"))
    variables = os.environ | tenant.environment | {"SIGNAL": str(signal)}
    ended = subprocess.run([sys.executable, "-m", "tinsmith", *first["args"]], env=variables, capture_output=True)
    assert ended.returncode == code and b"Traceback" not in ended.stderr, ended.stderr
    saved = [json.loads(path.read_text())["step"] for path in tmp_path.glob("*/*/state.json")]
    assert len(saved) == 2 and 0 < max(saved) < 7
    if signal == 2:
        endings = [run.ending for run in runs_of(client.create_rest_client()) if run.record.sweep == out]
        assert min(saved) > 0 and endings == ["interrupted"] * 2

    def results(out):
        tenant.limit(open_runs=2)  # The killed runs must give up their places.
        arguments = command("grpo", *flags, "--sweep=learning-rate=3e-3", out=out)["args"]
        runs = json.loads(CliRunner().invoke(main, arguments, env=tenant.environment).stdout)["runs"]
        tenant.limit(lift=["open_runs"])
        return {name: result(client, run["path"], tmp_path / out / name) for name, run in runs.items()}

    assert len(resumed := results(out)) == 3 and resumed == results("undisturbed")


@slow
def test_a_run_records_its_work_and_its_ending(recipe, tenant, monkeypatch):
    train, config = recipe("sft", steps=4, save_every=2, learning_rate=2e-3)
    update = Run.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "update", lambda run, *rest: 1 / 0 if run.step == 4 else update(run, *rest))
        train(config, tenant.client)
    outcome = train(config, tenant.client)
    assert train(config, tenant.client) == outcome
    train(replace(config, out=config.out / "other", eval_rows=2), tenant.client)

    other, resumed, failed = runs_of(tenant.rest)
    assert (failed.ending, failed.ending_reason) == ("failed", "ZeroDivisionError: division by zero")
    assert (resumed.ending, resumed.held_out["eval/loss"]) == ("finished", outcome.metrics["eval/loss"])
    record = resumed.record
    assert (record.name, record.recipe, record.planned_steps, record.start_step) == ("out", "sft", 4, 2)
    assert (record.settings["learning_rate"], record.settings["data"]) == (2e-3, str(config.data))
    assert replace(failed.record, start_step=2) == record and other.record.series != record.series
    assert other.record.data_fingerprint == record.data_fingerprint != ""
    assert other.record.held_out_fingerprint != record.held_out_fingerprint


@slow
def test_a_run_that_was_cut_off_after_its_last_save_is_finished_by_the_same_command(recipe, tenant, monkeypatch):
    train, config = recipe("sft", steps=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "outcome", lambda run: 1 / 0)
        train(config, tenant.client)
    outcome, [run] = train(config, tenant.client), runs_of(tenant.rest)
    assert (run.training_run_id, run.ending, run.state) == (outcome.run_id, "finished", "released")


def test_the_pace_counts_only_the_steps_since_a_resume(monkeypatch):
    times = iter([1000, 1002, 1006, 1006.3, 0, 0.25])
    monkeypatch.setattr(display, "time", type("Clock", (), {"monotonic": lambda: next(times)}))
    pace = display.Pace(1300)
    assert [pace.mark(step) for step in range(98, 102)][:3] == [
        "step 98/1300",
        "step 99/1300, 2.0 s/step, 0:40:02 left",
        "step 100/1300, 3.0 s/step, 1:00:00 left",
    ]
    pace = display.Pace(9)
    assert [pace.mark(0), pace.mark(1)][1] == "step 1/9, 4.0 steps/s, 0:00:02 left"


@slow
def test_a_terminal_has_a_bar_for_each_run(command):
    own = command("sft", "--steps=30", "--sweep=seed=1,2")
    terminal = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "COLUMNS": "120", "NO_COLOR": "1"}
    done = CliRunner().invoke(main, own["args"], env=own["env"] | terminal)
    bar = r"seed-\d [━╸╺ ]+step \d+/30, [\d.]+ s\S+, \S+ left +loss \d"
    assert re.search(f"{bar}.*\n{bar}", done.stderr) and "left: " not in done.stderr
    assert re.fullmatch(r"tinsmith://\S+\n", done.stdout)


def test_runs_send_their_batches_together():
    peers, order = Peers(), []

    def early():
        peers.meet(patience=60)
        order.append("early")

    with peers.stepping():
        with peers.stepping():
            (thread := threading.Thread(target=early)).start()
            time.sleep(0.02)
            order.append("late")
            peers.meet(patience=60)
            thread.join()
            peers.meet(patience=0.01)  # It goes on without one that does not come.
            (thread := threading.Thread(target=early)).start()
        thread.join(10)  # And it does not wait for one that has ended.
    assert order == ["late", "early", "early"]
