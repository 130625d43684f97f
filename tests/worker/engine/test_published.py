"""Checkpoints as they are published: with towers, in FP8 or MXFP4, or in a form that must be refused."""

import gc
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from benchmarks.quantization import live_tensor_bytes
from tests.support.engines import random_run, run, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import save_tiny_model
from tests.support.needs import slow
from tinsmith_worker.doctor import machine
from tinsmith_worker.doctor.finding import Problem
from tinsmith_worker.engine import Engine, EngineConfig, EngineError
from tinsmith_worker.engine.model.loading import load_model, outline_model

CPU = EngineConfig(device="cpu", kv_cache_tokens=512)
UP = "model.layers.1.mlp.up_proj.weight"


def edit_weights(folder, change):
    change(weights := load_file(file := Path(folder, "model.safetensors")))
    save_file(weights, file, {"format": "pt"})


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def shapes(model):
    return {name: own.shape for name, own in model.state_dict().items()}


@pytest.mark.parametrize("name", ["ministral3", *slow("qwen3_vl", "qwen3_vl_moe", "kimi_k2_5", "gemma3", "gemma4")])
def test_a_multimodal_checkpoint_loads_its_text_model_alone(name, tmp_path):
    if not (family := FAMILIES[name]).available:
        pytest.skip("this transformers lacks it")
    folder, stock = family.save(tmp_path), family.model()
    model, batch = load_model(folder, CPU), torch.tensor(tokens(9)[None])
    text = {key: shape for key, shape in shapes(stock).items() if key.startswith(("model.language_model.", "lm_head."))}
    assert shapes(model) == shapes(outline_model(folder)) == text != shapes(stock)
    assert torch.equal(model(input_ids=batch).logits, stock(input_ids=batch).logits)
    assert Engine(model, None, CPU).fallback_reason is None
    assert "can be read" in machine.model(folder)


def test_qwen3_5_keeps_the_names_of_stored_states(tmp_path):
    FAMILIES["qwen3_5"].config().save_pretrained(tmp_path)
    assert "model.layers.0.mlp.up_proj.weight" in shapes(outline_model(str(tmp_path)))


@pytest.mark.parametrize("dtype", ["float32", *slow("bfloat16")])
@pytest.mark.parametrize("name", ["deepseek_v3_fp8", "gpt_oss_mxfp4", *slow("qwen3_fp8", "ministral3_fp8")])
def test_a_packed_checkpoint_is_unpacked_exactly_and_trains_at_every_site(name, dtype, tmp_path):
    config, stock = replace(CPU, dtype=dtype), FAMILIES[name].model()
    model, expected = load_model(FAMILIES[name].save(tmp_path), config), stock.state_dict()
    for key, own in model.state_dict().items():
        assert torch.equal(own, expected[key].to(own.dtype)), key
    engine = Engine(model, None, config)
    assert (engine.fallback_reason, engine.sites) == (None, Engine(stock, None, CPU).sites)
    run(engine, sft_job(lora_run := random_run(engine), [tokens(20)]))
    assert all(own.any() for own in lora_run.state.adapter.layout.views(lora_run.state.gradient).values())


def exponents(*shape):
    return torch.randint(120, 127, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("architecture", "key", "scale_key", "make_scales"),
    [
        ("llama", UP, f"{UP}_scale", lambda: torch.rand(48, 1)),
        ("llama", UP, f"{UP}_scale_inv", lambda: exponents(48, 1)),
        ("llama", UP, UP.replace("weight", "scale"), lambda: exponents(3, 2).view(torch.float8_e8m0fnu)),
        (
            "gpt_oss",
            (stack := "model.layers.0.mlp.experts.down_proj"),
            f"{stack}_scale_inv",
            lambda: torch.rand(4, 3, 2),
        ),
        ("gpt_oss", stack, f"{stack}_scale_inv", lambda: torch.rand(4, 1, 1)),
    ],
    ids=["rows", "exponent-bytes", "exponents", "stacked-blocks", "stacked-experts"],
)
def test_other_forms_of_fp8_scales(architecture, key, scale_key, make_scales, tmp_path):
    folder, scales = save_tiny_model(architecture, tmp_path, tokenizer=False), make_scales()
    codes = load_file(tmp_path / "model.safetensors")[key].mul(100).to(torch.float8_e4m3fn)
    edit_weights(folder, lambda weights: weights.update({key: codes, scale_key: scales}))
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert torch.equal(load_model(folder, CPU).get_parameter(key), expected)


