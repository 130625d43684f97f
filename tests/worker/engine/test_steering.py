"""Bias, penalties and min-p against transformers' logits processors."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf

from tests.support.engines import run, sample_job, tiny_engine, tokens
from tests.support.models import VOCAB, tiny_model

PROMPT = tokens(30)
BIAS = {int(PROMPT[0]): 3.0, 7: -100.0, 9: 4.5}
OPTIONS = [
    {"min_p": 0.3},
    {"min_p": 0.2, "temperature": 1.7, "top_k": 30, "top_p": 0.8},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.6, "logit_bias": BIAS},
    {"frequency_penalty": -1.5, "presence_penalty": 0.5},
    {"presence_penalty": 2, "logit_bias": BIAS},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": BIAS, "min_p": 0.05, "temperature": 0.7},
    {},
]


@functools.cache
def engine_for(ahead):
    engine = tiny_engine()
    engine._sampler.looks_ahead = ahead
    return engine


@functools.cache
def reference():
    return tiny_model("llama")


@torch.no_grad()
def expected(drawn, options):
    """The raw and the processed logprobs before each drawn token."""
    processors = [hf.RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1)))]
    if "logit_bias" in options:
        processors.insert(0, hf.SequenceBiasLogitsProcessor({(t,): bias for t, bias in options["logit_bias"].items()}))
    warpers = [
        hf.TemperatureLogitsWarper(options.get("temperature", 1.0)),
        hf.TopKLogitsWarper(options.get("top_k", VOCAB)),
        *([hf.TopPLogitsWarper(options["top_p"])] if "top_p" in options else []),
        hf.MinPLogitsWarper(options.get("min_p", 0.0)),
    ]
    ids = torch.tensor([[*PROMPT, *drawn]])
    logits, rows = reference()(ids).logits[0, len(PROMPT) - 1 : -1], []
    for step, row in enumerate(logits):
        seen, counts = ids[:, : len(PROMPT) + step], torch.tensor(np.bincount(drawn[:step], minlength=VOCAB))
        scores = hf.LogitsProcessorList(processors)(seen, row[None].clone())
        scores -= options.get("frequency_penalty", 0) * counts + options.get("presence_penalty", 0) * (counts > 0)
        rows.append(hf.LogitsProcessorList(warpers)(seen, scores)[0])
    return logits.log_softmax(-1).numpy(), torch.stack(rows).log_softmax(-1).numpy()


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("processed", [False, True])
def test_each_request_of_a_batch_draws_from_its_own_distribution(ahead, processed):
    shared = {"max_tokens": 12, "processed_logprobs": processed, "top_sample_logprobs": VOCAB}
    results = run(engine_for(ahead), *(sample_job(PROMPT, 2, **shared, **own) for own in OPTIONS))
    for options, result in zip(OPTIONS, results, strict=True):
        for completion in result.completions:
            distributions, steps = expected(completion.tokens, options), np.arange(12)
            reported = np.take_along_axis(distributions[processed], completion.top.tokens, 1)
            np.testing.assert_allclose(completion.top.logprobs, reported, atol=2e-4)
            np.testing.assert_allclose(
                completion.logprobs, distributions[processed][steps, completion.tokens], atol=2e-4
            )
            assert (distributions[1][steps, completion.tokens] > -50).all()


@pytest.mark.parametrize("options", OPTIONS[2:6], ids=str)
def test_greedy_takes_the_best_token_after_the_bias_and_the_penalties(options):
    jobs = (sample_job(PROMPT, max_tokens=20, temperature=0, **own) for own in (options, {}))
    steered, free = (result.completions[0].tokens for result in run(engine_for(False), *jobs))
    assert steered.tolist() == expected(steered, options)[1].argmax(1).tolist() != free.tolist()


def test_the_prompts_scores_and_alternatives_are_not_steered():
    shared = {"scored_prompt_tokens": 9, "prompt_alternatives": 3}
    steered, free = run(
        engine_for(False), *(sample_job(PROMPT, **shared, **own) for own in (OPTIONS[6], {"temperature": 0.7}))
    )
    np.testing.assert_allclose(steered.prompt_logprobs, free.prompt_logprobs, atol=1e-5)
    assert (steered.alternatives.tokens == free.alternatives.tokens).all()
