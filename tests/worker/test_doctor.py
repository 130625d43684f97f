"""`tinsmith doctor` passes what works, and has a fix for each thing that does not."""

import json
import shutil

from click.testing import CliRunner

from tests.support.clusters import fresh_environment
from tinsmith.cli import main
from tinsmith_service.local.program import free_port
from tinsmith_store.blobs.s3 import S3Blobs


def doctor(*arguments, **environment):
    result = CliRunner().invoke(
        main, ["doctor", "--json", *map(str, arguments)], env=environment, catch_exceptions=False
    )
    findings = json.loads(result.stdout)
    failed = {each["check"]: f"{each['found']}: {each['fix']}" for each in findings if each["state"] == "failed"}
    assert result.exit_code == bool(failed)
    return failed, {each["check"] for each in findings if each["state"] == "ok"}


ALL = {"device", "database", "queue", "storage", "model", "service"}


def test_a_working_service_passes_in_both_modes(service, cluster, model):
    local = ["--device=cpu", "--model", model]
    assert doctor(*local, "--home", service.home, TINSMITH_URL=service.url, TINSMITH_API_KEY=service.key) == ({}, ALL)
    blobs = cluster.store.blobs
    assert doctor(*local, **cluster.environment, TINSMITH_URL=cluster.url, TINSMITH_API_KEY=cluster.key) == ({}, ALL)
    assert not any(key.startswith("probe") for key in blobs.stored_keys())


def test_storage_that_loses_what_it_is_given(cluster, monkeypatch):
    fetch = S3Blobs._fetch
    monkeypatch.setattr(S3Blobs, "_fetch", lambda blobs, key: None if "probe" in key else fetch(blobs, key))
    assert "cannot use s3://" in doctor("--device=cpu", **cluster.environment)[0]["storage"]
    for key in [key for key in cluster.store.blobs.stored_keys() if key.startswith("probe")]:
        cluster.store.blobs.delete(key)


def test_a_new_machine_passes_and_is_left_as_it_was(tmp_path):
    result = CliRunner().invoke(main, ["doctor", "--device=cpu", f"--home={tmp_path}/new"], catch_exceptions=False)
    assert (result.exit_code, list(tmp_path.iterdir())) == (0, [])
    assert "start one with `tinsmith serve`" in result.stdout


def test_it_looks_for_the_compiler_that_the_engine_would_use(tmp_path):
    arguments = ["doctor", "--device=cpu", f"--home={tmp_path}"]
    assert "with GCC installed" in CliRunner().invoke(main, arguments, env={"CC": "no-such-compiler"}).stdout


def test_each_fault_of_an_embedded_service_has_its_fix(service, model, tmp_path):
    (tmp_path / "tinsmith.db").write_text("no database" * 100)
    (tmp_path / "blobs").write_text("no folder")
    shutil.copytree(model, bare := tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    wrong = {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": "tml-wrong"}
    failed, _ = doctor("--device=cuda:99", "--home", tmp_path, "--model", bare, **wrong)
    fixes = {
        "device": "--device",
        "database": "backup",
        "storage": "--home",
        "model": "safetensors",
        "service": "keys create",
    }
    assert {check: words in failed[check] for check, words in fixes.items()} == dict.fromkeys(fixes, True)
    assert "no folder" in doctor("--model", tmp_path / "missing")[0]["model"]
    (bare / "model.safetensors.index.json").write_text('{"weight_map": {"a": "lost.safetensors"}}')
    assert "lost.safetensors" in doctor("--model", bare)[0]["model"]
    (bare / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in doctor("--model", bare)[0]["model"]


def test_each_fault_of_a_cluster_has_its_fix_and_shows_no_password(backing, cluster):
    closed = f"127.0.0.1:{free_port()}"
    new = fresh_environment(backing) | {"TINSMITH_REDIS_URL": f"redis://:hunter2@{closed}/0"}
    failed, _ = doctor("--device=cpu", **new)
    assert [
        words in failed[check]
        for check, words in [("database", "db upgrade"), ("storage", "db upgrade"), ("queue", "--redis-url")]
    ] == [True] * 3
    more, _ = doctor("--device=cpu", f"--database-url=postgresql://me:hunter2@{closed}/db")
    assert ("start it" in more["database"], "give --s3-url" in more["storage"]) == (True, True)
    assert "hunter2" not in str([failed, more])
    assert "nope" in doctor("--device=cpu", **new, AWS_PROFILE="nope")[0]["storage"]
    CliRunner().invoke(main, ["db", "upgrade"], env=new, catch_exceptions=False)
    mixed = new | {"TINSMITH_S3_URL": cluster.environment["TINSMITH_S3_URL"]}
    assert "another database" in doctor("--device=cpu", **mixed)[0]["storage"]
