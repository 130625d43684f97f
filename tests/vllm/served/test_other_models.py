"""A real model, and adapters on an unembedding. Only `make test-vllm` runs these, and shows their figures."""

import itertools
import threading

import numpy as np
import pytest

import tinsmith
from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.models import SMOL, save_tiny_model
from tests.support.services import PROBE, probe_sampler, sft_datum, train, wait_for
from tests.support.vllm import VllmService, have_ended

pytestmark = pytest.mark.slow

RANK, STEPS = 8, 10
REWARD = "def digit(completion):\n    return float(any(map(str.isdigit, completion)))\n"


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    flags = ["--max-model-len=256", "--max-num-batched-tokens=256"]
    with VllmService(SMOL, tmp_path_factory.mktemp("smol"), flags=flags, max_rank=RANK) as service:
        yield service


def gaps(trainer, prompt, response):
    data = [sft_datum([*prompt, *sequence.tokens]) for sequence in response.sequences]
    rows = trainer.forward(data, "cross_entropy").result().loss_fn_outputs
    pairs = zip(rows, response.sequences, strict=True)
    return np.abs([np.subtract(row["logprobs"].data[len(prompt) - 1 :], own.logprobs) for row, own in pairs])


def test_a_trained_adapter_of_smollm2_gives_the_trainers_logprobs(smol):
    with smol.client() as client:
        trainer = client.create_lora_training_client(SMOL, rank=RANK, seed=0)
        text = trainer.get_tokenizer().encode("A tinsmith bends the sheet over a block, and solders the seam at dawn.")

        def logprobs():
            return np.array(
                trainer.forward([sft_datum(text)], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].data
            )

        before = logprobs()
        for _ in range(4):
            trainer.forward_backward([sft_datum(text)], "cross_entropy")
            trainer.optim_step(tinsmith.AdamParams(learning_rate=3e-4))
        sampler, after = trainer.save_weights_and_get_sampling_client(), logprobs()
        scored = abs(after - sampler.compute_logprobs(text).result()[1:]).max()
        response = sampler.sample(text[:5], 4, tinsmith.SamplingParams(max_tokens=16, seed=0, stop=[])).result()
        drawn = gaps(trainer, text[:5], response).max()
    print(f"training moved logprobs by {abs(after - before).mean():.2f}; gaps: {scored:.1e} scored, {drawn:.1e} drawn")
    assert abs(after - before).mean() > 0.5 and max(scored, drawn) < 1e-3


def test_grpo_learns_and_survives_the_death_of_vllm(smol, tmp_path):
    things = itertools.product(
        ["legs", "eyes", "ears", "feet"], ["cat", "dog", "bird", "cow", "pig", "duck", "fox", "hen"]
    )
    rows = [{"prompt": f"Q: How many {part} has a {animal}?\nA:"} for part, animal in things]
    (tmp_path / "mine.py").write_text(REWARD)
    flags = [f"--model={SMOL}", f"--data={write_rows(tmp_path / 'rows.jsonl', rows)}", f"--out={tmp_path}/out"]
    flags += [f"--reward={tmp_path}/mine.py:digit", "--no-chat-template", f"--steps={STEPS}", f"--rank={RANK}"]
    flags += [
        "--batch-size=2",
        "--group-size=8",
        "--max-tokens=2",
        "--learning-rate=3e-4",
        "--eval-share=0.13",
        "--json",
    ]
    metrics, processes = tmp_path / "out/metrics.jsonl", smol.vllm_processes()

    def kill_while_it_samples():
        wait_for(lambda: metrics.exists() and metrics.read_text().count('"loss"') >= 3, 600)
        wait_for(lambda: smol.vllm_metric("num_requests_running"))
        processes[1].kill()

    threading.Thread(target=kill_while_it_samples, daemon=True).start()
    tinsmith_command(smol, "train", "grpo", *flags)
    lines = [line for line in read_rows(metrics) if "loss" in line]
    rewards, gap = (
        [line["reward"] for line in lines],
        max(line["sampler_gap"] for line in lines if "sampler_gap" in line),
    )
    print(f"rewards: {rewards}; the largest sampler_gap is {gap:.1e}")
    assert have_ended(processes) and smol.log.read_text().count("has passed its check") == 2
    assert len(lines) == STEPS and np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3 and gap < 1e-3


def test_a_server_that_takes_adapters_on_the_unembedding_draws_and_scores_no_prompt(tmp_path):
    model = save_tiny_model("llama", tmp_path / "model", head_dim=32, tie_word_embeddings=False)
    modules = [*(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")), "lm_head"]
    with (
        VllmService(model, tmp_path / "home", flags=["--lora-target-modules", *modules]) as service,
        service.client() as client,
    ):
        trainer = train(client.create_lora_training_client(model, rank=4, train_unembed=True), range(5))
        sampler = trainer.save_weights_and_get_sampling_client()
        response = sampler.sample(PROBE, 4, tinsmith.SamplingParams(max_tokens=20, seed=0, stop=[])).result()
        assert gaps(trainer, PROBE, response).max() < 1e-3
        with pytest.raises(tinsmith.BadRequestError, match="wrong prompt logprobs"):
            probe_sampler(sampler)
