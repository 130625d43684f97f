"""The engine with its CUDA kernels, and without those that fail."""

import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import tiny_model
from tests.support.oracle import relative_error
from tinsmith_worker.engine import AdamSettings, Engine, EngineConfig, EngineError, NonFiniteError
from tinsmith_worker.engine.attention.cached_attention import KvCache, Span
from tinsmith_worker.engine.kernels.cuda import adamw, graphs, install, lora, parity, resident_slots, tree_attention
from tinsmith_worker.engine.kernels.registry import KERNEL_NAMES
from tinsmith_worker.engine.lora.optimizer import plain_update
from tinsmith_worker.engine.training.slicing import Slicing

pytestmark = [] if torch.cuda.is_available() else pytest.mark.slow

SCANS = {"chunked_scan", "state_step"}
NOT_IN_FLOAT32 = {"slice_attention"} if torch.cuda.is_available() else set()
DENSE = tuple(kernel for kernel in KERNEL_NAMES if kernel not in {"grouped_experts", *SCANS, *NOT_IN_FLOAT32})


def engine_with(kernels, device, architecture="qwen3", layers=1):
    model = tiny_model(architecture)
    del model.model.layers[layers:]  # The interpreter is slow.
    config = EngineConfig(device=str(device), dtype="float32", kv_cache_tokens=256)
    return Engine(model.to(device), None, config, kernels)


@pytest.fixture(scope="module")
def fast(device):
    engine = engine_with(KERNEL_NAMES, device)
    assert engine.kernels.active == DENSE
    return engine


@pytest.fixture(scope="module")
def plain(device):
    return engine_with((), device)


@pytest.fixture
def quick_load(monkeypatch):
    """Leaves out the slowest checks, which `fast` runs. Those against the stock logits stay."""
    for check in ("lora", "joint_linear", "paged_attention", "tree_attention", "experts"):
        monkeypatch.setattr(parity, f"check_{check}", lambda *_: 0.0)
    monkeypatch.setattr(install.DecodeGraphsKernel, "_check_replay", lambda *_: None)


def graphs_of(engine):
    return engine._sampler._backend.replay


def test_a_shared_training_pass_and_its_step_agree_with_the_references(fast, plain):
    outcomes = []
    for engine in (fast, plain):
        first, second = random_run(engine), random_run(engine, 2, seed=1, train_attn=False)
        group = [np.concatenate([tokens(6), tokens(4, seed)]) for seed in (1, 2)]
        results = run(engine, sft_job(first, group), sft_job(second, [tokens(7, 3)]))
        stepped, _ = engine.optim_step(first.state, AdamSettings(1e-2, eps=1e-2))
        logprobs = torch.tensor(np.concatenate([own for result in results for own in result.logprobs]))
        outcomes.append([logprobs, first.state.gradient, second.state.gradient, stepped.adapter.flat])
    for ours, reference in zip(*outcomes, strict=True):
        assert relative_error(ours, reference) < 1e-4


@pytest.mark.skipif(bool(NOT_IN_FLOAT32), reason="a GPU makes no slices in float32")
def test_slices_of_two_runs_take_turns_and_agree_with_whole_passes(fast, plain, monkeypatch):
    monkeypatch.setattr(Slicing, "bounds", lambda _, positions: [0, 5, len(positions)])
    gradients = []
    for engine in (fast, plain):
        monkeypatch.setattr(Slicing, "is_long", lambda *_, sliced=engine is fast: sliced)
        jobs = [sft_job(random_run(engine, seed=seed), [tokens(9, seed)]) for seed in range(2)]
        run(engine, *jobs)
        gradients.append(torch.cat([job.run.state.gradient for job in jobs]))
    assert relative_error(*gradients) < 1e-4


def test_sampling_agrees_with_the_references_beside_a_neighbour_full_of_nan(fast, plain):
    outcomes = []
    for engine in (fast, plain):
        lora_runs = [random_run(engine), random_run(engine, size=torch.nan), None]
        jobs = [sample_job(tokens(4, i), 2 - i % 2, own, str(i), max_tokens=3) for i, own in enumerate(lora_runs)]
        for job in jobs:
            engine.submit(job)
        engine.drain()
        assert isinstance(jobs.pop(1).future.exception(0), NonFiniteError)
        outcomes.append([completion for job in jobs for completion in job.future.result(0).completions])
    assert (4, 16) in graphs_of(fast).replays
    for ours, reference in zip(*outcomes, strict=True):
        np.testing.assert_array_equal(ours.tokens, reference.tokens)
        np.testing.assert_allclose(ours.logprobs, reference.logprobs, atol=1e-4)


@torch.inference_mode()
def test_one_graph_serves_changing_adapters_and_rows_and_any_length(fast, plain, monkeypatch):
    monkeypatch.setattr(resident_slots, "LEAST_ROOM", 0)
    a, b, bad = (random_run(fast, rank, size=size).state.adapter for rank, size in [(4, 0.1), (9, 0.1), (1, np.nan)])
    caches, recorded = (KvCache(300), KvCache(300)), []

    def step(length, adapters, start=None):
        start = length - 1 if start is None else start
        spans = [Span(tokens(length, i), start, 1, own, 70 * i + np.arange(length)) for i, own in enumerate(adapters)]
        ours, reference = (
            e._sampler._backend.extend(spans, cache) for e, cache in zip((fast, plain), caches, strict=True)
        )
        torch.testing.assert_close(ours, reference, atol=1e-4, rtol=1e-4, equal_nan=True)
        assert ours[:2].isfinite().all()
        recorded.append(graphs_of(fast).replays[4, 16])

    step(1, [a, None, b, bad])
    step(2, [None, a, a])
    assert recorded[0] is recorded[1]
    step(40, [None] * 3, start=2)
    step(41, [b, a, None])
    assert recorded[-1] is recorded[0]


