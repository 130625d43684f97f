"""`tinsmith doctor` passes what works, and has a fix for each thing that does not."""

import json
import shutil

from click.testing import CliRunner

import tinsmith
from tests.support.clusters import fresh_environment
from tests.support.models import save_tiny_model, tiny_model
from tests.support.services import wait_for
from tinsmith.cli import main
from tinsmith_service.local.program import free_port
from tinsmith_store.blobs.s3 import S3Blobs
from tinsmith_worker.engine import Engine, EngineConfig
from tinsmith_worker.engine.kernels.cpu.install import KERNELS
from tinsmith_worker.engine_status import describe_engine


def invoke(*arguments, **environment):
    return CliRunner().invoke(main, ["doctor", "--json", *map(str, arguments)], env=environment, catch_exceptions=False)


def path_and_kernels(*arguments, **environment):
    result = invoke("--device=cpu", *arguments, **environment)
    assert result.exit_code == 0, result.stdout
    findings = json.loads(result.stdout)
    return [(each["state"], each["found"]) for each in findings if each["check"] in ("path", "kernels")]


def wait_for_reports(service):
    with tinsmith.ServiceClient(base_url=service.url, api_key=service.key) as client:
        wait_for(lambda: all(each.engine for each in client.create_admin_client().list_workers().result()))


def doctor(*arguments, **environment):
    result = invoke(*arguments, **environment)
    findings = json.loads(result.stdout)
    failed = {each["check"]: f"{each['found']}: {each['fix']}" for each in findings if each["state"] == "failed"}
    assert result.exit_code == bool(failed)
    return failed, {each["check"] for each in findings if each["state"] == "ok"}


ALL = {"device", "database", "queue", "storage", "model", "service", "path", "kernels"}
CPU_KERNELS = [kernel.name for kernel in KERNELS]


def test_a_working_service_passes_in_both_modes(service, cluster, model):
    wait_for_reports(service)
    wait_for_reports(cluster)
    local = ["--device=cpu", "--model", model]
    assert doctor(*local, "--home", service.home, TINSMITH_URL=service.url, TINSMITH_API_KEY=service.key) == ({}, ALL)
    blobs = cluster.store.blobs
    assert doctor(*local, **cluster.environment, TINSMITH_URL=cluster.url, TINSMITH_API_KEY=cluster.key) == ({}, ALL)
    assert not any(key.startswith("probe") for key in blobs.stored_keys())


def test_it_shows_the_kernels_of_a_running_service_to_an_operator(service, model):
    wait_for_reports(service)
    environment = {"TINSMITH_HOME": str(service.home), "TINSMITH_URL": service.url}
    path, kernels = path_and_kernels(**environment, TINSMITH_API_KEY=service.key)
    assert path[0] == "ok" and path[1].startswith(model) and path[1].endswith("(cpu, float32) is on the fast path")
    assert kernels == ("ok", ", ".join(CPU_KERNELS))
    with tinsmith.ServiceClient(base_url=service.url, api_key=service.key) as client:
        key = client.create_admin_client().create_api_key(role="member").result().key
    [(state, found)] = path_and_kernels(**environment, TINSMITH_API_KEY=key)
    assert state == "skipped" and "cannot list the workers" in found


def test_it_loads_a_model_and_says_why_its_path_is_plain_and_its_kernels_are_off(tmp_path):
    jamba = save_tiny_model("jamba", tmp_path / "jamba")
    path, kernels = path_and_kernels("--home", tmp_path, "--model", jamba, "--load", "--dtype=bfloat16")
    assert path[0] == "off" and "(cpu, bfloat16) is on the slow, plain path: " in path[1]
    assert kernels == ("off", f"{', '.join(CPU_KERNELS)}: the CPU's kernels are for float32 only")


def test_it_says_that_the_kernels_lack_a_compiler(model, tmp_path):
    path, (state, found) = path_and_kernels("--home", tmp_path, "--model", model, "--load", CC="no-such-compiler")
    assert (path[0], state) == ("ok", "off")
    assert "they need GCC" in found and "no-such-compiler" in found


def test_a_model_that_can_be_read_and_not_loaded_fails(tmp_path):
    folder = save_tiny_model("llama", tmp_path / "llama")
    config = json.loads((file := tmp_path / "llama/config.json").read_text())
    file.write_text(json.dumps(config | {"num_hidden_layers": 3}))
    failed, _ = doctor("--device=cpu", "--home", tmp_path, "--model", folder, "--load")
    assert list(failed) == ["path"] and "are not in its files" in failed["path"]
    assert invoke("--load").exit_code == 2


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


def test_the_check_at_load_reports_code_that_it_cannot_make_invariant(caplog):
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, y: y * (1 + 1e-7 * y.shape[1]))
    engine = Engine(model, None, EngineConfig(device="cpu", kv_cache_tokens=64))
    assert engine.fallback_reason is None and not engine.model.exact
    assert "last bits depend on the batch" in caplog.text
    assert "depend on the batch" in describe_engine(engine).kernels_off["batch_invariance"]
