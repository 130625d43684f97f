"""Executes rank 0's orders. Every rank, including rank 0, runs the same code, so their collectives match."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..attention.cached_attention import KvCache
from ..attention.tree import Forest, pack
from ..check import CheckedModel
from ..lora.adapter import Adapter, Layout, LoraSpec
from ..lora.routes import Route
from ..model.checksums import describe_tables
from ..model.fsdp import ShardedBase
from ..model.shaping import Shaping
from ..model.shards import Shards
from ..model.slices import SlicePlan, Slices, open_slices
from ..model.softmax import Chunk, LocalSoftmax
from .adapters import add_gradient, own_part
from .orders import Order
from .sequences import rebuild_spans
from .vocabulary import own_vocabulary

MOST_LAYOUTS = 64


def forget(held: dict[int, Any], name: int) -> None:
    if isinstance(thing := held.pop(name, None), KvCache):
        thing.free()
        torch.cuda.empty_cache()  # Or small tensors would settle in its blocks, and leave no room for the next cache.


def _forest(order: Order, counts: Sequence[int]) -> Forest:
    paths = iter(order.arrays[1:])  # Packed by rank 0's nodes, since equal tokens with other experts share none.
    return replace(pack([list(islice(paths, count)) for count in counts]), tokens=order.arrays[0])


class Rank:
    """Has one method for each kind of order. Orders refer to the objects that a rank holds by integer ids."""

    def __init__(self, checked: CheckedModel, shards: Shards, base: ShardedBase | None) -> None:
        self._model, self._backend, self._shards, self._base = checked.model, checked.backend, shards, base
        self._layouts: dict[tuple[LoraSpec, tuple[int, ...]], tuple[Layout, Layout]] = {}
        self.held: dict[int, Any] = {}
        self.vocabulary = own_vocabulary(checked, shards)

    def perform(self, order: Order) -> Any:
        for name in order.forget:
            forget(self.held, name)
        return getattr(self, f"_{order.kind}")(order, **order.about)

    @torch.inference_mode(False)
    def _adapter(self, order: Order, name: int, spec: dict[str, Any], ranks: list[int]) -> None:
        assert order.tensor is not None
        whole, own = self._layouts_of(LoraSpec(**spec), tuple(ranks))
        self.held[name] = own_part(Adapter(whole, order.tensor), own, self._shards)

    def _experts(self, order: Order, name: int) -> None:
        self.held[name] = order.tensor

    def _encode(
        self, order: Order, name: int, learn: bool, counts: list[int], routes: list[Any], recompute: float
    ) -> Tensor:
        self._model.recompute = recompute
        with torch.set_grad_enabled(learn):
            self.held[name] = features_TD = self._backend.encode(_forest(order, counts), self._routes(routes))
        return features_TD.detach()

    def _encode_backward(self, order: Order, name: int) -> None:
        if (features_TD := self.held.pop(name)).requires_grad:  # False when only the unembedding is trained.
            features_TD.backward(order.tensor)

    def _slices(self, order: Order, name: int, routes: list[Any], plan: dict[str, Any]) -> None:
        forest, (route,) = _forest(order, [len(order.arrays) - 1]), self._routes(routes)
        self.held[name] = open_slices(self._model, self._backend, forest, route, SlicePlan(**plan))

    def _slice_forward(self, _: Order, name: int, features: int, index: int) -> Tensor:
        slices: Slices = self.held[name]
        self.held[features] = features_TD = slices.forward(index)
        return features_TD.detach()

    def _slice_backward(self, order: Order, name: int, index: int) -> None:
        self.held[name].backward(index, order.tensor)

    def _softmax(
        self, order: Order, name: int | None, features: int, routes: list[Any], forms: list[Any], **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """With a `name`, it is kept for a backward pass. `forms` has the dtype and shape of a shaping's arrays."""
        (route,), (nodes_R, rows_N, tokens_N, *words) = self._routes(routes), order.arrays
        arrays = [own.astype("i4").view(dtype).reshape(shape) for own, (dtype, shape) in zip(words, forms, strict=True)]
        chunk = Chunk(nodes_R, rows_N, tokens_N, shaping=Shaping(*arrays) if arrays else None, **options)
        with torch.set_grad_enabled(name is not None), self._shards.own_logits() if self.vocabulary else nullcontext():
            softmax = LocalSoftmax(self._backend, self.held[features], route, chunk, self.vocabulary)
        if name is not None:
            self.held[name] = softmax
        return softmax.logprobs_N, softmax.entropy_N, softmax.model_logprobs_N

    def _softmax_backward(self, order: Order, name: int, given: list[bool]) -> Tensor:
        assert order.tensor is not None
        softmax: LocalSoftmax = self.held.pop(name)
        slopes_N, *others = order.tensor
        return softmax.backward(slopes_N, *(others.pop(0) if own else None for own in given[1:]))

    @torch.inference_mode()
    def _extend(self, order: Order, cache: int, sizes: list[int]) -> Tensor:
        if cache not in self.held:
            self.held[cache] = KvCache(*sizes)
        return self._backend.extend(rebuild_spans(order.arrays, self.held), self.held[cache])

    @torch.no_grad()
    def _logits(self, order: Order, routes: list[Any]) -> Tensor:
        assert order.tensor is not None
        return self._backend.logits(order.tensor, self._routes(routes))

    def _collect(self, _: Order, gradient: int) -> Tensor:
        """Sum the ranks' shards of a gradient. Only rank 0's result is the whole gradient."""
        part: Adapter = self.held.pop(gradient)
        layout = self._layouts_of(part.layout.spec, part.layout.ranks)[0]
        whole = Adapter(layout, part.flat.new_zeros(layout.size))
        add_gradient(whole, part, self._shards)
        dist.reduce(whole.flat, group=self._shards.mesh.get_group(), group_dst=0)
        return whole.flat

    def _release(self, _: Order) -> None:
        """Drop what the last pass holds. This order is sent so that the ranks free the objects in its `forget` list."""
        self._shards.end_pass()

    def _finish_round(self, _: Order) -> None:
        assert self._base is not None
        self._base.finish()

    def _tables(self, _: Order) -> dict[str, Any]:
        return describe_tables(self._model)

    def _routes(self, named: Sequence[Any]) -> list[Route]:
        for _, _, adapter, gradient, _ in named:
            if gradient is not None and gradient not in self.held:
                self.held[gradient] = self.held[adapter].zeros_like()
        return [Route(start, end, *map(self.held.get, names)) for start, end, *names in named]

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
