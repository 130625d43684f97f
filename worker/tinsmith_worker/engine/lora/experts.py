"""LoRA on a mixture of experts, whose weights transformers keeps stacked in 3-D tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from tinsmith.protocol.adapter_files import Site

from ..layers.recompute import with_recipe
from .expert_products import ExpertProducts
from .linear import lora_linear
from .pairs import Pairs
from .routes import Router
from .stacks import Stack, expert_sites, stack_layout, stored_stack


@dataclass(frozen=True)
class _Projection:
    """One stack, as the frozen weight of one pass's pairs."""

    products: ExpertProducts
    stack: Stack
    biases: Tensor | None
    pairs: Pairs

    def forward(self, x: Tensor) -> Tensor:
        y = self.products.multiply(x, self.stack, self.pairs, backward=False)
        return y if self.biases is None else y.add_(self.biases.index_select(0, self.pairs.experts))

    def backward(self, dy: Tensor) -> Tensor:
        return self.products.multiply(dy, self.stack, self.pairs, backward=True)


class LoraExperts(nn.Module):
    """Gives every expert its own A and B on both of its projections. It takes the weights out of `stock`."""

    def __init__(self, name: str, stock: Any, router: Router, products: ExpertProducts | None = None) -> None:
        super().__init__()
        self.router, self.products = router, products or ExpertProducts()
        self.sites, layout = expert_sites(name, stock), stack_layout(stock)
        self._weighs_inputs = isinstance(stock, Llama4TextExperts)
        self._activate: Callable[[Tensor], Tensor] = partial(_llama4_gate if self._weighs_inputs else _activate, stock)
        self._normalize = stock._apply_post_expert_norm if layout.normalized else None
        self._linear_end = not (layout.biased or layout.normalized)
        self.stacks: dict[str, tuple[Stack, Tensor | None]] = {}
        """Each site's weights and biases."""
        for projection, site in zip(layout.projections, self.sites, strict=True):
            biases = getattr(stock, f"{projection}_bias").detach() if layout.biased else None
            self.stacks[site.name] = self.products.freeze(stored_stack(stock, projection)), biases
            # The activation keeps `stock` alive, and `freeze` may have made a copy.
            delattr(stock, projection)

    def forward(self, hidden_TD: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.mix(self.products, hidden_TD, top_k_index, top_k_weights)

    def mix(self, products: ExpertProducts, hidden_TD: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down = self.sites
        pairs = Pairs(top_k_index, up.experts)

        def project(x: Tensor, site: Site) -> Tensor:
            weight = _Projection(products, *self.stacks[site.name], pairs)
            return lora_linear(x, weight, products.update(site, self.router.updates, pairs))

        x, weights = pairs.spread(hidden_TD), pairs.sort(top_k_weights)
        if self._weighs_inputs:
            x = project(_recomputed(self._activate, project(_weigh(x, weights), up)), down)
        elif self._linear_end:
            # Weighing before the last product is the same, and then its wider result need not be kept.
            x = project(_recomputed(lambda x, own: _weigh(self._activate(x), own), project(x, up), weights), down)
        else:
            x = project(_recomputed(self._activate, project(x, up)), down)
            x = _weigh(self._normalize(x, pairs.experts) if self._normalize else x, weights)
        return pairs.collect(x)


def _recomputed(make: Callable[..., Tensor], *ingredients: Tensor) -> Tensor:
    """`make(*ingredients)`, of which the backward pass keeps only the ingredients."""
    if not torch.is_grad_enabled():
        return make(*ingredients)
    return with_recipe(
        checkpoint(make, *ingredients, use_reentrant=False, preserve_rng_state=False), make, *ingredients
    )


def _weigh(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights).to(x.dtype)


def _activate(stock: Any, x: Tensor) -> Any:
    return stock._apply_gate(x) if stock.has_gate else stock.act_fn(x)


def _llama4_gate(stock: Any, x: Tensor) -> Any:
    gate, up = x.chunk(2, dim=-1)
    return up * stock.act_fn(gate)


def route_sparsely(module: nn.Module) -> None:
    """Llama 4's own block sends every token through every expert, with a weight of zero for all but the chosen."""
    if isinstance(module, Llama4TextMoe):
        vars(module)["forward"] = partial(_llama4_block, module)


def _llama4_block(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    hidden_TD = hidden.flatten(0, -2)
    scores, logits = block.router(hidden_TD)
    chosen = logits.topk(block.top_k).indices
    return block.shared_expert(hidden_TD) + block.experts(hidden_TD, chosen, scores.gather(1, chosen)), logits
