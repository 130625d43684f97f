"""Every family on two ranks against the same engine on one, which test_families.py holds to transformers and PEFT."""

from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.adapters import gap
from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.oracle import relative_error
from tests.support.ranks import SETTINGS, cached_bytes, gloo_ranks
from tinsmith_worker.capacity.footprint import Footprint
from tinsmith_worker.engine import Engine, EngineConfig, EngineError
from tinsmith_worker.engine.model.loading import outline_model

pytestmark = pytest.mark.slow

SEQUENCES = [np.r_[tokens(19), tokens(length, seed=length)] for length in (3, 7, 12)]


class Pair:
    """The same two processes for all families, unless an error has left them out of step."""

    def __init__(self):
        self.stack, self._load = ExitStack(), None

    def results(self, model):
        self._load = self._load or self.stack.enter_context(gloo_ranks(2))
        try:
            with self._load(model) as engine:
                return results(engine)
        except BaseException:
            self._load = None
            self.stack.close()
            raise


@pytest.fixture(scope="module")
def pair():
    with (pair := Pair()).stack:
        yield pair


def results(engine):
    lora_run = random_run(engine, rank=16)
    trained = run(engine, sft_job(lora_run, SEQUENCES))
    samples = run(engine, sample_job(SEQUENCES[1], 2, lora_run, temperature=0)).completions
    return {
        "fallback": engine.fallback_reason,
        "sites": list(engine.sites),
        "bytes": engine.model.weight_bytes,
        "cached": cached_bytes(engine),
        "heads": [site.inputs for site in engine.model.sites if site.name.endswith("self_attn.o_proj")],
        "logprobs": np.concatenate([*trained.logprobs, *(sample.logprobs for sample in samples)]),
        "tokens": [list(sample.tokens) for sample in samples],
        "gradient": lora_run.state.gradient,
    }


def test_two_ranks(family, model, pair):
    if not family.ranks:
        with pytest.raises(EngineError, match="rank"):
            pair.results(model)
        return
    two, one = pair.results(model), results(Engine.load(model, EngineConfig(**SETTINGS)))
    assert ("plain" if two["fallback"] else "fast") == family.path, two["fallback"]
    assert two["sites"] == one["sites"]
    assert two["tokens"] == one["tokens"]
    assert gap(two["logprobs"], one["logprobs"]) < 1e-4
    assert relative_error(two["gradient"], one["gradient"]) < 1e-4
    assert two["bytes"] < 0.65 * one["bytes"]
    assert [2 * own for own in two["heads"]] == one["heads"]
    if family.path == "fast":
        latent = "kv_lora_rank" in family.settings.get("text_config", family.settings)
        assert two["cached"] * (1 if latent else 2) == one["cached"]
        planned = Footprint.of(outline_model(model), 2).cache(4)
        assert planned.token_bytes + planned.window_token_bytes == two["cached"]
