"""What the trainer and the sampler need of a model, and the packed fast path that provides it."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..attention.cached_attention import DISCARDED_STATE, ByWindow, KvCache, Span
from ..attention.hook import Attention
from ..attention.latent import LatentLayers
from ..attention.tree import Forest
from ..layers.softmaxes import Softmaxes
from ..lora.adapter import Adapter
from ..lora.routes import Route, Updates, merge_routes
from ..recurrent.chunked import Batch, Scans
from ..recurrent.hook import KEYWORD, Recurrence
from ..recurrent.segments import forest_segments, span_segments
from ..upload import upload
from .adapted import AdaptedModel

STOPPED = -1
"""In `KvCache.drawn_R`, in place of a token that ends its sample."""


class Backend(Protocol):
    """Turns tokens into features, and any rows of features into logits."""

    shares: bool
    """Whether sequences can share a training pass or a cached prefix."""
    softmaxes: Softmaxes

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

    def __init__(self, model: AdaptedModel, recurrent: bool = False) -> None:
        self._model, self.recurrent = model, recurrent
        self._decoder = model.decoder
        self._head = model.stock.get_output_embeddings()
        # Scaling and softcapping that model code applies after the head. The check at load catches anything else.
        self._softcap = getattr(model.config, "final_logit_softcapping", None)
        self._scale = (getattr(model.config, "logit_scale", None) or 1) / getattr(model.config, "logits_scaling", 1)
        self._scale *= getattr(model.config, "lm_head_multiplier", 1)
        self.routing = model.routing
        self.latents, self.softmaxes = LatentLayers(self._decoder), model.operators.softmaxes
        # The CUDA kernels replace these.
        self.tree_attention = model.operators.tree_attention
        self.cached_attention = model.operators.cached_attention
        self.recurrence = model.operators.recurrence
        self.replay: Callable[[Sequence[Span], KvCache], Tensor | None] | None = None

    @property
    def scans(self) -> Scans:
        """The batched form of `recurrence`, on which the CUDA kernels build."""
        return self.recurrence if isinstance(self.recurrence, Scans) else Scans()

    def encode(self, forest: Forest, routes: Sequence[Route]) -> Tensor:
        device = self._model.device
        recurrence = self.recurrence(forest_segments(forest), None, device) if self.recurrent else None
        return self.run(forest.tokens, forest.positions, routes, self.tree_attention(forest, device), recurrence)

    def extend(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        rows = [len(span.tokens) - span.start for span in spans]
        # A short prefill joins the graph of the decoding rows, and a longer one runs eagerly before it.
        hidden_TD = self.replay(spans, cache) if self.replay and 1 in rows else None
        if hidden_TD is None and self.replay and (parts := _prefills_then_decodes(spans)):
            prefilled_TD, decoded_TD = self.extend_eagerly(parts[0], cache), self.replay(parts[1], cache)
            decoded_TD = self.extend_eagerly(parts[1], cache) if decoded_TD is None else decoded_TD
            order = np.argsort(np.equal(rows, 1), kind="stable")
            return _wanted_rows(torch.cat([prefilled_TD, decoded_TD]), spans, order)
        hidden_TD = self.extend_eagerly(spans, cache) if hidden_TD is None else hidden_TD
        whole = rows == [span.wanted for span in spans]
        return hidden_TD if whole else _wanted_rows(hidden_TD, spans, np.arange(len(spans)))

    def extend_eagerly(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        """Features of all rows of the spans, computed without a CUDA graph."""
        device = self._model.device
        attention = self.cached_attention(cache, spans, device)
        if cache.sliding:
            attention = ByWindow(
                attention, self.cached_attention(cache.sliding, [s.in_window() for s in spans], device)
            )
        tokens = np.concatenate([span.tokens[span.start :] for span in spans])
        positions = np.concatenate([np.arange(span.start, len(span.tokens)) for span in spans])
        tokens_T, positions_T = upload([tokens, positions], device)
        recurrence: Recurrence | None
        if cache.drawn_R is None or tokens.min() >= 0:
            recurrence = self.recurrence(span_segments(spans), cache, device) if self.recurrent else None
        else:
            recurrence = batched = self.scans(span_segments(spans), cache, device) if self.recurrent else None
            take_drawn(cache.drawn_R, tokens_T, batched.batches if batched else ())
        routes = merge_routes([(span.rows, span.adapter) for span in spans])
        with self.latents.compressed(attention) as attention, self.routing.recording(cache, spans):
            return self.forward(tokens_T, positions_T, routes, attention, recurrence)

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

    def run(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        routes: Sequence[Route],
        attention: Attention,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        tokens_T, positions_T = upload([tokens, positions], self._model.device)
        return self.forward(tokens_T, positions_T, routes, attention, recurrence)

    def forward(
        self,
        tokens_T: Tensor,
        positions_T: Tensor,
        routes: Sequence[Route] | Updates,
        attention: Attention,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        hooks = {"tinsmith_attention": attention} | ({KEYWORD: recurrence} if recurrence else {})
        with self._model.router.use(routes):
            output = self._decoder(input_ids=tokens_T[None], position_ids=positions_T[None], use_cache=False, **hooks)
        hidden: Tensor = output.last_hidden_state
        return hidden.squeeze(0)


def row_routes(adapters: Sequence[Adapter | None]) -> list[Route]:
    """Routes for rows that have these adapters."""
    return merge_routes([(len(list(own)), adapter) for adapter, own in groupby(adapters)])


def take_drawn(drawn_R: Tensor, tokens_T: Tensor, batches: Sequence[Batch]) -> None:
    """Put drawn tokens in place of their stand-ins, and keep the row of a stopped sample from advancing its state."""
    tokens_T.copy_(torch.where(tokens_T < 0, drawn_R[(~tokens_T).clamp_(min=0)], tokens_T))
    for batch in batches:
        batch.targets_B.masked_fill_(tokens_T[batch.rows_BL[:, 0]] == STOPPED, DISCARDED_STATE)
    tokens_T.clamp_(min=0)


def _prefills_then_decodes(spans: Sequence[Span]) -> tuple[list[Span], list[Span]] | None:
    """The longer spans and those of one row, if there are both and they can run in this order.

    They cannot if a prefill reads the slot that a single row fills. Windows and states are shared only with that slot.
    """
    prefills, decodes = [span for span in spans if span.rows > 1], [span for span in spans if span.rows == 1]
    if not (prefills and decodes):
        return None
    filled, read = [span.slots.item(-1) for span in decodes], np.concatenate([span.slots for span in prefills])
    return None if np.isin(filled, read).any() else (prefills, decodes)


def _wanted_rows(hidden_TD: Tensor, spans: Sequence[Span], order: np.ndarray) -> Tensor:
    """`hidden_TD` has the rows of the spans in this order."""
    rows, wanted = np.array([(span.rows, span.wanted) for span in spans]).T
    ends = np.empty_like(rows)
    ends[order] = np.cumsum(rows[order])
    taken = np.repeat(ends - np.cumsum(wanted), wanted) + np.arange(wanted.sum())
    return hidden_TD.index_select(0, upload([taken], hidden_TD.device)[0])
