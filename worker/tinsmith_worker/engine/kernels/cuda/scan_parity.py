"""Compares scans with the chunked reference, as `parity.py` does for the other kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...attention.cached_attention import DISCARDED_STATE, EMPTY_STATE, KvCache
from ...attention.tree import pack
from ...recurrent.chunked import CHUNK, Scans
from ...recurrent.segments import Segment, forest_segments
from ..compare import compare
from .parity import Inputs, check_function


class ScanShape(NamedTuple):
    heads: int
    key_heads: int
    k_size: int
    v_size: int
    delta_rule: bool


def check_chunked_scan(scans: Scans, shape: ScanShape, make: Inputs) -> float:
    """On a tree, so that gradients pass through the state at a fork."""
    stem = np.arange(CHUNK + 15)
    segments = forest_segments(pack([[stem, np.r_[stem[: CHUNK + 3], stem[:9]]]]))

    def scanned(own: Scans, *inputs: Tensor) -> list[Tensor]:
        return [_scan(own, segments, None, inputs)]

    inputs = _inputs(sum(segment.rows for segment in segments), shape, make)
    return check_function(lambda *x: scanned(scans, *x), lambda *x: scanned(Scans(), *x), inputs, make)


@torch.no_grad()
def check_state_step(scans: Scans, shape: ScanShape, make: Inputs) -> float:
    """A state that advances in place, one that is forked, and a padding row."""
    segments = [Segment(0, 1, 3, 3), Segment(1, 1, 2, 4), Segment(2, 1, EMPTY_STATE, DISCARDED_STATE)]
    inputs, state_shape = _inputs(len(segments), shape, make), (shape.heads, shape.k_size, shape.v_size)
    before, results = make.float32(3, *state_shape), []
    for own, given in [(scans, inputs), (Scans(), [x.float() for x in inputs])]:
        states = (cache := KvCache(0, 0, 3)).states(None, state_shape, torch.float32, make.device)
        states[2:] = before
        results.append([_scan(own, segments, cache, given), states[2:]])
    return compare(results[0], results[1], make.tolerance)


def _inputs(rows: int, shape: ScanShape, make: Inputs) -> list[Tensor]:
    q, k = (make.normal(rows, shape.key_heads, shape.k_size) / shape.k_size**0.25 for _ in range(2))
    v, g = make.normal(rows, shape.heads, shape.v_size), -make.normal(rows, shape.heads).abs() / 8
    return [q, k, v, g, *[make.normal(rows, shape.heads).sigmoid()] * shape.delta_rule]


def _scan(scans: Scans, segments: Sequence[Segment], cache: KvCache | None, inputs: Sequence[Tensor]) -> Tensor:
    q, k, v, g, *beta = inputs
    return scans(segments, cache, q.device).scan(None, q, k, v, g.float(), beta[0] if beta else None)
