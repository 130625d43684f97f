"""Loading a model, the check at load, and the stored form of a state."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.support.engines import (
    decode_state,
    encode_state,
    random_run,
    run,
    sample_job,
    sft_job,
    tiny_engine,
    tokens,
)
from tests.support.models import CONFIGS, save_tiny_model, tiny_model
from tests.support.oracle import relative_error
from tinsmith_worker.engine import AdamSettings, Engine, EngineConfig, EngineError
from tinsmith_worker.engine.lora import state_format
from tinsmith_worker.engine.lora.optimizer import adamw_step
from tinsmith_worker.engine.model.loading import load_model

CPU = EngineConfig(device="cpu", kv_cache_tokens=512)


def mix_tokens_outside_attention(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))


def rescale_logits(model):
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits * 2))


def hide_a_window(model):
    model.config.sliding_window = 64


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [(mix_tokens_outside_attention, "logits differ"), (rescale_logits, "logits differ"), (hide_a_window, "window")],
)
def test_a_model_that_the_fast_path_gets_wrong_falls_back_with_a_warning(quirk, reason, caplog):
    model, stock = tiny_model("llama"), tiny_model("llama")
    quirk(model)
    quirk(stock)
    engine = Engine(model, None, CPU)
    assert reason in engine.fallback_reason
    assert "plain path" in caplog.text
    lora_run = random_run(engine, size=0)
    sequences = [tokens(9, seed) for seed in range(3)]
    sampled = run(engine, sample_job(sequences[0], 2)).completions[1]
    sequences.append(np.concatenate([sequences[0], sampled.tokens]))
    for sequence, logprobs in zip(sequences, run(engine, sft_job(lora_run, sequences)).logprobs, strict=True):
        rows = stock(torch.tensor(sequence[None, :-1])).logits[0].log_softmax(-1).detach()
        np.testing.assert_allclose(logprobs, rows[np.arange(len(rows)), sequence[1:]], atol=1e-4)
    np.testing.assert_allclose(sampled.logprobs, logprobs[8:], atol=1e-4)


def test_a_leak_between_sequences_too_small_for_the_tolerance_is_caught():
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-7 * output.cumsum(1))
    assert "influence each other" in Engine(model, None, CPU).fallback_reason


def test_a_folder_without_a_tokenizer_serves_token_ids(tmp_path):
    engine = Engine.load(save_tiny_model("gpt2", tmp_path, tokenizer=False), CPU)
    assert engine.tokenizer is None
    assert len(run(engine, sample_job(tokens(4))).completions[0].tokens) == 8
    with pytest.raises(EngineError, match="need a tokenizer"):
        engine.submit(sample_job(tokens(4), stop_strings=("x",)))


@pytest.mark.parametrize("architecture", CONFIGS)
def test_a_model_in_several_files_loads_as_transformers_loads_it(architecture, tmp_path):
    tiny_model(architecture).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ours = load_model(str(tmp_path), CPU)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    assert type(ours) is type(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    batch = torch.tensor(tokens(9)[None])
    assert torch.equal(ours(batch, use_cache=False).logits, stock(batch, use_cache=False).logits)


def test_stop_tokens_come_from_the_generation_config_too_if_there_is_one(tmp_path):
    folder = save_tiny_model("llama", tmp_path, eos_token_id=5)
    GenerationConfig(eos_token_id=[6, 7]).save_pretrained(folder)
    assert Engine.load(folder, CPU).model.eos_tokens == {5, 6, 7}
    Path(folder, "generation_config.json").unlink()
    assert Engine.load(folder, CPU).model.eos_tokens == {5}


def test_a_missing_folder_is_called_one(tmp_path):
    with pytest.raises(EngineError, match="no such folder"):
        Engine.load(str(tmp_path / "missing"), CPU)


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", "bfloat16", 0.1),
        pytest.param(None, "float32", 1e-4, marks=needs_cuda),
        pytest.param(None, None, 0.1, marks=needs_cuda),
    ],
)
def test_other_devices_and_dtypes_agree_with_cpu_float32(tmp_path, device, dtype, tolerance):
    folder = save_tiny_model("qwen3", tmp_path)
    outcomes = []
    for config in (replace(CPU, device=device, dtype=dtype), CPU):
        engine = Engine.load(folder, config)
        assert (engine.model.device.type, engine.fallback_reason) == (config.device or "cuda", None)
        lora_run = random_run(engine)
        run(engine, sft_job(lora_run, [tokens(20), tokens(30)]))
        scored = run(engine, sample_job(tokens(20), 2, lora_run, scored_prompt_tokens=19))
        outcomes.append((lora_run.state.gradient.cpu(), torch.tensor(scored.prompt_logprobs)))
    for ours, reference in zip(*outcomes, strict=True):
        assert ours.dtype == torch.float32
        assert relative_error(ours, reference) < tolerance


def test_the_engine_imports_no_server_code():
    """Of the SDK it takes only what client and server share."""
    code = "import sys, tinsmith_worker.engine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    outside = {name for name in loaded if name.split(".")[0] in ("tinsmith", "sqlalchemy", "grpc")}
    shared = {f"tinsmith.protocol.{name}" for name in ("adapter_files", "draws", "experts", "losses", "packing")}
    assert outside == {"tinsmith", "tinsmith.protocol", *shared}


def test_a_state_comes_back_bit_for_bit():
    engine = tiny_engine("qwen3_moe")
    lora_run = random_run(engine, alpha=8, train_attn=False)
    run(engine, sft_job(lora_run, [tokens(9)]))
    lora_run.state, _ = adamw_step(lora_run.state, AdamSettings(1e-3))
    run(engine, sft_job(lora_run, [tokens(9)]))
    data = encode_state(lora_run.state, {"note": "kept"})
    state, notes = decode_state(data, engine.model.sites, engine.model.device)
    assert (state.step, state.adapter.layout.spec, notes) == (1, lora_run.state.adapter.layout.spec, {"note": "kept"})
    assert torch.equal(state.adapter.flat, lora_run.state.adapter.flat)
    for name in ("gradient", "exp_avg", "exp_avg_sq"):
        assert torch.equal(getattr(state, name), getattr(lora_run.state, name))


def test_a_state_from_another_model_or_a_later_release_is_refused(monkeypatch):
    llama, gpt2 = tiny_engine("llama"), tiny_engine("gpt2")
    state = random_run(llama).state
    with pytest.raises(EngineError, match="made for another model"):
        decode_state(encode_state(state, {}), gpt2.model.sites, gpt2.model.device)
    with monkeypatch.context() as patch:
        patch.setattr(state_format, "STATE_FORMAT", 99)
        data = encode_state(state, {})
    with pytest.raises(EngineError, match="format 99"):
        decode_state(data, llama.model.sites, llama.model.device)
