"""A mixture of experts for passes without gradients. It routes on the device, so a CUDA graph can capture it."""

import torch
from torch import Tensor

from tinsmith.protocol.adapter_files import Site

from ...lora.experts import LoraExperts
from .expert_kernels import expert_expand, expert_product, expert_shrink
from .lora import GroupedUpdate, tile_rows

RANKS, FEATURES = 16, 256


def grouped_experts(layer: LoraExperts, hidden_TD: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Replaces `LoraExperts.forward`, and falls back to it for training."""
    count, top = top_k_index.shape
    updates = {site: layer.router.updates.at(site.name, count) for site in layer.sites}
    if torch.is_grad_enabled() or not all(isinstance(update, GroupedUpdate | None) for update in updates.values()):
        return LoraExperts.forward(layer, hidden_TD, top_k_index, top_k_weights)
    experts = top_k_index.flatten().contiguous()
    in_order, order = experts.sort()
    (expert_count,) = layer.sites[0].stack
    bounds = torch.searchsorted(in_order, torch.arange(expert_count + 1, device=experts.device))

    def project(x: Tensor, site: Site, share: int) -> Tensor:
        stack, biases = layer.stacks[site.name]
        weights = stack.matrices()
        x, y = x.contiguous(), x.new_empty(count * top, site.outputs)
        rows, side = 16 if len(y) <= 16 * expert_count else 64, 128 // x.itemsize
        expert_product[-(-site.outputs // side), expert_count](
            x, weights, biases, y, order, bounds, site.inputs, site.outputs, share, *weights.stride(), rows, side
        )
        if isinstance(update := updates[site], GroupedUpdate):
            tiles, width = update.tables.tiles, update.tables.width
            low = x.new_empty(len(y), width, dtype=torch.float32)
            pairs = min(count, tile_rows(count)) * top, update.tables.lanes
            expert_shrink[*pairs, width // RANKS](
                x, low, experts, tiles, update.a, width, site.inputs, share, top, RANKS, FEATURES
            )
            expert_expand[*pairs, -(-site.outputs // FEATURES)](
                low, y, experts, tiles, update.a + 1, width, site.outputs, top, RANKS, FEATURES
            )
        return y

    up, down = layer.sites
    by_pair = project(layer._activate(project(hidden_TD, up, top)), down, 1).view(count, top, -1)
    return (by_pair * top_k_weights[..., None]).sum(1).to(hidden_TD.dtype)
