"""The CUDA kernels beside a quantized base, whose weights they cannot read in place."""

import numpy as np
import pytest
import torch

from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.oracle import relative_error
from tinsmith_worker.engine import Engine, EngineConfig

pytest.importorskip("bitsandbytes")


@pytest.mark.slow
def test_the_kernels_that_read_weights_agree_with_plain_torch(device, tmp_path):
    folder, outcomes = FAMILIES["qwen3_moe"].save(tmp_path, num_hidden_layers=1), []
    config = EngineConfig(str(device), "float32", kv_cache_tokens=256, quantize="int4")
    wanted = {"grouped_lora", "joint_linear", "grouped_experts"}
    for kernels in (wanted, ()):
        engine = Engine.load(folder, config, kernels=kernels)
        assert {*engine.kernels.active} == {*kernels} - {"joint_linear"}, engine.kernels.inactive
        run(engine, sft_job(lora_run := random_run(engine), [tokens(12)]))
        sampled = run(engine, sample_job(tokens(5), 1, lora_run, temperature=0, max_tokens=3)).completions[0]
        outcomes.append((lora_run.state.gradient, sampled.logprobs))
    assert relative_error(outcomes[0][0], outcomes[1][0]) < 1e-4
    np.testing.assert_allclose(outcomes[0][1], outcomes[1][1], atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no bfloat16")
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_in_bfloat16_a_quantized_base_decodes_in_a_graph_as_it_trains(device, tmp_path, family, quantize):
    config = EngineConfig(str(device), "bfloat16", kv_cache_tokens=256, quantize=quantize)
    engine, prompt = Engine.load(FAMILIES[family].save(tmp_path), config), tokens(5)
    [drawn] = run(engine, sample_job(prompt, 1, lora_run := random_run(engine), max_tokens=24)).completions
    [trained] = run(engine, sft_job(lora_run, [np.concatenate([prompt, drawn.tokens])])).logprobs
    assert "decode_graphs" in engine.kernels.active, engine.kernels.inactive
    assert np.median(np.abs(drawn.logprobs - trained[4:])) < 0.03
