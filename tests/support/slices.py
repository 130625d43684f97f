"""Long passes at a size that tests can afford."""

import numpy as np
import pytest

from tests.support.engines import tokens
from tests.support.models import VOCAB
from tinsmith.protocol.losses import LOSSES
from tinsmith_worker.engine import Datum
from tinsmith_worker.engine.memory import token_cost


@pytest.fixture
def any_work_is_long(monkeypatch):
    """A tiny model's passes are over in a moment, so they would otherwise run whole."""
    monkeypatch.setattr(token_cost, "SLICE_WORK", {False: 1, True: 1})


def long_group():
    """Replies that leave a prompt at its end and before it, one of which forks again, and one of a single token."""
    prompt = tokens(45)
    replies = [np.r_[prompt, 1, tokens(20, 1)], np.r_[prompt, 1, tokens(9, 1), tokens(6, 2)], np.r_[prompt, 2, 3]]
    return [*replies, np.r_[prompt[:40], tokens(22, 3)]]


def long_datums(loss, *optional):
    """Pairs of replies to one prompt, with every input that the loss requires."""
    random, datums = np.random.default_rng(0), []
    for index in range(4):
        sequence = np.r_[tokens(41), random.integers(VOCAB, size=20)]
        reply = (np.arange(60) >= 40).astype(np.float32)
        inputs = {"target_tokens": sequence[1:], "mask": reply, "weights": reply, "label": np.full(60, index % 2)}
        for name in ("logprobs", "ref_logprobs"):
            inputs[name] = -reply * random.uniform(5, 6, 60).astype(np.float32)
        for name in ("advantages", "returns", "values"):
            inputs[name] = reply * random.normal(size=60).astype(np.float32)
        datums.append(Datum(sequence[:-1], {name: inputs[name] for name in (*LOSSES[loss].required, *optional)}))
    return datums
