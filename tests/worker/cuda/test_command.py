"""`python -m benchmarks.gpu`, at toy size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu.__main__ import STAGES
from benchmarks.gpu.baseline import Baseline
from benchmarks.gpu.limits import costs
from benchmarks.gpu.models import QWEN2_7B, QWEN3_5_9B, QWEN3_8B, QWEN3_30B_A3B
from benchmarks.gpu.parity import CASES
from benchmarks.gpu.report import Report
from benchmarks.gpu.workloads import Work

TOY = Work.on(QWEN3_8B, toy=True)
# Importing any of these raises, as on a machine that lacks them.
ABSENT = ["tinsmith.v1", "tinsmith_store", "tinsmith_service", "grpc", "sqlalchemy", "pytest", "trl"]
RUN = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def toy_run(folder, *arguments):
    command = [sys.executable, *arguments, "--toy", "--out", folder]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_toy_run_passes_every_stage(tmp_path):
    reports = toy_run(tmp_path / "new", "-m", "benchmarks.gpu")
    assert {name: own["failures"] for name, own in reports.items()} == {name: [] for name in STAGES}
    assert all(reports["checks"][f"{case}, float32"] < 1e-4 for case in CASES)
    assert reports["promises"]["promises"]["tests"] > reports["promises"]["promises"]["skipped"]
    ours, baseline = (reports["dense"][f"{side} checks"] for side in ("ours", "baseline"))
    assert ours["first_loss"] == pytest.approx(baseline["first_loss"], abs=1e-4)
    for stage in ("dense", "hybrid", "moe"):
        assert reports[stage]["ours checks"]["sampler_gap"] < 1e-4
    assert all(reports["moe"][f"sampler_gap with {name} routing"]["max"] < 1e-4 for name in ("replayed", "free"))
    for name in ("rl-step", "sft", "sft-long", "decode"):
        assert [len(reports["dense"][f"{side} {name} seconds"]) for side in ("ours", "baseline")] == [TOY.repeats] * 2


@pytest.mark.slow
def test_a_stage_of_the_engine_needs_nothing_of_the_service(tmp_path):
    assert toy_run(tmp_path, "-c", RUN, "memory")["memory"]["training"]["failed_allocations"] > 0


def test_results_from_before_an_error_are_kept_and_the_stage_fails(tmp_path):
    report = Report("stage", True, tmp_path)
    with report.attempt("work"):
        report.note("figure", 1.5)
        raise RuntimeError("broken")
    written = json.loads((tmp_path / "stage.json").read_text())
    assert (written["figure"], written["failures"], report.close()) == (1.5, ["work: RuntimeError: broken"], 1)


def test_the_counted_flops_are_those_that_torch_counts_without_padding():
    baseline, rows = Baseline(TOY, torch.device("cpu"), torch.float32), TOY.sft_batch(0)
    baseline.micro_batches[max(len(row.tokens) for row in rows)] = 1
    with FlopCounterMode(display=False) as counter:
        baseline.sft(rows)
    # The count has attention, and a gradient for the first layer's input, which nothing needs.
    assert counter.get_total_flops() == pytest.approx(costs(TOY, 4)["sft"].flops, rel=0.1)


@pytest.mark.parametrize(
    ("model", "billions"), [(QWEN3_8B, 8.2), (QWEN2_7B, 7.6), (QWEN3_5_9B, 9), (QWEN3_30B_A3B, 30.5)]
)
def test_the_full_size_models_have_the_parameters_of_the_real_ones(model, billions):
    assert round(model.build(torch.device("meta"), torch.bfloat16).num_parameters() / 1e9, 1) == billions
