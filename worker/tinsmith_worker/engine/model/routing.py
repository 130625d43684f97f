"""Routing replay: the sampler records each token's experts, and a training pass sends the token to the same ones.

The two sides round differently, so a near tie in a router could otherwise fall the other way. Only the choice is
replaced. The router's own code goes on to weigh the chosen experts, so the weights and their gradient are the model's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..attention.cached_attention import KvCache, Span
from ..errors import EngineError
from ..lora.routes import Route, Router
from ..upload import upload

FREE = -1
"""In place of an expert that the model chooses itself."""
TOP_K = torch.topk, Tensor.topk


class RoutingShape(NamedTuple):
    layers: int
    """Those that have experts."""
    per_token: int
    experts: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.experts <= 256 else torch.int16

    @property
    def token_bytes(self) -> int:
        return self.layers * self.per_token * self.dtype.itemsize


class Choice(NamedTuple):
    """What a layer's experts are called with."""

    experts_TK: Tensor
    weights_TK: Tensor


class Routing:
    """It does nothing until `probe/routing.py` has connected it to the model's routers."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self.shape: RoutingShape | None = None
        """None if the model has no choices that can be replayed."""
        self.recorded: RoutingShape | None = None
        """The same if the sampler records them, and otherwise None."""
        self._choices: list[Choice] | None = None

    @contextmanager
    def recording(self, cache: KvCache, rows: Sequence[Span] | Tensor) -> Iterator[None]:
        """Write the experts of one forward pass into the cache, for the rows of these spans or at these slots."""
        if self.recorded is None:
            yield
            return
        with self.watching() as choices:
            yield
        experts_TLK = torch.stack([choice.experts_TK for choice in choices], 1).to(self.recorded.dtype)
        if not isinstance(rows, Tensor):
            (rows,) = upload([np.concatenate([span.slots[span.start :] for span in rows])], experts_TLK.device)
        cache.write_experts(rows, experts_TLK)

    @contextmanager
    def watching(self) -> Iterator[list[Choice]]:
        """A list that receives the choice of each layer that runs."""
        self._choices = []
        try:
            yield self._choices
        finally:
            self._choices = None

    def note(self, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        """The hook before each layer of experts."""
        if self._choices is not None:
            given = dict(zip(("top_k_index", "top_k_weights"), args[1:], strict=False)) | kwargs
            self._choices.append(Choice(given["top_k_index"], given["top_k_weights"]))

    def route(self, layer: int, shape: RoutingShape, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Replaces a router's `forward`."""
        if (experts_TK := _forced(self._router.updates.routes, layer)) is None:
            return forward(*args, **kwargs)
        with _Forcing(experts_TK, shape.experts) as forcing:
            result = forward(*args, **kwargs)
        if not forcing.obeyed:
            raise EngineError(f"a router took no top-k of {shape.experts} experts for {len(experts_TK)} tokens")
        return result


def _forced(routes: Sequence[Route], layer: int) -> Tensor | None:
    """One layer's `Route.experts` for the whole pass, or None if no route has any."""
    if (some := next((route.experts for route in routes if route.experts is not None), None)) is None:
        return None
    forced_TK = some.new_full((routes[-1].end, some.shape[2]), FREE, dtype=torch.int64)
    for route in routes:
        if route.experts is not None:
            forced_TK[route.start : route.end] = route.experts[:, layer]
    return forced_TK


class _Forcing(TorchFunctionMode):
    """Makes a top-k over all experts return the forced ones, with their own scores."""

    def __init__(self, experts_TK: Tensor, count: int) -> None:
        super().__init__()
        self._experts_TK, self._scores_shape, self.obeyed = experts_TK, (len(experts_TK), count), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, forced_TK = func(*args, **kwargs or {}), self._experts_TK
        if func in TOP_K and args[0].shape == self._scores_shape and result.indices.shape == forced_TK.shape:
            self.obeyed, chosen_TK = True, torch.where(forced_TK == FREE, result.indices, forced_TK)
            return torch.return_types.topk((args[0].gather(1, chosen_TK), chosen_TK))
        if func is Tensor.masked_fill and args[0].shape == self._scores_shape:
            # A forced expert keeps its score even if its group lost, since DeepSeek V2 weighs by the masked scores.
            is_forced_TKE = forced_TK[..., None] == torch.arange(result.shape[1], device=result.device)
            return torch.where(is_forced_TKE.any(1), args[0], result)
        return result
