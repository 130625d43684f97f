"""The check at load in bfloat16 on a GPU, with every kernel."""

import logging

import pytest
import torch

from tests.support.families import FAMILIES
from tests.support.probes import FAULTS, checked_with_probe, deep_undamped_model
from tinsmith_worker.engine import EngineError
from tinsmith_worker.engine.kernels.registry import KERNEL_NAMES
from tinsmith_worker.engine.probe.widened import PIECE, widened

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no bfloat16")


def warnings(caplog):
    return [each.message for each in caplog.records if "tinsmith" in each.name and each.levelno >= logging.WARNING]


def test_a_deep_undamped_model_keeps_every_kernel_and_a_fault_still_shows(device, caplog):
    checked, probe = checked_with_probe(deep_undamped_model().to(device), None, KERNEL_NAMES)
    assert not warnings(caplog)
    assert set(checked.kernels.inactive) == {"chunked_scan", "state_step", "grouped_experts"}
    for fault in ("mask", "branch position", "scale"):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(EngineError, match="logits differ"):
            FAULTS[fault](checked.backend, patch)
            probe.check_packing(checked.model, checked.backend)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "qwen3_next", "granite4"])
def test_experts_and_hybrids_are_checked_in_float32_too(device, caplog, name):
    checked_with_probe(FAMILIES[name].model().to(device, torch.bfloat16))
    assert not warnings(caplog)


def test_a_large_unembedding_is_widened_in_pieces(device):
    weight = torch.ones(16 * PIECE // 4096, 4096, dtype=torch.bfloat16, device=device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    with widened():
        logits = torch.nn.functional.linear(weight[None, :8], weight)
    assert torch.cuda.max_memory_allocated(device) - before < weight.nbytes / 2
    assert logits.dtype is torch.float32 and (logits == 4096).all()
