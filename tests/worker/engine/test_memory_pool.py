"""Sampling, training and adapters on a simulated GPU, whose memory is a number."""

import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch

from tests.support.engines import count_passes, random_run, run, sample_job, sft_job, tokens
from tests.support.models import CONFIGS, CONTEXT, tiny_model
from tests.support.needs import slow
from tests.support.ranks import gloo_ranks
from tests.support.slices import any_work_is_long  # noqa: F401
from tinsmith_worker.engine import AdamSettings, Engine, EngineConfig, EngineError, device_memory
from tinsmith_worker.engine import engine as engine_module
from tinsmith_worker.engine.attention.cached_attention import KvCache
from tinsmith_worker.engine.memory import pool
from tinsmith_worker.engine.sampling.sampler import Sampler

LAYERS = 6
ROOM = 3 << 20
"""Beside the weights. It holds 4,096 tokens of Llama's KV cache, or the activations of about 450."""
SETTINGS = {"device": "cpu", "pass_tokens": 128, "logit_rows": 8, "max_sequences": 32}


def deep_model(architecture):
    kinds = getattr(CONFIGS[architecture](), "layer_types", None)
    return tiny_model(architecture, num_hidden_layers=LAYERS, **{"layer_types": kinds * 3} if kinds else {})


def cache_bytes(cache):
    sliding = cache_bytes(cache.sliding) if cache.sliding else 0
    return cache.capacity * cache.token_bytes + cache.sizes[2] * cache.state_bytes + sliding


class SimulatedGpu:
    """Counts the KV cache's tensors, what a pass saves for its backward pass, and `held` bytes of anything else.

    Allocations also need `hidden` bytes, of which the engine's measurement knows nothing.
    """

    def __init__(self, monkeypatch, architecture="llama", room=ROOM, held=0, **settings):
        model, self.room, self.held, self.hidden = deep_model(architecture), room, held, 0
        self.total = room + sum(parameter.nbytes for parameter in model.parameters())
        self.now, self.sizes, self.failures, self._caches, self._saved = 0.0, [], 0, weakref.WeakSet(), {}
        monkeypatch.setattr(device_memory, "GPU_RUNTIME", room // 16)
        monkeypatch.setattr(pool, "monotonic", lambda: self.now)
        with monkeypatch.context() as patch:
            patch.setattr(engine_module, "measure", lambda device: self)
            self.engine = Engine(model, None, EngineConfig(**SETTINGS | settings))
        self._caches.add(self.engine._sampler._kv)
        self.engine._sampler.resize = self._resize
        self.engine.model.decoder.register_forward_pre_hook(lambda *_: self._saved.clear())
        self.engine.model.decoder.register_forward_hook(lambda *_: self.take(sum(self._saved.values())))
        self.first_size = self.capacity

    def idle(self):
        return self.room - self.held - sum(map(cache_bytes, self._caches))

    def take(self, count):
        if count + self.hidden > self.idle():
            self.failures += 1
            raise torch.OutOfMemoryError("simulated")

    def _resize(self, budgets):
        Sampler.resize(sampler := self.engine._sampler, budgets)
        self._caches.add(sampler._kv)
        self.take(0)
        self.sizes += [budgets.kv_cache_tokens] * (budgets.kv_cache_tokens > 2)

    def _save(self, tensor):
        if tensor.grad_fn:  # The others are weights.
            self._saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    @property
    def capacity(self):
        return self.engine.kv_cache.capacity

    def submit(self, job):
        self.engine.submit(job)

    def step(self):
        with torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor):
            self.engine.step()

    def drain(self):
        for _ in range(2000):
            if self.engine.busy:
                self.step()
        assert not self.engine.busy

    def place(self, size):
        def make():
            self.take(size)
            self.held += size

        self.engine.place(make, size)


@pytest.fixture
def simulated(monkeypatch):
    return lambda *args, **settings: SimulatedGpu(monkeypatch, *args, **settings)


def roomy(architecture="llama", **settings):
    return Engine(deep_model(architecture), None, EngineConfig(**SETTINGS | settings, kv_cache_tokens=8192))


def samples(count, max_tokens=4):
    """Each wants 96 tokens of the cache, and `max_tokens` more."""
    return [sample_job(tokens(96, seed), max_tokens=max_tokens, seed=seed) for seed in range(count)]


