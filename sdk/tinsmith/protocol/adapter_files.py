"""The files that hold adapters: which layers they cover, and their safetensors header.

The safetensors library writes and reads only whole files, while these are streamed a tensor at a time.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from io import BufferedIOBase
from typing import IO, Any, Literal, NamedTuple

STATE_FORMAT = 2
"""The version of a stored state. The engine's `lora/state_format.py` describes it."""
MAX_HEADER_BYTES = 100 << 20

LayerKind = Literal["attn", "mlp", "router", "unembed"]
"""`attn` is any token mixer: attention, a linear recurrence or a convolution."""


def default_expert_rank(rank: int) -> int:
    """A token passes through about eight experts, whose ranks together then match that of a dense layer."""
    return max(1, rank // 8)


@dataclass(frozen=True)
class Site:
    """A weight matrix of the base model that can take an adapter."""

    name: str
    part: LayerKind
    inputs: int
    outputs: int
    stack: tuple[int, ...] = ()
    """`(experts,)` where the weight is one matrix for each expert."""
    in_new_runs: bool = True
    """False where only a stored or imported state has an adapter: on a router, or a layer that PEFT refuses."""
    part_by_name: LayerKind | None = None
    """Its part for runs that choose their layers by name (`LoraSpec.by_name`). None if they leave it out."""

    @property
    def experts(self) -> int:
        """0 for a plain matrix."""
        return sum(self.stack)

    def shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the adapter's matrices A and B."""
        return (*self.stack, rank, self.inputs), (*self.stack, self.outputs, rank)


class Header(NamedTuple):
    entries: dict[str, Any]
    """Each tensor's `dtype`, `shape` and `data_offsets`."""
    metadata: dict[str, str]
    size: int
    """Where the data begins, and so where the offsets count from."""


def write_header(shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, str]) -> bytes:
    """The safetensors header for float32 tensors that follow in the order of `shapes`."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(file: IO[bytes] | BufferedIOBase) -> Header:
    """Reads from the file's present position. Raises `ValueError` if there is no header."""
    if (length := int.from_bytes(file.read(8), "little")) > MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    entries = json.loads(file.read(length))
    return Header(entries, entries.pop("__metadata__", None) or {}, 8 + length)
