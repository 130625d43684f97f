"""A job whose client exits, and whose service is then killed, ends as an undisturbed local run does."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import trustme

from tests.support.clusters import Cluster
from tests.support.commands import tinsmith_command
from tests.support.deployment import wait_for
from tests.support.jobs import assert_same, child_of, finish
from tests.support.services import Service

pytestmark = pytest.mark.slow

FLAGS = {
    "sft": ["--steps=60", "--save-every=10", "--eval-every=25"],
    "grpo": ["--steps=16", "--save-every=3", "--reward=length", "--max-tokens=6", "--group-size=4", "--temperature=2"],
}


@pytest.fixture
def service(mode, model, request, tmp_path, monkeypatch):
    """The embedded one speaks only TLS, with a certificate that its jobs know nothing of."""
    if mode == "cluster":
        backing = request.getfixturevalue("backing")
        with Cluster(backing, model, tmp_path, runner=True, lease_seconds=3, job_lease_seconds=5) as cluster:
            yield cluster
        assert "a task runs job-" in (tmp_path / "runner.log").read_text()
        return
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "tls.pem")
    monkeypatch.setenv("TINSMITH_CA_FILE", str(tmp_path / "ca.pem"))
    service = Service(model, tmp_path / "home", f"--tls-cert={pem}", f"--tls-key={pem}").start()
    yield service
    service.stop()


def test_after_a_kill_a_job_has_the_bits_of_a_local_run(service, client, model, pairs, tmp_path):
    admin = client.create_admin_client()
    key = admin.create_api_key(tenant="laptop").result().key
    admin.set_quotas("laptop", open_runs=3).result()  # GRPO needs two. None is to spare for what the kill leaves.
    tenant, common = SimpleNamespace(url=service.url, key=key), ["--model", model, "--data", pairs, "--rank=4"]
    environment = os.environ | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": key}
    with service.client(key) as own:
        jobs, ids, children = own.create_job_client(), {}, []
        for method, flags in FLAGS.items():
            command = [sys.executable, "-m", "tinsmith", "train", method, *common, *flags, "--detach"]
            ids[method] = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True).strip()
            children.append(child := child_of(ids[method]))
            wait_for(lambda: (job := jobs.get(ids[method])).path or job.error)  # noqa: B023
            child.suspend()  # So that it cannot finish before the kill.
            assert jobs.get(ids[method]).state == "running"
            assert not [value for value in child.environ().values() if "tml-" in value or "://" in value]

        service.kill_everything()
        wait_for(lambda: not any(map(is_alive, children)))
        service.start()

        kept = set()
        for method in FLAGS:
            job = jobs.follow(ids[method])
            assert job.attempts == 2 and job.run.record.name == method
            kept |= {job.path, job.best_path} - {None}
        rest = own.create_rest_client()
        assert {each.path for each in rest.list_user_checkpoints().result().checkpoints} == kept
        runs = rest.list_training_runs().result().training_runs
        assert {run.training_run_id for run in runs} == {path.split("/")[2] for path in kept}
        assert {run.state for run in runs} == {"released"}

    for method, flags in FLAGS.items():
        detached = finish(tenant, ids[method], tmp_path / f"{method}-job")
        local = tinsmith_command(tenant, "train", method, *common, *flags, "--out", tmp_path / method, "--json")
        assert_same(service, detached, tmp_path / f"{method}-job", local, tmp_path / method)
        assert detached["metrics"]["learning_rate"] > 0


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
