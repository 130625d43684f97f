"""MLA's compressed cache against transformers and PEFT."""

import numpy as np
import pytest
import torch

from tests.support.engines import oracle_for, random_run, run, sample_job, sft_job, tokens
from tests.support.families import BODY, FAMILIES, LATENT, Family
from tests.support.ranks import gloo_ranks
from tinsmith_worker.engine import Engine, EngineConfig
from tinsmith_worker.engine.layers.quantized import Quantized

CACHED_VALUES = LATENT["kv_lora_rank"] + LATENT["qk_rope_head_dim"]
DENSE = BODY | LATENT | {"first_k_dense_replace": 9}
MODELS = {
    "deepseek_v2": Family("", "", "DeepseekV2ForCausalLM", DENSE | {"q_lora_rank": None}),
    "deepseek_v3": FAMILIES["deepseek_v3"],
    "glm4_7_flash": FAMILIES["glm4_7_flash"],
    "minicpm3": Family("", "", "MiniCPM3ForCausalLM", BODY | LATENT),
    "mistral4": Family("", "", "Mistral4ForCausalLM", DENSE),
    "youtu": Family("", "", "YoutuForCausalLM", BODY | LATENT),
}


def assert_samples_match(engine, make_model):
    """Three adapters and the bare model share passes, in which some prefill while others decode."""
    runs = [random_run(engine, 4, 1), random_run(engine, 20, 2), random_run(engine, 2, 3, train_attn=False), None]
    jobs = [
        sample_job(tokens(8 + 5 * i, i), 2, own, str(i), max_tokens=4, scored_prompt_tokens=7 + 5 * i)
        for i, own in enumerate(runs)
    ]
    assert any(site.endswith("kv_b_proj") for site in runs[0].state.adapter.matrices)
    for own, job, result in zip(runs, jobs, run(engine, *jobs), strict=True):
        oracle = oracle_for(own or random_run(engine, size=0), make_model())
        for completion in result.completions:
            sequence = np.concatenate([job.prompt, completion.tokens])
            with torch.no_grad():
                expected = oracle.logprobs(sequence[:-1], sequence[1:])
            np.testing.assert_allclose([*result.prompt_logprobs, *completion.logprobs], expected, atol=1e-4)


def assert_compressed(engine):
    assert engine.fallback_reason is None
    assert engine._sampler._kv.token_bytes == engine.model.config.num_hidden_layers * CACHED_VALUES * 4


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "deepseek_v3" else pytest.mark.slow) for name in MODELS]
)
def test_samples_match_with_one_latent_cached_for_each_token(name):
    engine = Engine(MODELS[name].model(), None, EngineConfig(device="cpu", kv_cache_tokens=512, pass_tokens=16))
    assert_samples_match(engine, MODELS[name].model)
    assert_compressed(engine)


@pytest.mark.slow
def test_samples_match_on_ranks_that_do_not_divide_the_heads(tmp_path):
    family = MODELS["deepseek_v2"]
    with gloo_ranks(3) as load, load(family.save(tmp_path), pass_tokens=16) as engine:
        assert engine.fallback_reason is None
        assert_samples_match(engine, family.model)


@pytest.mark.slow
def test_sampling_agrees_with_training_on_a_quantized_model(tmp_path):
    config = EngineConfig(device="cpu", kv_cache_tokens=512, quantize="int4")
    engine = Engine.load(MODELS["deepseek_v2"].save(tmp_path, kv_lora_rank=128, num_hidden_layers=1), config)
    assert isinstance(engine.model.decoder.layers[0].self_attn.kv_b_proj.weight, Quantized)
    assert engine._sampler._kv.token_bytes == (128 + LATENT["qk_rope_head_dim"]) * 4
    lora_run, prompt = random_run(engine), tokens(9)
    [completion] = run(engine, sample_job(prompt, 1, lora_run)).completions
    [trained] = run(engine, sft_job(lora_run, [np.concatenate([prompt, completion.tokens])])).logprobs
    np.testing.assert_allclose(completion.logprobs, trained[8:], atol=1e-4)
