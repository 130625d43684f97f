"""What a pass keeps, and what happens when it does not fit."""

import numpy as np
import pytest
import torch

from tests.support.engines import count_passes, random_run, run, sample_job, sft_job, tiny_engine, tokens
from tests.support.oracle import relative_error
from tinsmith_worker.engine import EngineError, out_of_memory
from tinsmith_worker.engine.kernels.cpu import install
from tinsmith_worker.engine.layers.recompute import recipe_of, with_recipe
from tinsmith_worker.engine.model import adapted
from tinsmith_worker.engine.sampling import draw as drawing


def exhaust():
    torch.empty(1 << 60, dtype=torch.uint8)


def limit_rows(module, limit, unless=lambda: False):
    """The allocator's own error, whenever the module gets more rows than this."""
    return module.register_forward_pre_hook(
        lambda _, args: exhaust() if args[0].shape[-2] > limit and not unless() else None
    )


def last_layer(engine):
    return engine.model.stock.model.layers[-1].mlp


def kept_bytes(engine):
    storages = {}

    def note(tensor):
        if torch._C._current_graph_task_id() < 0:  # What the backward pass itself saves, it frees at once.
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    lora_run = random_run(engine)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run(engine, sft_job(lora_run, [tokens(200)]))
    return sum(storages.values()), lora_run.state.gradient


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_lean_layers_keep_less_and_give_the_same_gradient(architecture, monkeypatch):
    lean_bytes, lean_gradient = kept_bytes(tiny_engine(architecture))
    monkeypatch.setattr(adapted, "recompute_cheaply", lambda module: None)
    monkeypatch.setattr(install, "fuse_rows", lambda library, module: None)
    monkeypatch.setattr(install, "fuse_activations", lambda library, module: None)
    stock_bytes, stock_gradient = kept_bytes(tiny_engine(architecture))
    assert lean_bytes < 0.8 * stock_bytes
    assert relative_error(lean_gradient, stock_gradient) < 1e-5


def test_only_as_many_layers_are_recomputed_as_the_budget_needs():
    whole_bytes, expected = kept_bytes(tiny_engine())
    for share, calls in [(1.1, [1, 1]), (0.7, [2, 1]), (0.1, [2, 2])]:
        engine, called = tiny_engine(activation_bytes=int(share * whole_bytes)), []
        for index, layer in enumerate(engine.model.stock.model.layers):
            layer.mlp.register_forward_pre_hook(lambda *_, index=index, called=called: called.append(index))
        assert relative_error(kept_bytes(engine)[1], expected) < 1e-6
        assert [called.count(0), called.count(1)] == calls


def test_a_recipe_is_followed_only_for_the_whole_untouched_result():
    source = torch.randn(4, 4, requires_grad=True)
    x = with_recipe(source.sin(), torch.sin, source)
    assert recipe_of(x.view(2, 8)).make is torch.sin
    for other in (x.T, x[:2]):
        assert recipe_of(other).ingredients[0] is other
    assert recipe_of(x.mul_(2)).ingredients[0] is x


@pytest.mark.parametrize("prompt", [0, 60])
def test_training_goes_on_in_smaller_passes(prompt):
    sequences = [np.concatenate([tokens(prompt), [i], tokens(20, i)]) for i in range(12)]
    outcomes = []
    for limit in (10**6, 90):
        engine = tiny_engine()
        limit_rows(last_layer(engine), limit)
        jobs = [sft_job(random_run(engine, seed=seed), sequences) for seed in range(2)]
        logprobs = [np.stack(result.logprobs) for result in run(engine, *jobs)]
        outcomes.append([*map(torch.from_numpy, logprobs), *(job.run.state.gradient for job in jobs)])
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*outcomes, strict=True))


def test_a_datum_that_does_not_fit_is_recomputed_layer_by_layer():
    engine = tiny_engine()
    expected, lora_run = random_run(engine), random_run(engine)
    run(engine, sft_job(expected, [tokens(100)]))
    limit_rows(last_layer(engine), 50, unless=lambda: engine.model.recompute == 1)
    limit_rows(engine.model.stock.lm_head, 10)
    run(engine, sft_job(lora_run, [tokens(100)]))
    assert relative_error(lora_run.state.gradient, expected.state.gradient) < 1e-5


def test_a_datum_that_never_fits_fails_by_name_and_alone():
    engine = tiny_engine()
    limit_rows(last_layer(engine), 50)
    bad, good = (
        sft_job(random_run(engine), [tokens(9), tokens(101, 1)]),
        sft_job(random_run(engine), [tokens(9)]),
    )
    engine.submit(bad)
    run(engine, good)
    with pytest.raises(EngineError, match="out of memory even with datum 1 of 100 tokens"):
        bad.future.result(0)


