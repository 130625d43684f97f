"""Says how an engine computes its model, for a worker's report and for `tinsmith doctor`."""

from tinsmith.types import WorkerEngine

from .engine import Engine
from .engine.kernels.cpu import install as cpu
from .engine.kernels.registry import KERNEL_NAMES


def describe_engine(engine: Engine) -> WorkerEngine:
    """Any thread may call this. A kernel can turn off while the engine runs, so the answer can change."""
    model, on, off = engine.model, list(engine.kernels.active), dict(engine.kernels.inactive)
    if model.device.type == "cuda":
        untried = "it is not used on several ranks" if model.shards or engine.base else "it was not asked for"
        off = {name: off.get(name, untried) for name in KERNEL_NAMES if name not in on}
    elif model.device.type == "cpu":
        names = [kernel.name for kernel in cpu.KERNELS]
        if why := model.operators.why_plain:
            off |= dict.fromkeys(names, why)
        else:
            on += names
            if not (model.exact or engine.fallback_reason):
                off["batch_invariance"] = "the check at load found logits whose last bits depend on the batch"
    return WorkerEngine(str(model.dtype).removeprefix("torch."), engine.fallback_reason, on, off)
