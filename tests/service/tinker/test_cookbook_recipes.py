"""tinker-cookbook's recipes, unchanged, for two steps each. They find the service only through the environment."""

import json
import math
import os
import subprocess
import sys
from contextlib import chdir, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest
from sqlalchemy import select

from tests.support.commands import read_rows
from tests.support.cookbook import runner
from tests.support.cookbook.stand_ins import ANSWERER, CHATS, END, STUDENT, TEACHER, save_models, write_data
from tests.support.deployment import wait_for
from tests.support.needs import lacking
from tests.support.services import Service, close, probe_sampler
from tests.support.tinker_client import tinker_environment
from tinsmith.protocol.wire import CheckpointPath
from tinsmith_service.local.program import free_port
from tinsmith_store.tables import Kind, Operation, Status

pytestmark = pytest.mark.slow

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled", "NO_PROXY": "127.0.0.1"}
TWO_STEPS = f"model_name={STUDENT} learning_rate=1e-2 max_steps=2"
GROUPS = "lora_rank=4 group_size=4 max_tokens=8"

# By module under `tinker_cookbook.recipes`: its settings, and a metric that each step must log.
RECIPES = {
    "sl_loop": ("lora_rank=4 batch_size=4", "train_mean_nll"),
    "rl_loop": ("lora_rank=4 batch_size=4 group_size=8 max_tokens=8", "reward/total"),
    "distillation.on_policy_distillation": (f"{GROUPS} groups_per_batch=2 teacher_model={TEACHER}", "teacher_kl"),
    "distillation.on_policy_multi_teacher": (
        f"{GROUPS} deepmath_teacher_model={TEACHER} tulu3_teacher_model={ANSWERER} "
        "deepmath_groups_per_batch=2 tulu3_groups_per_batch=2",
        "teacher_kl/dataset_1",
    ),
    "distillation.off_policy_reasoning": (
        "lora_rank=4 renderer_name=qwen3_instruct batch_size=4 buffer_size=8 max_prompts=16",
        "train_mean_nll",
    ),
    "preference.shorter.train": (
        "renderer_name=qwen3_instruct batch_size=2 group_size=4 max_tokens=8",
        "env/all/reward/total",
    ),
    "multiplayer_rl.twenty_questions.train": (
        "renderer_name=qwen3_instruct batch_size=1 group_size=12 max_tokens=2 eval_every=0",
        "env/all/reward/total",
    ),
    "sdft.train": (f"{GROUPS} groups_per_batch=2 teacher_sync_every=1 eval_every=0", "sdft/num_datums"),
}


class Cookbook:
    def __init__(self, service, folder, forks):
        self.service, self.folder, self._forks = service, folder, forks

    @contextmanager
    def started(self, module, settings):
        log = self.folder / f"{module}.log"
        print(json.dumps([str(log), module, *settings.split()]), file=self._forks.stdin, flush=True)
        process = psutil.Process(int(self._forks.stdout.readline()))
        try:
            yield process, log
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def run(self, module, settings):
        with self.started(module, settings) as (process, log):
            process.wait(300)
        assert Path(f"{log}.code").read_text() == "0", log.read_text()[-4000:]

    def recipe(self, name, settings):
        self.run(f"tinker_cookbook.recipes.{name}", settings)

    def require_trained(self, logs, metric, start=None):
        """Two steps were taken, and moved the weights away from those of `start` or of the base model."""
        rows = read_rows(self.folder / logs / "metrics.jsonl")
        assert len([row for row in rows if metric in row]) == 2, rows
        assert all(math.isfinite(value) for row in rows for value in row.values() if isinstance(value, float)), rows
        final = read_rows(self.folder / logs / "checkpoints.jsonl")[-1]
        with self.service.store.db.read() as session:
            of_run = Operation.run_id == CheckpointPath.parse(final["state_path"]).run_id
            operations = session.execute(select(Operation.kind, Operation.status).where(of_run)).all()
        assert {status for _, status in operations} == {Status.DONE}
        assert [kind for kind, _ in operations].count(Kind.OPTIM_STEP) == 2
        with self.service.client() as client:
            before = probe_sampler(client.create_sampling_client(model_path=start, base_model=STUDENT))
            after = probe_sampler(client.create_sampling_client(model_path=final["sampler_path"]))
        assert all(map(math.isfinite, after)) and not close(before, after)
        return final["sampler_path"]


