"""Truncated importance weights, which correct for the gap between a sampler's logprobs and the trainer's."""

from collections.abc import Sequence

import tinsmith

from .config import IMPORTANCE_CAP, RlConfig
from .replies import Reply


def correction(config: RlConfig, trainer: tinsmith.TrainingClient, replies: Sequence[Reply]) -> dict[str, float]:
    """The loss's options for a step's replies. Call it before the step's first update."""
    cap = config.importance_cap
    if cap is None:
        cap = IMPORTANCE_CAP * any(reply.engine != "tinsmith" for reply in replies)
    # A step's only update has the trainer's old logprobs anyway. Several need a pass before the first changes them.
    if cap and config.epochs * config.minibatches > 1:
        data, options = [reply.datum(advantages=0) for reply in replies], {"temperature": config.temperature}
        scored = trainer.forward(data, "importance_sampling", options, skip_unused_logprobs=True).result()
        for reply, output in zip(replies, scored.loss_fn_outputs, strict=True):
            reply.old_logprobs = output["logprobs"].to_numpy()[-reply.length :]
    return {"importance_cap": cap}
