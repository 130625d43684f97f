"""A base model in 8 or 4 bits."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.quantization import load_and_weigh
from tests.support.engines import oracle_for, random_run, run, sample_job, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import save_tiny_model, tiny_model
from tests.support.oracle import relative_error
from tinsmith_worker.engine import Engine, EngineConfig, EngineError
from tinsmith_worker.engine.config import CacheShape, budgets_within
from tinsmith_worker.engine.layers import quantized
from tinsmith_worker.engine.layers.quantized import BYTES_PER_VALUE, Blocks, Quantized, unpacked
from tinsmith_worker.engine.model.loading import load_model

pytest.importorskip("bitsandbytes")

INT4 = EngineConfig(device="cpu", kv_cache_tokens=512, quantize="int4")
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))
ERRORS = {"int8": 0.01, "int4": 0.11}


def pack(kind, matrix, inputs=None, device="cpu"):
    return Quantized(Blocks.pack(kind, matrix, inputs or slice(0, matrix.shape[-1]), torch.device(device)))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("kind", ERRORS)
def test_values_do_not_depend_on_ranks_pieces_or_dtype(kind, device, monkeypatch):
    stack = torch.randn(3, 10, 200, generator=torch.Generator().manual_seed(0))
    stack[1, 4] = 0
    whole = unpacked(pack(kind, stack, device=device))
    assert ERRORS[kind] / 4 < relative_error(whole.cpu(), stack) < ERRORS[kind]
    assert not whole[1, 4].any()
    assert relative_error(unpacked(pack(kind, stack.bfloat16(), device=device)).float(), whole) < 0.003
    assert pack(kind, stack[..., :128]).nbytes == 3 * 10 * 128 * BYTES_PER_VALUE[kind]
    monkeypatch.setattr(quantized, "PACK_BLOCKS", 7)
    monkeypatch.setattr(quantized, "UNPACK_BLOCKS", 7)
    for inputs in (slice(0, 100), slice(100, 200)):
        assert torch.equal(unpacked(pack(kind, stack, inputs, device)), whole[..., inputs])


def test_it_acts_as_the_tensor_that_it_stands_for():
    stack = pack("int4", torch.randn(3, 3, 64))
    whole, chosen = unpacked(stack), torch.tensor([2, 0, 2])
    packed = [lambda w: w.detach().transpose(1, 2), lambda w: w[1].T, lambda w: w.mT[-1].t()]
    others = [lambda w: w.mT[chosen], lambda w: w.transpose(0, 1), lambda w: w[:, chosen], lambda w: w[0][1], torch.sum]
    for operation in packed + others:
        assert isinstance(result := operation(stack), Quantized) == (operation in packed)
        assert torch.equal(unpacked(result), operation(whole))
    with pytest.raises(EngineError, match="in place"):
        stack.mul_(2)
    with pytest.raises(EngineError, match="a kernel cannot read"):
        stack.data_ptr()


def slow(name, kind):
    return pytest.param(name, kind, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen3_moe", "int4"),
        *(slow(name, "int4") for name in ("gpt_oss_mxfp4", "qwen3_5_moe", "nemotron_h_moe", "deepseek_v3_fp8")),
        *(slow(name, "int8") for name in ("ministral3_fp8", "gpt2", "jamba")),
    ],
)
def test_training_and_sampling_match_peft_on_the_rounded_weights(name, kind, tmp_path):
    folder = FAMILIES[name].save(tmp_path) if name in FAMILIES else save_tiny_model(name, tmp_path)
    config = replace(INT4, quantize=kind)
    model, stock = load_model(folder, config), load_model(folder, replace(config, quantize=None))
    packed = {key: own for key, own in model.named_parameters() if isinstance(own, Quantized)}
    for key, own in packed.items():
        assert relative_error(unpacked(own), stock.get_parameter(key)) < ERRORS[kind]
        stock.get_parameter(key).data.copy_(unpacked(own))
    engine = Engine(model, None, config)
    reasons = engine.fallback_reason, Engine.load(folder, replace(config, quantize=None)).fallback_reason
    assert len({str(own).partition(" by ")[0] for own in reasons}) == 1, "the same cause, whatever the error's size"
    assert {key.removesuffix(".weight") for key in packed} == {s.name for s in engine.sites if s.part != "unembed"}
    lora_run = random_run(engine)
    sampled = run(engine, sample_job(tokens(9), 2, lora_run)).completions[1]
    job, oracle = sft_job(lora_run, [np.r_[tokens(9), sampled.tokens]]), oracle_for(lora_run, stock)
    _, (expected,) = oracle.backward(job.datums, "cross_entropy", {})
    np.testing.assert_allclose(run(engine, job).logprobs[0], expected, atol=1e-4)
    np.testing.assert_allclose(sampled.logprobs, expected[8:], atol=1e-4)
    assert relative_error(lora_run.state.gradient, oracle.flat("grad")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_bfloat16_agrees_with_float32(device, tmp_path):
    folder, logprobs = FAMILIES["qwen3_moe"].save(tmp_path), []
    for config in (INT4, replace(INT4, device=device, dtype="bfloat16")):
        engine = Engine.load(folder, config)
        assert engine.fallback_reason is None
        logprobs.append(torch.tensor(run(engine, sft_job(random_run(engine), [tokens(30)])).logprobs[0]))
    assert relative_error(*logprobs) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "qwen3_5"])
def test_no_unpacked_copy_is_kept(name, tmp_path):
    folder = FAMILIES[name].save(tmp_path, hidden_size=512)
    engine, share = load_and_weigh(folder, replace(INT4, dtype="bfloat16", samples=False))
    assert share * 2 * load_model(folder, INT4).num_parameters() < 1.05 * engine.model.weight_bytes


def test_the_check_at_load_still_sees_a_wrong_fast_path(tmp_path):
    model = load_model(save_tiny_model("llama", tmp_path, tokenizer=False), INT4)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    assert "logits differ" in Engine(model, None, INT4).fallback_reason


def test_a_weight_that_does_not_come_back_is_refused(tmp_path, monkeypatch):
    (model := tiny_model("llama")).model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(EngineError, match=r"cannot quantize model\.layers\.1\.mlp\.up_proj"):
        load_model(str(tmp_path), INT4)
    unpack = quantized._unpack
    monkeypatch.setattr(quantized, "_unpack", lambda *arguments: unpack(*arguments).flip(1))
    with pytest.raises(EngineError, match=r"cannot quantize model\.layers\.0"):
        load_model(str(tmp_path), INT4)


@pytest.mark.slow
def test_the_library_is_imported_only_when_asked_for(tmp_path):
    code = f"""
