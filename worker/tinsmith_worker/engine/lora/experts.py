"""LoRA on a mixture of experts, and the reference way to compute its products: a loop over the experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from tinsmith.protocol.adapter_files import Site

from .linear import lora_linear
from .pairs import Pairs
from .routes import LoopedUpdate, Router, Term, Update, terms_at
from .stacks import FrozenStack, Stack, expert_sites, is_expert_stack, stack_layout, stored_stack

__all__ = ["ExpertProducts", "LoraExperts", "expert_sites", "is_expert_stack", "route_sparsely"]


class ExpertProducts:
    """The products of sorted pairs with their experts' matrices. Kernels override the loops with grouped products."""

    def freeze(self, whole: Tensor) -> Stack:
        return FrozenStack(whole)

    def multiply(self, x: Tensor, stack: Stack, pairs: Pairs, backward: bool) -> Tensor:
        """`x W'`, or `x W` if `backward`, where each row has its own expert's `W`."""
        bounds = pairs.bounds.tolist()
        used = [(expert, x[start:end]) for expert, (start, end) in enumerate(pairwise(bounds)) if start < end]
        if isinstance(stack, FrozenStack):
            matrices = [stack.whole[expert] for expert, _ in used]
        else:
            matrices = list(stack.matrices(pairs.experts.unique_consecutive()))
        return torch.cat([rows @ (own if backward else own.T) for (_, rows), own in zip(used, matrices, strict=True)])

    def update(self, site: Site, router: Router, pairs: Pairs) -> Update | None:
        """What the adapters of the pass in progress add to one projection."""
        terms = terms_at(router.updates.routes, site.name, pairs.token_count)
        return self.grouped(terms, pairs) if terms else None

    def grouped(self, terms: Sequence[Term], pairs: Pairs) -> Update:
        """`terms` are in tokens, and their matrices are stacked."""
        return LoopedUpdate(
            [
                Term(slice(start, end), scale, a[own], b[own], gradient and (gradient[0][own], gradient[1][own]))
                for tokens, scale, a, b, gradient in terms
                for own, (start, end) in enumerate(torch.stack(pairs.within(tokens), 1).tolist())
                if start < end
            ]
        )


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
            stack = stored_stack(stock, projection)
            biases = getattr(stock, f"{projection}_bias").detach() if layout.biased else None
            self.stacks[site.name] = stack if isinstance(stack, Stack) else self.products.freeze(stack), biases
            # The activation keeps `stock` alive, and `freeze` may have made a copy.
            delattr(stock, projection)

    def forward(self, hidden_TD: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down = self.sites
        pairs = Pairs(top_k_index, up.experts)
        x, weights = pairs.spread(hidden_TD), pairs.sort(top_k_weights)
        if self._weighs_inputs:
            x = self._project(self._activate(self._project(_weigh(x, weights), up, pairs)), down, pairs)
        elif self._linear_end:
            # Weighing before the last product is the same, and then its wider result need not be kept.
            x = self._project(_weigh(self._activate(self._project(x, up, pairs)), weights), down, pairs)
        else:
            x = self._project(self._activate(self._project(x, up, pairs)), down, pairs)
            x = _weigh(self._normalize(x, pairs.experts) if self._normalize else x, weights)
        return pairs.collect(x)

    def _project(self, x: Tensor, site: Site, pairs: Pairs) -> Tensor:
        weight = _Projection(self.products, *self.stacks[site.name], pairs)
        return lora_linear(x, weight, self.products.update(site, self.router, pairs))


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
