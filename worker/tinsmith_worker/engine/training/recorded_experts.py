"""Takes the experts that datums were sampled with to the nodes of a training pass."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..attention.tree import Forest, pack
from ..errors import EngineError
from ..lora.routes import Route
from ..model.routing import FREE, RoutingShape
from ..upload import send
from .jobs import Datum, MicroBatch, Run, TrainJob

TOKEN_BITS = 31


def check_experts(job: TrainJob, shape: RoutingShape | None) -> None:
    """On a GPU, an expert that does not exist would end the process."""
    for index, datum in enumerate(job.datums, job.first_index):
        for first, experts_TLK in datum.experts.items():
            if fault := _fault(first, experts_TLK, len(datum.tokens), shape):
                raise EngineError(f"datum {index} has a damaged record of experts: {fault}")


def tree_keys(datum: Datum) -> np.ndarray:
    """What datums must have in common to share a node: the token, and in the bits above a checksum of its experts."""
    keys = datum.tokens.astype(np.int64, copy=bool(datum.experts))
    for first, experts_TLK in datum.experts.items():
        sums = np.fromiter(map(zlib.crc32, np.ascontiguousarray(experts_TLK)), np.int64)
        keys[first : first + len(sums)] |= sums << TOKEN_BITS
    return keys


def pack_runs(by_run: Mapping[Run, Sequence[MicroBatch]], device: torch.device) -> tuple[Forest, list[Route]]:
    """A group of prefix trees and a route for each run, with a new gradient if the run's job has a backward pass."""
    groups = [[part.job.datums[index] for part in own for index in part.indices] for own in by_run.values()]
    forest, routes = pack([list(map(tree_keys, datums)) for datums in groups]), []
    for (run, own), datums, paths, bounds in zip(by_run.items(), groups, forest.paths, forest.bounds, strict=True):
        adapter, experts_NLK = run.state.adapter, _node_experts(datums, paths, bounds, device)
        routes.append(Route(*bounds, adapter, adapter.zeros_like() if own[0].job.backward else None, experts_NLK))
    return replace(forest, tokens=forest.tokens % (1 << TOKEN_BITS)), routes


def _node_experts(
    datums: Sequence[Datum], paths: Sequence[np.ndarray], bounds: tuple[int, int], device: torch.device
) -> Tensor | None:
    if (some := next((own for datum in datums for own in datum.experts.values()), None)) is None:
        return None
    experts_NLK = np.full((bounds[1] - bounds[0], *some.shape[1:]), FREE, np.int16)
    for datum, path in zip(datums, paths, strict=True):
        for first, own_TLK in datum.experts.items():
            experts_NLK[path[first : first + len(own_TLK)] - bounds[0]] = own_TLK
    return send(experts_NLK, device)


def _fault(first: int, experts_TLK: np.ndarray, length: int, shape: RoutingShape | None) -> str | None:
    if shape is None:
        return "this model has no experts whose choice can be repeated"
    if experts_TLK.shape[1:] != (shape.layers, shape.per_token):
        found = list(experts_TLK.shape)
        return f"its shape is {found}, and this model chooses {shape.per_token} in each of {shape.layers} layers"
    if not 0 <= first <= length - len(experts_TLK):
        return f"it has rows {first} to {first + len(experts_TLK) - 1} for {length} tokens"
    if experts_TLK.min(initial=0) < 0 or experts_TLK.max(initial=0) >= shape.experts:
        return f"it names an expert outside 0 to {shape.experts - 1}"
    return None
