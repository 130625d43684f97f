"""The CPU's one attention kernel: close to the reference, and the same bits however its queries are grouped."""

import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tinsmith_worker.engine.attention.cached_attention import KvCache, Span
from tinsmith_worker.engine.attention.hook import LayerRules
from tinsmith_worker.engine.attention.tree import pack
from tinsmith_worker.engine.attention.tree_attention import TreeAttention
from tinsmith_worker.engine.kernels.cpu.attention import ForestAttention, SliceAttention, SpanAttention
from tinsmith_worker.engine.kernels.cpu.library import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems may lack GCC")
LANES = [8, *(pytest.param(lanes, marks=pytest.mark.slow) for lanes in (4, 16))]
CPU = torch.device("cpu")
branches = st.lists(st.tuples(st.integers(0, 300), st.integers(1, 70)), min_size=1, max_size=4)
cases = given(
    groups=st.lists(branches, min_size=1, max_size=2),
    heads=st.sampled_from([(2, 2), (6, 2), (7, 1)]),
    sizes=st.sampled_from([(8, 8), (64, 64), (19, 50)]),
    window=st.sampled_from([None, 1, 5, 130]),
    softcap=st.sampled_from([None, 5.0]),
    sinks=st.booleans(),
)


@pytest.fixture(scope="module", params=LANES, ids="{} lanes".format)
def library(request):
    threads = torch.get_num_threads()
    yield build("gcc", request.param)
    torch.set_num_threads(threads)


def make(groups, heads, sizes, window, softcap, sinks):
    torch.manual_seed(0)
    forest = pack([[np.r_[np.arange(shared), np.full(own, 300 + own)] for shared, own in group] for group in groups])
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1]), (heads[0], sizes[1])
    q, k, v, dy = (torch.randn(len(forest.tokens), *shape) for shape in shapes)
    return forest, LayerRules(None, window, softcap, torch.randn(heads[0]) if sinks else None), (4 * q, k, v), dy


def trained(attention, rules, qkv, dy):
    leaves = [own.clone().requires_grad_() for own in qkv]
    y = attention(None, *leaves, rules)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


@settings(max_examples=25)
@cases
def test_training_equals_the_reference_whole_and_in_slices(library, **case):
    forest, rules, (q, k, v), dy = make(**case)
    whole = trained(ForestAttention(library, forest, CPU), rules, (q, k, v), dy)
    torch.testing.assert_close(whole, trained(TreeAttention(forest, CPU), rules, (q, k, v), dy), atol=1e-4, rtol=1e-4)
    sliced = [torch.zeros_like(own) for own in whole]
    for start, end in pairwise([*range(0, len(q), 37), len(q)]):
        attention, rows = SliceAttention(library, forest, start, end), slice(start, end)
        sliced[0][rows], log_total = attention.forward(q[rows], k[:end], v[:end], rules)
        sliced[1][rows] = attention.backward(q[rows], k, v, sliced[0][rows], log_total, dy[rows], *sliced[2:], rules)
    assert torch.equal(sliced[0], whole[0])
    torch.testing.assert_close(sliced, whole, atol=1e-4, rtol=1e-4)


@settings(max_examples=15)
@cases
def test_sampling_gives_the_bits_of_training(library, **case):
    forest, rules, qkv, _ = make(**case)
    expected, random = ForestAttention(library, forest, CPU)(None, *qkv, rules), np.random.default_rng(0)
    paths, slots = [path for group in forest.paths for path in group], random.permutation(len(expected))
    cache, done = KvCache(len(slots)), [0] * len(paths)
    while live := [index for index, path in enumerate(paths) if done[index] < len(path)]:
        torch.set_num_threads(int(random.integers(1, 4)))
        spans, nodes = [], []
        for index in live:
            start, path = done[index], paths[index][: done[index] + random.choice([1, 1, 1, 7, 90])]
            kept = slots[path[max(0, start + 1 - rules.window) :]] if rules.window else None
            spans.append(Span(path, start, 1, None, slots[path], window_slots=kept).in_window())
            nodes, done[index] = [*nodes, *path[start:]], len(path)
        ours = SpanAttention(library, cache, spans, CPU)(None, *(own[nodes] for own in qkv), rules)
        assert torch.equal(ours, expected[nodes])


@settings(max_examples=15)
@cases
def test_a_trees_gradient_depends_on_neither_neighbours_nor_threads(library, groups, **case):
    forest, rules, qkv, dy = make([[(0, 21)], *groups], **case)
    for own in (*qkv, dy):
        own[:21] = torch.nan
    torch.set_num_threads(3)
    beside = trained(ForestAttention(library, forest, CPU), rules, qkv, dy)
    torch.set_num_threads(1)
    attention = ForestAttention(library, make(groups, **case)[0], CPU)
    alone = trained(attention, rules, [own[21:] for own in qkv], dy[21:])
    assert all(torch.equal(own[21:], other) for own, other in zip(beside, alone, strict=True))


def test_keys_that_would_be_read_out_of_bounds_are_refused(library):
    x, tokens, rules = torch.ones(1, 1, 8), np.arange(9), LayerRules(None, 4, None, None)
    span = Span(tokens, 8, 1, None, tokens, window_slots=tokens[-3:]).in_window()
    with pytest.raises(IndexError, match="window of 4 reaches past the 3"):
        SpanAttention(library, KvCache(9), [span], CPU)(None, x, x, x, rules)
    with pytest.raises(ValueError, match="cannot attend"):
        SpanAttention(library, KvCache(8), [Span(tokens, 8, 1, None, tokens[::-1])], CPU)(None, x, x, x, rules)
    with pytest.raises(ValueError, match="cannot attend"):
        SliceAttention(library, pack([[tokens]]), 8, 9).forward(x, x, x, rules)


def test_a_window_that_begins_where_a_neighbours_sequence_ends_takes_no_nan_from_it(library):
    """Both then find their slots by the same offset."""
    x, slots, rules = torch.ones(10, 1, 8), np.arange(20), LayerRules(None, 4, None, None)
    cache, before = KvCache(20), Span(slots[:9], 0, 1, None, slots[10:19])
    SpanAttention(library, cache, [before], CPU)(None, x[:9], x[:9], x[:9], rules)
    spans = [Span(slots[:6], 0, 1, None, slots[:6]), Span(slots[:10], 9, 1, None, slots[10:], window_slots=slots[16:])]
    x[:6] = torch.nan
    ours = SpanAttention(library, cache, [spans[0], spans[1].in_window()], CPU)(None, x[:7], x[:7], x[:7], rules)
    assert ours[:6].isnan().all() and ours[6].isfinite().all()
