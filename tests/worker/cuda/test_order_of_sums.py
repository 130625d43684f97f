"""The kernels that give a row the same bits whatever else its pass holds. docs/cuda.md lists those that do not."""

import numpy as np
import pytest
import torch

from benchmarks.gpu.parity import SITES, expert_layer, odd_shape, plain_shape
from tinsmith_worker.engine import LoraSpec
from tinsmith_worker.engine.attention.cached_attention import KvCache, Span
from tinsmith_worker.engine.attention.tree import pack
from tinsmith_worker.engine.kernels.cuda.experts import grouped_experts
from tinsmith_worker.engine.kernels.cuda.lora import GroupedLora
from tinsmith_worker.engine.kernels.cuda.paged_attention import PagedAttention
from tinsmith_worker.engine.kernels.cuda.parity import Inputs
from tinsmith_worker.engine.kernels.cuda.tree_attention import FusedTreeAttention
from tinsmith_worker.engine.lora.routes import Route

pytestmark = [] if torch.cuda.is_available() else pytest.mark.slow


@pytest.fixture
def make(device, monkeypatch):
    # The interpreter's `tl.dot` is numpy's BLAS, which unlike a GPU rounds a row by its place in the tile.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None] * b).sum(1, dtype=dtype))
    return Inputs(device, torch.float32)


def assert_same_bits(alone, shared):
    assert all(torch.equal(*pair) for pair in zip(alone, shared, strict=True))


@pytest.mark.parametrize("shape", [plain_shape, odd_shape])
def test_a_runs_attention_does_not_depend_on_its_place_in_the_pass(make, shape):
    shape, own = shape(make), [np.arange(50), np.r_[np.arange(37), 0, 1, 2]]
    inputs = make.qkv(53, shape)

    def results(before, after):
        """The other groups are all NaN."""
        forest = pack([*([np.arange(n)] for n in before), own, *([np.arange(n)] for n in after)])
        padding = 0, 0, 0, 0, sum(before), sum(after)
        leaves = [x.clone().requires_grad_() for x in inputs]
        q, k, v = (torch.nn.functional.pad(x, padding, value=torch.nan) for x in leaves)
        out = FusedTreeAttention(forest, make.device)(None, q, k, v, shape.rules)[slice(*forest.bounds[len(before)])]
        return out, *torch.autograd.grad(out, leaves, out.detach())

    assert_same_bits(results([], []), results([13], [5]))


def test_a_prefill_without_a_window_does_not_depend_on_its_chunks(make):
    shape = plain_shape(make)
    q, k, v = make.qkv(75, shape)

    def results(*ends):
        cache, outputs = KvCache(75), []
        for start, end in zip((0, *ends), ends, strict=False):
            attention = PagedAttention.of(cache, [Span(np.arange(end), start, 1, None, np.arange(end))], make.device)
            outputs.append(attention("layer", q[start:end], k[start:end], v[start:end], shape.rules))
        return [torch.cat(outputs)]

    assert_same_bits(results(75), results(11, 50, 75))


@pytest.mark.parametrize("experts", [False, True], ids=["linear", "experts"])
def test_an_adapter_does_not_depend_on_the_ranks_and_rows_of_its_neighbours(make, experts):
    layer, site = expert_layer(make), SITES[1]
    sites, width = (layer.sites, 72) if experts else ([site], site.inputs)
    own, other = (make.adapter(LoraSpec(rank, expert_rank=rank), sites, 0.1) for rank in (3, 16))
    x, weights = make.normal(16, width), make.normal(16, 2)
    chosen = make.float32(16, 4).topk(2).indices

    def results(first):
        """Its rows are the last nine."""
        routes = [Route(0, 7 - first, other, other.zeros_like())] if first < 7 else []
        routes.append(Route(7 - first, 16 - first, own, own.zeros_like()))
        updates, rows = GroupedLora(sites, make.device)(routes), x[first:].clone()
        if experts:
            with layer.router.use(updates):
                y = grouped_experts(layer, rows.requires_grad_(), chosen[first:], weights[first:])
            (dx,) = torch.autograd.grad(y, rows, y.detach())
        else:
            update, y, dx = updates.at(site.name, len(rows)), rows.new_zeros(len(rows), site.outputs), 0 * rows
            update.backward(rows, update.forward(rows, y), y, dx)
        return y[-9:], dx[-9:], routes[-1].gradient.flat

    assert_same_bits(results(7), results(0))
