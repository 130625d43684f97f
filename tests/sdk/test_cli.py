"""The commands that look after a service."""

import json
import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

import tinsmith
from tests.support.services import batch, train
from tinsmith.cli import main
from tinsmith.cli._runs import SERVICE_CURVES
from tinsmith_service.local.program import free_port
from tinsmith_worker.runs import step_curves


@pytest.fixture
def run(service):
    """Gives what a command prints, parsed if it is JSON, or its complaint if it is to `fail`."""

    def run(*arguments, key=service.key, fail=False):
        environment = {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": key}
        result = CliRunner().invoke(main, arguments, env=environment, color=True, catch_exceptions=False)
        assert bool(result.exit_code) == fail, result.output
        if fail:
            return result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def table(text):
    headings, *rows = (re.split(r" {2,}", line.strip()) for line in text.splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows]


def test_tenants(run, tenant):
    name = f"{tenant.name}-b"
    assert run("tenants", "create", name, "--json")["name"] == name
    run("tenants", "quota", name, "--tokens-per-day=1.5M", "--storage-bytes=2GiB", "--open-runs=3")
    [row] = table(run("tenants", "quota", name, "--open-runs=none", "--queued-tokens=0"))
    shown = [row[quota] for quota in ("TOKENS_PER_DAY", "STORAGE_BYTES", "OPEN_RUNS", "QUEUED_TOKENS")]
    assert shown == ["1,500,000", "2,147,483,648", "-", "0"]
    assert table(run("tenants", "quota", name)) == [row]
    assert row in table(run("tenants", "list"))
    assert "no tenant" in run("tenants", "quota", name, key=tenant.key.key, fail=True)


def test_keys(run, tenant):
    secret = run("keys", "create", "--tenant", tenant.name, "--role=read-only", "--name=ci", "--expires-in=30d")
    assert re.fullmatch(r"tml-\S+\n", secret)
    assert [row["name"] for row in run("tenants", "list", "--json", key=secret)] == [tenant.name]
    listed, _ = run("keys", "list", "--tenant", tenant.name, "--json")
    lifetime = datetime.fromisoformat(listed["expires_at"]) - datetime.fromisoformat(listed["created_at"])
    assert (listed["role"], listed["name"], round(lifetime.total_seconds() / 3600)) == ("read-only", "ci", 720)
    steps = [("expire", "--in=1h"), ("expire",), ("revoke",)]
    states = [table(run("keys", *step, listed["key_id"]))[0]["STATE"] for step in steps]
    assert states == ["active", "expired", "revoked"]
    assert "Error: " in run("tenants", "list", key=secret, fail=True)
    [event] = table(run("audit", "--tenant", tenant.name, "--limit=1"))
    assert (event["ACTION"], event["TARGET"]) == ("key.revoke", listed["key_id"])
    assert (event["BY"], event["BY_NAME"], event["TARGET_NAME"]) == ("first-admin", "an operator", "ci")


def test_an_operators_key_is_named_as_one(service, run, tenant):
    def create(*flags):
        environment = {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
        made = CliRunner().invoke(main, ["keys", "create", "--role=admin", *flags], env=environment)
        return "an operator's key" in made.stderr, table(run("keys", "list"))[0]["ROLE"]

    assert [create(), create("--tenant", tenant.name)] == [(True, "operator"), (False, "admin")]


def test_a_name_stays_text(run, tenant):
    name, own = "[red]é\x1b[2J\n\u202e", {"key": tenant.key.key}
    run("keys", "create", "--name", name, **own)
    shown = r"[red]é\x1b[2J\n\u202e"
    assert table(run("keys", "list", **own))[0]["NAME"] == shown
    assert table(run("audit", **own))[0]["DETAILS"] == f"name={shown}, role=member"
    assert run("keys", "list", "--json", **own)[0]["name"] == name


def test_usage_workers_and_runs(service, run, tenant, model):
    trainer, own = train(tenant.new_run(), [0]), {"key": tenant.key.key}
    assert [row["TRAINED_TOKENS"] for row in table(run("usage", "--since=1d", **own))] == ["45"]
    [earlier] = run("usage", "--tenant", tenant.name, "--until=2020-01-01", "--json")
    assert earlier["trained_tokens"] == 0
    assert (model, "ready") in [(row["MODEL"], row["STATE"]) for row in table(run("workers"))]
    with service.worker_frozen():
        trainer.forward(batch(0), "cross_entropy").future()
        trainer._writer.flush()
        assert run("runs", "cancel", trainer.model_id, **own) == "Cancelled 1 operation.\n"
    assert [(row["ID"], row["STATE"]) for row in table(run("runs", "list", **own))] == [(trainer.model_id, "running")]
    assert run("runs", "release", trainer.model_id, "--json", **own)["released_at"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("keys create --expires-in=30", "'30' is not a duration"),
        ("keys create --tenant=", "tenant is ''"),
        ("tenants quota x --tokens-per-day=5B", "'5B' is not a whole amount"),
        ("tenants quota x --open-runs=1.5", "'1.5' is not a whole amount"),
        ("tenants quota x --storage-bytes=9999999TiB", "is more than the largest limit"),
        ("usage --since=999999999999w", "is not a time"),
    ],
)
def test_a_bad_value_is_named(run, arguments, words):
    assert words in run(*arguments.split(), fail=True)


def test_a_runs_state_timeline_and_metrics(run, tenant):
    trainer, key = train(tenant.new_run(), [0]), tenant.key.key
    for step in (1, 2):
        trainer.log_metrics(step, {"reward": step / 4}).result()
    [row] = table(run("runs", "list", "--state=running", f"--tenant={tenant.name}"))
    assert (row["ID"], row["STEPS"], row["BATCH_REWARD"]) == (trainer.model_id, "2", "0.5")
    assert [row["KIND"] for row in table(run("runs", "operations", trainer.model_id))] == [
        "optim_step",
        "forward_backward",
    ]
    logged, *own = run("runs", "metrics", trainer.model_id, "--json", key=key)
    assert logged == {"name": "reward", "step": 2, "value": 0.5}
    assert [each["name"] for each in own] == ["service/loss", "service/grad_norm"]
    assert "has no metric" in run("runs", "metrics", trainer.model_id, "--name=rewadr", key=key, fail=True)
    assert len(table(run("runs", "metrics", trainer.model_id, "--name=reward", key=key))) == 2
    run("runs", "cancel", trainer.model_id, "--stop")
    assert re.search(r"state +cancelled", run("runs", "info", trainer.model_id, key=key))
    assert run("checkpoints", "list", "--json", key=key) == []


def test_metrics_asks_for_every_curve_that_a_worker_writes():
    tally = step_curves.add_batch({}, dict.fromkeys(["loss:sum", "loss_tokens:sum", *step_curves._MEANS], 1))
    assert step_curves.points(tally, 1).keys() == set(SERVICE_CURVES)


def test_sample_gives_what_the_sdk_does(service, run, new_run):
    path = (trainer := train(new_run(), [0])).save_weights_for_sampler("final").result().path
    prompt = tinsmith.chat_prompt(trainer.get_tokenizer(), [{"role": "user", "content": "Tin"}])
    wanted = trainer.save_weights_and_get_sampling_client().sample(
        prompt, 2, tinsmith.SamplingParams(max_tokens=40, seed=1)
    )
    options = ["--model", path, "-n2", "--max-tokens=40", "--seed=1"]
    assert [each["tokens"] for each in run("sample", "Tin", *options, "--json")] == [
        each.tokens for each in wanted.result().sequences
    ]
    environment = {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
    piped = CliRunner().invoke(main, ["sample", *options], "Tin", environment, color=True).stdout
    assert piped == run("sample", "Tin", *options)
    assert re.sub("[\n\t]", "", piped).isprintable()


def test_exit_codes_tell_causes_apart(service, tenant, tmp_path, monkeypatch):
    def code(*arguments, **changes):
        result = CliRunner().invoke(main, arguments, env=tenant.environment | changes, catch_exceptions=False)
        assert result.stderr.splitlines()[-1].startswith("Error: ")
        return result.exit_code

    (votes := tmp_path / "votes.jsonl").write_text('{"prompt": "?", "a": "1", "b": "2", "rater": "r", "choice": "a"}')
    tenant.limit(tokens_per_day=1)
    assert code("data", "prefs", str(votes), "--out", str(votes / "pairs.jsonl")) in (1, 2)
    assert code("sample", "Tin", "--temperature=-1") == code("sample", " ") == code("runs", "lsit") == 2
    assert code("sample", "Tin", "--system=\udcff") == 2
    assert code("workers") == code("usage", TINSMITH_API_KEY="tml-wrong") == 3
    assert code("runs", "info", "run-0") == 4
    assert code("sample", "Tin") == 6
    monkeypatch.setattr("tinsmith._transport.retry.FIRST_CONTACT_SECONDS", 0.1)
    assert code("usage", TINSMITH_URL=f"grpc://127.0.0.1:{free_port()}") == 7


def test_bash_completes_commands_and_run_ids(tenant):
    run_id, programs = tenant.new_run().model_id, Path(sys.executable).parent
    script = """eval "$(tinsmith completion bash)"
        try() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=(); _tinsmith_completion tinsmith; echo $COMPREPLY; }
        try tinsmith doc; try tinsmith runs info run-"""
    environment = os.environ | tenant.environment | {"PATH": f"{programs}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == ["doctor", run_id]


def test_help_loads_nothing_heavy():
    code = "import sys; from tinsmith.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "doctor" in words
    assert not {"torch", "transformers", "sqlalchemy", "fastapi", "openenv"} & set(words)
