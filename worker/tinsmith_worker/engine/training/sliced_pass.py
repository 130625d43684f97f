"""A pass that runs one slice at a time, so that other work can go in between."""

from collections.abc import Iterator

import torch

from ..attention.tree import Forest
from ..check import CheckedModel
from ..lora.routes import Route
from ..model.slices import SlicePlan, open_slices
from .jobs import MicroBatch
from .scoring import MicroBatchResult, Scoring
from .training_pass import finish_pass

Steps = Iterator[MicroBatchResult | None]


def run_in_slices(
    checked: CheckedModel, micro_batch: MicroBatch, forest: Forest, route: Route, plan: SlicePlan, logit_rows: int
) -> Steps:
    """Each step runs one slice, and the last yields the result.

    Only that step changes the run. To abandon the pass and free its memory, drop the generator.
    """
    slices, count = open_slices(checked.model, checked.backend, forest, route, plan), len(plan.bounds) - 1
    features_TD = slices.forward(0)
    dfeatures_TD = torch.zeros_like(features_TD) if route.gradient else None
    scoring = Scoring(micro_batch, forest.paths[0], checked.backend, route, features_TD, logit_rows)
    scoring.read(plan.nodes(0))
    for index in range(1, count):
        yield None
        slices.forward(index)
        scoring.read(plan.nodes(index))
    if dfeatures_TD is not None:
        for index in reversed(range(count)):
            scoring.learn(plan.nodes(index), dfeatures_TD)
            slices.backward(index, dfeatures_TD[plan.nodes(index)])
            if index:
                yield None
    yield finish_pass({micro_batch.job.run: route}, {micro_batch: scoring})[micro_batch]
