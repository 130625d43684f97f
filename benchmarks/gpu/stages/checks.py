"""Every kernel beside its reference implementation, and the checks at load in bfloat16."""

from contextlib import nullcontext

import torch

from tinsmith_worker.engine.kernels.cuda.parity import Inputs

from ..interpreter import interpreted
from ..models import GEMMA3_4B, QWEN3_8B
from ..ours import load, release_memory
from ..parity import CASES
from ..report import Report


def run(report: Report) -> None:
    with interpreted() if report.toy else nullcontext():
        for dtype in dict.fromkeys([report.dtype, torch.float32]):
            for case, check in CASES.items():
                with report.attempt(name := f"{case}, {str(dtype).removeprefix('torch.')}"):
                    report.note(name, check(Inputs(report.device, dtype)))
    for model in (QWEN3_8B, GEMMA3_4B):
        with report.attempt(model.name):
            load(report, model, torch.bfloat16)
        release_memory()
