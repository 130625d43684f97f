"""Tiny models of every tested architecture on a GPU, against transformers and PEFT in float32 on the CPU."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests.support.engines import grouped_examples, oracle_for, random_run, run, sample_job, sft_job, tokens
from tests.support.models import CONFIGS, tiny_model
from tests.support.oracle import relative_error
from tests.support.slices import any_work_is_long  # noqa: F401
from tinsmith_worker.engine import Engine, EngineConfig, TrainJob
from tinsmith_worker.engine.kernels.registry import KERNEL_NAMES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")

UNSUITED = {
    "llama": {"grouped_experts"},
    "qwen3": {"grouped_experts"},
    "qwen3_moe": {"mlp_gate"},
    "gemma3": {"grouped_experts", "mlp_gate"},
    "gpt2": {"grouped_experts", "joint_linear", "mlp_gate", "rms_norm", "rotary"},
    "mistral": {"grouped_experts"},
    "gemma2": {"grouped_experts", "mlp_gate"},
    "gpt_oss": {"mlp_gate", "rotary"},
    "qwen3_5": {"grouped_experts"},
    "jamba": set(KERNEL_NAMES) - {"nucleus", "adamw"},
}
CLIP = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}


def assert_suitable_kernels_are_on(engine, architecture):
    unsuited = UNSUITED[architecture] | (set() if architecture == "qwen3_5" else {"chunked_scan", "state_step"})
    if engine.model.dtype is torch.float32 or not find_spec("fla"):
        unsuited.add("chunked_scan")
    if engine.model.dtype is torch.float32 or architecture in {"gemma2", "gemma3", "gpt_oss", "mistral"}:
        unsuited.add("slice_attention")
    # The rotary kernel takes on Qwen3.5's layers, and passes their partial rotations back to the model's code.
    assert set(engine.kernels.inactive) == unsuited, engine.kernels.inactive


def load(architecture, dtype, kernels=None, **settings):
    config = EngineConfig(device="cuda:0", kv_cache_tokens=4096, **settings)
    engine = Engine(tiny_model(architecture).to("cuda:0", dtype), None, config, kernels)
    if kernels is None:
        assert_suitable_kernels_are_on(engine, architecture)
    return engine


def training_errors(engine, architecture):
    """Each logprob's error and the gradient's relative error, over a pass of few rows and one of many."""
    lora_run = random_run(engine)
    oracle = oracle_for(lora_run, architecture)
    jobs = [
        TrainJob(lora_run, grouped_examples("ppo", oracle), "ppo", CLIP),
        sft_job(lora_run, [tokens(150, seed) for seed in range(3)]),
    ]
    ours = np.concatenate([own for job in jobs for own in run(engine, job).logprobs])
    theirs = np.concatenate([own for job in jobs for own in oracle.backward(job.datums, job.loss, job.config)[1]])
    return np.abs(ours - theirs), relative_error(lora_run.state.gradient.cpu(), oracle.flat("grad"))


@torch.no_grad()
def sampling_errors(engine, architecture):
    """Of every sampled logprob, for two adapters whose samples end at different steps."""
    lora_runs = [random_run(engine), random_run(engine, 20, seed=1, train_attn=False)]
    jobs = [sample_job(tokens(20, i), 3, own, str(i), max_tokens=12 - 4 * i) for i, own in enumerate(lora_runs)]
    errors = []
    for lora_run, job, result in zip(lora_runs, jobs, run(engine, *jobs), strict=True):
        oracle = oracle_for(lora_run, architecture)
        for completion in result.completions:
            sequence = np.concatenate([job.prompt, completion.tokens])
            errors.append(completion.logprobs - oracle.logprobs(sequence[:-1], sequence[1:]).numpy()[19:])
    return np.abs(np.concatenate(errors))


@pytest.mark.parametrize("architecture", CONFIGS)
def test_float32_matches_the_oracle(architecture):
    engine = load(architecture, torch.float32)
    logprob_errors, gradient_error = training_errors(engine, architecture)
    assert logprob_errors.max() < 1e-4
    assert gradient_error < 1e-4
    assert sampling_errors(engine, architecture).max() < 1e-4
    assert_suitable_kernels_are_on(engine, architecture)


@pytest.mark.parametrize("architecture", CONFIGS)
def test_in_bfloat16_the_kernels_are_about_as_near_to_the_oracle_as_their_references(architecture):
    errors = []
    for kernels in (None, ()):
        engine = load(architecture, torch.bfloat16, kernels)
        logprob_errors, gradient_error = training_errors(engine, architecture)
        errors.append([np.median(logprob_errors), gradient_error, np.median(sampling_errors(engine, architecture))])
    np.testing.assert_array_less(errors[0], 2 * np.array(errors[1]))


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss"])
def test_recomputed_layers_match_the_oracle(architecture):
    engine = load(architecture, torch.float32, activation_bytes=1)
    logprob_errors, gradient_error = training_errors(engine, architecture)
    assert engine.model.recompute > 0.99
    assert logprob_errors.max() < 1e-4
    assert gradient_error < 1e-4


@pytest.mark.usefixtures("any_work_is_long")
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_slices_are_about_as_near_to_the_oracle_as_whole_passes(architecture):
    """In bfloat16, since flash attention takes no float32."""
    errors = []
    for pass_tokens in (32, 8192):
        engine = load(architecture, torch.bfloat16, pass_tokens=pass_tokens)
        logprob_errors, gradient_error = training_errors(engine, architecture)
        errors.append([np.median(logprob_errors), gradient_error])
    np.testing.assert_array_less(errors[0], 2 * np.array(errors[1]))
