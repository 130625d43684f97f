"""Layers of Llama's form run in two C calls when no gradient is wanted, and all others run their own code."""

import sys

import numpy as np
import pytest
from transformers import HeliumConfig, HeliumForCausalLM

from tests.support.engines import random_run, run, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import tiny_model
from tinsmith_worker.engine import Engine, EngineConfig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems may lack GCC")
WHOLE = {"llama3": True, "qwen2_5": True, "qwen3": True, "mistral": True, "qwen3_moe": False, "olmo3": False}


def called_modules_and_logprobs(model, backward):
    engine, calls = Engine(model, None, EngineConfig(device="cpu", kv_cache_tokens=256)), []
    assert engine.fallback_reason is None
    engine.model.decoder.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    runs = random_run(engine, rank=3), random_run(engine, rank=9, seed=1, train_attn=False)
    for own in backward:
        calls.clear()
        results = run(engine, *(sft_job(lora_run, [tokens(40)], backward=own) for lora_run in runs))
        yield bool(calls), [result.logprobs for result in results]


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_layer_gives_the_bits_of_its_modules(name):
    (called, whole), (_, expected) = called_modules_and_logprobs(FAMILIES[name].model(), (False, True))
    assert called != WHOLE[name]
    np.testing.assert_array_equal(whole, expected)


def test_llamas_code_with_another_rotation_is_not_taken_for_it():
    sizes = tiny_model("llama").config.to_dict()
    sizes = {name: sizes[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": sizes["hidden_size"] // 4}
    model = HeliumForCausalLM(HeliumConfig(**sizes, **heads, attn_implementation="eager"))
    ((called, _),) = called_modules_and_logprobs(model, (False,))
    assert called
