"""Targets and alternatives at a prompt's positions, against stock transformers."""

import numpy as np
import pytest
import torch

from tests.support.engines import oracle_for, random_run, run, sample_job, tiny_engine, tokens
from tests.support.models import VOCAB, tiny_model


@pytest.fixture(scope="module")
def engine():
    return tiny_engine(pass_tokens=7, logit_rows=3)


def targets_from(first_row, rows):
    targets = np.random.default_rng(1).integers(VOCAB, size=(rows, 3))
    targets[:first_row], targets[1::2, 1], targets[-2] = -1, -1, -1
    return targets


def job_with(targets, *args, **options):
    job = sample_job(*args, **options)
    job.targets = targets
    return job


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", "jamba"])
def test_logprobs_match_and_the_last_n_limit_only_the_prompts_own(architecture):
    engine = tiny_engine(architecture, pass_tokens=7, logit_rows=3)
    lora_run, prompt, targets = random_run(engine), tokens(20), targets_from(2, 19)
    options = {"scored_prompt_tokens": 5, "top_prompt_logprobs": 2, "prompt_alternatives": 4, "temperature": 0.7}
    result = run(engine, job_with(targets, prompt, 2, lora_run, processed_logprobs=True, **options))
    rows = oracle_for(lora_run, architecture).distribution(prompt[:-1]).detach().numpy()
    expected = np.where(targets < 0, 0, np.take_along_axis(rows, targets, 1))
    np.testing.assert_allclose(result.target_logprobs, expected, atol=1e-4)
    assert not result.target_logprobs[targets < 0].any()
    assert result.alternatives.tokens.shape == (19, 4)
    expected = np.take_along_axis(rows, result.alternatives.tokens, 1)
    np.testing.assert_allclose(result.alternatives.logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(result.prompt_logprobs, rows[np.arange(14, 19), prompt[15:]], atol=1e-4)
    np.testing.assert_array_equal(result.prompt_top.tokens, (-rows[14:]).argsort(1)[:, :2])


def test_rows_before_the_first_wanted_come_from_the_cache(engine):
    def ask(first_row, **options):
        return run(engine, job_with(targets_from(first_row, 29), tokens(30, 5), max_tokens=0, **options))

    cold, warm = ask(20), ask(20)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 20)
    np.testing.assert_allclose(warm.target_logprobs, cold.target_logprobs, atol=1e-5)
    assert ask(20, scored_prompt_tokens=12).cached_tokens == 17
    assert ask(20, prompt_alternatives=1).cached_tokens == 0
    np.testing.assert_array_equal(ask(29).target_logprobs, np.zeros((29, 3)))


def test_alternatives_follow_the_seed_alone_and_leave_the_samples_as_they_were(engine):
    def ask(engine, **options):
        return run(engine, sample_job(tokens(20), 3, **{"prompt_alternatives": 5, "seed": 7} | options))

    cut, whole, without = ask(engine), ask(tiny_engine()), ask(engine, prompt_alternatives=0)
    np.testing.assert_array_equal(cut.alternatives.tokens, whole.alternatives.tokens)
    assert (cut.alternatives.tokens != ask(engine, seed=8).alternatives.tokens).mean() > 0.9
    assert without.alternatives is None
    assert [c.tokens.tolist() for c in cut.completions] == [c.tokens.tolist() for c in without.completions]


@pytest.mark.parametrize("temperature", [0, 0.1])
def test_alternatives_are_drawn_at_the_temperature_without_truncation(engine, temperature):
    prompt, count = tokens(4), 20_000
    options = {"max_tokens": 0, "prompt_alternatives": count, "temperature": temperature, "top_k": 1, "top_p": 0.1}
    drawn = run(engine, sample_job(prompt, version="base", **options)).alternatives.tokens
    with torch.no_grad():
        logits = tiny_model("llama")(torch.tensor(prompt[None, :-1])).logits[0]
    expected = (logits / max(temperature, 1e-9)).softmax(-1).numpy()
    shares = np.stack([np.bincount(row, minlength=VOCAB) for row in drawn]) / count
    assert (np.abs(shares - expected) <= 5 * np.sqrt(expected * (1 - expected) / count) + 2 / count).all()
