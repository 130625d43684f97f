"""The torch version of a slice's attention, against whole attention with a dense mask."""

from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tinsmith_worker.engine.attention import tiled_attention, tiles
from tinsmith_worker.engine.attention.hook import LayerRules
from tinsmith_worker.engine.attention.tiled_attention import Flash, TiledAttention
from tinsmith_worker.engine.attention.tiles import Sees
from tinsmith_worker.engine.attention.tree import pack

sequences = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=16).map(np.array), min_size=1, max_size=5)
cuts = st.sets(st.integers(1, 40), max_size=4)
windows = st.sampled_from([None, 1, 3, 7])


def small_tiles():
    return mock.patch.multiple(tiles, TILE_QUERIES=4, TILE_KEYS=5)


def slices(forest, cuts):
    return list(pairwise([0, *sorted(cut for cut in cuts if cut < len(forest.tokens)), len(forest.tokens)]))


def visible(forest, window):
    nodes, positions = np.arange(len(forest.tokens)), forest.positions
    ancestors = (nodes <= nodes[:, None]) & (nodes[:, None] < forest.subtree_ends)
    return ancestors & (positions > positions[:, None] - (window or len(nodes)))


@given(sequences, cuts, windows, st.integers(1, 8))
def test_tiles_cover_each_visible_pair_once_and_say_what_they_see(sequences, cuts, window, block_rows):
    forest = pack([sequences], block_rows)
    seen, covered = visible(forest, window), np.zeros((len(forest.tokens),) * 2, int)
    with small_tiles():
        for queries, keys, sees in (
            tile for ends in slices(forest, cuts) for tile in tiles.tiles(forest, *ends, window)
        ):
            covered[queries, keys] += 1
            own = seen[queries, keys]
            assert {Sees.ALL: own.all(), Sees.EARLIER: (own == np.tri(*own.shape)).all(), Sees.SOME: own.any()}[sees]
    assert covered.max() == 1 and covered[seen].all()


def test_a_group_behind_a_prompt_needs_no_mask():
    forest = pack([[np.r_[np.zeros(3000, int), np.full(500, reply)] for reply in (1, 2, 3)]])
    assert {tile.sees for tile in tiles.tiles(forest, 2500, 4300, None)} == {Sees.ALL, Sees.EARLIER}


@settings(max_examples=30)
@given(sequences, cuts, windows, st.sampled_from([None, 0.7]), st.booleans(), st.sampled_from([4, 8, 12]))
def test_outputs_and_gradients(sequences, cuts, window, softcap, has_sinks, value_size):
    forest, random = pack([sequences], 3), torch.Generator().manual_seed(0)
    shapes = [(4, 8), (2, 8), (2, value_size), (4, value_size)]
    q, k, v, dout = (torch.randn(len(forest.tokens), *shape, generator=random) for shape in shapes)
    sinks = torch.randn(4, generator=random) if has_sinks else None
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    scores = torch.einsum("qhd,khd->qhk", leaves[0], leaves[1].repeat_interleave(2, 1)) * 0.4
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    scores = scores.masked_fill(torch.from_numpy(~visible(forest, window))[:, None], -torch.inf)
    weights = torch.cat([scores, sinks.expand(len(q), 4)[..., None]], -1) if has_sinks else scores
    expected = torch.einsum("qhk,khd->qhd", weights.softmax(-1)[..., : len(q)], leaves[2].repeat_interleave(2, 1))
    expected.backward(dout)

    rules, (dq, dk, dv) = LayerRules(0.4, window, softcap, sinks), map(torch.zeros_like, (q, k, v))
    with small_tiles(), mock.patch.object(tiled_attention, "MAX_SCORES", 48):
        for start, end in slices(forest, cuts):
            kernel, rows = TiledAttention(forest, start, end), slice(start, end)
            out, log_total = kernel.forward(q[rows], k[:end], v[:end], rules)
            torch.testing.assert_close(out, expected[rows])
            dq[rows] = kernel.backward(q[rows], k[:end], v[:end], out, log_total, dout[rows], dk, dv, rules)
    torch.testing.assert_close([dq, dk, dv], [leaf.grad for leaf in leaves])


@pytest.mark.parametrize("value_size", [16, 8])
def test_the_gpus_operators_accept_their_arguments(value_size):
    """Tensors without data take the GPU's branch, and torch checks the calls and gives the shapes."""
    shapes = [(5, 4, 16), (7, 2, 16), (7, 2, value_size)]
    q, k, v = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    out, log_total = Flash(0.25, causal=False).forward(q, k, v)
    assert (out.shape, log_total.shape) == ((5, 4, value_size), (5, 4))
    assert [x.shape for x in Flash(0.25, causal=False).backward(q, k, v, out, log_total, out)] == shapes
