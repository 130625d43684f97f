"""Sampling and training on a real GPU, of which this process may use only a little."""

import gc
import logging

import pytest
import torch

from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.models import tiny_model
from tests.support.oracle import relative_error
from tinsmith_worker.engine import Engine, EngineConfig, device_memory
from tinsmith_worker.engine.device_memory import GpuMemory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")

MIB = 1 << 20
ROOM = 2048 * MIB
DEVICE = torch.device("cuda:0")
# A token takes 64 KiB of the KV cache, and about 400 KiB of activations.
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16, "initializer_range": 0.04}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 4096}


@pytest.fixture
def scarce(caplog, monkeypatch):
    """Makes engines in float32 that have `ROOM` beside what earlier tests still hold."""
    caplog.set_level(logging.INFO, "tinsmith_worker.engine.memory")
    monkeypatch.setattr(device_memory, "GPU_RUNTIME", ROOM // 16)  # The context lies outside the limit.
    gc.collect()
    torch.cuda.empty_cache()
    before, total = torch.cuda.get_per_process_memory_fraction(0), torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(0) + ROOM) / total, 0)
    yield lambda **settings: Engine(
        tiny_model("llama", **SIZES).to(DEVICE), None, EngineConfig("cuda:0", "float32", **settings)
    )
    torch.cuda.set_per_process_memory_fraction(before, 0)
    gc.collect()
    torch.cuda.empty_cache()


def failures():
    return torch.cuda.memory_stats(0)["num_ooms"]


def sample(engine, count):
    jobs = [sample_job(tokens(500, seed), seed=seed) for seed in range(count)]
    return [result.completions[0].tokens.tolist() for result in run(engine, *jobs)]


def train(engine, count, length):
    lora_run = random_run(engine, size=0.01)
    run(engine, sft_job(lora_run, [tokens(length + 1, seed) for seed in range(count)]))
    return lora_run.state.gradient.cpu()


def all_but(spared):
    """Tensors that take all the memory that this process may still have, but for `spared` bytes."""
    torch.cuda.empty_cache()
    held = [torch.empty(spared, dtype=torch.uint8, device=DEVICE)]
    for size in (256 * MIB, 20 * MIB, 2 * MIB):
        with pytest.raises(torch.OutOfMemoryError):
            for _ in range(1000):
                held.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
    del held[0]
    torch.cuda.empty_cache()
    return held


def test_the_cache_grows_gives_memory_back_and_settles(scarce, caplog):
    engine = scarce()
    first, few = engine.kv_cache.capacity, sample(engine, 4)
    assert sample(engine, 48)[:4] == few
    grown, held = engine.kv_cache.capacity, torch.cuda.memory_allocated(0)
    assert grown > 2 * first

    gradient, shared = train(engine, 1, 3000), engine.kv_cache.capacity
    assert shared < grown and torch.cuda.memory_allocated(0) < held - 0.8 * (grown - shared) * (64 << 10)
    sample(engine, 48), train(engine, 1, 3000)
    caplog.clear()
    for _ in range(2):
        assert sample(engine, 48)[:4] == few
        assert relative_error(train(engine, 1, 3000), gradient) < 1e-4
    assert "the KV cache went" not in caplog.text


def test_a_sampling_worker_fills_the_device_and_makes_room_for_adapters(scarce):
    engine = scarce(trains=False)
    assert GpuMemory(DEVICE).idle() < 0.2 * ROOM
    expected, size = sample(engine, 8), 128 * MIB
    held = [engine.place(lambda: torch.empty(size, dtype=torch.uint8, device=DEVICE), size) for _ in range(8)]
    assert sample(engine, 8) == expected
    assert engine.kv_cache.capacity * (64 << 10) < ROOM - len(held) * size


def test_training_recovers_from_running_out_of_memory(scarce):
    # With fixed sizes the pass is not made to fit beforehand, so the allocator itself fails.
    engine = scarce(kv_cache_tokens=1024, activation_bytes=ROOM, pass_tokens=2048)
    expected = train(engine, 8, 256)
    held, before = all_but(300 * MIB), failures()
    assert relative_error(train(engine, 8, 256), expected) < 1e-4
    assert held and failures() > before


def test_training_takes_the_cache_when_its_memory_is_not_what_it_seems(scarce, monkeypatch):
    engine = scarce()
    expected, first = train(engine, 2, 256), engine.kv_cache.capacity
    held, before, idle = all_but(48 * MIB), failures(), GpuMemory.idle
    monkeypatch.setattr(GpuMemory, "idle", lambda self: idle(self) + 400 * MIB)
    assert relative_error(train(engine, 2, 256), expected) < 1e-4
    assert held and failures() > before and engine.kv_cache.capacity < first


def test_sampling_recovers_from_running_out_of_memory(scarce):
    engine = scarce(kv_cache_tokens=10_000, pass_tokens=8192)
    expected = sample(engine, 16)
    engine.forget("v")
    held, before = all_but(64 * MIB), failures()
    assert sample(engine, 16) == expected
    assert held and failures() > before
