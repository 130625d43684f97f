"""ORPO: fine-tune on the chosen reply, and raise its odds over the rejected one's. It needs no reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import tinsmith
from tinsmith.data.preparing import Row
from tinsmith.recipes.parts import Config, Metrics, Outcome, Run, option
from tinsmith.recipes.parts.preferences import preference_metrics


@dataclass(frozen=True, kw_only=True)
class OrpoConfig(Config):
    beta: float = option(0.1, "The weight of the odds ratio beside the likelihood.", low=1e-9)
    train_on_prompt: bool = option(False, "Count the prompt's tokens in the likelihood, as TRL does.")


def batch(config: OrpoConfig, rows: Sequence[Row]) -> tuple[list[tinsmith.Datum], dict[str, float]]:
    pairs = [row.sequences for row in rows]
    counted = [np.ones_like(chosen.mask) if config.train_on_prompt else chosen.mask for chosen, _ in pairs]
    per_pair = sum(map(np.sum, counted)) / len(rows)  # With `scale`, the likelihood is a mean over tokens.
    data = []
    for (chosen, rejected), weights in zip(pairs, counted, strict=True):
        data.append(chosen.datum(mask=chosen.mask, weights=weights / per_pair))
        data.append(rejected.datum(mask=rejected.mask, weights=rejected.spread(0)))
    return data, {"beta": config.beta, "scale": 1 / len(rows)}


def train(config: OrpoConfig, service: tinsmith.ServiceClient) -> Outcome:
    with Run("orpo", config, service, "pairs") as run:
        trainer = run.trainer()

        def evaluate() -> Metrics:
            data, options = batch(config, run.rows.held_out)
            sums = trainer.forward(data, "orpo", options, skip_unused_logprobs=True).result().metrics
            return preference_metrics(sums, len(run.rows.held_out))

        for _ in run.steps(evaluate):
            data, options = batch(config, run.batch())
            sums = run.update(trainer, data, "orpo", options)
            run.log(preference_metrics(sums, config.batch_size) | {"grad_norm": sums["grad_norm"]})
        return run.outcome()