@pytest.fixture(scope="module")
def cookbook(tmp_path_factory):
    if not find_spec("tinker_cookbook"):
        lacking("this needs tinker-cookbook: run make setup-clients")
    save_models(folder := tmp_path_factory.mktemp("cookbook"))
    write_data(folder)
    service = Service(STUDENT, folder / "home", f"--model={TEACHER}", f"--model={ANSWERER}", threads=1)
    with chdir(folder):
        service.start()
    own = {"HF_HOME": str(folder / "hub"), "TINKER_COOKBOOK_RUNS_DIR": str(folder), "OMP_NUM_THREADS": "1"}
    environment = os.environ | OFFLINE | own | tinker_environment(service)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command, pipes = [sys.executable, "-P", runner.__file__], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    try:
        with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as forks:
            yield Cookbook(service.wait_until_ready(), folder, forks)
    finally:
        service.stop()


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains(cookbook, name):
    settings, metric = RECIPES[name]
    cookbook.recipe(name, f"{TWO_STEPS} {settings} log_path={name}")
    cookbook.require_trained(name, metric)


def test_distillation_from_a_teachers_top_k(cookbook):
    cookbook.run("tests.support.cookbook.off_policy", f"{STUDENT} {TEACHER} {CHATS} top_k")
    cookbook.require_trained("top_k", "train/loss:sum")


def test_prompt_distillation_trains_on_what_its_teacher_wrote(cookbook):
    cookbook.recipe("prompt_distillation.create_data", "output_file=labelled.jsonl")
    assert {row["messages"][1]["content"] for row in read_rows(cookbook.folder / "labelled.jsonl")} == {"en"}
    settings = "file_path=labelled.jsonl lora_rank=4 batch_size=1 log_path=prompt"
    cookbook.recipe("prompt_distillation.train", f"{TWO_STEPS} {settings}")
    cookbook.require_trained("prompt", "train_mean_nll")


def test_a_rubric_is_graded_by_another_model_of_the_service(cookbook):
    cookbook.recipe("rubric.generate_data", "")
    settings = "lora_rank=4 renderer_name=qwen3_instruct groups_per_batch=4 max_tokens=8 eval_every=0 log_path=rubric"
    cookbook.recipe("rubric.train", f"{TWO_STEPS} {settings}")
    cookbook.require_trained("rubric", "env/all/reward/total")
    assert any(row["env/all/rubric_score"] for row in read_rows(cookbook.folder / "rubric/metrics.jsonl"))


def test_the_rlhf_pipeline_runs_its_three_stages(cookbook):
    sizes = "lora_rank=4 batch_size=4 rl_max_tokens=4 eval_every=0 max_steps=2"
    rates = "sft_learning_rate=1e-3 rm_learning_rate=1e-2 rl_learning_rate=1e-2"
    cookbook.recipe("preference.rlhf.rlhf_pipeline", f"base_model={STUDENT} short_name=tiny {sizes} {rates}")
    tuned = cookbook.require_trained("rlhf-tiny/sft", "train_mean_nll")
    cookbook.require_trained("rlhf-tiny/rm", "train_mean_nll")
    cookbook.require_trained("rlhf-tiny/rl", "env/all/reward/total", start=tuned)


def test_the_capture_proxy_records_the_tokens_that_the_service_drew(cookbook):
    def answer(log, url, body):
        assert not Path(f"{log}.code").exists(), log.read_text()
        with suppress(httpx.ConnectError):
            return http.post(url, json=body).raise_for_status().json()

    about, port = cookbook.folder / "captured/daemon.json", free_port()
    chat = {"model": STUDENT, "messages": [{"role": "user", "content": "Tin?"}], "max_tokens": 4}
    chat["temperature"] = 0.3  # Only the student's favourites are drawn, and no stray bytes.
    settings = f"--base-model={STUDENT} --port={port} --store-data-dir=captured --flush-interval-sec=0.05"
    with (
        httpx.Client(trust_env=False, timeout=60) as http,
        cookbook.started("tinker_cookbook.capture.store.daemon", "--data-dir=captured"),
    ):
        store = json.loads(wait_for(lambda: about.exists() and about.read_text()))["base_url"]
        with cookbook.started("tinker_cookbook.capture.proxy.serve", settings) as (_, log):
            url = f"http://127.0.0.1:{port}/r/run/tin/v1"
            openai = wait_for(lambda: answer(log, f"{url}/chat/completions", chat))
            anthropic = answer(log, f"{url}/messages", chat)
            rows = wait_for(lambda: len(found := http.get(f"{store}/runs/tin/rows").json()["rows"]) == 2 and found)
    with cookbook.service.client() as client:
        sampler = client.create_sampling_client(base_model=STUDENT)
        said = openai["choices"][0]["message"]["content"], "".join(part["text"] for part in anthropic["content"])
        for row, text in zip(rows, said, strict=True):
            drawn = row["sampled_tokens"]
            assert sampler.get_tokenizer().decode(drawn).removesuffix(END) == text
            scored = sampler.compute_logprobs(row["prompt_tokens"] + drawn).result()
            assert close(scored[-len(drawn) :], row["logprobs"])
