"""The work on which candidates are timed, at the model's own shapes."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...attention.tree import pack
from ...lora.adapter import LoraSpec
from ...lora.experts import LoraExperts
from ...lora.linear import LoraLinear
from ...lora.routes import Route
from ...model.adapted import AdaptedModel
from ...model.operators import TreeAttentionFactory
from .parity import AttentionShape, Inputs

TRAINED_ROWS, DECODED_ROWS = 4096, 32


def milliseconds(work: Callable[[], object]) -> float:
    from triton.testing import do_bench  # type: ignore[import-untyped]

    return float(do_bench(work, rep=20, return_mode="median"))


@torch.enable_grad()
def time_tree_attention(build: TreeAttentionFactory, shapes: Sequence[AttentionShape], make: Inputs) -> float:
    attention, layer = build(pack([[np.arange(TRAINED_ROWS)]]), make.device), nn.Identity()

    def time(shape: AttentionShape) -> float:
        q, k, v = (x.requires_grad_() for x in make.qkv(TRAINED_ROWS, shape))
        dout = make.normal(TRAINED_ROWS, shape.heads, shape.v_size)
        return milliseconds(lambda: torch.autograd.grad(attention(layer, q, k, v, shape.rules), (q, k, v), dout))

    return sum(map(time, shapes))


@torch.no_grad()
def time_linear_layers(
    joint: Callable[[Sequence[LoraLinear]], Any] | None,
    groups: Sequence[Sequence[LoraLinear]],
    model: AdaptedModel,
    make: Inputs,
) -> float:
    """All layers in one graph, as in a decode step. Without `joint`, each layer runs by itself."""
    from .graphs import Recorder

    inputs = [make.normal(DECODED_ROWS, layers[0].weight.shape[1]) for layers in groups]
    joints = [joint and joint(layers) for layers in groups]

    def step() -> Tensor:
        for layers, own, x in zip(groups, joints, inputs, strict=True):
            for index, layer in enumerate(layers):
                y: Tensor = own.forward(index, x) if own else LoraLinear.forward(layer, x)
        return y

    adapter = make.adapter(LoraSpec(16, expert_rank=0), model.sites, 0.01)
    with model.router.use([Route(0, DECODED_ROWS, adapter)]):
        step()  # It uploads the adapter's tables, which a capture may not do.
        gc.collect()  # Freeing an old graph during a capture would break the capture.
        return milliseconds(Recorder(make.device).record(step))


@torch.no_grad()
def time_experts(mix: Callable[..., Tensor], layer: LoraExperts, top: int, make: Inputs) -> float:
    (experts,), inputs = layer.sites[0].stack, layer.sites[0].inputs
    chosen = make.float32(TRAINED_ROWS, experts).topk(min(top, experts)).indices
    x, weights = make.normal(TRAINED_ROWS, inputs), make.normal(*chosen.shape)
    return milliseconds(lambda: mix(layer, x, chosen, weights))
