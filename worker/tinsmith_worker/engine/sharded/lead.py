"""Rank 0's backend. It turns each call into an `Order` for all ranks, so the rest of the engine is unaware of them."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..attention.cached_attention import KvCache, Span
from ..attention.tree import Forest
from ..check import CheckedModel
from ..config import EngineConfig, usable_memory
from ..lora.adapter import Adapter
from ..lora.routes import Route
from ..model.fsdp import ShardedBase
from ..model.slices import SlicePlan, Slices
from ..model.softmax import Chunk, Softmax
from ..out_of_memory import DeviceLost
from .orders import Group, Order
from .rank import Rank, forget
from .sequences import describe_changes

GATHER_COPIES = 2
"""Copies of the logits during a gather: the shards as they arrive, and the assembled whole."""
SOFTMAX_COPIES = 2
"""Copies of a rank's logits during a softmax: the logprobs and the probabilities."""


class _Token:
    """A handle for an object that the ranks hold. They free the object once the handle is garbage-collected."""


class LeadBackend:
    def __init__(self, checked: CheckedModel, group: Group, config: EngineConfig, base: ShardedBase | None) -> None:
        assert checked.model.shards is not None
        self._model, self._own, self._group = checked.model, checked.backend, group
        self._rank, self.shares = Rank(checked, checked.model.shards, base), checked.backend.shares
        self.softmaxes = checked.backend.softmaxes
        self._token_bytes, self._cache_shape = checked.activation_token_bytes, checked.cache_shape
        self._usable_memory = partial(usable_memory, config, checked.model.weight_bytes)
        self._names = WeakIdKeyDictionary()
        self._handles = WeakIdKeyDictionary()
        """Of each KV cache that the ranks have allocated, and each tensor of features that they hold too."""
        self._numbers, self._unused = itertools.count(), deque[int]()

    def encode(self, forest: Forest, routes: Sequence[Route]) -> Tensor:
        self._require_room(self._pass_bytes(len(forest.tokens), torch.is_grad_enabled(), self._model.recompute))
        token = _Token()
        about: dict[str, Any] = {"counts": list(map(len, forest.paths)), "recompute": self._model.recompute}
        about |= {"routes": self._routes(routes), "learn": torch.is_grad_enabled()}

        def forward() -> Any:
            return self._order("encode", _arrays(forest), name=self._name(token), **about)

        def backward(dfeatures_TD: Tensor) -> None:
            self._order("encode_backward", (), dfeatures_TD, name=self._name(token))
            for route in routes:
                self._collect(route)

        anchor = torch.empty(0, requires_grad=True)
        features_TD: Tensor = _OnAllRanks.apply(anchor, forward, backward)  # type: ignore[no-untyped-call]
        self._handles[features_TD] = token
        return features_TD

    def slices(self, forest: Forest, route: Route, plan: SlicePlan) -> Slices:
        working = self._pass_bytes(int(np.diff(plan.bounds).max()), route.gradient is not None, plan.recompute)
        self._require_room(plan.held_bytes + working)
        token, handle, features = _Token(), _Token(), list[Tensor]()
        self._order("slices", _arrays(forest), name=self._name(token), routes=self._routes([route]), plan=asdict(plan))

        def forward(index: int) -> Tensor:
            self._require_room(working)
            found_TD = self._order("slice_forward", name=self._name(token), features=self._name(handle), index=index)
            if not features:
                features.append(found_TD)
                self._handles[found_TD] = handle
            return features[0]

        def backward(index: int, dfeatures_RD: Tensor) -> None:
            self._require_room(working)
            self._order("slice_backward", (), dfeatures_RD, name=self._name(token), index=index)
            if not index:
                self._collect(route)

        return _RemoteSlices(forward, backward)

    def softmax(self, features_TD: Tensor, route: Route, chunk: Chunk) -> Softmax:
        if not 0 <= chunk.tokens_N.min() <= chunk.tokens_N.max() < self._model.vocab_size:  # No rank would claim it.
            raise IndexError(f"a target lies outside the vocabulary of {self._model.vocab_size} tokens")
        about: dict[str, Any] = {"features": self._name(self._handles[features_TD]), "routes": self._routes([route])}
        about |= {"temperature": float(chunk.temperature), "with_entropy": bool(chunk.with_entropy)}
        about["with_model_logprobs"] = chunk.with_model_logprobs
        own = self._rank.vocabulary
        width = own.tokens.stop - own.tokens.start if own else self._model.vocab_size
        copies = SOFTMAX_COPIES + (chunk.shaping is not None) + chunk.with_model_logprobs
        self._require_room(copies * len(chunk.nodes_R) * width * torch.float32.itemsize)
        token, arrays = _Token(), [chunk.nodes_R, chunk.rows_N, chunk.tokens_N]
        about["forms"] = [(array.dtype.name, array.shape) for array in chunk.shaping or ()]
        arrays += [array.ravel().view(np.int32) for array in chunk.shaping or ()]
        name = self._name(token) if torch.is_grad_enabled() else None
        logprobs_N, entropy_N, model_logprobs_N = self._order("softmax", arrays, name=name, **about)
        send_slopes = partial(self._order, "softmax_backward", (), name=name)
        return _RemoteSoftmax(logprobs_N, entropy_N, model_logprobs_N, token, send_slopes)

    def extend(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        adapters = [self._adapter(span.adapter) for span in spans]
        # The plain backend takes one sequence at a time, and may start it over.
        tokens = sum(span.rows for span in spans) if self.shares else max(len(span.tokens) for span in spans)
        self._require_room(self._pass_bytes(tokens) + (0 if cache in self._handles else self._cache_bytes(cache)))
        changes = describe_changes(spans, adapters, self._name)
        features_RD: Tensor = self._order("extend", changes, cache=(name := self._cache(cache)), sizes=cache.sizes)
        cache.experts = self._rank.held[name].experts  # Every rank has the same routers, and chooses alike.
        return features_RD

    def logits(self, features_RD: Tensor, routes: Sequence[Route]) -> Tensor:
        """For sampling, so they have no gradient."""
        named = self._routes(routes)
        self._require_room(GATHER_COPIES * len(features_RD) * self._model.vocab_size * torch.float32.itemsize)
        return cast(Tensor, self._order("logits", (), features_RD, routes=named))

    def hidden(self, features_RD: Tensor) -> Tensor:
        return self._own.hidden(features_RD)

    def describe_tables(self) -> dict[str, Any]:
        return cast(dict[str, Any], self._order("tables"))

    def finish_round(self) -> None:
        self._order("finish_round")

    def _collect(self, route: Route) -> None:
        if route.gradient is not None:
            self._require_room(route.gradient.flat.nbytes)
            route.gradient.flat.add_(self._order("collect", gradient=self._name(route.gradient)))

    def _pass_bytes(self, tokens: int, learn: bool = False, recompute: float = 0) -> float:
        layers = self._model.config.num_hidden_layers
        kept = layers * (1 - recompute) * learn
        inputs = layers * self._model.config.hidden_size * self._model.dtype.itemsize * learn
        return float(tokens * ((kept + 2) * self._token_bytes / layers + inputs))

    def _cache_bytes(self, cache: KvCache) -> int:
        shape, (slots, window_slots, states) = self._cache_shape, cache.sizes
        allocated = slots * shape.token_bytes + window_slots * shape.window_token_bytes + states * shape.state_bytes
        return allocated if self.shares else 0  # The plain backend leaves the cache empty.

    def _require_room(self, needed: float) -> None:
        """Raise out-of-memory before an order is sent, while the engine can recover.

        During an order it would end all ranks.
        """
        if needed > self._usable_memory():
            self._order("release")  # The ranks may still hold a pass that failed.
            if needed > self._usable_memory():
                raise torch.OutOfMemoryError(f"a further {needed:.0f} bytes would run out of memory")

    def _order(self, kind: str, arrays: Sequence[np.ndarray] = (), tensor: Tensor | None = None, **about: Any) -> Any:
        unused = [self._unused.popleft() for _ in range(len(self._unused))]
        order = Order(kind, about, arrays, None if tensor is None else tensor.detach(), unused)
        try:
            self._group.send(order)
            return self._rank.perform(order)
        except Exception as error:  # The other ranks now wait in a collective that this rank will never reach.
            raise DeviceLost(f"the ranks are out of step: {type(error).__name__}: {error}") from error

    def _routes(self, routes: Sequence[Route]) -> list[Any]:
        names = [(self._adapter(r.adapter), r.gradient and self._name(r.gradient), self._experts(r)) for r in routes]
        return [(int(route.start), int(route.end), *own) for route, own in zip(routes, names, strict=True)]

    def _experts(self, route: Route) -> int | None:
        """The id of the route's experts, which are sent once too. Collectives take no int16."""
        if route.experts is None:
            return None
        if route.experts not in self._names:
            self._order("experts", (), route.experts.int(), name=self._name(route.experts))
        return self._name(route.experts)

    def _adapter(self, adapter: Adapter | None) -> int | None:
        """The adapter's id among the ranks. Its weights are sent once, before their first use."""
        if adapter is None:
            return None
        if adapter not in self._names:
            self._require_room(adapter.flat.nbytes)
            layout = {"spec": asdict(adapter.layout.spec), "ranks": adapter.layout.ranks}
            self._order("adapter", (), adapter.flat, name=self._name(adapter), **layout)
        return self._name(adapter)

    def _cache(self, cache: KvCache) -> int:
        """The cache's id. Once it is freed, the next order frees the ranks' tensors before it allocates anything."""
        if cache not in self._handles:
            self._handles[cache], itself = _Token(), weakref.ref(cache)
            cache.on_free.append(lambda: self._handles.pop(itself()))
        return self._name(self._handles[cache])

    def _name(self, thing: object) -> int:
        if (name := self._names.get(thing)) is None:
            self._names[thing] = name = next(self._numbers)
            weakref.finalize(thing, _forget, name, self._rank.held, self._unused)
        return cast(int, name)


def _arrays(forest: Forest) -> list[np.ndarray]:
    return [forest.tokens, *(path for paths in forest.paths for path in paths)]


def _forget(name: int, held: dict[int, Any], unused: deque[int]) -> None:
    """Rank 0 frees its part at once, since the engine measures its free memory. The others do at the next order."""
    forget(held, name)
    unused.append(name)


@dataclass
class _RemoteSlices:
    forward: Callable[[int], Tensor]
    backward: Callable[[int, Tensor], None]


@dataclass
class _RemoteSoftmax:
    logprobs_N: Tensor
    entropy_N: Tensor | None
    model_logprobs_N: Tensor | None
    handle: _Token
    send_slopes: Callable[..., Tensor]

    def backward(
        self, slopes_N: Tensor, entropy_slopes_N: Tensor | None = None, model_slopes_N: Tensor | None = None
    ) -> Tensor:
        slopes = slopes_N, entropy_slopes_N, model_slopes_N
        given = [own is not None for own in slopes]
        return self.send_slopes(torch.stack([own for own in slopes if own is not None]), given=given)


class _OnAllRanks(torch.autograd.Function):
    """Makes a computation on all ranks a single node in rank 0's autograd graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, forward: Callable[[], Tensor], backward: Callable[[Tensor], None]) -> Tensor:
        ctx.go_back = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, None]:
        ctx.go_back(dy)
        return None, None, None