def drawn(jobs):
    return [job.future.result(0).completions[0].tokens.tolist() for job in jobs]


def sample(target, count):
    run(target, *(jobs := samples(count)))
    return drawn(jobs)


def batch(target, count=2, length=100):
    lora_run = random_run(getattr(target, "engine", target))
    return sft_job(lora_run, [tokens(length + 1, seed) for seed in range(count)])


def train(target, *args, **sizes):
    run(target, job := batch(target, *args, **sizes))
    return job.run.state.gradient


@pytest.mark.parametrize("architecture", ["llama", *slow("gemma2", "qwen3_5")])
def test_the_cache_grows_under_running_samples_which_draw_the_same_tokens(simulated, architecture):
    gpu, jobs = simulated(architecture, max_sequences=64), samples(48)
    for job in jobs[:2]:
        gpu.submit(job)
    for _ in range(3):
        gpu.step()
    assert not gpu.sizes and not jobs[0].future.done()
    run(gpu, *jobs[2:])
    assert drawn(jobs) == sample(roomy(architecture), 48)
    assert len(gpu.sizes) == 1 and gpu.capacity > 1.5 * gpu.first_size and not gpu.failures


def test_a_sampling_worker_starts_with_nearly_all_memory_and_gives_adapters_what_they_need(simulated):
    gpu = simulated(trains=False)
    assert gpu.idle() < 0.15 * ROOM
    sample(gpu, 2)
    assert not gpu.sizes
    for _ in range(12):
        gpu.place(ROOM // 20)
    assert sample(gpu, 8) == sample(roomy(), 8)
    assert gpu.idle() < 0.15 * ROOM and len(gpu.sizes) < 12 and not gpu.failures


def test_training_takes_the_cache_that_no_sample_uses_instead_of_recomputing(simulated):
    gpu = simulated()
    gradient = train(gpu, 1, 250)
    assert gpu.capacity < gpu.first_size and gpu.engine.model.recompute == 0 and not gpu.failures
    assert torch.equal(gradient, train(roomy(), 1, 250))


@pytest.mark.parametrize("architecture", ["llama", *slow("qwen3_moe", "qwen3_5")])
def test_what_is_free_changes_neither_the_cut_nor_a_bit_of_the_gradient(simulated, architecture):
    outcomes, recomputed = [], []
    for held in (0, int(0.85 * ROOM)):
        gpu = simulated(architecture, held=held, pass_tokens=None)
        passes = count_passes(gpu.engine)
        outcomes.append((train(gpu, 12, 25), [rows for rows in passes if rows > 2]))
        recomputed.append(gpu.engine.model.recompute)
    assert torch.equal(outcomes[0][0], outcomes[1][0]) and outcomes[0][1] == outcomes[1][1]
    assert len(outcomes[0][1]) > 1 and recomputed[0] == 0 < recomputed[1]


@pytest.mark.parametrize("first", ["sampling", *slow("training")])
def test_a_loop_that_alternates_settles(simulated, first):
    gpu, counts, state = simulated(), [], ROOM // 16
    if first == "training":
        train(gpu, 1, 250)
    for step in range(6):
        sample(gpu, 32 - step % 3)
        gpu.held += state  # The gradient.
        train(gpu, 1, 240 + step % 3 * 5)
        gpu.held -= state
        gpu.now += pool.HOLD_SECONDS / 2
        counts.append(len(gpu.sizes))
    assert counts[0] > 0 and counts[1:] == counts[1:2] * 5
    assert gpu.capacity > 4 * CONTEXT and gpu.engine.model.recompute < 0.6 and not gpu.failures


def test_each_sides_claim_ends_once_it_has_long_been_quiet(simulated):
    gpu = simulated()
    train(gpu, 1, 250)
    sample(gpu, 32)
    shared = gpu.capacity
    train(gpu, 1, 250)
    assert gpu.engine.model.recompute > 0
    gpu.now += pool.HOLD_SECONDS + 1
    sample(gpu, 32)
    assert gpu.capacity > shared
    gpu.now += pool.HOLD_SECONDS + 1
    train(gpu, 1, 250)
    assert gpu.capacity < shared and gpu.engine.model.recompute == 0


def test_a_pass_that_needs_more_than_it_seemed_to_gets_it_before_it_is_cut(simulated):
    gpu = simulated()
    sample(gpu, 32)
    train(gpu, 4, 30)
    passes = count_passes(gpu.engine)
    gpu.hidden = gpu.idle() - 1
    assert torch.equal(train(gpu, 4, 30), train(roomy(), 4, 30))
    assert gpu.failures and len({rows for rows in passes if rows > 2}) == 1
    gpu.failures = 0
    train(gpu, 4, 30)
    assert not gpu.failures


def test_a_datum_borrows_the_whole_cache_before_it_fails_and_samples_get_it_back(simulated):
    gpu, jobs = simulated(), samples(2, max_tokens=CONTEXT - 96)
    for job in jobs:
        gpu.submit(job)
    gpu.step()
    gpu.engine.pause_sampling(True)
    gpu.hidden = ROOM - 200_000
    assert train(gpu, 1, 100) is not None and gpu.capacity == 2
    gpu.hidden = 0
    gpu.engine.pause_sampling(False)
    gpu.drain()
    run(roomy(), *(expected := samples(2, max_tokens=CONTEXT - 96)))
    assert drawn(jobs) == drawn(expected)


def test_a_datum_that_never_fits_leaves_no_claim(simulated):
    gpu = simulated()
    gpu.hidden = ROOM
    with pytest.raises(EngineError, match="out of memory even with datum 0"):
        train(gpu, 1)
    gpu.hidden = 0
    sample(gpu, 32)
    assert gpu.capacity > 2 * gpu.first_size


def test_an_optimizer_step_gets_memory_from_the_cache(simulated, monkeypatch):
    gpu, update = simulated(trains=False), engine_module.adamw_step
    state = (job := batch(roomy())).run
    run(roomy(), job)
    monkeypatch.setattr(engine_module, "adamw_step", lambda *args: (gpu.take(ROOM // 2), update(*args))[1])
    stepped, _ = gpu.engine.optim_step(state.state, AdamSettings(0.1))
    assert torch.equal(stepped.adapter.flat, update(state.state, AdamSettings(0.1))[0].adapter.flat)
    assert gpu.capacity < gpu.first_size / 2


@pytest.mark.parametrize("borrowed", [False, True])
def test_adapters_never_take_the_memory_that_the_context_length_needs(simulated, borrowed):
    gpu = simulated()
    if borrowed:
        gpu.held = ROOM // 2
        train(gpu, 1, 250)
        assert gpu.capacity < CONTEXT
    with pytest.raises(torch.OutOfMemoryError):
        for _ in range(100):
            gpu.place(ROOM // 100)
    assert gpu.held > 0.8 * ROOM and gpu.engine.context_length == CONTEXT
    assert len(run(gpu, sample_job(tokens(CONTEXT - 8))).completions[0].tokens) == 8


@pytest.mark.parametrize("seems_to_fit", [False, True])
def test_weights_that_wait_for_memory_let_running_samples_end(simulated, seems_to_fit):
    """A worker tries to place them again and again, until samples of other weights have ended."""
    gpu, jobs = simulated(), samples(8)
    size = ROOM // 2 if seems_to_fit else ROOM
    for job in jobs:
        gpu.submit(job)
    for _ in range(40):
        gpu.hidden = ROOM - size
        with pytest.raises(torch.OutOfMemoryError):
            gpu.place(size)
        gpu.hidden = 0
        gpu.step()
    assert len(gpu.sizes) <= 2 * seems_to_fit and not gpu.engine.busy
    assert drawn(jobs) == sample(roomy(), 8)


def test_a_sample_whose_memory_something_else_has_taken_fails_and_does_not_wait(simulated):
    gpu = simulated(held=ROOM // 2)
    train(gpu, 1, 250)
    gpu.held = ROOM - 100_000
    gpu.submit(long := sample_job(tokens(200)))
    assert run(gpu, sample_job(tokens(20))).completions
    with pytest.raises(EngineError, match=r"out of memory.* can reach 208"):
        long.future.result(0)


def test_a_sampler_that_runs_out_of_memory_gets_room_from_its_cache(simulated):
    gpu = simulated(trains=False)
    gpu.hidden = gpu.idle() + 1
    assert sample(gpu, 4) == sample(roomy(), 4)
    assert gpu.failures and gpu.first_size / 2 < gpu.capacity < gpu.first_size


def test_growth_settles_for_what_the_device_really_has(simulated):
    gpu = simulated()
    gpu.hidden = ROOM // 2
    for _ in range(2):
        assert sample(gpu, 32) == sample(roomy(), 32)
    assert len(gpu.sizes) == 1 and gpu.capacity > gpu.first_size


def test_sizes_that_are_given_stay(simulated):
    gpu = simulated(kv_cache_tokens=500, activation_bytes=ROOM // 8)
    sample(gpu, 16)
    train(gpu, 1, 250)
    assert gpu.capacity == 500 and not gpu.sizes and gpu.engine.model.recompute > 0.5


def test_the_cache_limits_samples_and_not_training(simulated):
    engine = (gpu := simulated(room=ROOM // 8)).engine
    assert engine.context_length == gpu.first_size < engine.training_length == CONTEXT
    assert train(gpu, 1, CONTEXT).any()
    for job, limit in [(batch(engine, 1, CONTEXT + 1), CONTEXT), (sample_job(tokens(200)), gpu.first_size)]:
        with pytest.raises(EngineError, match=f"exceed the context length of {limit}"):
            engine.submit(job)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "architecture"), [(0, "llama"), (1, "gpt_oss"), (2, "qwen3_5")])
def test_any_mix_of_work_ends_with_the_results_of_a_roomy_engine(simulated, seed, architecture):
    random, gpu, plain, pairs = np.random.default_rng(seed), simulated(architecture), roomy(architecture), []
    for _ in range(24):
        count, length = random.integers(1, 24), random.integers(20, CONTEXT)
        match random.integers(4):
            case 0:
                pairs += zip(samples(count), samples(count), strict=True)
            case 1:
                pairs.append((batch(gpu, 1, length), batch(plain, 1, length)))
            case 2:
                with suppress(torch.OutOfMemoryError):
                    gpu.place(ROOM // 8 * (gpu.held < ROOM // 2))
            case 3:
                gpu.held, gpu.now = 0, gpu.now + pool.HOLD_SECONDS * random.uniform(0, 2)
        for ours, theirs in pairs:
            if not theirs.future.done():
                gpu.submit(ours)
                run(plain, theirs)
        for _ in range(random.integers(12)):
            if gpu.engine.busy:
                gpu.step()
    gpu.drain()
    for ours, theirs in pairs:
        if hasattr(ours, "run"):
            assert torch.equal(ours.run.state.gradient, theirs.run.state.gradient)
        else:
            assert drawn([ours]) == drawn([theirs])
    assert len(gpu.sizes) > 1


@pytest.mark.slow
def test_every_rank_follows_a_resize(tmp_path, monkeypatch):
    class Memory:
        total = ROOM

        def idle(self):
            return ROOM // 2

    deep_model("gemma2").save_pretrained(tmp_path)
    expected = sample(roomy("gemma2"), 32)
    monkeypatch.setattr(engine_module, "measure", lambda device: Memory())
    with gloo_ranks(2) as load, load(str(tmp_path), **SETTINGS, kv_cache_tokens=None) as engine:
        before = engine.kv_cache.capacity
        assert sample(engine, 32) == expected
        held = [each.capacity for each in engine._lead._rank.held.values() if isinstance(each, KvCache)]
        assert held == [engine.kv_cache.capacity] and held[0] > before


@pytest.mark.usefixtures("any_work_is_long")
def test_slices_take_of_the_cache_but_leave_what_samples_count_on(simulated):
    gpu = simulated(pass_tokens=16, trains=False)
    passes, job = count_passes(gpu.engine), batch(gpu, 1, 250)
    gpu.submit(job)
    gpu.step()
    (place,) = gpu.engine._trainer._long._started()
    assert CONTEXT <= gpu.capacity < gpu.first_size and gpu.idle() > place.held_bytes
    gpu.held += place.held_bytes
    gpu.submit(longest := sample_job(tokens(CONTEXT - 1), max_tokens=1))
    gpu.drain()
    assert drawn([longest]) and max(passes) <= 17 and not gpu.failures
    assert torch.equal(job.run.state.gradient, train(roomy(pass_tokens=16), 1, 250))


@pytest.mark.usefixtures("any_work_is_long")
def test_a_datum_runs_whole_if_its_slices_would_take_what_samples_count_on(simulated):
    gpu = simulated(pass_tokens=16)
    gpu.held = ROOM - (650 << 10)
    passes = count_passes(gpu.engine)
    assert train(gpu, 1, 250).any() and 250 in passes and 16 not in passes