def test_fp4_matrices_in_an_fp8_checkpoint(tmp_path):
    folder = save_tiny_model("llama", tmp_path, tokenizer=False)
    codes, scales = torch.randint(-128, 128, (48, 16), dtype=torch.int8), exponents(48, 1).view(torch.float8_e8m0fnu)
    edit_weights(folder, lambda weights: weights.update({UP: codes, UP.replace("weight", "scale"): scales}))
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert torch.equal(load_model(folder, CPU).get_parameter(UP), expected)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(({"quantization_config": {"quant_method": name}}, name) for name in ("gptq", "awq", "torchao", "modelopt")),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "mlx"),
        ({"text_config": {"quantization_config": {"quant_method": "compressed-tensors"}}}, "compressed-tensors"),
    ],
)
def test_any_other_quantization_is_refused_by_name_from_the_config_alone(settings, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k25"} | settings))
    with pytest.raises(EngineError, match=f"quantized with {named},"):
        load_model(str(tmp_path), CPU)
    with pytest.raises(Problem, match=f"quantized with {named},"):
        machine.model(str(tmp_path))


def as_fp8(weights):
    weights[UP] = weights[UP].to(torch.float8_e4m3fn)


@pytest.mark.parametrize("quantize", [None, *slow("int4")])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda weights: weights.pop(UP), f"1 of its weights are not in its files: {UP}"),
        (lambda weights: weights.pop("model.norm.weight"), "not in its files: model.norm.weight"),
        (lambda weights: weights.pop("model.embed_tokens.weight"), "not in its files: .*embed_tokens"),
        (lambda weights: weights.update({UP: weights[UP][:40]}), rf"{UP} is \[40, 32\], not \[48, 32\]"),
        (lambda weights: weights.update({UP: weights[UP].to(torch.int8)}), f"{UP} .* stored as I8"),
        (as_fp8, f"{UP} .* stored as F8_E4M3 without scales"),
        (lambda weights: (as_fp8(weights), weights.update({f"{UP}_scale_inv": torch.ones(5, 2)})), "5 scales do not"),
    ],
)
def test_weights_that_would_be_made_up_or_misread_are_refused(change, said, quantize, tmp_path):
    edit_weights(folder := save_tiny_model("llama", tmp_path, tokenizer=False), change)
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    with pytest.raises(EngineError, match=said):
        load_model(folder, replace(CPU, quantize=quantize))


@pytest.mark.parametrize("projections", [["down"], ["up"], ["gate", "up", "down"]], ids="-".join)
def test_a_missing_expert_is_refused(projections, tmp_path):
    folder = save_tiny_model("qwen3_moe", tmp_path, tokenizer=False)
    keys = [f"model.layers.1.mlp.experts.2.{name}_proj.weight" for name in projections]
    edit_weights(folder, lambda weights: [weights.pop(key) for key in keys])
    with pytest.raises((EngineError, RuntimeError), match=r"do not fit its config|conversion of the weights"):
        load_model(folder, CPU)


@pytest.mark.parametrize("beside_a_base", [False, True])
def test_an_adapter_is_no_base_model(beside_a_base, tmp_path):
    if beside_a_base:
        save_tiny_model("llama", tmp_path, tokenizer=False)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    with pytest.raises(EngineError, match=r"holds a PEFT adapter.* Serve some/base and import"):
        load_model(str(tmp_path), CPU)


def test_a_model_that_is_no_decoder_is_refused(tmp_path):
    hf.T5Config().save_pretrained(tmp_path)
    with pytest.raises(EngineError, match="t5, which is not a causal language model"):
        outline_model(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_fp8", {"device": "meta"}),
        pytest.param("qwen3_moe", {"device": "meta"}, marks=pytest.mark.slow),
        pytest.param("gpt_oss_mxfp4", {"device": "meta"}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"quantize": "int4"}, marks=pytest.mark.slow),
    ],
)
def test_the_host_holds_one_weight_at_a_time(name, settings, tmp_path):
    """The meta device stands in for a GPU: what is moved there leaves the host."""
    layers = {"num_hidden_layers": 8, "layer_types": ["full_attention"] * 8}
    folder, held = FAMILIES[name].save(tmp_path, **layers), []
    sizes = [4 * own.numel() for own in outline_model(folder).parameters()]
    gc.freeze()  # Each count then looks only at new objects.
    try:
        with register_module_parameter_registration_hook(
            lambda _, __, own: None if own.is_meta else held.append(live_tensor_bytes())
        ):
            model = load_model(folder, replace(CPU, **settings))
    finally:
        gc.unfreeze()
    kept = sum(own.nbytes for own in model.parameters() if not own.is_meta)
    assert {own.device.type for own in [*model.parameters(), *model.buffers()]} == {settings.get("device", "cpu")}
    assert max(sizes) <= max(held) <= kept + 2 * max(sizes) < 0.6 * sum(sizes)


@pytest.mark.slow
def test_fp8_and_mxfp4_load_without_accelerate(tmp_path):
    folders = [FAMILIES[name].save(tmp_path / name) for name in ("qwen3_fp8", "gpt_oss_mxfp4")]
    code = f"""
import sys
sys.modules["accelerate"] = None
from tinsmith_worker.engine import Engine
print([Engine.load(folder).fallback_reason for folder in {folders!r}])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[None, None]\n"
