"""Says how an engine computes its model, for a worker's report and for `tinsmith doctor`."""

from functools import cache

import torch

from tinsmith.types import WorkerEngine

from .engine import Engine
from .engine.kernels.cpu import install as cpu
from .engine.kernels.cpu.library import build, compiler
from .engine.kernels.registry import KERNEL_NAMES
from .engine.layers.frozen import FrozenWeight


def describe_engine(engine: Engine) -> WorkerEngine:
    """Any thread may call this. A kernel can turn off while the engine runs, so the answer can change."""
    model, on, off = engine.model, list(engine.kernels.active), dict(engine.kernels.inactive)
    if model.device.type == "cuda":
        untried = "it is not used on several ranks" if model.shards else "it was not asked for"
        off = {name: off.get(name, untried) for name in KERNEL_NAMES if name not in on}
    elif model.device.type == "cpu":
        names = [kernel.name for kernel in cpu.KERNELS]
        if model.operators.freeze is not FrozenWeight:
            on += names
        else:
            off |= dict.fromkeys(names, _why_no_cpu_kernels(model.dtype))
    return WorkerEngine(str(model.dtype).removeprefix("torch."), engine.fallback_reason, on, off)


@cache
def _why_no_cpu_kernels(dtype: torch.dtype) -> str:
    if dtype is not torch.float32:
        return "the CPU's kernels are for float32 only"
    try:
        cpu.check(build(compiler(), cpu.LANES.get(torch.backends.cpu.get_cpu_capability(), 4)))
    except Exception as error:
        return f"they need GCC, on PATH or named by CC ({type(error).__name__}: {error})"
    return "they failed when the model was loaded, and the worker's log says how"
