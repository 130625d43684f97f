"""The two ways to run a model: our packed fast path, and the plain one that it is checked against."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .attention import Attention
from .cached_attention import CachedAttention, KvCache, Span
from .cpu.chains import ChainAttention
from .cpu.decode import cached_attention
from .model import AdaptedModel
from .routes import Route, Updates, merge_routes
from .tables import upload
from .tree import Forest
from .tree_attention import TreeAttention

TreeAttentionFactory = Callable[[Forest, torch.device], Attention]
CachedAttentionFactory = Callable[[KvCache, Sequence[Span], torch.device], Attention]


class Backend(Protocol):
    """Turns tokens into features, and any rows of features into logits."""

    shares: bool
    """Whether sequences can share a training pass or a cached prefix."""

    def encode(self, forest: Forest, routes: Sequence[Route]) -> Tensor:
        """Features of every node, for training."""

    def extend(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        """Features of each span's wanted rows, for sampling."""

    def logits(self, features_RD: Tensor, routes: Sequence[Route]) -> Tensor:
        """Float32 logits, in a new tensor."""


class PackedBackend:
    """All sequences in one `[1, T]` row, with our attention. Features are the last hidden states."""

    shares = True

    def __init__(self, model: AdaptedModel) -> None:
        self._model = model
        self._decoder = model.stock.get_decoder()
        self._head = model.stock.get_output_embeddings()
        # What model code does to logits after the head. The check at load catches any other way.
        self._softcap = getattr(model.config, "final_logit_softcapping", None)
        self._scale = (getattr(model.config, "logit_scale", None) or 1) / getattr(model.config, "logits_scaling", 1)
        # The fast pieces replace these.
        self.tree_attention: TreeAttentionFactory = TreeAttention
        self.cached_attention: CachedAttentionFactory = CachedAttention
        if model.cpu_library:
            self.tree_attention = partial(ChainAttention, model.cpu_library)
            self.cached_attention = partial(cached_attention, model.cpu_library)
        self.replay: Callable[[Sequence[Span], KvCache], Tensor | None] | None = None

    def encode(self, forest: Forest, routes: Sequence[Route]) -> Tensor:
        return self.run(forest.tokens, forest.positions, routes, self.tree_attention(forest, self._model.device))

    def extend(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        decoding = all(span.rows == 1 for span in spans)
        hidden_TD = self.replay(spans, cache) if self.replay and decoding else None
        if hidden_TD is None:
            hidden_TD = self.extend_eagerly(spans, cache)
        if all(span.wanted == span.rows for span in spans):
            return hidden_TD
        ends = np.cumsum([span.rows for span in spans])
        wanted = np.concatenate([np.arange(end - s.wanted, end) for s, end in zip(spans, ends, strict=True)])
        return hidden_TD.index_select(0, upload([wanted], hidden_TD.device)[0])

    def extend_eagerly(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        """Features of all rows of the spans, without a graph."""
        return self.run(
            np.concatenate([span.tokens[span.start :] for span in spans]),
            np.concatenate([np.arange(span.start, len(span.tokens)) for span in spans]),
            merge_routes([(span.rows, span.adapter) for span in spans]),
            self.cached_attention(cache, spans, self._model.device),
        )

    def logits(self, features_RD: Tensor, routes: Sequence[Route]) -> Tensor:
        with self._model.router.use(routes):
            logits_RV: Tensor = self._head(features_RD).float()
        if self._scale != 1:
            logits_RV = logits_RV * self._scale
        if self._softcap:
            logits_RV = torch.tanh(logits_RV / self._softcap) * self._softcap
        return logits_RV

    def run(self, tokens: np.ndarray, positions: np.ndarray, routes: Sequence[Route], attention: Attention) -> Tensor:
        tokens_T, positions_T = upload([tokens, positions], self._model.device)
        return self.forward(tokens_T, positions_T, routes, attention)

    def forward(
        self, tokens_T: Tensor, positions_T: Tensor, routes: Sequence[Route] | Updates, attention: Attention
    ) -> Tensor:
        with self._model.router.use(routes):
            output = self._decoder(
                input_ids=tokens_T[None], position_ids=positions_T[None], use_cache=False, tinsmith_attention=attention
            )
        hidden: Tensor = output.last_hidden_state
        return hidden.squeeze(0)


class PlainBackend:
    """One sequence at a time through the model's own forward, attention and cache. Features are logits."""

    shares = False

    def __init__(self, model: AdaptedModel, use_cache: bool) -> None:
        self._model = model
        accepted = inspect.signature(model.stock.forward).parameters
        self._slices_logits = "logits_to_keep" in accepted
        self._cache_name = next((name for name in ("cache", "past_key_values") if use_cache and name in accepted), None)

    def encode(self, forest: Forest, routes: Sequence[Route]) -> Tensor:
        logits: Tensor = self._run(forest.tokens, routes, use_cache=False).logits
        return logits.squeeze(0)

    def extend(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        logits = [self._extend(span) for span in spans if span.wanted]
        return torch.cat(logits) if logits else torch.empty(0, 0, device=self._model.device)

    def logits(self, features_RD: Tensor, routes: Sequence[Route]) -> Tensor:
        return features_RD.to(torch.float32, copy=True)

    def _extend(self, span: Span) -> Tensor:
        routes = [Route(0, len(span.tokens), span.adapter)]
        options = {"logits_to_keep": span.wanted} if self._slices_logits else {}
        if self._cache_name is None:
            output = self._run(span.tokens, routes, use_cache=False, **options)
        else:
            # Recurrent layers continue from a cache one token at a time; anything else starts over.
            resume = span.rows == 1 and span.memo.get("length") == span.start
            cache = {self._cache_name: span.memo["cache"] if resume else None}
            output = self._run(span.tokens[span.start if resume else 0 :], routes, use_cache=True, **options, **cache)
            span.memo.update(length=len(span.tokens), cache=getattr(output, self._cache_name))
        logits: Tensor = output.logits[0, -span.wanted :].clone()
        return logits

    def _run(self, tokens: np.ndarray, routes: Sequence[Route], **options: Any) -> Any:
        with self._model.router.use(routes):
            return self._model.stock(input_ids=upload([tokens[None]], self._model.device)[0], **options)
