"""Names and endings, as real recipes and real clients leave them."""

import os
import subprocess
import sys
import uuid

import pytest

from tests.support.commands import tinsmith_command
from tests.support.services import Service, wait_for
from tinsmith.runs import find_run

pytestmark = pytest.mark.slow


def test_a_name_follows_a_recipe_through_a_resume_and_into_the_next_recipe(train, service, model):
    sft, ppo = (f"{method}-{uuid.uuid4().hex[:8]}" for method in ("sft", "ppo"))
    small = "--batch-size=2", "--rank=2", "--eval-rows=2"
    first, resumed = (train("sft", *small, f"--steps={steps}", out=sft) for steps in (1, 2))
    run = tinsmith_command(service, "runs", "info", sft, "--json")
    assert (run["training_run_id"], run["steps"], run["ending"]) == (resumed["run_id"], 2, "finished")
    assert run["held_out"] == {"eval/loss": resumed["metrics"]["eval/loss"]}

    rl = "--steps=1", "--max-tokens=3", "--reward=length"
    result = train("ppo", *small, *rl, start=f"tinsmith://{sft}/weights/step-1", out=ppo)
    run = tinsmith_command(service, "runs", "info", ppo, "--json")
    assert (run["training_run_id"], run["record"]["settings"]["model"]) == (result["run_id"], first["path"])
    by_name = tinsmith_command(service, "checkpoint", "info", f"tinsmith://{ppo}/weights/step-1", "--json")
    assert (by_name["path"], by_name["scalar_head"]) == (result["path"], False)
    assert tinsmith_command(service, "runs", "compare", ppo, "--json")["metric"] == "eval/reward"


def test_a_killed_client_leaves_an_interrupted_run(model, tmp_path):
    script = f"""import os, tinsmith
with tinsmith.ServiceClient().create_lora_training_client({model!r}, rank=2).record("killed"):
    os.kill(os.getpid(), 9)"""
    with Service(model, tmp_path, "--run-idle-seconds=2") as service, service.client() as client:
        environment = os.environ | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
        assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -9
        rest = client.create_rest_client()
        assert wait_for(lambda: find_run(rest, "killed").ending) == "interrupted"
