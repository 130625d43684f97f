"""Metrics reach the real trackers, offline: each step once, through sweeps, resumes and outages."""

import importlib
import os
import socket
import struct
import subprocess
import sys
import threading
from collections import defaultdict
from dataclasses import replace

import pytest

import tinsmith
from tests.support.commands import read_rows
from tinsmith.recipes import sft, sweep
from tinsmith.recipes.parts import Run
from tinsmith.recipes.parts.trackers import feed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    from mlflow import MlflowClient

    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        patch.chdir(folder)
        yield MlflowClient()


@pytest.fixture(scope="module", autouse=True)
def wandb_home(tmp_path_factory):
    import wandb

    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


@pytest.fixture
def config(model, pairs, tmp_path):
    small = {"steps": 5, "batch_size": 2, "rank": 2, "save_every": 2, "eval_every": 2, "chat_template": False}
    return sft.SftConfig(model=model, data=read_rows(pairs), out=tmp_path / "out", **small)


def points(config):
    lines = read_rows(config.out / "metrics.jsonl")
    return sorted((line["step"], name, value) for line in lines for name, value in line.items() if name != "step")


def in_mlflow(mlflow, config):
    """Each run by its name, with its points."""
    found = {}
    for run in mlflow.search_runs([mlflow.get_experiment_by_name(config.mlflow).experiment_id]):
        history = [each for name in run.data.metrics for each in mlflow.get_metric_history(run.info.run_id, name)]
        assert run.info.run_name not in found
        found[run.info.run_name] = run, sorted((each.step, each.key, each.value) for each in history)
    return found


