"""The engine against stock transformers, PEFT and torch's AdamW."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.engines import (
    count_passes,
    grouped_examples,
    oracle_for,
    random_run,
    run,
    sample_job,
    sft_job,
    tiny_engine,
    tokens,
)
from tests.support.models import SMOL, VOCAB
from tests.support.oracle import CONFIGS, relative_error
from tinsmith_worker.engine import AdamSettings, Datum, Engine, EngineConfig, TrainJob
from tinsmith_worker.engine.lora.optimizer import adamw_step

TOLERANCE = 1e-4
MAIN = ["llama", "qwen3", "qwen3_moe", "gemma3", "gpt2"]
# A window on every layer, a soft cap on scores, attention sinks, a hybrid, and a model on the plain path.
OTHERS = ["mistral", "gemma2", "gpt_oss", "qwen3_5", "jamba"]

engine_for = functools.cache(tiny_engine)


def assert_agrees(engine, lora_run, oracle, examples, loss, config, **options):
    result = run(engine, TrainJob(lora_run, examples, loss, config, **options))
    expected_loss, expected_logprobs = oracle.backward(examples, loss, config)
    for ours, theirs in zip(result.logprobs, expected_logprobs, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=TOLERANCE, rtol=0)
    assert result.metrics["loss:sum"] == pytest.approx(expected_loss, rel=TOLERANCE, abs=TOLERANCE)
    assert relative_error(lora_run.state.gradient.cpu(), oracle.flat("grad")) < TOLERANCE
    return result


@pytest.mark.parametrize("loss", CONFIGS)
@pytest.mark.parametrize("architecture", MAIN)
def test_five_steps_match(architecture, loss):
    engine = engine_for(architecture)
    assert engine.fallback_reason is None
    lora_run = random_run(engine)
    oracle = oracle_for(lora_run, architecture)
    # Adam turns the rounding of a gradient entry near eps into a whole step, so at a tiny eps float32 PEFT
    # is no closer to itself in float64. test_optimizer.py covers tiny eps on equal gradients.
    settings = AdamSettings(1e-3, eps=1e-5, weight_decay=0.1, grad_clip_norm=1.0)
    optimizer = torch.optim.AdamW(oracle.parameters.values(), 1e-3, (0.9, 0.95), eps=1e-5, weight_decay=0.1)
    start = oracle.flat()
    for step in range(5):
        result = assert_agrees(engine, lora_run, oracle, grouped_examples(loss, oracle, step), loss, CONFIGS[loss])
        if "clip_low_threshold" in CONFIGS[loss]:
            assert 0 < result.metrics["clip_fraction:mean"] < 1
        lora_run.state, norm = adamw_step(lora_run.state, settings)
        expected_norm = torch.nn.utils.clip_grad_norm_(oracle.parameters.values(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        assert expected_norm > 1
        assert norm == pytest.approx(expected_norm, rel=TOLERANCE)
        assert relative_error(lora_run.state.adapter.flat - start, oracle.flat() - start) < TOLERANCE


@pytest.mark.parametrize("architecture", OTHERS)
def test_other_kinds_of_attention_match(architecture):
    engine = engine_for(architecture)
    assert (engine.fallback_reason is not None) == (architecture == "jamba")
    lora_run = random_run(engine)
    oracle = oracle_for(lora_run, architecture)
    assert_agrees(engine, lora_run, oracle, grouped_examples("ppo", oracle), "ppo", CONFIGS["ppo"])
    assert_agrees(engine, lora_run, oracle, sft_job(lora_run, [tokens(150)]).datums, "cross_entropy", {})


@pytest.mark.parametrize("architecture", MAIN + OTHERS)
def test_sampled_and_prompt_logprobs_match(architecture):
    engine = tiny_engine(architecture, pass_tokens=7)
    lora_run = random_run(engine)
    oracle = oracle_for(lora_run, architecture)
    prompt = tokens(20)
    options = {"scored_prompt_tokens": 19, "top_prompt_logprobs": 3, "top_sample_logprobs": 2, "temperature": 0.8}
    result = run(engine, sample_job(prompt, 3, lora_run, **options))
    for completion in result.completions:
        sequence = np.concatenate([prompt, completion.tokens])
        with torch.no_grad():
            rows = oracle.distribution(sequence[:-1])
        expected = rows.gather(1, torch.tensor(sequence[1:, None]))[:, 0]
        np.testing.assert_allclose([*result.prompt_logprobs, *completion.logprobs], expected, atol=TOLERANCE)
        for ours, theirs in [(result.prompt_top, rows[:19].topk(3)), (completion.top, rows[19:].topk(2))]:
            np.testing.assert_allclose(ours.logprobs, theirs.values, atol=TOLERANCE)
            np.testing.assert_array_equal(ours.tokens, theirs.indices)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2", "qwen3_5", "jamba"])
@pytest.mark.parametrize("settings", [{"activation_bytes": 1}, {"pass_tokens": 12, "logit_rows": 3}], ids=str)
def test_recomputing_and_small_passes_match(architecture, settings):
    engine = tiny_engine(architecture, **settings)
    lora_run = random_run(engine)
    oracle = oracle_for(lora_run, architecture)
    passes, calls = count_passes(engine), []
    engine.model.stock.get_submodule(engine.model.sites[0].name).register_forward_hook(lambda *_: calls.append(1))
    assert_agrees(engine, lora_run, oracle, grouped_examples("gspo", oracle), "gspo", CONFIGS["gspo"])
    assert len(calls) == len(passes) * (2 if "activation_bytes" in settings else 1) > 1


@pytest.mark.parametrize("part", ["attn", "mlp", "unembed"])
def test_each_part_trains_alone(part):
    engine = engine_for("llama")
    flags = {f"train_{name}": name == part for name in ["attn", "mlp", "unembed"]}
    lora_run = random_run(engine, alpha=8, **flags)
    expected = {"attn": "q_proj k_proj v_proj o_proj", "mlp": "gate_proj up_proj down_proj", "unembed": "lm_head"}
    assert {site.rpartition(".")[2] for site in lora_run.state.adapter.matrices} == set(expected[part].split())
    oracle = oracle_for(lora_run, "llama")
    assert_agrees(engine, lora_run, oracle, grouped_examples("cross_entropy", oracle), "cross_entropy", {})


@pytest.mark.parametrize("loss", [name for name in CONFIGS if name != "cross_entropy"])
def test_temperature_and_masks_match(loss):
    engine = engine_for("llama")
    lora_run = random_run(engine)
    oracle = oracle_for(lora_run, "llama")
    examples = grouped_examples(loss, oracle)
    for example in examples:
        example.inputs["mask"] = (example.inputs["advantages"] != 0).astype(np.float32)
        example.inputs["mask"][-1] = 0
        if loss == "gspo":
            example.inputs["sequence_ratio_mask"] = np.roll(example.inputs["mask"], 1)
    assert_agrees(engine, lora_run, oracle, examples, loss, CONFIGS[loss] | {"temperature": 0.9})


def test_several_targets_per_token_match():
    engine = engine_for("llama")
    lora_run = random_run(engine)
    random = np.random.default_rng(0)
    examples = [
        Datum(tokens(9), {"target_tokens": random.integers(VOCAB, size=(9, k)), "weights": random.normal(size=(9, k))})
        for k in (1, 40)
    ]
    assert_agrees(engine, lora_run, oracle_for(lora_run, "llama"), examples, "cross_entropy", {})


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_runs_of_different_ranks_in_one_pass_match(architecture):
    engine = engine_for(architecture)
    lora_runs = [
        random_run(engine, 2, 1),
        random_run(engine, 8, 2, train_mlp=False),
        random_run(engine, 5, 3),
    ]
    oracles = [oracle_for(lora_run, architecture) for lora_run in lora_runs]
    jobs = [
        TrainJob(lora_run, grouped_examples(loss, oracle), loss, CONFIGS[loss])
        for lora_run, oracle, loss in zip(lora_runs, oracles, ["ppo", "cross_entropy", "dro"], strict=True)
    ]
    for job in jobs:
        engine.submit(job)
    engine.step()
    assert not engine.busy
    for job, oracle in zip(jobs, oracles, strict=True):
        oracle.backward(job.datums, job.loss, job.config)
        assert relative_error(job.run.state.gradient, oracle.flat("grad")) < TOLERANCE


def test_policy_metrics_match():
    engine = tiny_engine(pass_tokens=12)
    lora_run = random_run(engine)
    oracle = oracle_for(lora_run, "llama")
    examples = grouped_examples("ppo", oracle)
    metrics = run(engine, TrainJob(lora_run, examples, "ppo", CONFIGS["ppo"], backward=False)).metrics
    columns = []
    for example in examples:
        inputs = {name: torch.tensor(value) for name, value in example.inputs.items()}
        rows = oracle.distribution(example.tokens).detach()
        gap = rows.gather(1, inputs["target_tokens"][:, None])[:, 0] - inputs["logprobs"]
        clipped = torch.where(inputs["advantages"] > 0, gap.exp() > 1.2, gap.exp() < 0.8)
        columns.append(torch.stack([-(rows.exp() * rows).sum(-1), clipped, gap])[:, inputs["advantages"] != 0])
    entropy, clipped, gap = torch.cat(columns, dim=1)
    expected = {
        "loss_tokens:sum": len(gap),
        "entropy:mean": entropy.mean().item(),
        "clip_fraction:mean": clipped.mean().item(),
        "sampler_kl:mean": -gap.mean().item(),
        "sampler_gap:mean": gap.abs().mean().item(),
        "sampler_gap:max": gap.abs().max().item(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)


def test_smollm2_logprobs_match():
    engine = Engine.load(SMOL, EngineConfig(device="cpu"))
    assert engine.fallback_reason is None
    lora_run = random_run(engine, rank=16, size=0.01)
    oracle = oracle_for(lora_run, AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
    chat = [{"role": "user", "content": "Name three metals that a tinsmith works with."}]
    prompt = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    completions = run(engine, sample_job(prompt, 3, lora_run, max_tokens=12)).completions
    sequences = [np.concatenate([prompt, completion.tokens]) for completion in completions]
    trained = run(engine, sft_job(lora_run, sequences, backward=False))
    for sequence, completion, logprobs in zip(sequences, completions, trained.logprobs, strict=True):
        with torch.no_grad():
            expected = oracle.logprobs(sequence[:-1], sequence[1:]).numpy()
        np.testing.assert_allclose(logprobs, expected, atol=TOLERANCE, rtol=0)
        np.testing.assert_allclose(completion.logprobs, expected[len(prompt) - 1 :], atol=TOLERANCE, rtol=0)
