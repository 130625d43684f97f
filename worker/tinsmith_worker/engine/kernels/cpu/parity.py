"""Runs each CPU kernel and its reference on random inputs, whose sizes leave a remainder in every loop."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tinsmith.protocol.adapter_files import Site

from ...attention.cached_attention import CachedAttention, KvCache, Span
from ...attention.hook import Attention, LayerRules
from ...attention.tree import pack
from ...attention.tree_attention import TreeAttention
from ...layers.nucleus import sorted_nucleus
from ...layers.softmaxes import Softmaxes
from ...lora.adapter import Adapter, Layout, LoraSpec
from ...lora.expert_products import ExpertProducts
from ...lora.linear import lora_linear
from ...lora.pairs import Pairs
from ...lora.routes import LoopedUpdates, Route, Updates
from ...recurrent.chunked import Scans
from ...recurrent.hook import Recurrence
from ...recurrent.segments import forest_segments
from .activations import GELU_TANH, SILU, Activation
from .attention import ForestAttention, SpanAttention
from .experts import GroupedProducts
from .grouped import GroupedLora
from .library import Library
from .matmul import matmul
from .nucleus import keep_nucleus
from .panels import PanelWeight
from .recurrent import TokenRecurrence
from .rows import Norm, rotate
from .softmax import RowSoftmaxes

Random = Callable[..., Tensor]


def products(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    x, dy, wide = random(101, 277), random(101, 293), random(293, 277)
    for matrix in (wide, wide.bfloat16().float()):
        weight = PanelWeight(library, matrix, None)
        yield from [(weight.forward(x), x @ matrix.T), (weight.backward(dy), dy @ matrix)]


def adapters(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    site = Site("probe", "mlp", 277, 293)
    small, large = (Adapter(own, random(own.size)) for own in (Layout(LoraSpec(rank), [site]) for rank in (3, 33)))
    x, dy = random(101, site.inputs).requires_grad_(), random(101, site.outputs)
    weight = PanelWeight(library, random(site.outputs, site.inputs), None)

    @torch.enable_grad()
    def results(prepare: Callable[[Sequence[Route]], Updates]) -> list[Tensor]:
        gradient = large.zeros_like()
        updates = prepare([Route(0, 2, small), Route(2, 3, None), Route(3, 101, large, gradient)])
        y = lora_linear(x, weight, updates.at(site.name, len(x)))
        return [y, *torch.autograd.grad(y, x, dy), gradient.flat]

    yield from zip(results(GroupedLora(library, [site])), results(LoopedUpdates), strict=True)


def experts(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    """The first expert gets every token, and the last gets none."""
    pairs = Pairs(torch.tensor([[0, 1 + row % 2] for row in range(101)]), 4)
    whole, x, dy, start = random(4, 261, 37), random(202, 37), random(202, 261), random(4, 261, 37)

    def results(products: ExpertProducts) -> Iterator[Tensor]:
        for stack in map(products.freeze, (whole, whole.bfloat16().float())):
            yield from (products.multiply(own, stack, pairs, backward=own is dy) for own in (x, dy))
        y, dx, total, groups = dy.clone(), x.clone(), start.clone(), pairs.groups(slice(2, 101))
        products.product(y, x, whole.mT, groups, 0.5, add=True)
        products.product(dx, dy, whole, groups)
        products.add_outer(total, dy, x, groups, 0.5)
        yield from (y, dx, total)

    yield from zip(results(GroupedProducts(library)), results(ExpertProducts()), strict=True)


def trees(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    stem = np.arange(150)
    forest = pack([[stem, np.r_[stem[:140], 0, 1, 2], np.r_[stem[:9], stem[:55]]], [stem[:1]]])
    size = len(forest.tokens)
    q, k, v = (random(size, heads, width).requires_grad_() for heads, width in [(4, 19), (2, 19), (2, 19)])
    dy = random(size, 4, 19)

    @torch.enable_grad()
    def results(attend: Attention, rules: LayerRules) -> list[Tensor]:
        y = attend(nn.Identity(), q, k, v, rules)
        return [y, *torch.autograd.grad(y, (q, k, v), dy)]

    both = ForestAttention(library, forest, q.device), TreeAttention(forest, q.device)
    for rules in (LayerRules(None, None, None, None), LayerRules(0.4, 13, 2.0, random(4))):
        yield from zip(*(results(own, rules) for own in both), strict=True)


def attention(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    layer, cache = nn.Identity(), KvCache(200)
    cache.write(layer, torch.arange(200), random(200, 2, 76), random(200, 2, 68))
    parts = (np.arange(199, 50, -1), 35), (np.r_[199:130:-1, 3], 1), (np.array([7]), 1)
    spans = [Span(np.zeros_like(own), len(own) - rows, 1, None, own) for own, rows in parts]
    q, k, v = random(37, 6, 76), random(37, 2, 76), random(37, 2, 68)
    for rules in (LayerRules(None, None, None, None), LayerRules(0.2, 70, 2.0, random(6))):
        ours = SpanAttention(library, cache, spans, q.device)(layer, q, k, v, rules)
        yield ours, CachedAttention(cache, spans, q.device)(layer, q, k, v, rules)


def rows(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    q, dq, cos, sin, weight = random(1, 5, 3, 42), random(1, 5, 3, 42), random(1, 5, 42), random(1, 5, 42), random(42)
    norm = Norm(library, weight, 0.1)
    with torch.enable_grad():
        normalized = F.rms_norm(q.requires_grad_(), (42,), weight, 0.1)
        rotated, _ = apply_rotary_pos_emb(q, q, cos, sin, unsqueeze_dim=2)
    yield norm.run(q), normalized
    yield norm.run(q, dq), torch.autograd.grad(normalized, q, dq)[0]
    yield rotate(library, q, q, cos, sin, back=False)[0], rotated
    yield rotate(library, dq, dq, cos, sin, back=True)[1], torch.autograd.grad(rotated, q, dq)[0]


def activations(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    x, up, dy = 3 * random(5, 37), random(5, 37), random(5, 37)
    silu, gelu = Activation(library, *SILU), Activation(library, *GELU_TANH)
    yield from _with_gradients(silu, lambda x, up: F.silu(x) * up, [x, up], dy)
    yield from _with_gradients(gelu, partial(F.gelu, approximate="tanh"), [x], dy)


def matmuls(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    sides = [random(2, 7, 277), random(2, 37, 277).mT]
    yield from _with_gradients(partial(matmul, library), torch.matmul, sides, random(2, 7, 37))


@torch.enable_grad()
def _with_gradients(ours: Any, reference: Any, inputs: Sequence[Tensor], dy: Tensor) -> list[tuple[Tensor, Tensor]]:
    leaves = [own.requires_grad_() for own in inputs]
    results = ([y.detach(), *torch.autograd.grad(y, leaves, dy)] for y in (ours(*leaves), reference(*leaves)))
    return list(zip(*results, strict=True))


def recurrence(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    """The tree's forks are closer than a convolution is wide."""
    stem, cpu = np.arange(75), torch.device("cpu")
    forest = pack([[stem, np.r_[stem[:70], 0, 1], np.r_[stem[:71], 0], np.r_[stem[:1], stem[:9]]], [stem[:1]]])
    segments, size = forest_segments(forest), len(forest.tokens)
    x, weight, bias = random(size, 259), random(259, 4), random(259)
    scanned = random(size, 2, 12), random(size, 2, 12), random(size, 4, 24), -random(size, 4).abs() / 8
    beta = random(size, 4).sigmoid()

    @torch.enable_grad()
    def results(layers: Recurrence) -> Iterator[Tensor]:
        cases: list[tuple[Any, list[Tensor], list[Any]]] = [
            (layers.convolve, [x], [weight, bias, True]),
            (layers.convolve, [x], [weight[:, :3], None, False]),
            (layers.scan, [*scanned, beta], []),
            (layers.scan, [*scanned], [None]),
        ]
        for function, inputs, rest in cases:
            leaves = [own.detach().requires_grad_() for own in inputs]
            yield (y := function(None, *leaves, *rest)).detach()
            yield from torch.autograd.grad(y, leaves, torch.arange(y.numel()).sin().view_as(y))

    both = TokenRecurrence(library, segments, None, cpu), Scans()(segments, None, cpu)
    yield from zip(*(list(results(own)) for own in both), strict=True)


def softmax(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    logits, times, places = 3 * random(3, 1003), random(3, 2, 5, 32).abs(), torch.tensor([0, 2, 2])

    def results(own: Softmaxes) -> list[Any]:
        logprobs, probabilities = own.log_softmax(logits), logits.clone()
        read = own.to_probabilities(probabilities, places, places, with_entropy=True)
        return [logprobs, probabilities, *read, own.race(logits.log_softmax(-1), times).float()]

    yield from zip(results(RowSoftmaxes(library)), results(Softmaxes()), strict=True)


def nucleus(library: Library, random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    logprobs = (random(3, 1000) * torch.tensor([[0.01], [1], [5]])).round(decimals=3)[:, :277].log_softmax(-1)
    for top_p in (0.3, 0.9):
        yield keep_nucleus(library, logprobs, top_p).exp(), sorted_nucleus(logprobs, top_p).exp()
