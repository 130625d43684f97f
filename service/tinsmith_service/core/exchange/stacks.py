"""The adapter of a stack of experts, as PEFT and as Tinker arrange it.

Ours is A `[experts, rank, inputs]` and B `[experts, outputs, rank]`.
"""

import numpy as np

from ..catalog.anatomy import Naming

Pair = tuple[np.ndarray, np.ndarray]

TINKER_PARTS = {"gate_up_proj": ("w1", "w3"), "up_proj": ("w1",), "down_proj": ("w2",)}
"""Tinker adapts the gate and up projections apart. Here they have the same A, and each a half of B."""


def unfolded(a: np.ndarray, b: np.ndarray, experts: int, naming: Naming) -> Pair:
    """The inverse of `peft_files.folded`."""
    a_ERI, b_EOR = a.reshape(experts, -1, a.shape[-1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
    return (b_EOR.mT, a_ERI.mT) if naming.swapped else (a_ERI, b_EOR)


def module_shapes(
    name: str, experts: int, rank: int, inputs: int, outputs: int, naming: Naming, tinker: bool
) -> list[tuple[int, ...]]:
    """The shapes of A and B in an adapter's file, for each module that holds the site's adapter."""
    if not experts:
        return [(rank, inputs), (outputs, rank)]
    if tinker:
        return [(experts, rank, inputs), (experts, outputs // len(tinker_modules(name)), rank)]
    inputs, outputs = (outputs, inputs) if naming.swapped else (inputs, outputs)
    return [(experts * rank, inputs), (outputs, experts * rank)]


def tinker_modules(stack: str) -> list[str]:
    module, _, parameter = stack.rpartition(".")
    return [f"{module}.{part}" for part in TINKER_PARTS[parameter]]


def padded(a_ERI: np.ndarray, b_EOR: np.ndarray, rank: int) -> Pair:
    """The same adapter at a higher rank."""
    none, more = (0, 0), (0, rank - a_ERI.shape[1])
    return np.pad(a_ERI, [none, more, none]), np.pad(b_EOR, [none, none, more])


def split(b_EOR: np.ndarray, parts: int, naming: Naming) -> list[np.ndarray]:
    return [b_EOR[:, part::parts] for part in range(parts)] if naming.interleaved else np.split(b_EOR, parts, 1)


def joined(parts: list[np.ndarray], naming: Naming) -> np.ndarray:
    experts, _, rank = parts[0].shape
    return np.stack(parts, 2 if naming.interleaved else 1).reshape(experts, -1, rank)