import sys
sys.modules["bitsandbytes"] = None
from tinsmith_worker.engine import Engine, EngineConfig
Engine.load({save_tiny_model("llama", tmp_path)!r})
print("loaded")
Engine.load("unread", EngineConfig(quantize="int8"))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "loaded\n"
    assert "quantizing needs bitsandbytes" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("how", "fetches"), [("import bitsandbytes", True), ("quantized.library()", False)])
def test_importing_the_library_fetches_no_kernel_on_a_cpu_for_which_it_would(how, fetches):
    code = f"""
import ctypes, sys, types
from tinsmith_worker.engine.layers import quantized
ctypes.CDLL.has_avx512bf16_cpu = lambda self: True
sys.modules["kernels"] = types.SimpleNamespace(get_kernel=lambda *_, **__: print("fetched"))
{how}
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ("fetched" in done.stdout) == fetches


@pytest.mark.slow
def test_smollm2_360m_in_int4_holds_under_45_percent_of_its_bfloat16_bytes():
    engine, share = load_and_weigh("HuggingFaceTB/SmolLM2-360M-Instruct", replace(INT4, samples=False))
    assert engine.fallback_reason is None
    assert 0.25 < share < 0.45


def test_a_gpu_that_the_weights_nearly_fill_computes_fewer_logits_at_a_time():
    rows = [budgets_within(gib << 30, True, EngineConfig(), CacheShape(1024)).logit_rows for gib in (3, 20)]
    assert rows == [256, 1024]
