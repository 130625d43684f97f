"""Rank 0's backend. It turns each call into an `Order` for all ranks, so the rest of the engine is unaware of them."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..attention.cached_attention import KvCache, Span
from ..attention.tree import Forest
from ..check import CheckedModel
from ..config import EngineConfig, usable_memory
from ..lora.adapter import Adapter
from ..lora.routes import Route
from ..out_of_memory import DeviceLost
from .orders import Group, Order
from .rank import Rank

GATHER_COPIES = 2
"""Copies of the logits during a gather: the shards as they arrive, and the assembled whole."""


class _Token:
    """A handle for an object that the ranks hold. They free the object once the handle is garbage-collected."""


class LeadBackend:
    def __init__(self, checked: CheckedModel, group: Group, config: EngineConfig) -> None:
        assert checked.model.shards is not None
        self._model, self._own, self._group = checked.model, checked.backend, group
        self._rank, self.shares = Rank(checked, checked.model.shards), checked.backend.shares
        self._token_bytes = checked.activation_token_bytes
        self._usable_memory = partial(usable_memory, config, checked.model.weight_bytes)
        self._names: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._numbers, self._unused = itertools.count(), deque[int]()

    def encode(self, forest: Forest, routes: Sequence[Route]) -> Tensor:
        def collect() -> None:
            for route in routes:
                if route.gradient is not None:
                    self._require_room(route.gradient.flat.nbytes)
                    route.gradient.flat.add_(self._order("collect", gradient=self._name(route.gradient)))

        self._require_room(self._pass_bytes(len(forest.tokens)))
        sequences = [forest.tokens[path] for paths in forest.paths for path in paths]
        about = {"counts": list(map(len, forest.paths)), "recompute": self._model.recompute}
        return self._differentiable("encode", sequences, None, collect, routes=self._routes(routes), **about)

    def extend(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        named = [
            (int(s.start), int(s.wanted), self._adapter(s.adapter), self._memo(s), np.array(s.states).tolist())
            for s in spans
        ]
        # The plain backend takes one sequence at a time, and may start it over.
        tokens = sum(span.rows for span in spans) if self.shares else max(len(span.tokens) for span in spans)
        self._require_room(self._pass_bytes(tokens))
        # The packed backend reads only a span's new tokens.
        arrays = [array for span in spans for array in (span.tokens[span.start * self.shares :], span.slots)]
        arrays += [span.in_window().slots for span in spans if cache.sliding]
        return cast(Tensor, self._order("extend", arrays, cache=self._name(cache), sizes=cache.sizes, spans=named))

    def logits(self, features_RD: Tensor, routes: Sequence[Route]) -> Tensor:
        named = self._routes(routes)
        self._require_room(GATHER_COPIES * len(features_RD) * self._model.vocab_size * torch.float32.itemsize)
        return self._differentiable("logits", (), features_RD, lambda: None, routes=named)

    def hidden(self, features_RD: Tensor) -> Tensor:
        return self._own.hidden(features_RD)

    def describe_tables(self) -> dict[str, Any]:
        return cast(dict[str, Any], self._order("tables"))

    def _pass_bytes(self, tokens: int) -> float:
        layers = self._model.config.num_hidden_layers
        kept = layers * (1 - self._model.recompute) if torch.is_grad_enabled() else 0
        inputs = layers * self._model.config.hidden_size * self._model.dtype.itemsize * torch.is_grad_enabled()
        return float(tokens * ((kept + 2) * self._token_bytes / layers + inputs))

    def _require_room(self, needed: float) -> None:
        """Raise out-of-memory before an order is sent, while the engine can recover.

        During an order it would end all ranks.
        """
        if needed > self._usable_memory():
            self._order("release")  # The ranks may still hold a pass that failed.
            if needed > self._usable_memory():
                raise torch.OutOfMemoryError(f"a further {needed:.0f} bytes would run out of memory")

    def _differentiable(
        self, kind: str, arrays: Sequence[np.ndarray], x: Tensor | None, then: Callable[[], None], **about: Any
    ) -> Tensor:
        if not torch.is_grad_enabled():
            return cast(Tensor, self._order(kind, arrays, x, graph=None, **about))
        graph = _Token()

        def forward() -> Any:
            return self._order(kind, arrays, x, graph=self._name(graph), **about)

        def backward(dy: Tensor) -> Any:
            dx = self._order("backward", (), dy, graph=self._name(graph))
            then()
            return dx

        source = torch.empty(0, requires_grad=True) if x is None else x
        return cast(Tensor, _OnAllRanks.apply(source, forward, backward))  # type: ignore[no-untyped-call]

    def _order(self, kind: str, arrays: Sequence[np.ndarray] = (), tensor: Tensor | None = None, **about: Any) -> Any:
        forget = [self._unused.popleft() for _ in range(len(self._unused))]
        order = Order(kind, about, arrays, None if tensor is None else tensor.detach(), forget)
        try:
            self._group.send(order)
            return self._rank.perform(order)
        except Exception as error:  # The other ranks now wait in a collective that this rank will never reach.
            raise DeviceLost(f"the ranks are out of step: {type(error).__name__}: {error}") from error

    def _routes(self, routes: Sequence[Route]) -> list[Any]:
        return [
            (int(r.start), int(r.end), self._adapter(r.adapter), r.gradient and self._name(r.gradient)) for r in routes
        ]

    def _adapter(self, adapter: Adapter | None) -> int | None:
        """The adapter's id among the ranks. Its weights are sent once, before their first use."""
        if adapter is None:
            return None
        if adapter not in self._names:
            self._require_room(adapter.flat.nbytes)
            layout = {"spec": asdict(adapter.layout.spec), "ranks": adapter.layout.ranks}
            self._order("adapter", (), adapter.flat, name=self._name(adapter), **layout)
        return self._name(adapter)

    def _memo(self, span: Span) -> int | None:
        return None if self.shares else self._name(span.memo.setdefault("token", _Token()))

    def _name(self, thing: object) -> int:
        if thing not in self._names:
            self._names[thing] = name = next(self._numbers)
            weakref.finalize(thing, self._unused.append, name)
        return self._names[thing]


class _OnAllRanks(torch.autograd.Function):
    """Makes a computation on all ranks a single node in rank 0's autograd graph."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, forward: Callable[[], Tensor], backward: Callable[[Tensor], Any]) -> Tensor:
        ctx.go_back = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.go_back(dy), None, None
