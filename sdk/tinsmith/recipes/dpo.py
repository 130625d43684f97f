"""DPO and IPO: widen the chosen reply's lead over the rejected one, measured against a frozen reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import tinsmith
from tinsmith.data import Rendered
from tinsmith.recipes.parts import Config, Metrics, Outcome, Run, option
from tinsmith.recipes.parts.preferences import preference_metrics
from tinsmith.recipes.parts.reference import Reference


@dataclass(frozen=True, kw_only=True)
class DpoConfig(Config):
    learning_rate: float = option(5e-5, "At its peak.")
    beta: float = option(0.1, "A higher one keeps the policy nearer to the reference.", low=1e-9)
    reference: str | None = option(None, "A base model or a checkpoint. Default: what the run starts from.")


def batch(
    replies: Sequence[Rendered], reference: Reference, beta: float
) -> tuple[list[tinsmith.Datum], dict[str, float]]:
    """Replies alternate between chosen and rejected."""
    frozen = reference.logprobs(replies)
    data = [reply.datum(mask=reply.mask, ref_logprobs=own) for reply, own in zip(replies, frozen, strict=True)]
    return data, {"beta": beta, "scale": 2 / len(replies)}


def train(config: DpoConfig, service: tinsmith.ServiceClient, loss: Literal["dpo", "ipo"] = "dpo") -> Outcome:
    with Run(loss, config, service, "pairs") as run:
        reference, trainer = run.reference(config.reference, remember=True), run.trainer()

        def evaluate() -> Metrics:
            data, options = batch(
                [reply for row in run.rows.held_out for reply in row.sequences], reference, config.beta
            )
            sums = trainer.forward(data, loss, options, skip_unused_logprobs=True).result().metrics
            return preference_metrics(sums, len(run.rows.held_out))

        for _ in run.steps(evaluate):
            data, options = batch([reply for row in run.batch() for reply in row.sequences], reference, config.beta)
            sums = run.update(trainer, data, loss, options)
            run.log(preference_metrics(sums, config.batch_size) | {"grad_norm": sums["grad_norm"]})
        return run.outcome()
