"""The plain path, for models that fail the fast path's check."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attention.cached_attention import KvCache, Span
from ..attention.tree import Forest
from ..lora.routes import Route
from ..upload import upload
from .adapted import AdaptedModel


class PlainBackend:
    """Runs one sequence at a time through the model's own forward, attention and cache.

    Its features are the logits, followed by the final hidden state when a scalar head may need it.
    """

    shares = False

    def __init__(self, model: AdaptedModel, use_cache: bool) -> None:
        self._model, self._logit_count = model, 0
        accepted = inspect.signature(model.stock.forward).parameters
        self._slices_logits = "logits_to_keep" in accepted
        self._cache_name = next((name for name in ("cache", "past_key_values") if use_cache and name in accepted), None)

    def encode(self, forest: Forest, routes: Sequence[Route]) -> Tensor:
        parts, filled = [], 0
        headed = any(route.adapter and route.adapter.layout.spec.scalar_head for route in routes)
        for path in sorted((path for group in forest.paths for path in group), key=lambda path: path[-1]):
            if new := int(np.count_nonzero(path >= filled)):  # Nodes are in depth-first order.
                own_TD, _ = self._run(forest.tokens[path], routes, headed, use_cache=False)
                # Avoid a needless slice, whose backward pass makes a full-size copy.
                parts.append(own_TD if new == len(path) else own_TD[-new:])
                filled += new
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def extend(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        features = [self._extend(span) for span in spans if span.wanted]
        return torch.cat(features) if features else torch.empty(0, 0, device=self._model.device)

    def logits(self, features_RD: Tensor, routes: Sequence[Route]) -> Tensor:
        return features_RD[:, : self._logit_count].to(torch.float32, copy=True)

    def hidden(self, features_RD: Tensor) -> Tensor:
        return features_RD[:, self._logit_count :]

    def _extend(self, span: Span) -> Tensor:
        routes = [Route(0, len(span.tokens), span.adapter)]
        options: dict[str, Any] = {"logits_to_keep": span.wanted} if self._slices_logits else {}
        if self._cache_name is None:
            features, _ = self._run(span.tokens, routes, use_cache=False, **options)
        else:
            # Recurrent layers continue from a cache one token at a time; anything else starts over.
            resume = span.rows == 1 and span.memo.get("length") == span.start
            cache: dict[str, Any] = {self._cache_name: span.memo["cache"] if resume else None}
            tokens = span.tokens[span.start if resume else 0 :]
            features, output = self._run(tokens, routes, use_cache=True, **options, **cache)
            span.memo.update(length=len(span.tokens), cache=getattr(output, self._cache_name))
        return features[-span.wanted :].clone()

    def _run(
        self, tokens: np.ndarray, routes: Sequence[Route], headed: bool = True, **options: Any
    ) -> tuple[Tensor, Any]:
        """The features, and the model's own output."""
        stock, read = self._model.stock, []
        hook = stock.get_output_embeddings().register_forward_pre_hook(lambda _, args: read.append(args[0]))
        with hook, self._model.router.use(routes):
            output = stock(input_ids=upload([tokens[None]], self._model.device)[0], **options)
        logits_TV = output.logits.squeeze(0)
        self._logit_count = logits_TV.shape[-1]
        if not headed:
            return logits_TV, output
        return torch.cat([logits_TV, read[-1][0, -len(logits_TV) :].to(logits_TV.dtype)], -1), output
