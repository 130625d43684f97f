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
from tinsmith_worker.engine import Adapter, Engine, EngineConfig, LoraSpec, Run, TrainState
from tinsmith_worker.engine.kernels.cpu import install
from tinsmith_worker.engine.lora.adapter import Layout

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


def test_an_adapter_of_the_last_layers_has_the_same_gradient_beside_one_of_all_layers():
    engine = Engine(tiny_model("llama", num_hidden_layers=3), None, EngineConfig(device="cpu", kv_cache_tokens=256))
    layout = Layout(LoraSpec(4), engine.sites, [4 * (".0." not in site.name) for site in engine.sites])
    flat = torch.randn(layout.size, generator=torch.Generator().manual_seed(0)) * 0.03
    alone, beside = (Run(TrainState(Adapter(layout, flat))) for _ in range(2))
    run(engine, sft_job(alone, [tokens(40)]))
    run(engine, sft_job(beside, [tokens(40)]), sft_job(random_run(engine), [tokens(30)]))
    assert torch.equal(alone.state.gradient, beside.state.gradient)
