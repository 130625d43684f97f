"""Recurrent and sliding layers on the fast path: what they keep, share and fork."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import (
    count_passes,
    grouped_examples,
    oracle_for,
    random_run,
    run,
    sample_job,
    sft_job,
    tokens,
)
from tests.support.families import FAMILIES
from tests.support.oracle import CONFIGS, relative_error
from tinsmith_worker.engine import Engine, EngineConfig, NonFiniteError, TrainJob
from tinsmith_worker.engine.config import Budgets
from tinsmith_worker.engine.kernels.cpu.recurrent import TokenRecurrence
from tinsmith_worker.engine.recurrent.chunked import Scans
from tinsmith_worker.engine.sampling.scheduler import Scheduler
from tinsmith_worker.engine.sampling.sequence import Results, Sample

HYBRIDS = ["qwen3_next", "granite4", "lfm2"]


def new_engine(family, **settings):
    engine = Engine(FAMILIES[family].model(), None, EngineConfig("cpu", **{"kv_cache_tokens": 4096} | settings))
    assert engine.fallback_reason is None
    return engine


engine_for = functools.cache(new_engine)


@pytest.fixture(params=["kernel", "chunked"])
def engine(request, family, monkeypatch):
    engine = engine_for(family, pass_tokens=150)
    assert engine._sampler._backend.recurrence.func is TokenRecurrence
    if request.param == "chunked":
        monkeypatch.setattr(engine._sampler._backend, "recurrence", Scans())
    return engine


def assert_samples_match(oracle, job):
    for completion in job.future.result(0).completions:
        sequence = np.concatenate([job.prompt, completion.tokens])
        with torch.no_grad():
            expected = oracle.logprobs(sequence[:-1], sequence[1:])[len(job.prompt) - 1 :]
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", HYBRIDS)
def test_runs_share_a_pass_and_the_gradient_is_summed_at_each_fork(engine, family):
    lora_runs = [random_run(engine, 2, 1), random_run(engine, 5, 2)]
    oracles = [oracle_for(lora_run, FAMILIES[family].model()) for lora_run in lora_runs]
    # Forks after a whole chunk, a token apart, and at the first token.
    stem = tokens(72)
    forked = [stem, *(np.r_[stem[:length], tokens(3, length)] for length in (1, 67, 68)), stem[:20]]
    jobs = [
        sft_job(lora_runs[0], forked),
        TrainJob(lora_runs[1], grouped_examples("ppo", oracles[1]), "ppo", CONFIGS["ppo"]),
    ]
    passes = count_passes(engine)
    for result, job, oracle in zip(run(engine, *jobs), jobs, oracles, strict=True):
        _, expected = oracle.backward(job.datums, job.loss, job.config)
        np.testing.assert_allclose(np.concatenate(result.logprobs), np.concatenate(expected), atol=1e-4, rtol=0)
        assert relative_error(job.run.state.gradient, oracle.flat("grad")) < 1e-4
    assert len(passes) == 1 and passes[0] < sum(len(datum.tokens) for job in jobs for datum in job.datums) / 2


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_prompt_is_computed_once_and_adapters_decode_together(engine, family):
    lora_runs = [random_run(engine, 2, 1), random_run(engine, 5, 2)]
    jobs = [sample_job(tokens(70), 3, own, str(rank), max_tokens=4) for rank, own in enumerate(lora_runs)]
    passes = count_passes(engine)
    run(engine, *jobs)
    assert passes == [2 * (69 + 3), 6, 6, 6]
    for job in jobs:
        assert_samples_match(oracle_for(lora_runs[int(job.version)], FAMILIES[family].model()), job)
        engine.forget(job.version)


def test_states_are_cached_where_prompts_and_turns_end_and_where_prompts_part():
    engine = new_engine("qwen3_next")
    lora_run = random_run(engine)
    oracle = oracle_for(lora_run, FAMILIES["qwen3_next"].model())

    def cached(*parts):
        result = run(engine, job := sample_job(np.concatenate(parts), 1, lora_run))
        assert_samples_match(oracle, job)
        return result.cached_tokens, result.completions[0].tokens

    _, reply = cached(tokens(30))
    assert cached(tokens(30))[0] == 29
    assert cached(tokens(30), reply, tokens(5))[0] == 30 + 7
    assert [cached(tokens(30)[:12], [question] * 4)[0] for question in range(3)] == [0, 12, 12]
    # As when a template drops the `<think>` that ended the first prompt.
    cached(long := tokens(100, 5))
    assert cached(long[:-4], tokens(20, 6))[0] == 91


def test_a_pass_that_fails_halfway_advances_no_state_twice():
    engine = new_engine("qwen3_next")
    lora_run, broken = random_run(engine), random_run(engine)
    broken.state.adapter.flat[:] = torch.nan
    good, raising = sample_job(tokens(9), 3, lora_run), sample_job(tokens(9, 1), 1, random_run(engine, 3), "raises")
    not_finite = sample_job(tokens(9), 2, broken, "not finite")

    def fail(*_):
        if any(route.adapter is raising.adapter for route in engine.model.router.updates.routes):
            raise ValueError("late in the pass")

    engine.model.decoder.norm.register_forward_hook(fail)
    engine.submit(good)
    for job in (not_finite, raising):
        engine.step()
        engine.submit(job)
    engine.drain()
    assert isinstance(raising.future.exception(0), ValueError)
    assert isinstance(not_finite.future.exception(0), NonFiniteError)
    assert_samples_match(oracle_for(lora_run, FAMILIES["qwen3_next"].model()), good)


def test_sliding_layers_keep_only_their_window():
    engine = new_engine("gemma2", kv_cache_tokens=2048, pass_tokens=16, max_sequences=2)
    lora_run, window = random_run(engine), engine.model.config.sliding_window
    assert engine._sampler._kv.sliding.capacity == 4 * window + 16 < 100
    first = sample_job(tokens(100), 2, lora_run, max_tokens=20)
    reply = run(engine, first).completions[1].tokens
    next_turn, branch = (
        sample_job(np.r_[own, 1, 2], 1, lora_run) for own in (np.r_[tokens(100), reply], tokens(100)[:50])
    )
    assert [run(engine, job).cached_tokens for job in (next_turn, branch)] == [100 + 19, 0]
    for job in (first, next_turn, branch):
        assert_samples_match(oracle_for(lora_run, FAMILIES["gemma2"].model()), job)


def test_a_flood_that_fills_the_windows_does_not_shut_out_another_tenant():
    engine = new_engine("gemma2", kv_cache_tokens=256, pass_tokens=8)
    for seed in range(30):
        engine.submit(sample_job(tokens(2, seed), max_tokens=200))
    for _ in range(8):
        engine.step()
    engine.submit(small := sample_job(tokens(12), max_tokens=2, tenant="small"))
    for _ in range(6):
        engine.step()
    assert small.future.done()


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=12),  # prompt
    st.integers(1, 3),  # samples
    st.integers(1, 8),  # new tokens
    st.integers(0, 12),  # scored tokens
    st.sampled_from("ab"),  # tenant
    st.integers(0, 6),  # passes before the next request
)


@settings(max_examples=150)
@given(
    st.lists(requests, max_size=8),
    st.integers(20, 70),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(0, 5),
    st.integers(0, 7),
)
def test_every_span_finds_its_own_window_and_state_and_no_slot_leaks(
    requests, slots, pass_tokens, sequences, window, states
):
    window_slots, states = window and window + pass_tokens + slots % 7, states and states + 2
    scheduler = Scheduler(Budgets(pass_tokens, slots, sequences, 0, 0, window_slots, states), True, window)
    in_windows, in_states = {}, {0: ()}  # Stand for the tensors: which prefix was last computed into each slot.

    def step():
        plan = scheduler.schedule()
        assert plan or not scheduler.busy
        read = set()
        for sample, span in plan:
            prefixes = [
                (sample.lane, *span.tokens[:length]) if length else () for length in range(len(span.tokens) + 1)
            ]
            if window:
                seen = prefixes[1 + max(0, span.start - window + 1) :]
                written = dict(zip(span.window_slots[-span.rows :], seen[-span.rows :], strict=True))
                assert all(in_windows[slot] == prefix for slot, prefix in written.items() if ("window", slot) in read)
                in_windows.update(written)
                assert [in_windows[slot] for slot in span.window_slots] == seen
                read |= {("window", slot) for slot in span.window_slots}
            if states:
                (start, source), *targets = span.states
                assert (start, in_states[source], targets[-1][0]) == (span.start, prefixes[start], len(span.tokens))
                assert not read & {slot for _, slot in targets}
                in_states.update({slot: prefixes[length] for length, slot in targets})
                read |= {slot for _, slot in span.states}
        for sample, span in plan:
            for _ in range(span.wanted):
                sample.expect(0)
                sample.record(int(sample.random.integers(2)), 0.0, None, set(), None)
            if sample.finished:
                scheduler.remove(sample)

    for seed, (prompt, count, length, scored, tenant, passes) in enumerate(requests):
        options = {"max_tokens": length, "seed": seed, "scored_prompt_tokens": min(scored, len(prompt) - 1)}
        job = sample_job(prompt, count, tenant=tenant, **options)
        scheduler.add(Sample(job, Results.awaited_by(job)))
        for _ in range(passes):
            step()
    for _ in range(2000):
        if scheduler.busy:
            step()
    assert not scheduler.busy and scheduler.cache.available == slots
    for side, capacity in zip(scheduler.side_caches, filter(None, (window_slots, states)), strict=True):
        assert side.pool.available == capacity == len(set(side.pool.take(capacity)))
