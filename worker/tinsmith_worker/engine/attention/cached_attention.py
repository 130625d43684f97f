"""Attention that reads and writes the KV cache, for prefill and decode in one pass."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..lora.adapter import Adapter
from .hook import Attention, LayerRules, Mask, attend
from .tree import depth_first

MAX_GROUP = 16
MAX_GATHER = 16384
"""The most keys gathered from the cache at a time, unless a single block has more."""
EMPTY_STATE, DISCARDED_STATE, RESERVED_STATES = 0, 1, 2
"""The slot of recurrent states that stays zero, the one that is never read, and the number of such slots."""


@dataclass(slots=True)
class Span:
    """What one sequence adds to a sampling pass: `tokens[start:]`."""

    tokens: np.ndarray
    start: int
    wanted: int
    """How many of the last rows need logits."""
    adapter: Adapter | None
    slots: np.ndarray
    memo: dict[str, Any] = field(default_factory=dict)
    """Scratch space that lasts as long as the sequence's slot table. The plain backend keeps its KV cache here."""
    window_slots: np.ndarray | None = None
    """The sliding layers' slots of the last tokens: the new ones, and those that they see. None uses `slots`."""
    states: list[tuple[int, int]] = field(default_factory=list)
    """Lengths, each with the slot of its recurrent state. The span reads the first and writes the others."""
    gone: int = 0
    """How many of the sequence's tokens lie before `tokens`."""

    @property
    def rows(self) -> int:
        return len(self.tokens) - self.start

    def in_window(self) -> "Span":
        """The span as sliding layers see it, without the tokens that have left the window."""
        if self.window_slots is None:
            return self
        gone = len(self.tokens) - len(self.window_slots)
        return Span(self.tokens[gone:], self.start - gone, self.wanted, self.adapter, self.window_slots, gone=gone)


