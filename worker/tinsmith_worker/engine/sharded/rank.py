"""Executes rank 0's orders. Every rank, including rank 0, runs the same code, so their collectives match."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..attention.cached_attention import KvCache, Span
from ..attention.tree import pack
from ..check import CheckedModel
from ..lora.adapter import Adapter, Layout, LoraSpec
from ..lora.routes import Route
from ..model.checksums import describe_tables
from ..model.shards import Shards
from .adapters import add_gradient, own_part
from .orders import Order

MOST_LAYOUTS = 64


class _Graph(NamedTuple):
    """A forward call, kept for a possible backward pass."""

    result: Tensor
    source: Tensor | None


class Rank:
    """Has one method for each kind of order. Orders refer to the objects that a rank holds by integer ids."""

    def __init__(self, checked: CheckedModel, shards: Shards) -> None:
        self._model, self._backend, self._shards = checked.model, checked.backend, shards
        self._layouts: dict[tuple[LoraSpec, tuple[int, ...]], tuple[Layout, Layout]] = {}
        self._held: dict[int, Any] = {}

    def perform(self, order: Order) -> Any:
        for name in order.forget:
            self._held.pop(name, None)
        return getattr(self, f"_{order.kind}")(order, **order.about)

    @torch.inference_mode(False)
    def _adapter(self, order: Order, name: int, spec: dict[str, Any], ranks: list[int]) -> None:
        assert order.tensor is not None
        whole, own = self._layouts_of(LoraSpec(**spec), tuple(ranks))
        self._held[name] = own_part(Adapter(whole, order.tensor), own, self._shards)

    def _encode(
        self, order: Order, graph: int | None, counts: list[int], routes: list[Any], recompute: float
    ) -> Tensor:
        sequences = iter(order.arrays)
        forest = pack([list(islice(sequences, count)) for count in counts])
        self._model.recompute = recompute
        with torch.set_grad_enabled(graph is not None):
            return self._keep(graph, self._backend.encode(forest, self._routes(routes)), None)

    @torch.inference_mode()
    def _extend(self, order: Order, cache: int, sizes: list[int], spans: list[Any]) -> Tensor:
        held, arrays, own = self._held, iter(order.arrays), []
        for start, wanted, adapter, memo, states in spans:
            sent, slots = islice(arrays, 2)
            tokens = np.concatenate([np.zeros(start * self._backend.shares, sent.dtype), sent])
            kept = {} if memo is None else held.setdefault(memo, {})
            own.append(Span(tokens, start, wanted, held.get(adapter), slots, kept, states=states))
        for span in own:
            span.window_slots = next(arrays, None)
        return self._backend.extend(own, held.setdefault(cache, KvCache(*sizes)))

    def _logits(self, order: Order, graph: int | None, routes: list[Any]) -> Tensor:
        assert order.tensor is not None
        features_RD = order.tensor if graph is None else order.tensor.detach().requires_grad_()
        with torch.set_grad_enabled(graph is not None):
            return self._keep(graph, self._backend.logits(features_RD, self._routes(routes)), features_RD)

    def _backward(self, order: Order, graph: int) -> Tensor | None:
        result, source = self._held.pop(graph)
        if result.requires_grad:  # False when only the unembedding is trained.
            result.backward(order.tensor)
        return None if source is None else source.grad

    def _collect(self, _: Order, gradient: int) -> Tensor:
        """Sum the ranks' shards of a gradient. Only rank 0's result is the whole gradient."""
        part: Adapter = self._held.pop(gradient)
        layout = self._layouts_of(part.layout.spec, part.layout.ranks)[0]
        whole = Adapter(layout, part.flat.new_zeros(layout.size))
        add_gradient(whole, part, self._shards)
        dist.reduce(whole.flat, 0, group=self._shards.mesh.get_group())
        return whole.flat

    def _release(self, _: Order) -> None:
        """Drop what the last pass holds. This order is sent so that the ranks free the objects in its `forget` list."""
        self._shards.end_pass()

    def _tables(self, _: Order) -> dict[str, Any]:
        return describe_tables(self._model)

    def _keep(self, graph: int | None, result: Tensor, source: Tensor | None) -> Tensor:
        if graph is not None:
            self._held[graph] = _Graph(result, source)
        return result.detach()

    def _routes(self, named: Sequence[Any]) -> list[Route]:
        for _, _, adapter, gradient in named:
            if gradient is not None and gradient not in self._held:
                self._held[gradient] = self._held[adapter].zeros_like()
        return [Route(start, end, *map(self._held.get, names)) for start, end, *names in named]

    def _layouts_of(self, spec: LoraSpec, ranks: tuple[int, ...]) -> tuple[Layout, Layout]:
        """The layouts of the whole adapter and of this rank's shard."""
        if (spec, ranks) not in self._layouts:
            if len(self._layouts) >= MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[spec, ranks] = (
                Layout(spec, self._model.whole_sites, ranks),
                Layout(spec, self._model.sites, ranks),
            )
        return self._layouts[spec, ranks]
