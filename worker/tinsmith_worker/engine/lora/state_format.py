"""A training state as one safetensors file: the format of snapshots, checkpoints and sampler weights.

Tensors are named `GROUP/SITE.lora_A` and `GROUP/SITE.lora_B`, and a scalar head `GROUP/score.weight`. The groups
are `weights` and, where the state has them, `gradient`, `exp_avg` and `exp_avg_sq`. The metadata key `tinsmith` holds a
JSON object with `format`, `lora`, `step` and the caller's `notes`.

The tensors say which sites the adapter has and at which ranks. `lora` gives its scale and says whether it has a head.
"""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise, product
from typing import Any

import torch
from torch import Tensor

from tinsmith.protocol.adapter_files import STATE_FORMAT, Site, read_header, write_header

from ..errors import EngineError
from .adapter import Adapter, Layout, LoraSpec
from .optimizer import TrainState

PIECE_VALUES = 4 << 20
"""How many values are copied from a GPU or from other ranks at a time."""


def stream_state(state: TrainState, notes: Mapping[str, str]) -> Iterator[bytes | memoryview]:
    """Yield the file in pieces. Its layout matches the flat tensors, so on a CPU nothing is copied."""
    layout = state.adapter.layout
    groups = {
        "weights": state.adapter.flat,
        "gradient": state.gradient,
        "exp_avg": state.exp_avg,
        "exp_avg_sq": state.exp_avg_sq,
    }
    flats = {group: flat for group, flat in groups.items() if flat is not None}
    about = {"format": STATE_FORMAT, "lora": asdict(layout.spec), "step": state.step, "notes": dict(notes)}
    stored = [*flats, "exp_avg", "exp_avg_sq"] if state.spread else flats
    shapes = {f"{group}/{name}": shape for group in stored for name, shape in layout.shapes.items()}
    yield write_header(shapes, {"tinsmith": json.dumps(about)})
    for flat in flats.values():
        for piece in flat.split(PIECE_VALUES):
            yield _bytes_of(piece.cpu())
    if state.spread:
        for moment, start in product((0, 1), range(0, layout.size, PIECE_VALUES)):
            yield _bytes_of(state.spread.read(moment, start, min(start + PIECE_VALUES, layout.size)))


def read_state(
    file: io.BufferedIOBase, sites: Sequence[Site], device: torch.device, weights_only: bool = False
) -> tuple[TrainState, dict[str, str]]:
    """Reads each tensor straight into its place, whatever their order in the file."""
    try:
        header = read_header(file)
    except ValueError:
        raise EngineError("the state is not a safetensors file") from None
    about = json.loads(header.metadata["tinsmith"])
    if about["format"] != STATE_FORMAT:
        raise EngineError(f"the state has format {about['format']} and this release reads {STATE_FORMAT}")
    layout = _layout_of(header.entries, LoraSpec.from_stored(about["lora"]), sites)

    def read(group: str) -> Tensor | None:
        stored = {
            name.partition("/")[2]: entry for name, entry in header.entries.items() if name.startswith(f"{group}/")
        }
        return _read_flat(file, header.size, stored, layout).to(device) if stored else None

    weights = read("weights")
    assert weights is not None
    adapter = Adapter(layout, weights)
    if weights_only:
        return TrainState(adapter), {}
    return TrainState(adapter, read("gradient"), read("exp_avg"), read("exp_avg_sq"), about["step"]), about["notes"]


def _layout_of(entries: Mapping[str, Any], spec: LoraSpec, sites: Sequence[Site]) -> Layout:
    stored = (entries.get(f"weights/{site.name}.lora_B") for site in sites)
    ranks = [entry["shape"][-1] if entry else 0 for entry in stored]
    if not any(ranks):
        raise EngineError("the state was made for another model: this model has none of its layers")
    return Layout(spec, sites, ranks)


def _read_flat(file: io.BufferedIOBase, base: int, stored: Mapping[str, Any], layout: Layout) -> Tensor:
    shapes = {name: tuple(entry["shape"]) for name, entry in stored.items()}
    for name in sorted(shapes.keys() | layout.shapes.keys()):
        if shapes.get(name) != layout.shapes.get(name):
            raise EngineError(
                f"the state was made for another model: {name} has shape {shapes.get(name)}, "
                f"and this model needs {layout.shapes.get(name)}"
            )
    # Let torch allocate: BLAS rounding depends on alignment, and a restored run must repeat bit for bit.
    flat = torch.empty(layout.size, dtype=torch.float32)
    target = _bytes_of(flat)
    for name, (start, end) in _spans(layout).items():
        file.seek(base + stored[name]["data_offsets"][0])
        if stored[name]["dtype"] != "F32" or file.readinto(target[start:end]) != end - start:
            raise EngineError(f"the state does not hold {name} whole and in float32")
    return flat


def _spans(layout: Layout) -> dict[str, tuple[int, int]]:
    """The byte range of each matrix in the flat tensor."""
    ends = list(accumulate(4 * math.prod(shape) for shape in layout.shapes.values()))
    return dict(zip(layout.shapes, pairwise([0, *ends]), strict=True))


def _bytes_of(flat: Tensor) -> memoryview:
    return flat.numpy().data.cast("B")
