"""What MLA's compressed cache adds to the paged attention kernel: adapters by head, and the checks of both."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tinsmith.protocol.adapter_files import Site

from ...attention.hook import LayerRules
from ...attention.latent import Half, LatentLayers, add_adapters, latent_width
from ...lora.adapter import LoraSpec
from ...lora.routes import LoopedUpdates, Route, Updates
from ...model.operators import CachedAttentionFactory
from ..compare import compare
from .latent_kernels import adapt_heads
from .lora import GroupedLora, GroupedUpdate, tile_rows
from .parity import AttentionShape, Inputs, check_paged_attention

FEATURES = 64


def add_grouped_adapters(updates: Updates, half: Half, x_THI: Tensor, y_THO: Tensor) -> None:
    """One launch for all adapters. It finds them in the pass's table, so a CUDA graph can hold it."""
    (count, heads, inputs), outputs = x_THI.shape, y_THO.shape[2]
    if not isinstance(update := updates.at(half.site, count), GroupedUpdate):
        add_adapters(updates, half, x_THI, y_THO)
        return
    adapt_heads[heads, -(-outputs // FEATURES), update.tables.lanes](
        x_THI.contiguous(), y_THO, update.tables.tiles, update.a,
        heads, half.head_rows, half.rows.start, inputs, outputs, half.transposed, tile_rows(count), FEATURES,
    )  # fmt: skip


class LatentInputs(Inputs):
    def qkv(self, rows: int, shape: AttentionShape) -> list[Tensor]:
        q, k, _ = super().qkv(rows, shape)
        return [q, k, k]


@torch.no_grad()
def check_latent_layers(build: CachedAttentionFactory, layers: LatentLayers, make: Inputs) -> None:
    """Check the kernels once for each size of layer that the model has."""
    distinct = {(layer.kv_b_proj.frozen.shape, latent_width(layer)): layer for layer in layers.halves}
    for ((rows, latent), width), layer in distinct.items():
        assert width is not None
        halves = layers.halves[layer]
        shape = AttentionShape(rows // halves[0].head_rows, 1, width, width, LayerRules(None, None, None, None))
        check_paged_attention(build, shape, LatentInputs(make.device, make.dtype))
        for ours, reference in _adapted(halves, Site(halves[0].site, "attn", latent, rows), make):
            compare([ours], [reference], make.tolerance)


def _adapted(halves: tuple[Half, Half], site: Site, make: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    """Our result and the reference's, for two ranks and rows without an adapter."""
    small, large = (make.adapter(LoraSpec(rank), [site], 0.1) for rank in (3, 20))
    routes = [Route(0, 1, small), Route(1, 3, None), Route(3, 24, large)]
    for half in halves:
        sizes = site.inputs, half.rows.stop - half.rows.start
        x, y = (
            make.normal(24, site.outputs // half.head_rows, size) for size in sizes[:: -1 if half.transposed else 1]
        )
        expected = y.to(torch.float32, copy=True)
        add_adapters(LoopedUpdates(routes), half, x, expected)
        add_grouped_adapters(GroupedLora([site], make.device)(routes), half, x, y)
        yield y, expected
