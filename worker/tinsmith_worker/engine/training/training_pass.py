"""One training pass: pack the sequences, run the forward pass, compute the losses, and backpropagate."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..check import CheckedModel
from ..config import Budgets
from ..errors import NonFiniteError
from ..lora.optimizer import all_finite
from .jobs import MicroBatch, Run
from .recorded_experts import pack_runs
from .scoring import MicroBatchResult, Scoring


def run_pass(
    checked: CheckedModel, budgets: Budgets, micro_batches: Sequence[MicroBatch]
) -> dict[MicroBatch, MicroBatchResult]:
    """Run micro-batches that all have, or all lack, a backward pass. If this raises, no run has changed."""
    backward = micro_batches[0].job.backward
    by_run: dict[Run, list[MicroBatch]] = defaultdict(list)
    for micro_batch in micro_batches:
        by_run[micro_batch.job.run].append(micro_batch)
    forest, routes = pack_runs(by_run, checked.model.device)
    computed = (
        len(forest.tokens) if checked.backend.shares else sum(micro_batch.tokens for micro_batch in micro_batches)
    )
    checked.model.recompute = max(0, 1 - budgets.activation_bytes / (computed * checked.activation_token_bytes))
    with torch.set_grad_enabled(backward):
        features_TD = checked.backend.encode(forest, routes)

    dfeatures_TD = torch.zeros_like(features_TD) if backward else None
    scorings = {}
    for own, route, paths in zip(by_run.values(), routes, forest.paths, strict=True):
        remaining = iter(paths)
        for micro_batch in own:
            own_paths = [next(remaining) for _ in micro_batch.indices]
            scorings[micro_batch] = Scoring(
                micro_batch, own_paths, checked.backend, route, features_TD, budgets.logit_rows
            )
            scorings[micro_batch].run(dfeatures_TD)
    if features_TD.requires_grad:  # False when only the unembedding is trained.
        features_TD.backward(dfeatures_TD)
    sums = {}
    for run, route in zip(by_run, routes, strict=True):
        if route.gradient is not None:
            before = run.state.gradient
            sums[run] = route.gradient.flat if before is None else route.gradient.flat.add_(before)

    # All of the pass is queued on the device by now, so waiting for it costs nothing.
    results = {micro_batch: scoring.result() for micro_batch, scoring in scorings.items()}
    if not all(map(all_finite, sums.values())):
        raise NonFiniteError("the gradient is not finite")
    for run, gradient in sums.items():
        run.state = replace(run.state, gradient=gradient)
    return results
