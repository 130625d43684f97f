"""The CUDA kernels on two gloo ranks, in the interpreter."""

import pytest
import torch

from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.models import save_tiny_model
from tests.support.oracle import relative_error
from tests.support.ranks import SETTINGS, gloo_ranks
from tinsmith_worker.engine import Engine, EngineConfig
from tinsmith_worker.engine.kernels.registry import KERNEL_NAMES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="gloo ranks compute on the CPU"),
]


def results(engine):
    lora_run = random_run(engine)
    run(engine, sft_job(lora_run, [tokens(9)]))
    [completion] = run(engine, sample_job(tokens(5), 1, lora_run, max_tokens=3, temperature=0)).completions
    return lora_run.state.gradient, list(completion.tokens)


def test_the_kernels_give_one_ranks_results_on_two(device, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")  # The CUDA kernels do not read the CPU kernels' weights.
    folder = save_tiny_model("qwen3_moe", tmp_path, num_hidden_layers=1)
    wanted = [name for name in KERNEL_NAMES if name not in ("decode_graphs", "mlp_gate", "chunked_scan", "state_step")]
    gradient, drawn = results(Engine.load(folder, EngineConfig(**SETTINGS)))
    with gloo_ranks(2) as load, load(folder, wanted) as engine:
        assert list(engine.kernels.active) == wanted, engine.kernels.inactive
        ours = results(engine)
    assert relative_error(ours[0], gradient) < 1e-4 and ours[1] == drawn
