"""Launching a pass before the last one is read, as on a GPU, changes nothing that a caller can see."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import count_passes, random_run, run, sample_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import byte_tokenizer
from tinsmith_worker.engine import Engine, EngineConfig, NonFiniteError

KINDS = ["qwen3", "gemma2", "qwen3_next"]
"""A dense, a sliding and a recurrent cache."""
STOPS = [
    {},
    {"stop_tokens": frozenset(range(0, 259, 4)), "top_sample_logprobs": 2},
    {"stop_strings": tuple("abcdefghijklmnopqrstuvwxyz0123456789"), "temperature": 0.8},
]


@functools.cache
def loaded(family, ahead):
    return Engine(FAMILIES[family].model(), byte_tokenizer(), EngineConfig("cpu", kv_cache_tokens=1024))


def fresh(family, ahead, **budgets):
    engine = loaded(family, ahead)
    assert not engine.busy
    engine._sampler.resize(replace(engine.budgets, **budgets))
    engine._sampler.looks_ahead = ahead
    return engine


def assert_same(result, expected):
    np.testing.assert_allclose(result.prompt_logprobs, expected.prompt_logprobs, atol=1e-4)
    for ours, theirs in zip(result.completions, expected.completions, strict=True):
        assert (ours.tokens.tolist(), ours.stopped) == (theirs.tokens.tolist(), theirs.stopped)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
        if theirs.top:
            np.testing.assert_allclose(ours.top.logprobs, theirs.top.logprobs, atol=1e-4)


def assert_nothing_is_held(engine):
    sampler = engine._sampler
    assert not sampler._unread and sampler.scheduler.cache.available == sampler.scheduler.cache.capacity
    assert not any(side.pool._pins.any() for side in sampler.scheduler.side_caches)


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=2, max_size=12),  # prompt
    st.integers(1, 3),  # samples
    st.integers(0, 10),  # new tokens
    st.sampled_from(STOPS),
    st.integers(0, 12),  # scored tokens
    st.sampled_from("ab"),  # tenant
    st.integers(0, 4),  # steps before the next request
    st.sampled_from([False, False, False, True]),  # whether it is then cancelled
)


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
@settings(max_examples=30, deadline=None)
@given(
    st.lists(requests, min_size=1, max_size=6),
    st.integers(22, 60),
    st.integers(1, 12),
    st.integers(1, 6),
    st.integers(0, 12),
)
def test_results_and_streams_are_the_same_under_any_load(family, requests, slots, rows, sequences, spare):
    roomy = fresh(family, False)
    sides = {
        "window_slots": roomy.budgets.window_slots and roomy.model.config.sliding_window + rows + spare,
        "state_slots": roomy.budgets.state_slots and 3 + spare,
    }
    sizes = {"kv_cache_tokens": slots, "pass_tokens": rows, "logit_rows": rows, "max_sequences": sequences}
    tight = fresh(family, True, **sizes, **sides)
    kept = []
    for seed, (prompt, count, length, stops, scored, tenant, steps, cancelled) in enumerate(requests):
        options = stops | {"max_tokens": length, "seed": seed, "scored_prompt_tokens": min(scored, len(prompt) - 1)}
        job, same = (sample_job(prompt, count, tenant=tenant, **options) for _ in range(2))
        job.on_tokens = (events := []).extend
        tight.submit(job)
        for _ in range(steps):
            tight.step()
        if not (cancelled and job.future.cancel()):
            kept.append((job, events, run(roomy, same)))
    tight.drain()
    for job, events, expected in kept:
        assert_same(job.future.result(0), expected)
        for index, own in enumerate(expected.completions):
            ends = [None] * (len(own.tokens) - 1) + [own.stopped]
            streamed = [(event.token, event.stopped) for event in events if event.sample == index]
            assert streamed == list(zip(own.tokens.tolist(), ends, strict=False))
    assert_nothing_is_held(tight)


@pytest.mark.parametrize("stops", STOPS, ids=["length", "tokens", "strings"])
@pytest.mark.parametrize("family", KINDS)
def test_a_stop_wastes_one_row_and_the_next_turn_finds_the_same_cache(family, stops):
    outcomes = []
    for ahead in (False, True):
        engine = fresh(family, ahead)
        passes, lora_run = count_passes(engine), random_run(engine)
        first = run(engine, sample_job(tokens(9), 3, lora_run, max_tokens=12, **stops))
        rows = sum(passes)
        turns = [sample_job([*tokens(9), *own.tokens, 1, 2], 1, lora_run, max_tokens=2) for own in first.completions]
        outcomes.append((rows, [first, *run(engine, *turns)]))
        assert_nothing_is_held(engine)
    (plain_rows, expected), (rows, results) = outcomes
    early = sum(len(own.tokens) < 12 for own in expected[0].completions)
    assert bool(early) == bool(stops)
    assert rows - plain_rows == (0 if family == "qwen3_next" and "stop_strings" in stops else early)
    for ours, theirs in zip(results, expected, strict=True):
        assert_same(ours, theirs)
        assert ours.cached_tokens == theirs.cached_tokens


def test_a_step_reads_the_pass_before_its_own_and_a_pause_or_a_resize_loses_none():
    expected = run(fresh("qwen3", False), sample_job(tokens(5)))
    engine, job = fresh("qwen3", True), sample_job(tokens(5))
    job.on_tokens = (events := []).extend
    engine.submit(job)
    for count in range(3):
        engine.step()
        assert len(events) == count
    engine.pause_sampling(True)
    assert not engine.busy
    engine.pause_sampling(False)
    engine._sampler.resize(engine.budgets)
    engine.drain()
    assert_same(job.future.result(0), expected)


@pytest.mark.parametrize("family", KINDS)
def test_weights_that_give_nan_fail_alone(family):
    expected = run(fresh(family, False), sample_job(tokens(9), 3))
    engine = fresh(family, True)
    engine.submit(bad := sample_job(tokens(12), 3, random_run(engine, size=torch.nan), "bad"))
    assert_same(run(engine, sample_job(tokens(9), 3)), expected)
    assert isinstance(bad.future.exception(0), NonFiniteError)
    assert_nothing_is_held(engine)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
@pytest.mark.parametrize("family", KINDS)
def test_a_pass_that_fails_behind_an_unread_one_changes_no_result(family, error):
    def jobs():
        return [sample_job(tokens(6, seed), 2, seed=seed, **STOPS[seed]) for seed in range(2)]

    expected = run(fresh(family, False), *jobs())
    for failing in range(1, 4):
        engine, calls = fresh(family, True), iter(range(1000))

        def fail(*_, failing=failing, calls=calls):
            if next(calls) == failing:
                raise error

        with engine.model.stock.model.layers[-1].register_forward_hook(fail):
            for ours, theirs in zip(run(engine, *jobs()), expected, strict=True):
                assert_same(ours, theirs)
        assert next(calls) > failing
        assert_nothing_is_held(engine)


def test_a_failed_pass_is_not_rerun_for_a_sample_that_the_pass_before_it_ended():
    """Its last token is still a stand-in, and a negative token would cost a process its GPU."""
    expected = run(fresh("qwen3", False), sample_job(tokens(9), 2))
    engine, lowest = fresh("qwen3", True), []
    engine.submit(bad := sample_job(tokens(12), 2, random_run(engine, size=torch.nan), "bad"))
    engine.submit(good := sample_job(tokens(9), 2))
    engine.step()

    def fail_once(_, inputs):
        lowest.append(int(inputs[0].min()))
        if len(lowest) == 1:
            raise RuntimeError

    with engine.model.stock.get_input_embeddings().register_forward_pre_hook(fail_once):
        engine.drain()
    assert min(lowest) >= 0
    assert isinstance(bad.future.exception(0), NonFiniteError)
    assert_same(good.future.result(0), expected)
    assert_nothing_is_held(engine)
