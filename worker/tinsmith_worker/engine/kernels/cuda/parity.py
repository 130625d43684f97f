"""Compares each CUDA kernel with its reference on random inputs. Loading, tests and the benchmark all run these.

Each check returns the largest relative error, and raises if that is too large for the dtype. The references run in
float32. The kernels are passed in, so this file needs no Triton.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.protocol.adapter_files import Site

from ...attention.cached_attention import CachedAttention, KvCache, Span
from ...attention.hook import LayerRules
from ...attention.kept_keys import SliceKernel
from ...attention.tree import Forest, pack
from ...attention.tree_attention import TreeAttention
from ...layers.nucleus import Nucleus, sorted_nucleus
from ...lora.adapter import Adapter, Layout, LoraSpec
from ...lora.experts import LoraExperts
from ...lora.linear import LoraLinear
from ...lora.optimizer import AdamSettings, AdamUpdate, TrainState, adamw_step
from ...lora.routes import LoopedUpdates, Route, Updates
from ...model.operators import CachedAttentionFactory, TreeAttentionFactory
from ..compare import compare

LoraFactory = Callable[[Sequence[Site], torch.device], Callable[[Sequence[Route]], Updates]]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    k_size: int
    v_size: int
    rules: LayerRules


class Inputs:
    """Seeded random tensors, drawn without touching the process's own generators."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    @property
    def tolerance(self) -> float:
        return TOLERANCE[self.dtype]

    def float32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.float32)

    def normal(self, *shape: int) -> Tensor:
        return self.float32(*shape).to(self.dtype)

    def qkv(self, rows: int, shape: AttentionShape) -> list[Tensor]:
        # Scale the scores to a spread of about 2 for any layer, which is sharp enough for a wrong key to show.
        gain = 2 / ((shape.rules.scale or shape.k_size**-0.5) * shape.k_size**0.5)
        q = self.normal(rows, shape.heads, shape.k_size) * gain
        return [q, self.normal(rows, shape.kv_heads, shape.k_size), self.normal(rows, shape.kv_heads, shape.v_size)]

    def adapter(self, spec: LoraSpec, sites: Sequence[Site], size: float) -> Adapter:
        layout = Layout(spec, sites)
        return Adapter(layout, self.float32(layout.size).mul_(size))


@torch.enable_grad()
def check_function(
    ours: Callable[..., Sequence[Tensor]],
    reference: Callable[..., Sequence[Tensor]],
    arguments: list[Tensor],
    make: Inputs,
) -> float:
    """Compare the outputs, and the gradients with respect to every argument."""
    leaves = [x.detach().requires_grad_() for x in arguments]
    wide = [x.detach().float().requires_grad_() for x in arguments]
    outputs, expected = ours(*leaves), reference(*wide)
    douts = [make.normal(*output.shape) for output in outputs]
    gradients = torch.autograd.grad(outputs, leaves, douts)
    expected_gradients = torch.autograd.grad(expected, wide, [dout.float() for dout in douts])
    with torch.no_grad():
        return compare([*outputs, *gradients], [*expected, *expected_gradients], make.tolerance)


