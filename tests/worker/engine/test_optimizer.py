from dataclasses import replace

import pytest
import torch

from tests.support.engines import random_run, tiny_engine
from tests.support.oracle import relative_error
from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import AdamSettings, Adapter, EngineError, LoraSpec, NonFiniteError, TrainState
from tinsmith_worker.engine.lora.adapter import Layout
from tinsmith_worker.engine.lora.optimizer import adamw_step


@pytest.fixture(scope="module")
def engine():
    return tiny_engine()


@pytest.mark.parametrize("eps", [1e-12, 1e-8])
@pytest.mark.parametrize("clip", [0.0, 0.5, 1e3])
def test_steps_equal_torch_adamw_on_equal_gradients(engine, eps, clip):
    state = random_run(engine).state
    start = state.adapter.flat
    parameter = torch.nn.Parameter(start.clone())
    optimizer = torch.optim.AdamW([parameter], 1e-2, (0.8, 0.9), eps=eps, weight_decay=0.2)
    torch.manual_seed(0)
    for _ in range(5):
        gradient = torch.randn_like(start) * 10 ** -(12 * torch.rand_like(start))
        state, norm = adamw_step(replace(state, gradient=gradient), AdamSettings(1e-2, 0.8, 0.9, eps, 0.2, clip))
        parameter.grad = gradient.clone()
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(parameter, clip or torch.inf).item())
        optimizer.step()
    assert relative_error(state.adapter.flat - start, parameter.data - start) < 1e-6


def large_state(disposable):
    """Several pieces, of which the last is short."""
    layout = Layout(LoraSpec(8), [Site("site", "mlp", 9000, 11001)])
    weights, *others = (torch.rand(layout.size, generator=torch.Generator().manual_seed(seed)) for seed in range(4))
    return TrainState(Adapter(layout, weights), *others, step=3, disposable=disposable)


def tensors(state):
    return torch.stack([state.adapter.flat, state.exp_avg, state.exp_avg_sq])


@pytest.mark.parametrize("disposable", [False, True])
@pytest.mark.parametrize(("value", "rate"), [(torch.nan, 1e-3), (1e30, 1e-3), (1.0, 1e300)])
def test_a_step_that_is_not_finite_changes_nothing(value, rate, disposable):
    state = large_state(disposable)
    state.gradient[-1] = value
    with pytest.raises(NonFiniteError):
        adamw_step(state, AdamSettings(rate))
    assert torch.equal(tensors(state), tensors(large_state(disposable)))


def test_only_the_moments_of_a_disposable_state_are_overwritten():
    kept, given, settings = large_state(False), large_state(True), AdamSettings(1e-2, grad_clip_norm=1.0)
    (copied, _), (reused, _) = adamw_step(kept, settings), adamw_step(given, settings)
    assert torch.equal(tensors(copied), tensors(reused))
    assert torch.equal(tensors(kept), tensors(large_state(False)))
    assert torch.equal(given.adapter.flat, kept.adapter.flat)
    assert reused.exp_avg is given.exp_avg and reused.exp_avg_sq is given.exp_avg_sq and not reused.disposable


def test_a_step_needs_a_gradient(engine):
    with pytest.raises(EngineError, match="no forward_backward"):
        adamw_step(random_run(engine).state, AdamSettings(1e-3))


def test_b_starts_at_zero_and_the_seed_fixes_a(engine):
    first, again, other = (engine.new_state(LoraSpec(4), seed).adapter for seed in (1, 1, 2))
    assert torch.equal(first.flat, again.flat)
    assert not torch.equal(first.flat, other.flat)
    for a, b in first.matrices.values():
        assert not b.any()
        assert 0.8 < a.abs().max() * a.shape[-1] ** 0.5 <= 1