@pytest.mark.usefixtures("quick_load")
def test_a_capture_that_fails_in_service_costs_only_the_graphs(device, plain, monkeypatch, caplog):
    engine = engine_with(["paged_attention", "grouped_lora", "decode_graphs"], device)
    assert "decode_graphs" in engine.kernels.active
    monkeypatch.setattr(graphs.Recorder, "record", lambda *_: 1 / 0)
    ours, reference = (run(own, sample_job(tokens(3), max_tokens=2)).completions[0] for own in (engine, plain))
    np.testing.assert_allclose(ours.logprobs, reference.logprobs, atol=1e-4)
    assert engine.kernels.active == ("paged_attention", "grouped_lora")
    assert "decode_graphs is off" in caplog.text


@pytest.mark.usefixtures("quick_load")
def test_experts_train_and_decode_in_a_graph(device):
    engine = engine_with(KERNEL_NAMES, device, "gpt_oss")  # Which also has sinks, a window and its own rotation.
    assert set(engine.kernels.inactive) == {"mlp_gate", "rotary", "slice_attention", *SCANS}
    outcomes = []
    for own in (engine, engine_with((), device, "gpt_oss")):
        lora_run = random_run(own, size=0.1)
        sampled = run(own, sample_job(tokens(6), 1, lora_run, max_tokens=2)).completions[0]
        run(own, sft_job(lora_run, [tokens(8)]))
        outcomes.append([torch.tensor(sampled.logprobs), lora_run.state.gradient])
    assert (1, 16) in graphs_of(engine).replays
    for ours, reference in zip(*outcomes, strict=True):
        assert relative_error(ours, reference) < 1e-4


@pytest.mark.usefixtures("quick_load")
def test_a_model_that_waits_for_the_device_runs_without_graphs(device, caplog):
    engine = engine_with(["paged_attention", "grouped_lora", "decode_graphs"], device, "qwen3_moe")
    assert engine.kernels.active == ("paged_attention", "grouped_lora")
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "decode_graphs" in warning
    assert "waits for the device" in warning


def ignore_branches(forest, device, build=tree_attention.FusedTreeAttention):
    return build(replace(forest, subtree_ends=np.full_like(forest.subtree_ends, len(forest.tokens))), device)


def skip_decay(*arguments):
    return plain_update(*arguments[:4], arguments[4]._replace(decay=1.0))


def forget_to_rotate(layer, rotation, build=install.forward_with):
    """Passes the kernel's own check, and shows only in the model's logits."""
    return build(layer, lambda q, k, *_: (q, k))


def fail_to_compile(*_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("kernel", "module", "name", "broken", "reason"),
    [
        ("tree_attention", tree_attention, "FusedTreeAttention", ignore_branches, "differ from the reference"),
        ("adamw", adamw, "fused_update", skip_decay, "differ from the reference"),
        ("rotary", install, "forward_with", forget_to_rotate, "logits differ"),
        ("grouped_lora", lora, "GroupedLora", fail_to_compile, "RuntimeError: no compiler"),
    ],
)
def test_a_broken_kernel_gives_way_to_its_reference(
    device, plain, monkeypatch, caplog, kernel, module, name, broken, reason
):
    monkeypatch.setattr(module, name, broken)
    engine = engine_with(["rms_norm", kernel], device)
    assert engine.kernels.active == ("rms_norm",)
    assert reason in engine.kernels.inactive[kernel]
    assert f"{kernel} is off" in caplog.text
    weights = []
    for own in (engine, plain):
        lora_run = random_run(own)
        run(own, sft_job(lora_run, [tokens(9, 1), tokens(9, 2)]))
        weights.append(own.optim_step(lora_run.state, AdamSettings(0.1, eps=1.0, weight_decay=1.0))[0].adapter.flat)
    assert relative_error(*weights) < 1e-4


def test_without_triton_every_reference_takes_over(device, monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith(f"{install.__package__}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    ours = [kernel for kernel in KERNEL_NAMES if kernel != "slice_attention"]
    engine = engine_with(ours, device)
    assert engine.kernels.active == ()
    assert all(f"{kernel} is off" in caplog.text and "triton" in engine.kernels.inactive[kernel] for kernel in ours)
    assert len(run(engine, sample_job(tokens(3))).completions[0].tokens) == 8


def test_kernels_are_tried_on_cuda_alone_and_unknown_ones_are_refused(device):
    assert engine_with(None, device).kernels.active == (DENSE if device.type == "cuda" else ())
    with pytest.raises(EngineError, match="no kernel flash"):
        engine_with(["flash"], device)


def test_a_model_with_long_rope_decodes_in_a_graph(device, quick_load):
    config, kernels = (
        EngineConfig(str(device), kv_cache_tokens=256),
        ("paged_attention", "grouped_lora", "decode_graphs"),
    )
    engine = Engine(FAMILIES["phi4_mini"].model(num_hidden_layers=1).to(device), None, config, kernels)
    assert engine.kernels.active == kernels, engine.kernels.inactive
