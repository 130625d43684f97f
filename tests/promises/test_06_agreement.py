"""Sampler and trainer agree: the on-policy ratio is 1."""

import numpy as np
import pytest

import tinsmith
from tests.support.engines import tokens
from tests.support.services import train

POLICY_LOSSES = ["importance_sampling", "ppo", "cispo", "dro", "gspo"]


def rollout(trainer, **params):
    prompt = tokens(20)
    sampler = trainer.save_weights_and_get_sampling_client()
    response = sampler.sample(prompt, 6, tinsmith.SamplingParams(max_tokens=12, seed=0, stop=[], **params)).result()
    return tinsmith.datums_from_samples(prompt, response, np.linspace(-1, 1, 6))


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0}, {"temperature": 0.3}, {"temperature": 2, "top_k": 9, "top_p": 0.8}]
)
def test_raw_logprobs_give_ratio_one_at_any_temperature(new_run, params, gap):
    trainer = train(new_run(), range(3))
    data = rollout(trainer, **params)
    for loss in POLICY_LOSSES:
        output = trainer.forward(data, loss).result()
        for datum, row in zip(data, output.loss_fn_outputs, strict=True):
            assert abs(np.subtract(row["logprobs"].data, datum.loss_fn_inputs["logprobs"].data)[19:]).max() <= gap
        assert output.metrics["loss_tokens:sum"] == 6 * 12
        assert output.metrics["sampler_gap:max"] <= gap
        assert output.metrics["clip_fraction:mean"] == 0
        assert output.metrics["entropy:mean"] > 0


def test_processed_logprobs_pair_with_the_loss_temperature(new_run, gap):
    trainer = train(new_run(), range(3))
    data = rollout(trainer, temperature=0.5, logprobs_mode="processed")
    assert trainer.forward(data, "ppo", {"temperature": 0.5}).result().metrics["sampler_gap:max"] <= gap
    assert trainer.forward(data, "ppo").result().metrics["sampler_gap:max"] <= gap


def test_processed_logprobs_are_those_after_truncation(client, model):
    params = tinsmith.SamplingParams(max_tokens=5, top_k=3, logprobs_mode="processed", stop=[])
    response = client.create_sampling_client(base_model=model).sample([1], 1, params, topk_sample_logprobs=8).result()
    [sequence] = response.sequences
    for token, logprob, top in zip(sequence.tokens, sequence.logprobs, sequence.topk_logprobs, strict=True):
        assert len(top) == 3
        assert dict(top)[token] == logprob
        assert np.exp([value for _, value in top]).sum() == pytest.approx(1)


def test_stale_samples_show_in_the_metrics(new_run):
    trainer = new_run()
    data = rollout(trainer)
    metrics = train(trainer, range(3)).forward(data, "ppo").result().metrics
    assert metrics["sampler_gap:max"] > metrics["sampler_gap:mean"] > 0.1
    assert 0 < metrics["clip_fraction:mean"] < 1
