"""A training state as one safetensors file: the format of snapshots, checkpoints and sampler weights.

Tensors are named `GROUP/SITE.lora_A` and `GROUP/SITE.lora_B`. The groups are `weights` and, where the
state has them, `gradient`, `exp_avg` and `exp_avg_sq`. The metadata key `tinsmith` holds a JSON object
with `format`, `lora`, `step` and the caller's `notes`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from .adapter import Adapter, Layout, LoraSpec, Site
from .errors import EngineError
from .optimizer import TrainState

FORMAT = 1


def encode_state(state: TrainState, notes: Mapping[str, str]) -> bytes:
    layout = state.adapter.layout
    groups = {
        "weights": state.adapter.flat,
        "gradient": state.gradient,
        "exp_avg": state.exp_avg,
        "exp_avg_sq": state.exp_avg_sq,
    }
    tensors = {
        f"{group}/{name}": view.numpy()
        for group, flat in groups.items()
        if flat is not None
        for name, view in layout.views(flat.cpu()).items()
    }
    header = {"format": FORMAT, "lora": asdict(layout.spec), "step": state.step, "notes": dict(notes)}
    return safetensors.numpy.save(tensors, {"tinsmith": json.dumps(header)})


def decode_state(
    data: bytes, sites: Sequence[Site], device: torch.device, weights_only: bool = False
) -> tuple[TrainState, dict[str, str]]:
    # safetensors reads metadata from files only. Its header is a length, then JSON.
    length = int.from_bytes(data[:8], "little")
    header = json.loads(json.loads(data[8 : 8 + length])["__metadata__"]["tinsmith"])
    if header["format"] > FORMAT:
        raise EngineError(f"the state has format {header['format']} and this release reads up to {FORMAT}")
    layout = Layout(LoraSpec(**header["lora"]), sites)
    tensors = safetensors.numpy.load(data)

    def read(group: str) -> Tensor | None:
        stored = {name.partition("/")[2]: value for name, value in tensors.items() if name.startswith(f"{group}/")}
        return _flatten(stored, layout).to(device) if stored else None

    weights = read("weights")
    assert weights is not None
    adapter = Adapter(layout, weights)
    if weights_only:
        return TrainState(adapter), {}
    return TrainState(adapter, read("gradient"), read("exp_avg"), read("exp_avg_sq"), header["step"]), header["notes"]


def _flatten(stored: Mapping[str, np.ndarray], layout: Layout) -> Tensor:
    shapes = {name: value.shape for name, value in stored.items()}
    for name in sorted(shapes.keys() | layout.shapes.keys()):
        if shapes.get(name) != layout.shapes.get(name):
            raise EngineError(
                f"the state was made for another model: {name} has shape {shapes.get(name)}, "
                f"and this model needs {layout.shapes.get(name)}"
            )
    # torch allocates, since BLAS rounds by alignment and a restored run must repeat bit for bit.
    flat = torch.empty(layout.size, dtype=torch.float32)
    np.concatenate([stored[name].ravel() for name in layout.shapes], out=flat.numpy())
    return flat
