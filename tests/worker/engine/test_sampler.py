"""Continuous batching, the prefix cache and stops, through the engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from tests.support.engines import count_passes, random_run, run, sample_job, sft_job, tiny_engine, tokens
from tests.support.models import tiny_model
from tinsmith_worker.engine import EngineError, NonFiniteError
from tinsmith_worker.engine.attention import cached_attention
from tinsmith_worker.engine.sampling.sequence import Results, Sample


@pytest.fixture
def engine():
    return tiny_engine()


@pytest.fixture(scope="module")
def roomy():
    return tiny_engine("gemma3")


def drawn(result):
    return [completion.tokens.tolist() for completion in result.completions]


def assert_all_slots_came_back(engine):
    assert engine._sampler.scheduler.cache.available == engine.budgets.kv_cache_tokens


def test_greedy_equals_generate(engine):
    prompt = tokens(10)
    expected = tiny_model("llama").generate(torch.tensor(prompt[None]), max_new_tokens=20, do_sample=False)
    assert drawn(run(engine, sample_job(prompt, max_tokens=20, temperature=0))) == [expected[0, 10:].tolist()]


def test_many_requests_for_one_prompt_cost_what_one_request_does(engine):
    passes = count_passes(engine)
    run(engine, sample_job(tokens(50), 32, version="a"))
    together = passes.copy()
    passes.clear()
    run(engine, *(sample_job(tokens(50), seed=seed, version="b") for seed in range(32)))
    assert passes == together == [49 + 32] + [32] * 7


def test_prefixes_are_reused_within_a_tenant_and_version_only(engine):
    first = run(engine, sample_job(tokens(30)))
    next_turn = np.concatenate([tokens(30), first.completions[0].tokens, tokens(5)])
    assert first.cached_tokens == 0
    assert run(engine, sample_job(next_turn)).cached_tokens == 30 + 7
    assert run(engine, sample_job(next_turn, tenant="other")).cached_tokens == 0
    assert run(engine, sample_job(next_turn, version="other")).cached_tokens == 0
    engine.forget("v")
    assert run(engine, sample_job(next_turn)).cached_tokens == 0


def test_a_late_request_joins_the_running_batch(engine):
    long, late = sample_job(tokens(5), max_tokens=50), sample_job(tokens(5, 1), max_tokens=2)
    engine.submit(long)
    engine.step()
    engine.submit(late)
    engine.step()
    engine.step()
    assert late.future.done()
    assert not long.future.done()


requests = st.lists(
    st.tuples(
        st.lists(st.integers(0, 2), min_size=2, max_size=14),  # prompt
        st.integers(1, 4),  # samples
        st.integers(0, 10),  # new tokens
        st.integers(0, 2),  # adapter
        st.integers(0, 14),  # scored tokens
        st.integers(0, 3),  # steps before the next request
    ),
    min_size=1,
    max_size=6,
)


@settings(max_examples=25)
@given(requests, st.integers(24, 60), st.integers(1, 20), st.integers(1, 8))
@pytest.mark.slow
def test_load_chunking_and_preemption_change_no_result(roomy, requests, slots, pass_tokens, max_sequences):
    tight = tiny_engine("gemma3", kv_cache_tokens=slots, pass_tokens=pass_tokens, max_sequences=max_sequences)
    lora_runs = [None, random_run(tight, 2, 1), random_run(tight, 6, 2)]
    pairs = []
    for seed, (prompt, count, length, adapter, scored, steps) in enumerate(requests):
        options = {"max_tokens": length, "seed": seed, "scored_prompt_tokens": min(scored, len(prompt) - 1)}
        job, same = (sample_job(prompt, count, lora_runs[adapter], str(adapter), **options) for _ in range(2))
        roomy.forget(str(adapter))
        pairs.append((job, run(roomy, same)))
        tight.submit(job)
        for _ in range(steps):
            tight.step()
    tight.drain()
    for job, alone in pairs:
        result = job.future.result(0)
        assert drawn(result) == drawn(alone)
        assert len(result.prompt_logprobs) == job.options.scored_prompt_tokens
        np.testing.assert_allclose(result.prompt_logprobs, alone.prompt_logprobs, atol=1e-4)
        for ours, theirs in zip(result.completions, alone.completions, strict=True):
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
    assert_all_slots_came_back(tight)


@pytest.mark.parametrize("limit", [{"max_sequences": 8}, {"kv_cache_tokens": 256}], ids=str)
@pytest.mark.parametrize("newcomer", [{"tenant": "small"}, {"version": "small"}], ids=str)
def test_a_flood_does_not_shut_out_another_tenant_or_run(limit, newcomer):
    engine = tiny_engine(**limit)
    engine.submit(sample_job(tokens(5), 100, max_tokens=200))
    for _ in range(10):
        engine.step()
    small = sample_job(tokens(5), max_tokens=4, **newcomer)
    engine.submit(small)
    for _ in range(8):
        engine.step()
    assert small.future.done()


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_samples_go_on_in_a_resized_cache(architecture):
    engine = tiny_engine(architecture, max_sequences=4)
    sampler, jobs = engine._sampler, [sample_job(tokens(20), 6, max_tokens=12, version=version) for version in "ab"]
    expected = drawn(run(engine, jobs[0]))
    assert (sampler.wanted_kv_tokens, sampler.longest_kv_tokens) == (0, 0)
    engine.submit(jobs[1])
    for slots in (32, 500, 40):
        assert (sampler.wanted_kv_tokens, sampler.longest_kv_tokens) == (19 + 4 * 13, 32)
        for _ in range(2):
            engine.step()
        old = sampler._kv
        sampler.resize(replace(engine.budgets, kv_cache_tokens=slots))
        assert (old.token_bytes, sampler._kv.capacity, engine.kv_cache.available) == (0, slots, slots)
    engine.drain()
    assert drawn(jobs[1].future.result(0)) == expected


def test_cancelling_frees_the_work():
    engine = tiny_engine(max_sequences=2)
    job = sample_job(tokens(5), 6, max_tokens=200)
    engine.submit(job)
    engine.step()
    job.future.cancel()
    engine.step()
    assert not engine.busy
    assert_all_slots_came_back(engine)


def test_weights_that_give_nan_fail_alone(engine):
    expected = drawn(run(engine, sample_job(tokens(9), 3, version="alone")))
    broken = random_run(engine)
    broken.state.adapter.flat[0] = torch.nan
    bad = sample_job(tokens(12), 3, broken, "bad")
    engine.submit(bad)
    assert drawn(run(engine, sample_job(tokens(9), 3))) == expected
    assert isinstance(bad.future.exception(0), NonFiniteError)
    assert_all_slots_came_back(engine)


def test_a_pass_that_raises_fails_one_job_and_leaves_no_unfilled_prefix_behind(engine):
    expected = drawn(run(engine, sample_job(tokens(9), 3, version="alone")))
    bad = sample_job([*tokens(9), 10**6])
    engine.submit(bad)
    bystanders = [sample_job(tokens(9), 3, tenant=tenant) for tenant in ("", "other")]
    assert [drawn(result) for result in run(engine, *bystanders)] == [expected] * 2
    assert isinstance(bad.future.exception(0), IndexError)
    assert_all_slots_came_back(engine)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_cancelling_a_queued_request_harms_no_other(engine, max_tokens):
    jobs = [sample_job(tokens(6, seed), 2, max_tokens=max_tokens, scored_prompt_tokens=5) for seed in range(12)]
    for job in jobs:
        engine.submit(job)
    jobs.pop(9).future.cancel()
    engine.drain()
    assert [len(job.future.result(0).completions) for job in jobs] == [2] * 11


def steps_until(engine, job):
    engine.submit(job)
    return next(step for step in range(10_000) if job.future.done() or engine.step())


def test_long_prompts_do_not_take_another_tenants_prefill():
    engine = tiny_engine(pass_tokens=32)
    alone = steps_until(engine, sample_job(tokens(5), 64, tenant="alone"))
    for seed in range(100):
        engine.submit(sample_job(tokens(200, seed), max_tokens=0, scored_prompt_tokens=199, tenant="scorer"))
    engine.step()
    assert steps_until(engine, sample_job(tokens(5), 64, tenant="beside")) <= alone + 1


def test_a_prompt_that_does_not_fit_neither_blocks_others_nor_starves():
    engine = tiny_engine(kv_cache_tokens=256, max_sequences=8)
    for seed in range(2):
        engine.submit(sample_job(tokens(40, seed), max_tokens=40, tenant="running"))
    engine.step()
    large = sample_job(tokens(240), tenant="large")
    engine.submit(large)
    assert steps_until(engine, sample_job(tokens(4), max_tokens=2, tenant="small")) == 2
    for seed in range(200):
        engine.submit(sample_job(tokens(30, seed), max_tokens=3, tenant="small"))
        engine.step()
    assert large.future.done()


def test_plain_decoding_behind_one_long_prefix_gathers_it_in_bounded_groups(engine, monkeypatch):
    monkeypatch.setattr(engine._sampler._backend, "cached_attention", cached_attention.CachedAttention)
    gathers, attend = [], cached_attention.attend
    monkeypatch.setattr(cached_attention, "MAX_GATHER", 512)
    monkeypatch.setattr(cached_attention, "attend", lambda q, k, *rest: gathers.append(k.shape) or attend(q, k, *rest))
    for question in range(64):
        engine.submit(sample_job([*tokens(200), question, question]))
    engine.step()
    gathers.clear()
    engine.step()
    sizes = [blocks * keys for blocks, keys, *_ in gathers]
    assert max(sizes) <= 512
    assert sum(sizes) == 2 * 4 * (200 + 16 * 3)  # Two layers, and four groups of sixteen.


@pytest.mark.parametrize("text", ["😀😀\n", "鑫犇\n", "é\n", "\n"])
def test_a_stop_string_after_byte_tokens_fires_at_once(text):
    def decode(ids):
        return decoders.ByteFallback().decode([f"<0x{byte:02X}>" for byte in ids])

    job = sample_job(list("\n😀".encode()), max_tokens=20, stop_strings=("\n",))
    sample = Sample(job, Results.awaited_by(job))
    stopped = []
    for byte in text.encode():
        sample.expect(0)
        sample.record(byte, 0.0, None, set(), decode)
        stopped.append(sample.stopped)
    assert stopped == [False] * (len(stopped) - 1) + [True]


def test_stops_end_a_sample_and_stay_in_it(engine):
    [free] = drawn(run(engine, sample_job(tokens(5), max_tokens=120, seed=3)))
    pair = next(i for i in range(5, 118) if all(engine.tokenizer.decode([t]).isascii() for t in free[i : i + 2]))
    for stop, end in [
        ({"stop_tokens": frozenset([free[7]])}, free.index(free[7]) + 1),
        ({"stop_strings": ("never said", engine.tokenizer.decode(free[pair : pair + 2]))}, pair + 2),
    ]:
        [completion] = run(engine, sample_job(tokens(5), max_tokens=120, seed=3, **stop)).completions
        assert (completion.tokens.tolist(), completion.stopped) == (free[:end], True)


def test_work_that_could_never_fit_is_refused():
    engine = tiny_engine(kv_cache_tokens=32)
    with pytest.raises(EngineError, match="33 tokens exceed the context length of 32"):
        engine.submit(sample_job(tokens(25), max_tokens=8))
    with pytest.raises(EngineError, match="257 tokens exceed the context length of 256"):
        engine.submit(sft_job(random_run(engine), [tokens(258)]))
    assert len(run(engine, sample_job(tokens(24), 3, max_tokens=8)).completions) == 3
