"""One training pass: pack the sequences, run the forward pass, compute the losses, and backpropagate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ..check import CheckedModel
from ..config import Budgets
from ..errors import NonFiniteError
from ..lora.optimizer import all_finite
from ..lora.routes import Route
from ..memory.pass_shape import PassShape
from .jobs import MicroBatch, Run
from .recorded_experts import pack_runs
from .scoring import MicroBatchResult, Scoring

FRUGAL_LOGIT_ROWS = 8
WORKING_LAYERS = 2
"""A backward pass holds one layer's activations, and their gradients."""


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
            scorings[micro_batch].read(slice(route.start, route.end))
            if dfeatures_TD is not None:
                scorings[micro_batch].learn(slice(route.start, route.end), dfeatures_TD)
    if features_TD.requires_grad:  # False when only the unembedding is trained.
        features_TD.backward(dfeatures_TD)
    return finish_pass(dict(zip(by_run, routes, strict=True)), scorings)


def finish_pass(
    routes: Mapping[Run, Route], scorings: Mapping[MicroBatch, Scoring]
) -> dict[MicroBatch, MicroBatchResult]:
    """Add to the runs' gradients, if every value is finite."""
    for scoring in scorings.values():
        scoring.sum_up()
    sums = {}
    for run, route in routes.items():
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


def working_bytes(checked: CheckedModel, shape: PassShape, tokens: int, logit_rows: int, backward: bool) -> int:
    """What a pass needs if it recomputes every layer, beside the adapters' gradients."""
    logits = min(logit_rows, tokens) * shape.logit_row_bytes
    if not backward:
        return logits + tokens * shape.layer_token_bytes
    layers = WORKING_LAYERS * tokens * checked.activation_token_bytes // checked.model.config.num_hidden_layers
    return int(logits + tokens * shape.input_token_bytes + layers)
