"""Decoding as a GPU does it: slots that stay on the device, graphs beside prefills, and a host that looks ahead."""

import functools
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support.constraints import Late, constrained
from tests.support.engines import random_run, run, sample_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import byte_tokenizer
from tinsmith_worker.engine import Engine, EngineConfig
from tinsmith_worker.engine.attention.cached_attention import EMPTY_STATE, KvCache, Span
from tinsmith_worker.engine.kernels.cuda import graphs, parity, resident_slots
from tinsmith_worker.sampling.grammars.process import Compiler

GPU = torch.cuda.is_available()
pytestmark = [] if GPU else pytest.mark.slow

KERNELS = ("paged_attention", "state_step", "grouped_lora", "grouped_experts", "decode_graphs")
LAYERS = {  # The interpreter is slow.
    "qwen3": {"num_hidden_layers": 1},
    "gemma2": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_next": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


@functools.cache
def engine_for(family, device, kernels=KERNELS):
    model = FAMILIES[family].model(**LAYERS[family]).to(device)
    config = EngineConfig(str(device), "float32", kv_cache_tokens=2048)
    with patch.multiple(parity, check_lora=lambda *_: 0.0, check_paged_attention=lambda *_: 0.0):
        engine = Engine(model, None, config, kernels)
    assert ("decode_graphs" in engine.kernels.active) == bool(kernels)
    assert engine._sampler.looks_ahead == (device.type == "cuda")
    engine._sampler.looks_ahead = bool(kernels)
    engine.model.routing.recorded = engine.model.routing.shape  # As on a GPU.
    return engine


def staggered(engine, count, length, lora_run):
    """A request arrives at every other step. In the end, a sample that has stopped gets a second turn."""
    options = {"max_tokens": length, "stop_tokens": frozenset(range(0, 259, length))}
    jobs = [sample_job(tokens(11 - i % 2 * 4, i), 2, lora_run, seed=i, **options) for i in range(count)]
    for job in jobs:
        engine.submit(job)
        engine.step()
        engine.step()
    engine.drain()
    results = [job.future.result(0) for job in jobs]
    turns = ((job.prompt, own) for job, result in zip(jobs, results, strict=True) for own in result.completions)
    prompt, reply = next(turn for turn in turns if turn[1].stopped and len(turn[1].tokens) < length)
    return [*results, run(engine, sample_job([*prompt, *reply.tokens, 1], 1, lora_run, max_tokens=1))]


@pytest.mark.parametrize("family", LAYERS)
def test_staggered_requests_get_the_plain_results_from_graphs_that_are_captured_once(device, family, monkeypatch):
    # Sequences outgrow their regions, and those the buffer, every few steps.
    monkeypatch.setattr(resident_slots, "LEAST_ROOM", 0)
    monkeypatch.setattr(resident_slots, "SPARE_SLOTS", 1)
    monkeypatch.setattr(graphs, "MAX_PREFILL_READS", 50)  # Enough for the shorter prompts.
    fast, plain = engine_for(family, device), engine_for(family, torch.device("cpu"), ())
    backend, eager, captures = fast._sampler._backend, set(), []
    record, extend = graphs.Recorder.record, backend.extend_eagerly
    monkeypatch.setattr(graphs.Recorder, "record", lambda *args: captures.append(1) or record(*args))
    monkeypatch.setattr(
        backend, "extend_eagerly", lambda spans, kv: eager.update(span.rows for span in spans) or extend(spans, kv)
    )
    outcomes = [staggered(own, *((12, 24) if GPU else (2, 5)), random_run(own)) for own in (fast, plain)]
    assert 11 in eager and 1 not in eager and (7 in eager) == (family == "qwen3_next")
    assert len(captures) == len(backend.replay.replays) > 1
    for ours, theirs in zip(*outcomes, strict=True):
        assert ours.cached_tokens == theirs.cached_tokens
        assert (ours.prompt_experts is not None) == (family == "qwen3_next")
        assert np.array_equal(ours.prompt_experts, theirs.prompt_experts)
        for own, expected in zip(ours.completions, theirs.completions, strict=True):
            assert own.tokens.tolist() == expected.tokens.tolist() and np.array_equal(own.experts, expected.experts)
            np.testing.assert_allclose(own.logprobs, expected.logprobs, atol=2e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next"])
def test_masks_and_penalties_follow_the_tokens_that_a_pass_takes_on_the_device(device, family):
    results = []
    with closing(Compiler(byte_tokenizer(), 259)) as compiler:
        regex = compiler.compile("regex", "[a-z][0-9]=?")
        for engine in (engine_for(family, device), engine_for(family, torch.device("cpu"), ())):
            steered = {"max_tokens": 5, "frequency_penalty": -2, "repetition_penalty": 0.5, "min_p": 0.1}
            jobs = [constrained(regex), constrained(Late(regex, 1), seed=1), sample_job([5, 6], **steered)]
            results.append([own.completions[0] for own in run(engine, *jobs, sample_job([7], max_tokens=5))])
    for ours, theirs in zip(*results, strict=True):
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=2e-4)


@pytest.mark.parametrize("first", [1, 3], ids=["a prefill reads a single row", "a single row reads a prefill"])
def test_a_span_reads_what_another_fills_in_the_same_pass(device, first):
    features = []
    for engine in (engine_for("qwen3_next", device), engine_for("qwen3_next", torch.device("cpu"), ())):
        spans = [
            Span(tokens(end), start, 1, None, np.arange(end), states=[(start, source), (end, target)])
            for start, end, source, target in [(0, first, EMPTY_STATE, 2), (first, 4, 2, 3)]
        ]
        with torch.inference_mode():
            features.append(engine._sampler._backend.extend(spans, KvCache(4, 0, 2)).cpu())
    torch.testing.assert_close(*features, atol=2e-4, rtol=1e-4)


@pytest.mark.skipif(not GPU, reason="only a GPU can be waited for")
@pytest.mark.parametrize("family", LAYERS)
def test_a_step_returns_while_its_pass_runs(device, family):
    engine = engine_for(family, device)
    options = [{"top_p": 0.9}, {"temperature": 0}, {"top_k": 5, "top_sample_logprobs": 2}]
    lora_run = random_run(engine)
    for seed, own in enumerate(options):
        engine.submit(sample_job(tokens(9, seed), 2, lora_run, "other", max_tokens=40, **own))
    for _ in range(20):
        engine.step()
    torch.cuda._sleep(1 << 30)
    engine.step()
    assert not torch.cuda.current_stream().query()
    engine.drain()
