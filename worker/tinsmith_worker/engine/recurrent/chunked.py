"""The reference `Recurrence`: batches of padded segments, with the scan in its chunked form."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..attention.cached_attention import KvCache
from ..upload import upload
from .carry import Carry
from .hook import L2_EPS
from .segments import Segment, slot_count, waves

CHUNK = 64
MAX_SEGMENTS = 64
"""In one batch, which copies the state of each."""


class Batch(NamedTuple):
    """Segments that are computed together."""

    rows_BL: Tensor
    """A shorter segment repeats its last row, since a mask would not stop a NaN from another sequence."""
    lengths_B: Tensor
    sources_B: Tensor
    targets_B: Tensor


Step = Callable[..., Tensor]
"""Takes a batch, the states by slot and the batch's padded inputs. Writes the new states, and returns the outputs."""


def on_copies(function: Callable[..., tuple[Tensor, Tensor]]) -> Step:
    """`function` maps lengths, states and padded inputs to outputs and new states."""

    def step(batch: Batch, states: Tensor, *inputs: Tensor) -> Tensor:
        y, after = function(batch.lengths_B, states.index_select(0, batch.sources_B), *inputs)
        states.index_copy_(0, batch.targets_B, after)
        return y

    return step


@on_copies
def chunked_scan(lengths_B: Tensor, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    return _scan_in_chunks(state, *without_padding(lengths_B, *inputs))


@dataclass(frozen=True)
class Scans:
    """Makes each pass's `Recurrence`. The CUDA kernels replace these two steps."""

    prefill: Step = chunked_scan
    decode: Step = chunked_scan
    """For cached segments of one row."""

    def __call__(
        self, segments: Sequence[Segment], slots: KvCache | Carry | None, device: torch.device
    ) -> "BatchedRecurrence":
        tables = [table for wave in waves(segments) for own in _alike(wave) for table in _tables(own)]
        rows = np.concatenate([table.ravel() for table in tables[::4]])
        gather, scatter, *sent = upload([rows, np.unique(rows, return_index=True)[1], *tables], device)
        batches = [Batch(*sent[i : i + 4]) for i in range(0, len(sent), 4)]
        in_order = np.array_equal(rows, np.arange(len(rows)))
        slots = slots or Carry(slot_count(segments))
        return BatchedRecurrence(self, batches, slots, None if in_order else (gather, scatter))


@dataclass(frozen=True)
class BatchedRecurrence:
    scans: Scans
    batches: Sequence[Batch]
    slots: KvCache | Carry
    """Gradients flow only through the states of a `Carry`."""
    reorder: tuple[Tensor, Tensor] | None = None
    """The pass's row for each row of the batches, and the reverse."""

    def convolve(self, layer: Hashable, x_TC: Tensor, weight_CW: Tensor, bias_C: Tensor | None, silu: bool) -> Tensor:
        step, (channels, width) = on_copies(partial(_convolve, weight_CW, bias_C, silu)), weight_CW.shape
        return self._run(step, layer, (width - 1, channels), x_TC.dtype, x_TC)

    def scan(
        self, layer: Hashable, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, g_TH: Tensor, beta_TH: Tensor | None
    ) -> Tensor:
        def step(batch: Batch, *tensors: Tensor) -> Tensor:
            decodes = batch.rows_BL.shape[1] == 1 and isinstance(self.slots, KvCache)
            return (self.scans.decode if decodes else self.scans.prefill)(batch, *tensors)

        inputs = [x for x in (q_THK, k_THK, v_THV, g_TH, beta_TH) if x is not None]
        return self._run(step, layer, (v_THV.shape[1], k_THK.shape[2], v_THV.shape[2]), torch.float32, *inputs)

    def _run(self, step: Step, layer: Hashable, shape: tuple[int, ...], dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        def run(*inputs: Tensor) -> Tensor:
            states = self.slots.states(layer, shape, dtype, inputs[0].device)
            carry = self.slots if isinstance(self.slots, Carry) else None
            if carry and carry.entering and any(x.requires_grad for x in inputs):
                states.requires_grad_().register_hook(partial(carry.hand_back, layer))
                states = states.clone()
            # One gather and one split for all batches: each separate slice would cost a full-size gradient.
            sizes = [batch.rows_BL.numel() for batch in self.batches]
            parts = [(x.index_select(0, self.reorder[0]) if self.reorder else x).split(sizes) for x in inputs]
            outputs = [
                step(batch, states, *(x.unflatten(0, batch.rows_BL.shape) for x in own)).flatten(0, 1)
                for batch, *own in zip(self.batches, *parts, strict=True)
            ]
            y = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
            y = y.index_select(0, self.reorder[1]) if self.reorder else y
            if carry and carry.leaving:
                y = _HandOn.apply(carry, layer, y, states)  # type: ignore[no-untyped-call]
            return y

        if not torch.is_grad_enabled():
            return run(*inputs)
        # Keeping the states of all forks and chunks, in all layers, could take more memory than the rest of the pass.
        return cast(Tensor, checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False))


class _HandOn(torch.autograd.Function):
    """Ties the states to `y`, so that the backward pass reaches them with what later slices have handed back."""

    @staticmethod
    def forward(ctx: Any, carry: Carry, layer: Hashable, y: Tensor, states: Tensor) -> Tensor:
        carry.hand_on(layer, states)
        ctx.gradients = partial(carry.gradients, layer, states.shape[1:], states.dtype, states.device)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, Tensor, Tensor]:
        return None, None, dy, ctx.gradients()


