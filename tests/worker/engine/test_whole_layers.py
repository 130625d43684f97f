"""Layers of Llama's form run in C as a whole, and all others run their own code."""

import sys

import numpy as np
import pytest
import torch
from transformers import HeliumConfig, HeliumForCausalLM

from tests.support.engines import random_run, run, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import tiny_model
from tests.support.oracle import relative_error
from tinsmith_worker.engine import Engine, EngineConfig
from tinsmith_worker.engine.kernels.cpu import install

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems may lack GCC")
WHOLE = {"llama3": True, "qwen2_5": True, "qwen3": True, "mistral": True, "qwen3_moe": False, "olmo3": False}


def train(model):
    """Whether the last layer ran its modules, and two runs' logprobs and gradients."""
    engine, calls = Engine(model, None, EngineConfig(device="cpu", kv_cache_tokens=256)), []
    assert engine.fallback_reason is None
    stock = (mlp := engine.model.decoder.layers[-1].mlp).forward
    mlp.forward = lambda *args: calls.append(1) or stock(*args)
    runs = random_run(engine, rank=3), random_run(engine, rank=9, seed=1, train_attn=False)
    results = run(engine, *(sft_job(own, [tokens(40)]) for own in runs))
    return bool(calls), [result.logprobs for result in results], torch.cat([own.state.gradient for own in runs])


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_layer_equals_its_modules(name, monkeypatch):
    called, logprobs, gradient = train(FAMILIES[name].model())
    assert called != WHOLE[name]
    monkeypatch.setattr(install, "fuse_layer", lambda library, layer, stock: stock)
    called, expected_logprobs, expected_gradient = train(FAMILIES[name].model())
    assert called
    np.testing.assert_array_equal(logprobs, expected_logprobs)
    assert relative_error(gradient, expected_gradient) < 1e-6


def test_llamas_code_with_another_rotation_is_not_taken_for_it():
    sizes = tiny_model("llama").config.to_dict()
    sizes = {name: sizes[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": sizes["hidden_size"] // 4}
    model = HeliumForCausalLM(HeliumConfig(**sizes, **heads, attn_implementation="eager"))
    assert train(model)[0]
