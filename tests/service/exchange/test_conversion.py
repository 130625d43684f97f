"""Each architecture's adapters, to PEFT and back, between the engine and the service's own converters."""

import pytest
import torch

from tests.support.adapters import Converter, gap, load, save_peft_adapter, stock_logprobs, with_adapter
from tests.support.engines import random_run
from tests.support.models import save_tiny_model, tiny_model

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
STOCK_OPTIONS = {
    "gpt2": [{"target_modules": ["c_attn", "c_fc", "lm_head"], "fan_in_fan_out": True}],
    "gemma3": [{"target_modules": ["v_proj", "lm_head"]}],
    "qwen3_5": [{"target_modules": "all-linear"}],
    "gpt_oss": [{"target_modules": ["q_proj"], "target_parameters": stacks} for stacks in (STACKS, STACKS[:1])],
    "qwen3_moe": [
        {"target_modules": [], "target_parameters": STACKS[1:]},
        {"target_modules": ["q_proj"], "target_parameters": STACKS, "rank_pattern": {"down_proj": 1}},
        {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
    ],
}


@pytest.fixture(scope="module", params=STOCK_OPTIONS)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def converter(architecture, tmp_path_factory):
    return Converter(save_tiny_model(architecture, tmp_path_factory.mktemp("base"), tokenizer=False))


def test_export_merge_and_import(architecture, converter, tmp_path):
    lora_run = random_run(converter.engine, expert_rank=2)
    ours, adapter = converter.logprobs(lora_run), converter.export(lora_run, tmp_path / "adapter")
    assert converter.anatomy.naming.conv1d == (architecture == "gpt2")
    assert converter.anatomy.tied == (architecture in ("gpt2", "gemma3"))

    assert gap(stock_logprobs(load(converter.base)), ours) > 0.05
    assert gap(stock_logprobs(with_adapter(load(converter.base), adapter)), ours) < 1e-4
    assert gap(stock_logprobs(load(converter.merge(adapter, tmp_path / "merged"))), ours) < 1e-4
    assert torch.equal(converter.imported(adapter).state.adapter.flat, lora_run.state.adapter.flat)


def test_stock_adapters_come_in(architecture, converter, tmp_path):
    for options in STOCK_OPTIONS[architecture]:
        theirs = stock_logprobs(save_peft_adapter(tiny_model(architecture), tmp_path, **options))
        assert gap(stock_logprobs(tiny_model(architecture)), theirs) > 0.01
        assert gap(converter.logprobs(converter.imported(tmp_path)), theirs) < 1e-4
