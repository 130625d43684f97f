"""One training pass: pack, encode, project, take the loss, and go back."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .adapter import Adapter
from .check import CheckedModel
from .config import Budgets
from .errors import NonFiniteError
from .losses import POLICY_LOSSES, Totals, complete_inputs, compute_loss
from .optimizer import all_finite
from .routes import Route
from .training import Learner, TrainJob
from .tree import pack
from .vocabulary import Projection


@dataclass(frozen=True, eq=False)
class Piece:
    """Examples of one job that go through the model together."""

    job: TrainJob
    indices: list[int]
    tokens: int


@dataclass(frozen=True)
class PieceResult:
    logprobs: list[np.ndarray]
    totals: Totals


def run_pass(checked: CheckedModel, budgets: Budgets, pieces: Sequence[Piece]) -> dict[Piece, PieceResult]:
    """Run pieces that all have, or all lack, a backward pass. If this raises, no learner has changed."""
    backward = pieces[0].job.backward
    by_learner: dict[Learner, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_learner[piece.job.learner].append(piece)
    forest = pack([[p.job.examples[i].tokens for p in own for i in p.indices] for own in by_learner.values()])
    routes = [
        Route(*bounds, learner.state.adapter, learner.state.adapter.zeros_like() if backward else None)
        for learner, bounds in zip(by_learner, forest.bounds, strict=True)
    ]
    checked.model.recompute = len(forest.tokens) * checked.activation_token_bytes > budgets.activation_bytes
    with torch.set_grad_enabled(backward):
        features_TD = checked.backend.encode(forest, routes)

    dfeatures_TD = torch.zeros_like(features_TD) if backward else None
    results = {}
    for own, route, paths in zip(by_learner.values(), routes, forest.paths, strict=True):
        remaining = iter(paths)
        for piece in own:
            projection = _projection(checked, budgets, piece, features_TD, [next(remaining) for _ in piece.indices])
            results[piece] = _score(piece, projection, dfeatures_TD, route.gradient)
    if features_TD.requires_grad:  # It does not where only the unembedding is trained.
        features_TD.backward(dfeatures_TD)

    sums = {}
    for learner, route in zip(by_learner, routes, strict=True):
        if route.gradient is not None:
            before = learner.state.gradient
            sums[learner] = route.gradient.flat if before is None else route.gradient.flat.add_(before)
            if not all_finite(sums[learner]):
                raise NonFiniteError("the gradient is not finite")
    for learner, gradient in sums.items():
        learner.state = replace(learner.state, gradient=gradient)
    return results


def _projection(
    checked: CheckedModel, budgets: Budgets, piece: Piece, features_TD: Tensor, paths: list[np.ndarray]
) -> Projection:
    targets = [piece.job.examples[i].inputs["target_tokens"] for i in piece.indices]
    nodes = [np.repeat(path, own.size // len(path)) for path, own in zip(paths, targets, strict=True)]
    return Projection(
        backend=checked.backend,
        adapter=piece.job.learner.state.adapter,
        features_TD=features_TD.detach(),
        nodes_N=np.concatenate(nodes),
        tokens_N=np.concatenate([own.ravel() for own in targets], dtype=np.int64),
        temperature=piece.job.config.get("temperature", 1.0),
        chunk_rows=budgets.logit_rows,
    )


@torch.enable_grad()
def _score(piece: Piece, projection: Projection, dfeatures_TD: Tensor | None, gradient: Adapter | None) -> PieceResult:
    job, device = piece.job, projection.features_TD.device
    examples = [job.examples[i] for i in piece.indices]
    completed = [complete_inputs(job.loss, example.inputs) for example in examples]
    inputs = {name: np.concatenate([own[name] for own in completed]) for name in completed[0]}
    shapes = [example.inputs["target_tokens"].shape for example in examples]
    sizes = [math.prod(shape) for shape in shapes]
    datum_N = np.repeat(np.arange(len(sizes)), sizes)

    logprobs_N, entropy_N = projection.forward(inputs["needed"] | job.all_logprobs, job.loss in POLICY_LOSSES)
    _require_finite(logprobs_N, "logprob", piece, datum_N)
    loss, totals = compute_loss(
        job.loss,
        job.config,
        logprobs_N.requires_grad_(),
        entropy_N,
        {name: torch.from_numpy(value).to(device) for name, value in inputs.items()},
        torch.from_numpy(datum_N).to(device),
    )
    (dlogprobs_N,) = torch.autograd.grad(loss, logprobs_N)
    _require_finite(dlogprobs_N, f"{job.loss} loss", piece, datum_N)
    if not math.isfinite(totals.loss):
        raise NonFiniteError(f"the {job.loss} loss is {totals.loss}")
    if dfeatures_TD is not None and gradient is not None:
        projection.backward(dlogprobs_N, dfeatures_TD, gradient)
    flat = np.split(logprobs_N.detach().cpu().numpy(), np.cumsum(sizes)[:-1])
    return PieceResult([own.reshape(shape) for own, shape in zip(flat, shapes, strict=True)], totals)


def _require_finite(values_N: Tensor, what: str, piece: Piece, datum_N: np.ndarray) -> None:
    if not all_finite(values_N):
        first = int(values_N.isfinite().int().argmin())
        index = piece.job.first_index + piece.indices[datum_N[first]]
        entry = first - datum_N.searchsorted(datum_N[first])
        raise NonFiniteError(f"datum {index}: the {what} at target {entry} is not finite")