class KvCache:
    """Keys and values by layer and slot. A layer's tensors are allocated on first use, which gives their shape."""

    def __init__(self, capacity: int, window_slots: int = 0, state_slots: int = 0) -> None:
        self.capacity, self.sizes = capacity, (capacity, window_slots, state_slots)
        self.sliding = KvCache(window_slots) if window_slots else None
        """The sliding layers' keys and values, which have slots of their own."""
        self._states: dict[Hashable, Tensor] = {}
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.drawn_R: Tensor | None = None
        """The last pass's tokens, until the host has read them. A span's token `~i` stands for the one in row i."""
        self.experts: Tensor | None = None
        """`[slots + 1, layers, k]`: the experts of each slot's token, if the model records them."""
        self.on_free: list[Callable[[], None]] = []
        """For whatever holds the tensors' addresses, as a CUDA graph does."""

    def free(self) -> None:
        """Give the memory back at once, whoever still refers to the cache."""
        while self.on_free:
            self.on_free.pop()()
        self._layers, self._states, self.experts = {}, {}, None
        if self.sliding:
            self.sliding.free()

    def of(self, layer: nn.Module, k_THD: Tensor, v_THD: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            keys = k_THD.new_empty(self.capacity, *k_THD.shape[1:])
            # MLA's latents are both keys and values.
            values = keys if v_THD is k_THD else v_THD.new_empty(self.capacity, *v_THD.shape[1:])
            self._layers[layer] = keys, values
        return self._layers[layer]

    def write(self, layer: nn.Module, slots_T: Tensor, k_THD: Tensor, v_THD: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.of(layer, k_THD, v_THD)
        return keys.index_copy_(0, slots_T, k_THD), values.index_copy_(0, slots_T, v_THD)

    def write_experts(self, slots_T: Tensor, experts_TLK: Tensor) -> None:
        """Padding rows have the slot -1, which is the spare one at the end."""
        if self.experts is None:
            self.experts = experts_TLK.new_zeros(self.capacity + 1, *experts_TLK.shape[1:])
        self.experts[slots_T] = experts_TLK

    def states(self, layer: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A recurrent layer's states by slot."""
        if layer not in self._states:
            self._states[layer] = torch.empty(RESERVED_STATES + self.sizes[2], *shape, dtype=dtype, device=device)
            self._states[layer][:RESERVED_STATES] = 0
        return self._states[layer]

    @property
    def state_bytes(self) -> int:
        return sum(states[0].nbytes for states in self._states.values())

    @property
    def token_bytes(self) -> int:
        return sum(tensor[0].nbytes for pair in self._layers.values() for tensor in set(pair))


class ByWindow(NamedTuple):
    """Sends each layer to the attention that reads its part of the cache."""

    full: Attention
    sliding: Attention

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        return (self.full if rules.window is None else self.sliding)(layer, q_THD, k_THD, v_THD, rules)


@dataclass
class _Block:
    """Queries that are computed against one list of keys."""

    rows: np.ndarray
    row_positions: np.ndarray
    slots: np.ndarray
    slot_positions: np.ndarray
    visible: np.ndarray


class _Batch:
    """Blocks of like size, padded to one shape."""

    def __init__(self, blocks: Sequence[_Block], device: torch.device) -> None:
        queries, keys = max(len(b.rows) for b in blocks), max(len(b.slots) for b in blocks)
        # Pad by repeating a block's own entries, since a mask would not stop a NaN from another sequence.
        self.rows = torch.from_numpy(_stack([b.rows for b in blocks], queries)).to(device)
        self.slots = torch.from_numpy(_stack([b.slots for b in blocks], keys)).to(device)
        visible = np.zeros((len(blocks), queries, keys), dtype=bool)
        for own, block in zip(visible, blocks, strict=True):
            own[:, : len(block.slots)] = block.visible[-1]
            own[: len(block.rows), : len(block.slots)] = block.visible
        self.mask = Mask(
            visible,
            _stack([b.row_positions for b in blocks], queries),
            _stack([b.slot_positions for b in blocks], keys),
        )


class CachedAttention:
    def __init__(self, cache: KvCache, spans: Sequence[Span], device: torch.device) -> None:
        self._cache = cache
        self._slots = torch.from_numpy(np.concatenate([s.slots[s.start :] for s in spans])).to(device)
        by_size = defaultdict(list)
        for block in _blocks(spans):
            by_size[(len(block.rows) - 1).bit_length(), (len(block.slots) - 1).bit_length()].append(block)
        self._batches = []
        for (_, key_bits), blocks in by_size.items():
            count = max(1, MAX_GATHER >> key_bits)
            self._batches += [_Batch(blocks[i : i + count], device) for i in range(0, len(blocks), count)]
        padded_rows = torch.cat([batch.rows.flatten() for batch in self._batches]).cpu().numpy()
        self._order = torch.from_numpy(np.unique(padded_rows, return_index=True)[1]).to(device)

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        # All writes come first, so a sequence can read a prefix that another computes in this pass.
        keys, values = self._cache.write(layer, self._slots, k_THD, v_THD)
        outputs = [
            attend(_take(q_THD, b.rows), _take(keys, b.slots), _take(values, b.slots), b.mask, rules).flatten(0, 1)
            for b in self._batches
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._order)


def _blocks(spans: Sequence[Span]) -> list[_Block]:
    """One block for each prefill, and one for each group of decoding sequences that share a prefix."""
    blocks, decoding = [], []
    row = 0
    for span in spans:
        if span.rows == 1:
            decoding.append((row, span))
        else:
            positions = np.arange(len(span.tokens))
            new = positions[span.start :]
            blocks.append(_Block(row + np.arange(span.rows), new, span.slots, positions, positions <= new[:, None]))
        row += span.rows
    groups: list[tuple[list[tuple[int, Span]], int]] = []
    for index, shared in depth_first([span.slots for _, span in decoding]):
        if shared:
            group, shared = [*groups[-1][0], decoding[index]], min(shared, groups[-1][1])
            # A group reads its prefix once, but each member also scores its siblings' keys.
            if len(group) <= MAX_GROUP and sum(len(span.slots) - shared for _, span in group) <= 4 * shared:
                groups[-1] = group, shared
                continue
        groups.append(([decoding[index]], len(decoding[index][1].slots)))
    return blocks + [_group_block(*group) for group in groups]


def _group_block(group: Sequence[tuple[int, Span]], shared: int) -> _Block:
    spans = [span for _, span in group]
    owners = np.repeat(np.arange(-1, len(spans)), [shared, *(len(s.slots) - shared for s in spans)])
    return _Block(
        rows=np.array([row for row, _ in group]),
        row_positions=np.array([s.start for s in spans]),
        slots=np.concatenate([spans[0].slots[:shared], *(s.slots[shared:] for s in spans)]),
        slot_positions=np.concatenate([np.arange(shared), *(np.arange(shared, len(s.slots)) for s in spans)]),
        visible=(owners == -1) | (owners == np.arange(len(spans))[:, None]),
    )


def _stack(arrays: Sequence[np.ndarray], width: int) -> np.ndarray:
    stacked = np.empty((len(arrays), width), dtype=np.int64)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)], row[len(array) :] = array, array[-1]
    return stacked


def _take(source: Tensor, index: Tensor) -> Tensor:
    return source.index_select(0, index.flatten()).view(*index.shape, *source.shape[1:])
