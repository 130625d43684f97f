"""Every family on a GPU, with its kernels and without."""

import logging
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.oracle import relative_error
from tinsmith_worker.engine import Engine, EngineConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")

ROWS = [tokens(100, seed) for seed in range(3)]
SHORT_ROWS = [tokens(12, seed) for seed in range(3, 18)]
each_family = pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.available])


def load(folder, dtype, kernels=None):
    return Engine.load(folder, EngineConfig("cuda:0", dtype, kv_cache_tokens=2048, max_sequences=8), kernels=kernels)


def train(engine, rows):
    logprobs = run(engine, sft_job(lora_run := random_run(engine), rows)).logprobs
    return np.array(logprobs), lora_run.state.gradient


def sampler_gaps(engine):
    prompt = tokens(20)
    drawn = run(engine, sample_job(prompt, 8, random_run(engine), max_tokens=12, top_p=0.95)).completions
    trained, _ = train(engine, [np.concatenate([prompt, own.tokens]) for own in drawn])
    return np.abs(np.array([own.logprobs for own in drawn]) - trained[:, 19:])


def assert_no_kernel_failed(engine, name, caplog):
    assert (engine.fallback_reason is None) == (FAMILIES[name].path == "fast")
    warned = {own.args[0] for own in caplog.records if own.name.endswith("registry") and own.levelno >= logging.WARNING}
    expected = (set() if find_spec("fla") else {"chunked_scan"}) | ({"decode_graphs"} if name == "gemma3n" else set())
    assert warned <= expected, engine.kernels.inactive


@each_family
def test_in_float32_the_kernels_agree_with_their_references(name, tmp_path, caplog):
    engine = load(folder := FAMILIES[name].save(tmp_path), "float32")
    (ours, gradient), (plain, plain_gradient) = train(engine, ROWS), train(load(folder, "float32", ()), ROWS)
    assert np.abs(ours - plain).mean() < 1e-4 and sampler_gaps(engine).mean() < 1e-4
    assert relative_error(gradient, plain_gradient) < 1e-3
    assert_no_kernel_failed(engine, name, caplog)


@each_family
def test_in_bfloat16_the_kernels_add_little_to_the_rounding(name, tmp_path, caplog):
    """By medians, since rounding sends a few tokens to other experts, and those then outweigh all other errors."""
    folder = FAMILIES[name].save(tmp_path)
    engines = load(folder, "bfloat16"), load(folder, "bfloat16", ()), load(folder, "float32", ())
    ours, plain, exact = (train(engine, ROWS)[0] for engine in engines)
    noise = np.median(np.abs(plain - exact))
    assert np.median(np.abs(ours - exact)) < 2 * noise and np.median(sampler_gaps(engines[0])) < 3 * noise
    *gradients, exact_gradients = ([train(engine, [row])[1] for row in SHORT_ROWS] for engine in engines)
    error, plain_error = (np.median(list(map(relative_error, own, exact_gradients))) for own in gradients)
    assert error < 3 * plain_error
    assert_no_kernel_failed(engines[0], name, caplog)