def _alike(wave: Sequence[Segment]) -> list[list[Segment]]:
    by_size = defaultdict(list)
    for segment in wave:
        by_size[(segment.rows - 1).bit_length()].append(segment)
    return [own[i : i + MAX_SEGMENTS] for own in by_size.values() for i in range(0, len(own), MAX_SEGMENTS)]


def _tables(segments: Sequence[Segment]) -> tuple[np.ndarray, ...]:
    starts, lengths, sources, targets = np.array(segments).T
    return starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1), lengths, sources, targets


def _convolve(
    weight_CW: Tensor, bias_C: Tensor | None, silu: bool, lengths_B: Tensor, before_BWC: Tensor, x_BLC: Tensor
) -> tuple[Tensor, Tensor]:
    """A convolution's state is its last inputs."""
    history, length = torch.cat([before_BWC, x_BLC], dim=1), x_BLC.shape[1]
    y_BLC = x_BLC.new_zeros((), dtype=torch.float32) if bias_C is None else bias_C.float()
    for lag, weight_C in enumerate(weight_CW.T.float().contiguous()):
        y_BLC = torch.addcmul(y_BLC, history[:, lag : lag + length], weight_C)
    last_BW = lengths_B[:, None] + torch.arange(before_BWC.shape[1], device=x_BLC.device)
    after_BWC = history.gather(1, last_BW[..., None].expand_as(before_BWC))
    # Not `F.silu`, which `layers/invariant.py` would replace now but not when the backward pass computes it again.
    return (torch.ops.aten.silu(y_BLC) if silu else y_BLC).to(x_BLC.dtype), after_BWC


def without_padding(lengths_B: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, *beta: Tensor) -> list[Tensor]:
    """The inputs of a scan in which padding leaves the state alone: it neither decays nor writes."""
    real_BL1 = (torch.arange(q.shape[1], device=q.device) < lengths_B[:, None])[..., None]
    return [q, k * real_BL1[..., None], v, g * real_BL1, *beta]


def _scan_in_chunks(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens of one chunk act on each other as in attention, so only the states between chunks need a loop."""
    (_, length, heads, _), dtype = inputs[2].shape, inputs[2].dtype
    size = min(CHUNK, length)
    # Each becomes `[chunks, batch, heads, size, features]`.
    q, k, v, g, *beta = (
        F.pad(x.float().reshape(*x.shape[:3], -1), (0, 0, 0, 0, 0, -length % size))
        .unflatten(1, (-1, size))
        .permute(1, 0, 3, 2, 4)
        for x in inputs
    )
    if beta:
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
        q = q * q.shape[-1] ** -0.5
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    # `[i, j]` is the decay from token j to token i. Differences of one running sum would lose digits.
    between = g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    from_start = g.cumsum(-2).exp()
    if beta:  # Each u depends linearly on the earlier ones, on its v, and on the state at the chunk's start.
        sides = torch.cat([v, k * from_start], dim=-1) * beta[0]
        solved = torch.linalg.solve_triangular(k @ k.mT * between * beta[0], sides, upper=False, unitriangular=True)
        v, reads = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
        reads_by_chunk = reads.unbind()
    starts, updates = [], []
    chunks = zip(v, (k * between[..., -1, :, None]).mT, from_start[..., -1:, :], strict=True)
    for index, (u, writes, kept) in enumerate(chunks):
        updates.append(u - reads_by_chunk[index] @ state if beta else u)
        starts.append(state)
        state = kept * state + writes @ updates[-1]
    y = (q * from_start) @ torch.stack(starts) + (q @ k.mT * between) @ torch.stack(updates)
    return y.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length].to(dtype), state
