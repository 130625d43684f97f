"""In a cluster, one worker trains, and two that sample are pointed at one vLLM."""

import numpy as np
import pytest

import tinsmith
from tests.support.clusters import Cluster
from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.services import close, probe, probe_sampler, train, wait_for
from tests.support.vllm_stand_in import StandIn

pytestmark = pytest.mark.slow

KEY = "the-servers-key"


@pytest.fixture(scope="module")
def vllm(model):
    with StandIn(model, key=KEY) as vllm:
        yield vllm


@pytest.fixture(scope="module")
def service(backing, model, vllm, tmp_path_factory):
    settings = {"vllm_url": vllm.url, "vllm_folder": tmp_path_factory.mktemp("adapters"), "vllm_fallback": "none"}
    home, roles = tmp_path_factory.mktemp("pool"), ["train", "sample", "sample"]
    with Cluster(backing, model, home, roles=roles, lease_seconds=3, VLLM_API_KEY=KEY, **settings) as cluster:
        yield cluster


def test_all_that_a_recipe_asks_for_is_served(service, model, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}?"} for n in range(16)])
    flags = [f"--model={model}", f"--data={data}", f"--out={tmp_path}/out", "--reward=length", "--no-chat-template"]
    flags += ["--steps=2", "--batch-size=2", "--group-size=4", "--max-tokens=4", "--eval-share=0.2", "--kl-coeff=0.1"]
    tinsmith_command(service, "train", "grpo", *flags, "--json")
    gaps = [line["sampler_gap"] for line in read_rows(tmp_path / "out/metrics.jsonl") if "loss" in line]
    assert len(gaps) == 2 and max(gaps) < 1e-4
    logs = [(service.home / f"worker-{number}.log").read_text() for number in range(3)]
    assert ["has passed its check" in log for log in logs] == [False, True, True] and KEY not in str(logs)


def test_samples_outlive_a_worker_with_the_same_tokens(service, vllm, new_run):
    def draw():
        return [sampler.sample([n], 1, tinsmith.SamplingParams(max_tokens=100, seed=n, stop=[])) for n in range(4)]

    trainer = train(new_run(), [0])
    sampler = trainer.save_weights_and_get_sampling_client()
    assert close(probe_sampler(sampler), probe(trainer))
    expected, futures = [future.result().sequences[0].tokens for future in draw()], draw()
    wait_for(lambda: vllm.running == 4)
    assert len({request["model"] for request in vllm.requests[-4:]}) == 2, "each worker has some"
    with service.left_down(service.workers[1]):
        service.workers[1].kill()
        assert np.array_equal([future.result().sequences[0].tokens for future in futures], expected)
