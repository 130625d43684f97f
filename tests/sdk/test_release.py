"""A client that leaves gives up its runs' places."""

import os
import subprocess
import sys

from tests.support.services import train


def released(tenant, run_id):
    return tenant.rest.get_training_run(run_id).result().released_at is not None


def test_closing_releases_the_runs_that_the_client_still_writes(tenant):
    with tenant.connect() as client:
        deleted, own, taken_over = (tenant.new_run(client).model_id for _ in range(3))
        tenant.rest.delete_training_run(deleted).result()
        tenant.client.attach_training_client(taken_over)
        assert not released(tenant, own)
    assert (released(tenant, own), released(tenant, taken_over)) == (True, False)


def test_the_end_of_a_program_releases_the_runs_of_a_client_that_is_long_gone(tenant, model):
    script = (
        "import gc, sys, threading, tinsmith\n"
        "print(tinsmith.ServiceClient().create_lora_training_client(sys.argv[1], rank=2).model_id)\n"
        "gc.collect()\n"
        "threading.Thread.start = None\n"  # Python 3.12 starts no thread at exit.
    )
    run_id = subprocess.check_output([sys.executable, "-c", script, model], env=os.environ | tenant.environment)
    assert released(tenant, run_id.decode().strip())


def test_a_failed_release_is_the_last_and_raises_nothing(tenant, sent):
    key = tenant.admin.create_api_key().result()
    with tenant.connect(key.key) as client:
        runs, tries = [tenant.new_run(client) for _ in range(2)], sent(client, "ReleaseRun")
        tenant.admin.revoke_api_key(key.key_id).result()
    assert len(tries) == 1
    assert not any(released(tenant, run.model_id) for run in runs)


def test_a_released_run_reopens_when_it_is_used(tenant):
    trainer = tenant.new_run()
    tenant.rest.release_training_run(trainer.model_id).result()
    assert released(tenant, trainer.model_id)
    assert not released(tenant, train(trainer, [0]).model_id)
