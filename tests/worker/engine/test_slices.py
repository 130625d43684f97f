"""A long micro-batch in slices: its results, what it keeps, and whom it lets in between."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import torch

from tests.support.engines import count_passes, oracle_for, random_run, run, sample_job, sft_job, tiny_engine, tokens
from tests.support.families import FAMILIES
from tests.support.models import tiny_model
from tests.support.needs import slow
from tests.support.oracle import relative_error
from tests.support.slices import any_work_is_long, long_datums, long_group  # noqa: F401
from tinsmith.protocol.losses import LOSSES
from tinsmith_worker.engine import Engine, EngineConfig, EngineError, NonFiniteError, TrainJob
from tinsmith_worker.engine.attention.tiled_attention import Flash
from tinsmith_worker.engine.memory import token_cost
from tinsmith_worker.engine.model.slices import LocalSlices
from tinsmith_worker.engine.training.slicing import Slicing

pytestmark = pytest.mark.usefixtures("any_work_is_long")

SLICE = 16
SETTINGS = {"device": "cpu", "kv_cache_tokens": 1024, "pass_tokens": SLICE}


@pytest.fixture
def opened(monkeypatch):
    """The slices of each pass that has started, for as long as anything else refers to them."""
    found, start = weakref.WeakSet(), LocalSlices.__init__
    monkeypatch.setattr(LocalSlices, "__init__", lambda self, *args: (found.add(self), start(self, *args))[1])
    return found


def whole(engine, *jobs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Slicing, "is_long", lambda *_: False)
        return run(engine, *jobs)


def within(engine, activation_tokens):
    """Let long passes keep as much as the activations of this many tokens."""
    long = engine._trainer._long
    budget = int(activation_tokens * long._slicing.activation_token_bytes)
    object.__setattr__(long._slicing.budgets, "activation_bytes", budget)
    return engine


def gradient_of(engine, sequences, **spec):
    run(engine, job := sft_job(random_run(engine, **spec), sequences))
    return job.run.state.gradient


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        *slow(
            "gemma2", "gemma4_small", "gpt_oss_mxfp4", "deepseek_v3", "qwen3_5_moe", "nemotron_h", "falcon_h1", "lfm2"
        ),
    ],
)
def test_slices_give_the_logprobs_of_a_whole_pass_and_the_gradient_of_peft(name):
    engine = Engine(FAMILIES[name].model(), None, EngineConfig(**SETTINGS))
    job, passes = sft_job(random_run(engine), long_group()), count_passes(engine)
    expected = whole(engine, job).logprobs
    (nodes,), gradients = passes.copy(), []
    oracle = oracle_for(job.run, FAMILIES[name].model())
    oracle.backward(job.datums, "cross_entropy", {})
    for activation_tokens, twice in [(1000, False), (2 * SLICE, True)]:
        passes.clear()
        sliced = sft_job(random_run(engine), long_group())
        logprobs = run(within(engine, activation_tokens), sliced).logprobs
        assert max(passes) <= SLICE and (sum(passes) > 1.8 * nodes if twice else sum(passes) == nodes)
        assert all(map(np.array_equal, logprobs, expected))
        gradients.append(sliced.run.state.gradient)
    assert torch.equal(*gradients), "what is kept changes no bit"
    assert relative_error(gradients[0], job.run.state.gradient) < 1e-5
    assert relative_error(gradients[0], oracle.flat("grad")) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", *slow("gpt_oss", "qwen3_5")])
def test_slices_give_the_logprobs_that_were_sampled(architecture):
    engine = tiny_engine(architecture, pass_tokens=SLICE)
    lora_run, prompt = random_run(engine), tokens(60)
    (sample,) = run(engine, sample_job(prompt, 1, lora_run, max_tokens=20)).completions
    for backward in (False, True):
        passes = count_passes(engine)
        (logprobs,) = run(engine, sft_job(lora_run, [np.r_[prompt, sample.tokens]], backward=backward)).logprobs
        assert np.array_equal(logprobs[-20:], sample.logprobs) and max(passes) <= SLICE
        assert (lora_run.state.gradient is not None) == backward


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss", "qwen3_5"])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_without_the_cpus_kernels(architecture, dtype, bound, monkeypatch):
    monkeypatch.setenv("CC", "false")
    engine = within(Engine(tiny_model(architecture).to(dtype), None, EngineConfig(**SETTINGS)), 2 * SLICE)
    whole(engine, job := sft_job(random_run(engine), long_group()))
    assert engine.model.operators.why_plain
    assert relative_error(gradient_of(engine, long_group()), job.run.state.gradient) < bound


def without_keys_gradient(*arguments, backward=Flash.backward):
    dq, dk, dv = backward(*arguments)
    return [dq, 0 * dk, dv]


@pytest.mark.parametrize(
    ("architecture", "backward", "reason"),
    [
        ("qwen3", Flash.backward, None),
        ("qwen3", without_keys_gradient, "differ from the reference"),
        ("qwen3", None, "TypeError"),
        ("mistral", Flash.backward, "sliding window"),
    ],
)
def test_a_gpus_slices_need_their_kernel_and_otherwise_the_pass_is_whole(architecture, backward, reason, monkeypatch):
    monkeypatch.setattr(Flash, "backward", backward)
    engine = Engine(tiny_model(architecture), None, EngineConfig(**SETTINGS), ["slice_attention"])
    passes, gradient = count_passes(engine), gradient_of(engine, [tokens(81)])
    if reason:
        assert passes == [80] and reason in engine.kernels.inactive["slice_attention"]
    else:
        assert max(passes) <= SLICE and engine.kernels.active == ("slice_attention",)
    whole(engine, job := sft_job(random_run(engine), [tokens(81)]))
    assert relative_error(gradient, job.run.state.gradient) < 1e-5


@pytest.mark.slow
def test_every_loss_and_the_scalar_head():
    engine = tiny_engine(pass_tokens=SLICE, logit_rows=7)
    for loss, *optional in [*([name] for name in LOSSES), ["ppo", "returns", "values"]]:
        config = {"temperature": 0.7, "entropy_coeff": 0.3} if LOSSES[loss].family == "policy" else {}
        jobs = [
            TrainJob(random_run(engine, scalar_head=True), long_datums(loss, *optional), loss, config, with_values=True)
            for _ in range(2)
        ]
        expected, passes = whole(engine, jobs[0]), count_passes(engine)
        ours = run(within(engine, 2 * SLICE), jobs[1])
        assert max(passes) <= SLICE and ours.metrics == expected.metrics, loss
        assert all(map(np.array_equal, ours.logprobs + ours.values, expected.logprobs + expected.values)), loss
        assert relative_error(jobs[1].run.state.gradient, jobs[0].run.state.gradient) < 1e-5, loss


@pytest.mark.parametrize("spec", [{"train_attn": False}, {"train_attn": False, "train_mlp": False}], ids=str)
def test_partial_adapters(spec):
    engine = within(tiny_engine("qwen3", pass_tokens=SLICE), 2 * SLICE)
    whole(engine, job := sft_job(random_run(engine, **spec), long_group()))
    assert relative_error(gradient_of(engine, long_group(), **spec), job.run.state.gradient) < 1e-5


@pytest.mark.parametrize("architecture", ["llama", *slow("qwen3_5")])
def test_slices_recompute_layers_if_even_a_small_one_does_not_fit(architecture):
    engine = tiny_engine(architecture, pass_tokens=SLICE, activation_bytes=1)
    passes, gradient = count_passes(engine), gradient_of(engine, [tokens(50)])
    assert max(passes) == 2 and engine.model.recompute > 0.9
    assert relative_error(gradient, gradient_of(tiny_engine(architecture), [tokens(50)])) < 1e-5


def test_a_quick_pass_runs_whole_however_many_tokens_it_has(monkeypatch):
    monkeypatch.setitem(token_cost.SLICE_WORK, False, 10**9)
    engine = tiny_engine(pass_tokens=SLICE)
    passes = count_passes(engine)
    gradient_of(engine, [tokens(201)])
    assert passes == [200]


@pytest.mark.parametrize(
    "make", [lambda engine: sft_job(random_run(engine), [tokens(1501)]), lambda _: sample_job(tokens(1500))]
)
def test_slices_and_prefills_shrink_as_the_context_grows(make):
    engine = Engine(tiny_model("llama", max_position_embeddings=2048), None, EngineConfig("cpu", pass_tokens=128))
    passes, even = count_passes(engine), engine.budgets.even_context
    run(engine, make(engine))
    sizes = np.array([size for size in passes if size > 1])
    assert sizes[0] > 100 and sizes[-1] < 30
    assert ((sizes - 2) * (1 + (np.cumsum(sizes) - sizes) / even)).max() <= 2 * 128


def test_neighbours_train_and_sample_between_slices_and_change_no_bit():
    engine = within(tiny_engine(pass_tokens=SLICE), 2 * SLICE)
    alone, passes = gradient_of(engine, [tokens(201)]), count_passes(engine)
    engine.submit(long := sft_job(random_run(engine, tenant="long"), [tokens(201)]))
    waits = []
    while not long.future.done():
        engine.step()
        short = sft_job(random_run(engine, tenant="short"), [tokens(3)])
        for neighbour in (short, sample_job([1], tenant="short", max_tokens=1)):
            passes.clear()
            engine.submit(neighbour)
            while not neighbour.future.done():
                engine.step()
            waits.append(len(passes) - 1)
    assert len(waits) > 20 and not any(waits)
    assert torch.equal(long.run.state.gradient, alone)


def live_bytes():
    """Of all tensors that Python can reach. A graph's saved tensors are among them under `reachable_graphs`."""
    storages = [own.untyped_storage() for own in gc.get_objects() if type(own) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def reachable_graphs():
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@pytest.mark.slow
@pytest.mark.parametrize("backward", [True, False])
def test_memory_grows_by_keys_values_and_one_more_vector(backward, opened):
    model = tiny_model("llama", max_position_embeddings=2048, num_hidden_layers=6)
    engine, held = within(Engine(model, None, EngineConfig(**SETTINGS | {"pass_tokens": 64})), 700), []
    for length in (1200, 2000):
        job = sft_job(random_run(engine), [tokens(length + 1)], backward=backward)
        gc.collect()
        before, passes = live_bytes(), count_passes(engine)
        engine.submit(job)
        with reachable_graphs():
            while sum(passes) < length - 64:
                engine.step()
        held.append(live_bytes() - before)
        assert held[-1] == pytest.approx(next(iter(opened))._plan.held_bytes, rel=0.15)
        job.future.cancel()
        engine.step()
        assert live_bytes() <= before
    config = model.config
    keys, vector = 2 * config.num_key_value_heads * config.head_dim, config.num_attention_heads * (config.head_dim + 1)
    floats = 6 * (2 * keys + vector if backward else keys) + 2 * config.hidden_size + 8
    assert (held[1] - held[0]) / 800 <= 4 * floats


@pytest.mark.parametrize("fault", ["cancelled", "exception", "not finite"])
def test_a_pass_that_ends_early_leaves_no_gradient_and_no_memory(fault, opened):
    engine = tiny_engine(pass_tokens=SLICE)
    run(engine, sft_job(lora_run := random_run(engine), [tokens(9)]))
    before, job = lora_run.state.gradient.clone(), sft_job(lora_run, [tokens(81)])
    job.datums[0].inputs["weights"][0] = np.inf if fault == "not finite" else 1
    engine.submit(job)
    gc.disable()  # Nothing may wait for the collector.
    try:
        for _ in range(7):
            engine.step()
        assert len(opened) == 1 and not job.future.done()
        if fault == "cancelled":
            job.future.cancel()
        elif fault == "exception":
            engine.model.stock.lm_head.register_forward_hook(lambda *_: 1 / 0)
        engine.drain()
        assert not opened
    finally:
        gc.enable()
    assert torch.equal(lora_run.state.gradient, before)
    if fault != "cancelled":
        assert isinstance(job.future.exception(0), ZeroDivisionError if fault == "exception" else NonFiniteError)


@pytest.mark.parametrize("shortages", [1, 2, 99])
def test_out_of_memory_in_the_backward_pass_starts_again_with_less(shortages):
    engine = tiny_engine(pass_tokens=SLICE)
    expected, passes, failed = gradient_of(engine, [tokens(81)]), count_passes(engine), []

    def exhaust(*_):
        """At the fourth chunk of logits, when a slice has added to the gradient, or in a whole pass."""
        if len(failed) < shortages and (passes[-1] == 80 or next(chunks) % 4 == 0):
            failed.append(True)
            torch.empty(1 << 60, dtype=torch.uint8)

    chunks = itertools.count(1)
    engine.model.stock.lm_head.register_forward_hook(exhaust)
    engine.submit(job := sft_job(random_run(engine), [tokens(81)]))
    engine.drain()
    assert (80 in passes) == (shortages > 1), "a whole pass is the last resort"
    if shortages == 99:
        with pytest.raises(EngineError, match="out of memory even with datum 0 of 80 tokens"):
            job.future.result(0)
        assert job.run.state.gradient is None
    else:
        assert relative_error(job.run.state.gradient, expected) < 1e-5


def long_job(engine, tenant, length):
    engine.submit(job := sft_job(random_run(engine, tenant=tenant), [tokens(length + 1)], backward=False))
    return job


def test_long_passes_share_the_budget_and_a_shorter_one_need_not_wait(opened):
    engine = tiny_engine(pass_tokens=SLICE)
    slicing = engine._trainer._long._slicing
    within(engine, 130 * slicing.cost.key_bytes / slicing.activation_token_bytes)
    jobs = [long_job(engine, tenant, length) for tenant, length in zip("abcde", [250, 250, 60, 60, 60], strict=True)]
    ended, together = [], set()
    for job in jobs:
        job.future.add_done_callback(lambda _, job=job: ended.append(job.run.tenant))
    while engine.busy:
        engine.step()
        together.add(tuple(sorted(len(own._forest.tokens) for own in opened)))
    assert max(together, key=sum) == (60, 60, 250)
    assert ended == ["c", "d", "e", "a", "b"]


def test_a_stream_of_shorter_passes_does_not_starve_a_long_one():
    engine = tiny_engine(pass_tokens=SLICE)
    slicing = engine._trainer._long._slicing
    within(engine, 100 * slicing.cost.key_bytes / slicing.activation_token_bytes)
    stream = {"a": long_job(engine, "a", 60), "b": long_job(engine, "b", 90)}
    for _ in range(3):
        engine.step()
    longest = long_job(engine, "c", 250)
    for _ in range(200):
        engine.step()
        stream |= {
            name: long_job(engine, name, len(job.datums[0].tokens)) for name, job in stream.items() if job.future.done()
        }
    assert longest.future.done()


def test_a_prompts_samples_wait_for_its_prefill_and_share_it():
    model = tiny_model("qwen3_5", max_position_embeddings=2048)
    engine = Engine(model, None, EngineConfig("cpu", pass_tokens=128, kv_cache_tokens=8192))
    passes = count_passes(engine)
    engine.submit(job := sample_job(tokens(900), 6, max_tokens=1))
    while sum(passes) < 800:
        assert len(engine._sampler.scheduler.running) <= 1
        engine.step()
    engine.drain()
    assert len(job.future.result(0).completions) == 6 and sum(passes) == 899 + 6
