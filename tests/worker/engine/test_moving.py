"""Samples go on with new weights, from the keys, values and states that the old ones left, and say which drew what."""

import weakref
from itertools import groupby

import numpy as np
import pytest
import torch

from tests.support.engines import count_passes, oracle_for, random_run, run, sample_job, tiny_engine, tokens
from tests.support.families import FAMILIES
from tinsmith_worker.engine import Engine, EngineConfig, Moving, Weights

PROMPT = tokens(9, seed=3)


def weights(engine, count):
    runs = {f"v{index}": random_run(engine, seed=index, size=0.1) for index in range(count)}
    return runs, [Weights(version, own.state.adapter) for version, own in runs.items()]


def moving_job(moving, prompt=PROMPT, count=1, **options):
    job = sample_job(prompt, count, **options)
    job.moving = moving
    return job


def run_publishing(engine, moving, later, jobs, every):
    for job in jobs:
        engine.submit(job)
    for each in later:
        for _ in range(every):
            engine.step()
        moving.latest = each
    engine.drain()
    return [job.future.result(0) for job in jobs]


def spans(completion):
    return [(version, len(list(own))) for version, own in groupby(completion.versions)]


@torch.no_grad()
def logprobs_with_one_cache(oracles, completion):
    """transformers decodes token by token, and hands its cache from each version's PEFT model to the next one's."""
    cache, fed, found = None, PROMPT.tolist(), []
    for token, version in zip(completion.tokens.tolist(), completion.versions, strict=True):
        output = oracles[version].model(input_ids=torch.tensor([fed]), past_key_values=cache, use_cache=True)
        cache, fed = output.past_key_values, [token]
        found.append(output.logits[0, -1].log_softmax(-1)[token].item())
    return found


@pytest.mark.parametrize("ahead", [False, True], ids=["read at once", "looking ahead"])
@pytest.mark.parametrize("name", ["llama3", "gemma2", "qwen3_5", "jamba"])
def test_each_token_has_the_logprob_of_the_version_that_it_names(name, ahead):
    engine = Engine(FAMILIES[name].model(), None, EngineConfig(device="cpu", kv_cache_tokens=256))
    if ahead and engine.fallback_reason:
        pytest.skip("the plain path never looks ahead")
    engine._sampler.looks_ahead = ahead
    runs, (first, *later) = weights(engine, 3)
    streamed, job = [], moving_job(moving := Moving("run", first), count=2, max_tokens=14)
    job.on_tokens = streamed.extend
    [result] = run_publishing(engine, moving, later, [job], every=5)
    oracles = {version: oracle_for(own, FAMILIES[name].model()) for version, own in runs.items()}
    for index, completion in enumerate(result.completions):
        assert [version for version, _ in spans(completion)] == ["v0", "v1", "v2"]
        assert completion.logprobs == pytest.approx(logprobs_with_one_cache(oracles, completion), abs=1e-4)
        assert [event.version for event in streamed if event.sample == index] == completion.versions


def test_moving_on_computes_nothing_again_and_leaves_a_snapshot_alone():
    engine = tiny_engine()
    runs, (first, *later) = weights(engine, 3)
    alone = run(engine, sample_job(PROMPT, 1, runs["v0"], "alone", max_tokens=12))
    passes, moving = count_passes(engine), Moving("run", first)
    jobs = [moving_job(moving, max_tokens=12), sample_job(PROMPT, 1, runs["v0"], "snapshot", max_tokens=12)]
    moved, frozen = (result.completions[0] for result in run_publishing(engine, moving, later, jobs, every=4))
    assert sum(passes) == 2 * (len(PROMPT) + 11)
    assert spans(moved) == [("v0", 4), ("v1", 4), ("v2", 4)] and not frozen.versions
    assert frozen.logprobs.tolist() == alone.completions[0].logprobs.tolist()
    assert moved.logprobs[:4].tolist() == frozen.logprobs[:4].tolist() and moved.logprobs[4] != frozen.logprobs[4]


def test_what_two_versions_computed_is_never_found_in_the_cache():
    engine = tiny_engine()
    runs, (first, second) = weights(engine, 2)
    moving = Moving("run", first)
    [result] = run_publishing(engine, moving, [second], [moving_job(moving)], every=3)
    assert not engine.kv_cache.namespaces and not engine.kv_cache.evictable
    longer = np.r_[PROMPT, result.completions[0].tokens]
    turn, clean = run(engine, moving_job(moving, longer), sample_job(longer, 1, runs["v1"], "clean"))
    assert turn.completions[0].logprobs.tolist() == clean.completions[0].logprobs.tolist()
    assert run(engine, moving_job(moving, longer)).cached_tokens == len(longer) - 1


def test_nor_is_it_found_once_the_first_version_is_the_latest_again():
    engine = tiny_engine()
    _, (first, second) = weights(engine, 2)
    moving = Moving("run", first)
    [result] = run_publishing(engine, moving, [second, first], [moving_job(moving)], every=3)
    assert run(engine, moving_job(moving, np.r_[PROMPT, result.completions[0].tokens])).cached_tokens == len(PROMPT) - 1


def test_a_prompt_is_scored_by_the_version_that_draws_the_first_token():
    engine, prompt = tiny_engine(pass_tokens=8), tokens(40)
    runs, (first, second) = weights(engine, 2)
    options = {"max_tokens": 3, "scored_prompt_tokens": 39}
    moving = Moving("run", first)
    [result] = run_publishing(engine, moving, [second], [moving_job(moving, prompt, **options)], every=2)
    frozen = run(engine, sample_job(prompt, 1, runs["v0"], "frozen", **options))
    assert result.completions[0].versions == ["v0", "v1", "v1"]
    assert result.prompt_logprobs.tolist() == frozen.prompt_logprobs.tolist()


def test_samples_that_wait_or_are_preempted_start_from_the_latest_weights():
    engine = tiny_engine(kv_cache_tokens=40, max_sequences=2)
    runs, (first, second) = weights(engine, 2)
    moving = Moving("run", first)
    [result] = run_publishing(engine, moving, [second], [moving_job(moving, count=3, max_tokens=24)], every=4)
    frozen = run(engine, sample_job(PROMPT, 3, runs["v1"], "frozen", max_tokens=24))
    assert [spans(each) for each in result.completions] == [[("v0", 4), ("v1", 20)]] * 2 + [[("v1", 24)]]
    assert result.completions[2].logprobs.tolist() == frozen.completions[2].logprobs.tolist()
    # The cache cannot hold both to their ends, so one was computed again, by the second version alone.
    oracle, gaps = oracle_for(runs["v1"], "llama"), []
    for completion in result.completions[:2]:
        whole = np.r_[PROMPT, completion.tokens]
        gaps.append(abs(oracle.logprobs(whole[:-1], whole[1:])[-1].item() - completion.logprobs[-1]))
    assert min(gaps) < 1e-4 < max(gaps)


def test_samples_that_wait_keep_no_superseded_weights_in_memory():
    engine = tiny_engine(max_sequences=1)
    moving, published = Moving("run", Weights("base", None)), []
    for index in range(5):
        moving.latest = Weights(f"v{index}", random_run(engine, seed=index).state.adapter)
        published.append(weakref.ref(moving.latest.adapter.flat))
        engine.submit(moving_job(moving, count=2, max_tokens=30))
        engine.step()
        engine.step()
    assert [each() is not None for each in published] == [False] * 4 + [True]
