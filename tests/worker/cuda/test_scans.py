"""The kernels for recurrent layers, and graphs of models that keep states and windows."""

import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from triton.runtime import autotuner, interpreter

from tests.support.engines import oracle_for, random_run, run, sample_job, tokens
from tests.support.families import FAMILIES
from tests.support.needs import apart
from tests.worker.cuda.test_compile import CPU, SHARED_BYTES, compiled, launches
from tinsmith_worker.engine import Engine, EngineConfig, EngineError
from tinsmith_worker.engine.kernels.cuda.parity import Inputs
from tinsmith_worker.engine.kernels.cuda.scan_parity import ScanShape, check_chunked_scan, check_state_step
from tinsmith_worker.engine.kernels.cuda.scans import library_scan, scan_one_token
from tinsmith_worker.engine.recurrent.chunked import Batch, Scans

pytestmark = [] if torch.cuda.is_available() else pytest.mark.slow


def test_the_check_catches_a_step_that_forgets_its_state(device):
    shape, make = ScanShape(4, 2, 200, 40, True), Inputs(device, torch.float32)
    forgetful = Scans(decode=lambda batch, states, *inputs: scan_one_token(batch, states.clone(), *inputs))
    with pytest.raises(EngineError, match="results differ"):
        check_state_step(forgetful, shape, make)


def test_a_step_compiles_for_an_h100_once_for_any_batch():
    make = Inputs(CPU, torch.bfloat16)
    with launches() as found:
        for rows in (1, 16, 33):
            batch, (q, k, v) = Batch(*torch.zeros(4, 64, dtype=torch.int64)), make.normal(3, rows, 1, 32, 128)
            inputs = q, k, v, make.float32(rows, 1, 32), make.normal(rows, 1, 32)
            scan_one_token(batch, make.float32(2, 32, 128, 128), *inputs)
    [kernel] = compiled(found)
    assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES


@pytest.mark.parametrize(("family", "layers"), [("qwen3_next", 2), ("falcon_h1", 1), ("gemma2", 2)])
def test_samples_from_graphs_match(device, family, layers):
    def model():  # The interpreter is slow.
        kinds = {
            "qwen3_next": ["linear_attention", "full_attention"],
            "gemma2": ["sliding_attention", "full_attention"],
        }
        return FAMILIES[family].model(
            num_hidden_layers=layers, **{"layer_types": kinds[family]} if family in kinds else {}
        )

    kernels = ("paged_attention", "state_step", "grouped_lora", "grouped_experts", "decode_graphs")
    with patch.multiple(
        "tinsmith_worker.engine.kernels.cuda.parity", check_lora=min_error, check_paged_attention=min_error
    ):
        engine = Engine(model().to(device), None, EngineConfig(str(device), "float32", kv_cache_tokens=256), kernels)
    assert ("state_step" in engine.kernels.active) == (family != "gemma2")
    lora_run, prompt = random_run(engine), tokens(9)
    oracle = oracle_for(lora_run, model())
    for completion in run(engine, sample_job(prompt, 3, lora_run, max_tokens=3)).completions:
        sequence = np.concatenate([prompt, completion.tokens])
        with torch.no_grad():
            np.testing.assert_allclose(completion.logprobs, oracle.logprobs(sequence[:-1], sequence[1:])[8:], atol=1e-4)
    assert (4, 16) in engine._sampler._backend.replay.replays


def min_error(*_):
    """Stands in for the slowest checks at load, which other tests run."""
    return 0.0


def compare_library(device, dtype):
    for delta_rule in (True, False):
        shape = ScanShape(2, 1, 16, 16, delta_rule)
        assert check_chunked_scan(Scans(prefill=library_scan()), shape, Inputs(device, dtype)) < 0.02


def test_flash_linear_attention_agrees_with_the_reference():
    if torch.cuda.is_available():
        pytest.importorskip("fla")
        compare_library(torch.device("cuda:0"), torch.bfloat16)
    else:  # The library asks at import whether it is interpreted.
        command = [sys.executable, "-m", "tests.worker.cuda.test_scans"]
        subprocess.run(command, env=apart("fla") | {"TRITON_INTERPRET": "1"}, check=True)


if __name__ == "__main__":

    def launch(executor, *args, stock=interpreter.GridExecutor.__call__, **kwargs):
        # A compiled loop counts in tensors, and the library relies on that.
        with patch.dict(executor.fn.__globals__, range=lambda *bounds: map(interpreter._implicit_cvt, range(*bounds))):
            return stock(executor, *args, **kwargs)

    with (
        patch.object(interpreter.GridExecutor, "__call__", launch),
        patch.object(autotuner.Autotuner, "_bench", return_value=[0] * 3),
    ):
        compare_library(CPU, torch.float16)