def in_wandb(config):
    """The records of each offline file, by kind. A file is a LevelDB log: pieces of records, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(config.out.glob("wandb/offline-run-*/*.wandb")):
        content, at, pieces, records = path.read_bytes(), 7, b"", defaultdict(list)
        while at < len(content):
            _, size, kind = struct.unpack_from("<IHB", content, at)
            pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if kind in (1, 4):
                record, pieces = Record.FromString(pieces), b""
                records[name := record.WhichOneof("record_type")].append(getattr(record, name))
        yield records


def wandb_points(records):
    items = [(line.step.num, each.key or each.nested_key[0], each) for line in records["history"] for each in line.item]
    return sorted((step, name, float(each.value_json)) for step, name, each in items if not name.startswith("_"))


def untimed(points):
    return [point for point in points if point[1] != "seconds"]


def fail_at(step, config, client, monkeypatch, error):
    update = Run.update

    def failing(run, *rest):
        if run.step == step:
            raise error
        return update(run, *rest)

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(Run, "update", failing)
        sft.train(config, client)


def test_each_run_of_a_sweep_is_tracked_apart(config, client, mlflow, capfd):
    config, grid = replace(config, wandb="team/tests", mlflow="sweeps"), {"learning_rate": [1e-3, 1e-2]}
    assert not sweep.train(sft.train, config, client, grid).errors
    assert capfd.readouterr().out == ""
    for name, own in sweep.members(config, grid).items():
        run, logged = in_mlflow(mlflow, config)[f"out/{name}"]
        assert (logged, run.info.status, run.data.tags["sweep"]) == (points(own), "FINISHED", "out")
        assert (run.data.params["learning_rate"], run.data.params["data"]) == (str(own.learning_rate), "in memory")

        [records] = in_wandb(own)
        run = records["run"][0]
        assert (run.entity, run.project, run.display_name, run.run_group) == ("team", "tests", f"out/{name}", "out")
        assert {each.key: each.value_json for each in run.config.update}["learning_rate"] == str(own.learning_rate)
        assert wandb_points(records) == points(own) and records["exit"][0].exit_code == 0
        assert "finished" in str(records["summary"]) and "ab?" not in str(records)
        assert not any(each.args for each in records["environment"]) and not records["output_raw"]


def test_a_resume_continues_the_tracked_run(config, client, mlflow, monkeypatch):
    config = replace(config, mlflow="resumes", wandb="tests")
    fail_at(3, config, client, monkeypatch, ValueError("no answer from https://me:hunter2@host/a?b=hunter2"))
    run, _ = in_mlflow(mlflow, config)["out"]
    assert (run.info.status, run.data.tags["reason"]) == ("FAILED", "ValueError: no answer from https://host/a")
    sft.train(replace(config, steps=6), client)

    run, logged = in_mlflow(mlflow, config)["out"]
    assert (logged, run.info.status, run.data.tags["resumed.steps"]) == (points(config), "FINISHED", "6")
    first, second = in_wandb(config)
    assert first["run"][0].run_id == second["run"][0].run_id
    assert (first["exit"][0].exit_code, second["exit"][0].exit_code) == (1, 0)
    assert wandb_points(first) + wandb_points(second) == points(config)


@pytest.mark.parametrize("step", [2, 4], ids=["before a checkpoint", "after one"])
def test_steps_that_are_taken_again_are_logged_once(config, client, mlflow, monkeypatch, step):
    config = replace(config, mlflow=f"again-{step}", wandb="tests")
    fail_at(step, config, client, monkeypatch, KeyboardInterrupt())
    assert in_mlflow(mlflow, config)["out"][0].info.status == "KILLED"
    sft.train(config, client)
    assert untimed(in_mlflow(mlflow, config)["out"][1]) == untimed(points(config))
    assert untimed([point for file in in_wandb(config) for point in wandb_points(file)]) == untimed(points(config))


def test_offline_steps_that_a_kill_lost_are_sent_again(config, client, monkeypatch):
    config = replace(config, wandb="tests")
    with monkeypatch.context() as patch:
        patch.setattr(feed.Feeds, "end", lambda *_: None)
        fail_at(4, config, client, monkeypatch, KeyboardInterrupt())
    importlib.import_module("wandb").teardown()
    sft.train(config, client)
    assert wandb_points([*in_wandb(config)][-1]) == points(config)


def test_a_tracker_that_is_added_later_gets_every_step(config, client, mlflow):
    sft.train(config, client)
    sft.train(config := replace(config, mlflow="later"), client)
    assert in_mlflow(mlflow, config)["out"][1] == points(config)


def test_a_tracker_that_fails_and_hangs_costs_no_step(config, client, mlflow, monkeypatch, capfd):
    from tinsmith.recipes.parts.trackers.mlflow import Mlflow

    log, outcome, trained, calls = Mlflow.log, Run.outcome, threading.Event(), []

    def unreliable(tracker, lines):
        calls.append(lines)
        if len(calls) == 1:
            log(tracker, lines)  # Only its answer is lost.
            raise ConnectionError("out of reach")
        assert trained.wait(60)
        log(tracker, lines)

    monkeypatch.setattr(Mlflow, "log", unreliable)
    monkeypatch.setattr(Run, "outcome", lambda run: trained.set() or outcome(run))
    assert sft.train(config := replace(config, mlflow="outage"), client).steps == 5
    assert capfd.readouterr().err.count("Warning: --mlflow outage failed") == 1
    assert in_mlflow(mlflow, config)["out"][1] == points(config)


def test_a_tracker_that_cannot_start_is_an_error_before_training(config, tenant, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(tinsmith.TinsmithError, match=r"pip install '\.\[wandb\]'"):
        patch.setitem(sys.modules, "wandb", None)
        sft.train(replace(config, wandb="tests"), tenant.client)
    with pytest.raises(tinsmith.BadRequestError, match="cannot start"):
        sft.train(replace(config, wandb="a?b"), tenant.client)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(tinsmith.TinsmithError, match="no answer"):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setattr(feed, "START_SECONDS", 0.5)
        sft.train(replace(config, mlflow="tests"), tenant.client)
    assert not tenant.rest.list_training_runs().result().training_runs and not config.out.exists()


def test_a_missing_key_is_named(tmp_path):
    code = "from tinsmith.recipes.parts.trackers.wandb import Wandb; Wandb('tests')"
    variables = os.environ | {"WANDB_MODE": "online", "HOME": str(tmp_path), "NETRC": str(tmp_path / "none")}
    ended = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, cwd=tmp_path)
    assert b"needs a key: set WANDB_API_KEY" in ended.stderr
