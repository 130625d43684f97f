"""How much of an attention layer's work one program takes at a time."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .softmax import padded


class Tile(NamedTuple):
    own: int
    """Rows that a program keeps, and whose results it sums."""
    step: int
    """Rows of the other side that it visits at a time."""
    warps: int = 4
    stages: int = 3


class AttentionTiles(NamedTuple):
    forward: Tile
    backward_queries: Tile
    backward_keys: Tile
    prefill: Tile
    decode: Tile
    """Its `own` is the least, since a program takes all heads that share a KV head."""


HOPPER = {
    64: AttentionTiles(Tile(64, 64), Tile(64, 64), Tile(64, 64), Tile(64, 64), Tile(16, 64, 4, 5)),
    128: AttentionTiles(Tile(64, 64), Tile(128, 64, 8), Tile(128, 64, 8), Tile(64, 64), Tile(16, 64, 4, 5)),
    256: AttentionTiles(Tile(128, 64, 8, 2), Tile(128, 32, 8), Tile(64, 64, 8, 2), Tile(128, 64, 8), Tile(16, 32)),
    512: AttentionTiles(Tile(64, 32, 8, 2), Tile(64, 16, 8, 2), Tile(32, 32, 8, 2), Tile(64, 32, 8), Tile(16, 16)),
}
"""The fastest on an H100 for 16-bit values, by head size.

The quickest product, `wgmma`, needs 64 rows of a program's own. At size 512 the gradients of that many keys and values
do not fit in the registers, and computing the two apart takes longer than going without `wgmma`.
"""


def attention_tiles(k_THD: Tensor, v_THD: Tensor) -> AttentionTiles:
    size = int(padded(max(k_THD.shape[2], v_THD.shape[2])))
    latents = v_THD is k_THD
    if k_THD.itemsize == 2 and size in HOPPER and is_hopper(k_THD.device) and not latents:
        return HOPPER[size]
    # Sized for 99 KiB of shared memory. float32 products run without tensor cores, and need far more registers.
    side = max(16, min(64 if k_THD.itemsize == 2 else 32, 16384 // (size * k_THD.itemsize)))
    training = Tile(side, side, stages=2)
    return AttentionTiles(training, training, training, Tile(side, side), Tile(16, side))


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