def test_passes_grow_again_once_memory_is_back(monkeypatch):
    monkeypatch.setattr(out_of_memory, "CALM_PASSES", 3)
    engine = tiny_engine(pass_tokens=80)
    passes = count_passes(engine)
    sequences = [np.array([i, *tokens(10)]) for i in range(32)]
    with limit_rows(last_layer(engine), 20):
        run(engine, sft_job(random_run(engine), sequences[:8]))
    assert passes[-1] <= 20
    passes.clear()
    run(engine, sft_job(random_run(engine), sequences))
    assert len(set(passes)) == 1  # In float32, when the budget grows back must not change a job's sums.
    run(engine, sft_job(random_run(engine), sequences))
    assert passes[-4:] == [80] * 4


@pytest.mark.parametrize("where", ["layer", "logits", "draw"])
def test_sampling_goes_on_in_smaller_passes_with_the_same_tokens(where, monkeypatch):
    def sampled():
        jobs = [
            sample_job(tokens(30, i), 3, max_tokens=1 + 3 * i, scored_prompt_tokens=i * 9, seed=i) for i in range(4)
        ]
        results = run(engine, *jobs)
        drawn = [completion.tokens.tolist() for result in results for completion in result.completions]
        return drawn, np.concatenate([result.prompt_logprobs for result in results])

    engine = tiny_engine(logit_rows=8)
    expected = sampled()
    engine, draw = tiny_engine(logit_rows=8), drawing._draw
    if where == "draw":
        monkeypatch.setattr(drawing, "_draw", lambda rows, *rest: (draw(rows, *rest), len(rows) > 4 and exhaust())[0])
    else:
        limit_rows(last_layer(engine) if where == "layer" else engine.model.stock.lm_head, 7)
    drawn, scored = sampled()
    assert drawn == expected[0]
    np.testing.assert_allclose(scored, expected[1], atol=1e-5)


def test_one_shortage_lowers_the_budgets_once():
    engine = tiny_engine(pass_tokens=80)
    passes = count_passes(engine)
    limit_rows(last_layer(engine), 40)
    run(engine, sft_job(random_run(engine), [np.array([i, *tokens(10)]) for i in range(40)]))
    assert passes == [80] + [40] * 10
    passes.clear()
    run(engine, sample_job([1], 64, max_tokens=2))
    assert passes == [64] + [32] * 4


def test_a_shortage_among_many_versions_fails_no_sample_that_fits_alone():
    engine = tiny_engine(pass_tokens=8, logit_rows=1)
    limit_rows(last_layer(engine), 12)
    jobs = [sample_job(tokens(30, i), version=str(i), tenant="many" if i else "one") for i in range(8)]
    assert [len(result.completions[0].tokens) for result in run(engine, *jobs)] == [8] * 8


def test_a_prompt_that_runs_out_of_memory_late_does_not_start_over_for_ever(monkeypatch):
    monkeypatch.setattr(out_of_memory, "CALM_PASSES", 2)
    engine, job = tiny_engine(pass_tokens=16), sample_job(tokens(60))
    engine.model.stock.model.register_forward_pre_hook(
        lambda _, args, options: exhaust() if options["position_ids"].max() > 40 else None, with_kwargs=True
    )
    engine.submit(job)
    for _ in range(200):
        engine.step()
    with pytest.raises(EngineError, match="out of memory"):
        job.future.result(0)


@pytest.mark.parametrize("training", [True, False])
def test_a_lost_device_is_blamed_on_no_job(training, monkeypatch):
    def fault(*_):
        raise RuntimeError("an illegal memory access was encountered")

    engine = tiny_engine()
    job = sft_job(random_run(engine), [tokens(9)]) if training else sample_job(tokens(9))
    last_layer(engine).register_forward_pre_hook(fault)
    monkeypatch.setattr(torch.cpu, "synchronize", fault)
    engine.submit(job)
    with pytest.raises(out_of_memory.DeviceLost):
        engine.step()
    assert not job.future.done()


def test_a_sample_that_never_fits_fails_and_the_sampler_lives_on():
    engine, job = tiny_engine(), sample_job(tokens(30))
    with limit_rows(last_layer(engine), 0):
        engine.submit(job)
        engine.drain()
    with pytest.raises(EngineError, match="out of memory"):
        job.future.result(0)
    passes = count_passes(engine)
    run(engine, sample_job(tokens(30), max_tokens=1))
    assert passes == [30]
