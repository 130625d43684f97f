"""A run's bits must not depend on who shares its pass, since a replay after a crash has other company."""

import numpy as np
import pytest
import torch

from tests.support.engines import random_run, run, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import save_tiny_model
from tinsmith_worker.engine import Engine, EngineConfig

QUICK = ["qwen3_5_moe", "granite4"]


def assert_company_changes_no_bit(model):
    engine = Engine.load(model, EngineConfig(device="cpu", samples=False))

    def results(before, after):
        lengths = [length for length in (before, 16, after) if length]
        jobs = [
            sft_job(random_run(engine, size=0.1), [tokens(length, seed) for seed in range(3)]) for length in lengths
        ]
        run(engine, *jobs)
        own = jobs[bool(before)]
        return np.concatenate(own.future.result().logprobs), own.run.state.gradient

    logprobs, gradient = results(0, 0)
    for company in [(16, 0), (0, 16), (7, 5), (2, 10)]:
        shared = results(*company)
        assert np.array_equal(shared[0], logprobs)
        assert torch.equal(shared[1], gradient)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_every_family(name, tmp_path):
    if not FAMILIES[name].available:
        pytest.skip("this transformers lacks it")
    assert_company_changes_no_bit(FAMILIES[name].save(tmp_path))


@pytest.mark.parametrize("width", [40, 44, 48])
def test_an_mlp_that_does_not_fill_whole_vectors(width, tmp_path):
    assert_company_changes_no_bit(save_tiny_model("llama", tmp_path, intermediate_size=width))
