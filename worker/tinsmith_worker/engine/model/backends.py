"""What the trainer and the sampler need of a model, and the packed fast path that provides it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..attention.cached_attention import KvCache, Span
from ..attention.hook import Attention
from ..attention.tree import Forest
from ..lora.routes import Route, Updates, merge_routes
from ..upload import upload
from .adapted import AdaptedModel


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

    def hidden(self, features_RD: Tensor) -> Tensor:
        """The part of the features that a scalar head reads, as a view."""


class PackedBackend:
    """All sequences in one `[1, T]` row, with our attention. Features are the last hidden states."""

    shares = True

    def __init__(self, model: AdaptedModel) -> None:
        self._model = model
        self._decoder = model.stock.get_decoder()
        self._head = model.stock.get_output_embeddings()
        # Scaling and softcapping that model code applies after the head. The check at load catches anything else.
        self._softcap = getattr(model.config, "final_logit_softcapping", None)
        self._scale = (getattr(model.config, "logit_scale", None) or 1) / getattr(model.config, "logits_scaling", 1)
        # The CUDA kernels replace these.
        self.tree_attention = model.operators.tree_attention
        self.cached_attention = model.operators.cached_attention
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
        """Features of all rows of the spans, computed without a CUDA graph."""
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

    def hidden(self, features_RD: Tensor) -> Tensor:
        return features_RD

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
