"""Every family in bfloat16 on a GPU, with its kernels and without, against the engine's reference path in float32."""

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


def load(folder, dtype, kernels=None):
    return Engine.load(folder, EngineConfig("cuda:0", dtype, kv_cache_tokens=2048, max_sequences=8), kernels=kernels)


def results(engine):
    """The trainer's logprobs, its gradient, and the sampler's gap to the trainer on its own tokens."""
    lora_run = random_run(engine)
    trained = np.concatenate(run(engine, sft_job(lora_run, ROWS)).logprobs)
    drawn = run(engine, sample_job(prompt := tokens(20), 8, lora_run, max_tokens=12, top_p=0.95)).completions
    again = run(engine, sft_job(random_run(engine), [np.concatenate([prompt, own.tokens]) for own in drawn])).logprobs
    return trained, lora_run.state.gradient, np.array([own.logprobs for own in drawn]) - np.array(again)[:, 19:]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.available])
def test_no_kernel_fails_its_check_and_they_add_little_to_the_rounding(name, tmp_path, caplog):
    engine = load(folder := FAMILIES[name].save(tmp_path), "bfloat16")
    assert (engine.fallback_reason is None) == (FAMILIES[name].path == "fast")
    exact, exact_gradient, _ = results(load(folder, "float32", ()))
    (ours, gradient, gaps), (plain, plain_gradient, _) = results(engine), results(load(folder, "bfloat16", ()))
    noise = np.abs(plain - exact).mean()
    assert np.abs(ours - exact).mean() < 2 * noise and np.abs(gaps).mean() < 3 * noise
    assert relative_error(gradient, exact_gradient) < 3 * relative_error(plain_gradient, exact_gradient)

    warned = {own.args[0] for own in caplog.records if own.name.endswith("registry") and own.levelno >= logging.WARNING}
    expected = (set() if find_spec("fla") else {"chunked_scan"}) | ({"decode_graphs"} if name == "gemma3n" else set())
    assert warned <= expected, engine.kernels.inactive