def check_tree_attention(build: TreeAttentionFactory, shape: AttentionShape, make: Inputs) -> float:
    """A tree that forks twice behind a prompt, then another group that starts inside a block."""
    length = 300 if make.device.type == "cuda" else 70  # Several blocks, which are larger on a GPU.
    prompt = np.zeros(length, dtype=np.int64)
    replies = [[1] * length, [2] * 9 + [3] * 5, [2] * 9 + [4] * 2]
    forest = pack([[np.concatenate([prompt, reply]) for reply in replies], [prompt[:1], prompt[: length // 2] + 1]])
    ours, reference, layer = build(forest, make.device), TreeAttention(forest, make.device), nn.Identity()
    return check_function(
        lambda q, k, v: [ours(layer, q, k, v, shape.rules)],
        lambda q, k, v: [reference(layer, q, k, v, shape.rules)],
        make.qkv(len(forest.tokens), shape),
        make,
    )


@torch.enable_grad()
def check_slice_attention(
    build: Callable[[Forest, int, int], SliceKernel], shape: AttentionShape, make: Inputs
) -> float:
    """A prompt with a long reply and two short ones, in slices of which one has a single node."""
    prompt, replies = np.zeros(300, dtype=np.int64), [[1] * 200, [2] * 9 + [3] * 5, [2] * 9 + [4] * 2]
    forest = pack([[np.concatenate([prompt, reply]) for reply in replies]])
    nodes = len(forest.tokens)
    (q, k, v), dout = make.qkv(nodes, shape), make.normal(nodes, shape.heads, shape.v_size)
    wide = [x.detach().float().requires_grad_() for x in (q, k, v)]
    expected = TreeAttention(forest, make.device)(nn.Identity(), wide[0], wide[1], wide[2], shape.rules)
    out, dq, dk, dv = map(torch.zeros_like, (expected, *wide))
    for start, end in pairwise([0, 140, 141, 390, nodes]):
        kernel, rows = build(forest, start, end), slice(start, end)
        found = kernel.forward(q[rows], k, v, shape.rules)
        out[rows], dq[rows] = found[0], kernel.backward(q[rows], k, v, *found, dout[rows], dk, dv, shape.rules)
    gradients = torch.autograd.grad(expected, wide, dout.float())
    return compare([out, dq, dk, dv], [expected.detach(), *gradients], make.tolerance)


@torch.no_grad()
def check_paged_attention(build: CachedAttentionFactory, shape: AttentionShape, make: Inputs) -> float:
    """Checks prefill, a mixed pass, a small decode batch and a large one. Every unused slot holds NaN."""
    length, crowd = 70, 66
    capacity = 2 * length + crowd + 8
    slots = np.random.default_rng(0).permutation(capacity)
    first, second, spare = np.split(slots, [length + 3, 2 * length + 8])
    # `second` reads a prefix that `first` writes in the same pass.
    second = np.concatenate([first[:5], second[:length]])

    def span(own: np.ndarray, start: int, end: int) -> Span:
        return Span(np.zeros(end, dtype=np.int64), start, 1, None, own[:end])

    passes = [
        [span(first, 0, length), span(second, 5, 8)],
        [span(first, length, length + 1), span(second, 8, length // 2)],
        [span(first, length + 1, length + 2), span(second, length // 2, length // 2 + 1)],
        [span(np.append(first[:i], slot), i, i + 1) for i, slot in enumerate(spare[: crowd // shape.kv_heads + 1])],
    ]
    layer, cache, reference_cache = nn.Identity(), KvCache(capacity), KvCache(capacity)
    _, *poison = (x * torch.nan for x in make.qkv(capacity, shape))
    cache.write(layer, torch.arange(capacity, device=make.device), *poison)
    outputs, expected = [], []
    for spans in passes:
        q, k, v = make.qkv(sum(span.rows for span in spans), shape)
        outputs.append(build(cache, spans, make.device)(layer, q, k, v, shape.rules))
        reference = CachedAttention(reference_cache, spans, make.device)
        expected.append(reference(layer, q.float(), k.float(), v.float(), shape.rules))
    return compare(outputs, expected, make.tolerance)


@torch.no_grad()
def check_lora(
    build: LoraFactory,
    sites: Sequence[Site],
    make: Inputs,
    rows: int,
) -> float:
    """Mixed ranks and layouts, an adapter in two routes, one that is not trained, and rows without any."""
    partial = LoraSpec(3, 5, train_attn=all(site.part == "attn" for site in sites))
    small, large = (make.adapter(spec, sites, 0.1) for spec in (partial, LoraSpec(20 if rows > 64 else 16)))
    cuts = [0, 1, rows // 8, rows // 4, rows - 2, rows]
    adapters = [large, small, None, large, small]
    routes, reference_routes = [], []
    for start, end, adapter in zip(cuts, cuts[1:], adapters, strict=False):
        gradient = make.adapter(adapter.layout.spec, sites, 0.1) if adapter and end < rows else None
        routes.append(Route(start, end, adapter, gradient))
        copy = gradient and Adapter(gradient.layout, gradient.flat.clone())
        reference_routes.append(Route(start, end, adapter, copy))
    ours, reference = build(sites, make.device)(routes), LoopedUpdates(reference_routes)
    outputs, expected = [], []
    for site in sites:
        tensors = [make.normal(rows, size) for size in (site.inputs, site.outputs, site.outputs, site.inputs)]
        expected += _apply(reference, site, *(tensor.to(torch.float32, copy=True) for tensor in tensors))
        outputs += _apply(ours, site, *tensors)
    outputs += [route.gradient.flat for route in routes if route.gradient]
    expected += [route.gradient.flat for route in reference_routes if route.gradient]
    return compare(outputs, expected, make.tolerance)


def _apply(updates: Updates, site: Site, x: Tensor, y: Tensor, dy: Tensor, dx: Tensor) -> list[Tensor]:
    if update := updates.at(site.name, len(x)):
        update.backward(x, update.forward(x, y), dy, dx)
    return [y, dx]


@torch.no_grad()
def check_joint_linear(
    joint: Callable[..., Any], build: LoraFactory, layers: Sequence[LoraLinear], make: Inputs, rows: int
) -> float:
    """Checks rows without an adapter, and two adapter ranks. With several layers, one adapter skips the first."""
    sites = [Site(own.site, "mlp" if i else "attn", *own.weight.shape[::-1]) for i, own in enumerate(layers)]
    specs = LoraSpec(3, 5, train_attn=len(sites) == 1), LoraSpec(20)
    small, large = (make.adapter(spec, sites, sites[0].inputs ** -0.25 / 2) for spec in specs)
    routes = [Route(0, 2, small), Route(2, 5, None), Route(5, rows, large)]
    x, lora = make.normal(rows, sites[0].inputs), build(sites, make.device)
    with layers[0].router.use(lora(routes)):
        forward = joint(layers, lora).forward
        outputs = [forward(index, x) for index in range(len(layers))]
    expected = [layer.frozen.forward(x).float() for layer in layers]
    for site, y in zip(sites, expected, strict=True):
        if update := LoopedUpdates(routes).at(site.name, rows):
            update.forward(x, y)
    ours, references = ([part for y in own for part in y.split([2, 3, rows - 5])] for own in (outputs, expected))
    return compare(ours, references, make.tolerance)


@torch.no_grad()
def check_experts(
    ours: Callable[..., Tensor], build: LoraFactory, layer: LoraExperts, make: Inputs, rows: int = 19
) -> float:
    """Two ranks and rows without an adapter. The first expert gets every token, and the last gets none."""
    (experts,), inputs = layer.sites[0].stack, layer.sites[0].inputs
    small, large = (make.adapter(LoraSpec(rank, rank, expert_rank=rank), layer.sites, 0.05) for rank in (3, 17))
    chosen = torch.tensor([[0, row % max(1, min(8, experts - 1))] for row in range(rows)], device=make.device)
    x, weights, dy = make.normal(rows, inputs), make.normal(rows, 2), make.normal(rows, layer.sites[1].outputs)

    def results(mix: Callable[..., Tensor], prepare: Callable[[Sequence[Route]], Updates]) -> list[Tensor]:
        gradient, leaves = large.zeros_like(), [x.clone().requires_grad_(), weights.clone().requires_grad_()]
        routes = [Route(0, 2, small), Route(2, rows - 3, None), Route(rows - 3, rows, large, gradient)]
        sizes = [route.end - route.start for route in routes]
        with layer.router.use(prepare(routes)):
            with torch.no_grad():  # A small pass without gradients has kernels of its own.
                sampled = mix(layer, x, chosen, weights)
            with torch.enable_grad():
                y = mix(layer, leaves[0], chosen, leaves[1])
        return [*sampled.split(sizes), *y.split(sizes), *torch.autograd.grad(y, leaves, dy), gradient.flat]

    outputs = results(ours, build(layer.sites, make.device))
    return compare(
        [x.detach() for x in outputs], [x.detach() for x in results(LoraExperts.forward, LoopedUpdates)], make.tolerance
    )


def check_norm(ours: Callable[[Tensor], Tensor], reference: Any, make: Inputs) -> float:
    return check_function(
        lambda x: [ours(x)], lambda x: [reference(x).float()], [make.normal(5, len(reference.weight))], make
    )


def check_gate(ours: Callable[[Tensor, Tensor], Tensor], make: Inputs) -> float:
    arguments = [make.normal(7, 208) * 3, make.normal(7, 208)]
    return check_function(lambda *x: [ours(*x)], lambda gate, up: [nn.functional.silu(gate) * up], arguments, make)


def check_rotation(
    ours: Callable[..., Sequence[Tensor]],
    reference: Callable[..., Sequence[Tensor]],
    shape: AttentionShape,
    make: Inputs,
) -> float:
    q, k, _ = (x[None].transpose(1, 2) for x in make.qkv(11, shape))
    cos, sin = make.normal(2, 1, 11, shape.k_size)
    return check_function(
        lambda q, k: ours(q, k, cos, sin), lambda q, k: reference(q, k, cos.float(), sin.float()), [q, k], make
    )


def check_nucleus(ours: Nucleus, vocab: int, make: Inputs) -> float:
    """From flat rows to sharp ones, with ties, in a view that leaves out a padding column."""
    spreads = torch.tensor([[0.1], [2], [6]], device=make.device)
    logits = (make.float32(3, vocab + 1) * spreads).round(decimals=1)
    logprobs = logits.index_fill_(1, torch.tensor(vocab, device=make.device), -torch.inf).log_softmax(-1)[:, :vocab]
    outputs, expected = ([keep(logprobs, top_p).exp() for top_p in (0.3, 0.9)] for keep in (ours, sorted_nucleus))
    return compare(outputs, expected, TOLERANCE[torch.float32])


def check_adamw(update: AdamUpdate, make: Inputs) -> float:
    """Two steps with decay, of which the second is clipped, on gradients of many magnitudes."""
    start = make.adapter(LoraSpec(3), [Site("site", "mlp", 500, 401)], 0.01)
    ours = reference = TrainState(start)
    for clip in (0.0, 0.5):
        settings = AdamSettings(1e-2, 0.8, 0.9, 1e-8, 0.2, clip)
        gradient = make.float32(start.layout.size) * 10 ** -(4 * make.float32(start.layout.size).abs())
        ours, _ = adamw_step(replace(ours, gradient=gradient), settings, update)
        reference, _ = adamw_step(replace(reference, gradient=gradient), settings)
    outputs, expected = (
        [x for x in (state.adapter.flat - start.flat, state.exp_avg, state.exp_avg_sq) if x is not None]
        for state in (ours, reference)
    )
    return compare(outputs, expected, TOLERANCE[torch.float32])
