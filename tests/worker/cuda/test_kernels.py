"""Each kernel beside its reference implementation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu.parity import CASES, SITES, plain_shape, siblings
from tests.worker.engine.test_truncation import TOP_PS, assert_is_a_nucleus
from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import AdamSettings, Adapter, LoraSpec, NonFiniteError, TrainState
from tinsmith_worker.engine.attention.cached_attention import KvCache, Span
from tinsmith_worker.engine.attention.tree import pack
from tinsmith_worker.engine.kernels.compare import compare
from tinsmith_worker.engine.kernels.cuda.adamw import fused_update
from tinsmith_worker.engine.kernels.cuda.linear import JointLinear, sibling_groups
from tinsmith_worker.engine.kernels.cuda.lora import FEW_ROWS, GroupedLora
from tinsmith_worker.engine.kernels.cuda.nucleus import fused_nucleus
from tinsmith_worker.engine.kernels.cuda.paged_attention import PagedAttention
from tinsmith_worker.engine.kernels.cuda.parity import Inputs
from tinsmith_worker.engine.kernels.cuda.resident_slots import ResidentSlots, Rows
from tinsmith_worker.engine.kernels.cuda.tree_attention import linked_blocks
from tinsmith_worker.engine.lora.optimizer import adamw_step
from tinsmith_worker.engine.lora.routes import LoopedUpdates, Route
from tinsmith_worker.engine.upload import upload

# The interpreter has no bfloat16, so float16 takes the 16-bit branches. The toy benchmark covers float32.
if torch.cuda.is_available():
    RUNS = [(case, dtype) for case in CASES for dtype in (torch.bfloat16, torch.float32)]
else:
    RUNS = [(case, torch.float16) for case in CASES if "plain" not in case]


@pytest.fixture
def make(device):
    return Inputs(device, torch.float32)


@pytest.mark.parametrize(("case", "dtype"), RUNS, ids=str)
def test_a_kernel_agrees_with_its_reference(device, case, dtype):
    assert CASES[case](Inputs(device, dtype)) < 0.02


@settings(max_examples=60)
@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=4), min_size=1, max_size=3
    ),
    st.none() | st.integers(1, 6),
    st.sampled_from([1, 2, 4]),
)
def test_a_block_is_skipped_only_if_no_pair_is_visible_and_unmasked_only_if_all_are(groups, window, rows):
    forest = pack([[np.array(sequence) for sequence in group] for group in groups])
    nodes = np.arange(len(forest.tokens))
    visible = (nodes <= nodes[:, None]) & (nodes[:, None] < forest.subtree_ends)
    if window:
        visible &= forest.positions[:, None] - forest.positions < window
    some, every = (f.reduceat(f.reduceat(visible, nodes[::rows], 0), nodes[::2], 1) for f in (np.maximum, np.minimum))
    whole, masked = linked_blocks(forest, rows, 2, window)
    assert (whole <= every).all() and not (whole & masked).any()
    assert ((whole | masked) >= some).all() if window else ((whole | masked) == some).all()


@pytest.mark.parametrize(("window", "counts"), [(None, [100 * 99 // 2, 100]), (9, [99, 100 + 98])])
def test_a_sequence_needs_a_mask_only_at_the_edges_of_what_it_sees(window, counts):
    assert [own.sum() for own in linked_blocks(pack([[np.arange(400)]]), 4, 4, window)] == counts


@pytest.mark.parametrize("rows", [4, 40])
def test_padding_rows_write_nothing_and_come_out_as_zeros(make, rows):
    shape, cache = plain_shape(make), KvCache(6)
    before = cache.write("layer", torch.arange(6, device=make.device), *make.qkv(6, shape)[1:])
    before = [tensor.clone() for tensor in before]
    q, k, v = make.qkv(rows, shape)
    k[1:] = v[1:] = torch.nan
    span, slots = Span(np.arange(2), 1, 1, None, np.array([5, 3])), ResidentSlots("slots", make.device)
    *tables, places = upload(slots.tables(Rows([span]), [span.slots], rows), make.device)
    slots.store(tables[0], places)
    out = PagedAttention(cache, *tables, slots.anchor)("layer", q, k, v, shape.rules)
    assert out[0].isfinite().all()
    assert not out[1:].any()
    for old, new, written in zip(before, cache.write("layer", tables[0][:0], k[:0], v[:0]), (k, v), strict=True):
        old[3] = written[0]
        assert torch.equal(old, new)


def test_a_lone_route_covers_any_rows_and_outputs_need_not_be_contiguous(make):
    routes = [Route(0, 2, make.adapter(LoraSpec(2), SITES, 0.1))]
    x, ours, reference = make.normal(40, 5).T, torch.zeros(150, 5, device=make.device).T, make.normal(5, 150) * 0
    GroupedLora(SITES, make.device)(routes).at("attn", 5).forward(x, ours)
    LoopedUpdates(routes).at("attn", 5).forward(x, reference)
    torch.testing.assert_close(ours, reference)


@pytest.mark.parametrize("rows", [24, FEW_ROWS + 8])
@pytest.mark.parametrize("logits", [False, True])
def test_high_and_odd_ranks_share_a_pass(device, rows, logits):
    """The check at load has low ranks only. Logits are float32 beside 16-bit inputs."""
    make = Inputs(device, torch.bfloat16 if device.type == "cuda" else torch.float16)
    inputs, outputs = (2304, 5003) if device.type == "cuda" else (40, 75)
    sites, cuts = [Site("site", "mlp", inputs, outputs)], [0, 3, 8, 13, rows]
    adapters = [make.adapter(LoraSpec(rank, rank), sites, 0.1) for rank in (33, 129, 1, 256)]
    x, dy = make.normal(rows, inputs), make.normal(rows, outputs)

    def results(prepare, dtype):
        routes = [Route(*cuts[i : i + 2], own, own.zeros_like()) for i, own in enumerate(adapters)]
        update, dx = prepare(routes).at("site", rows), torch.zeros_like(x, dtype=dtype)
        y = torch.zeros_like(dy, dtype=torch.float32 if logits else dtype)
        update.backward(x.to(dtype), update.forward(x.to(dtype), y), dy.to(dtype), dx)
        return [own for r in routes for own in (y[r.start : r.end], dx[r.start : r.end], *r.gradient.matrices["site"])]

    compare(results(GroupedLora(sites, device), make.dtype), results(LoopedUpdates, torch.float32), make.tolerance)


@torch.no_grad()
def test_layers_are_joined_only_if_each_gets_the_same_unchanged_tensor_once(make):
    a, b, changed, other, twice = layers = siblings(make, 8, *[8] * 5)

    def run():
        x = make.normal(2, 8)
        twice(x), a(x), other(x + 1), b(x), changed(x.add_(1)), twice(x)

    assert sibling_groups(torch.nn.ModuleList(layers), run) == [[a, b], [other], [changed]]


@torch.no_grad()
def test_a_joined_layer_that_gets_another_input_computes_for_itself(make):
    layers, (x, other) = siblings(make, 8, 8, 8), make.normal(2, 3, 8)
    sites = [Site(layer.site, "mlp", 8, 8) for layer in layers]
    lora = GroupedLora(sites, make.device)
    joint = JointLinear(layers, lora)
    with layers[0].router.use(lora([Route(0, 3, make.adapter(LoraSpec(2), sites, 0.1))])):
        torch.testing.assert_close(joint.forward(0, x), layers[0](x))
        torch.testing.assert_close(joint.forward(1, other), layers[1](other))


def test_routes_that_would_race_for_a_gradient_take_the_loop(make):
    adapter = make.adapter(LoraSpec(2), SITES, 0.1)
    gradient = adapter.zeros_like()
    routes = [Route(0, 2, adapter, gradient), Route(2, 4, adapter, gradient)]
    assert isinstance(GroupedLora(SITES, make.device)(routes), LoopedUpdates)


def test_no_kernel_gets_an_address_or_rows_that_it_would_overrun(make):
    adapter, lora = make.adapter(LoraSpec(2), SITES, 0.1), GroupedLora(SITES, make.device)
    for flat in (adapter.flat[:-1], adapter.flat.half(), adapter.flat.to("meta")):
        with pytest.raises(ValueError, match="contiguous float32"):
            lora([Route(0, 2, Adapter(adapter.layout, flat))]).at("attn", 2)
    with pytest.raises(RuntimeError, match="got 3 rows in a pass of 4"):
        lora([Route(0, 2, None), Route(2, 4, adapter)]).at("attn", 3)


@pytest.mark.parametrize(("value", "rate"), [(1e30, 1e-3), (1.0, 1e300)])
def test_a_fused_step_that_overflows_changes_nothing(make, value, rate):
    state = TrainState(make.adapter(LoraSpec(3), SITES, 0.1))
    gradient = torch.ones_like(state.adapter.flat)
    state, _ = adamw_step(replace(state, gradient=gradient), AdamSettings(1e-3), fused_update)
    gradient[-1] = value
    tensors = state.adapter.flat, state.exp_avg, state.exp_avg_sq, gradient
    before = torch.stack(tensors)
    with pytest.raises(NonFiniteError):
        adamw_step(replace(state, gradient=gradient), AdamSettings(rate), fused_update)
    assert torch.equal(torch.stack(tensors), before)


@pytest.mark.parametrize("spread", [0, 3, 100])
def test_the_nucleus_of_any_row_is_kept_beside_one_of_nan(device, spread):
    for top_p in TOP_PS:
        assert_is_a_nucleus(fused_nucleus, device, 151_936 if device.type == "cuda" else 100, spread, top_p)
