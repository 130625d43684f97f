"""The plain path, for models that fail the fast path's check."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..attention.cached_attention import KvCache, Span
from ..attention.tree import Forest
from ..errors import EngineError
from ..lora.routes import Route
from ..upload import upload
from .adapted import AdaptedModel

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
BEYOND_SDPA = ("softcap", "s_aux")
"""Options of attention that SDPA lacks: a cap on scores, and sinks."""


class PlainBackend:
    """Runs one sequence at a time through the model's own forward, attention and cache.

    That forward is used in two parts, which meet at the unembedding. Features are the unembedding's inputs.
    """

    shares = False

    def __init__(self, model: AdaptedModel, use_cache: bool) -> None:
        self._model, self._head = model, model.stock.get_output_embeddings()
        self.softmaxes = model.operators.softmaxes
        accepted = inspect.signature(model.stock.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if use_cache and name in accepted), None)
        self._any_token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        outputs: list[Any] = []
        with torch.no_grad(), model.decoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
            model.stock(input_ids=self._any_token, use_cache=False)
        self._decoder_output = outputs[0] if outputs and model.decoder is not model.stock else None

    def encode(self, forest: Forest, routes: Sequence[Route]) -> Tensor:
        parts, filled = [], 0
        for path in sorted((path for group in forest.paths for path in group), key=lambda path: path[-1]):
            if new := int(np.count_nonzero(path >= filled)):  # Nodes are in depth-first order.
                own = [r if r.experts is None else replace(r, end=len(path), experts=r.experts[path]) for r in routes]
                own_TD, _ = self._run(forest.tokens[path], own, use_cache=False)
                # Avoid a needless slice, whose backward pass makes a full-size copy.
                parts.append(own_TD if new == len(path) else own_TD[-new:])
                filled += new
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def extend(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        features = [self._extend(span, cache) for span in spans if span.wanted]
        return torch.cat(features) if features else torch.empty(0, 0, device=self._model.device)

    def logits(self, features_RD: Tensor, routes: Sequence[Route]) -> Tensor:
        """Hands the features to the unembedding inside the model's forward, which may then scale or cap the logits."""
        with ExitStack() as stack:

            def substitute(*_: Any) -> Tensor:
                stack.enter_context(self._model.router.use(routes))  # Earlier layers have other rows.
                return features_RD[None]

            stack.enter_context(self._head.register_forward_pre_hook(substitute, prepend=True))
            if self._decoder_output is not None:
                stack.enter_context(_skipped(self._model.decoder, self._decoder_output))
            logits_RV: Tensor = self._model.stock(input_ids=self._any_token, use_cache=False).logits.squeeze(0)
        return logits_RV.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def hidden(self, features_RD: Tensor) -> Tensor:
        return features_RD

    def _extend(self, span: Span, slots: KvCache) -> Tensor:
        routes = [Route(0, len(span.tokens), span.adapter)]
        # Recurrent layers continue from a cache one token at a time; anything else starts over.
        resume = span.rows == 1 and span.memo.get("length") == span.start
        span = span if resume else replace(span, start=0)
        with self._model.routing.recording(slots, [span]):
            if self._cache_name is None:
                features, _ = self._run(span.tokens, routes, use_cache=False)
            else:
                cache: dict[str, Any] = {self._cache_name: span.memo["cache"] if resume else None}
                features, output = self._run(span.tokens[span.start :], routes, use_cache=True, **cache)
                span.memo.update(length=len(span.tokens), cache=getattr(output, self._cache_name))
        return features[-span.wanted :].clone()

    def _run(self, tokens: np.ndarray, routes: Sequence[Route], **options: Any) -> tuple[Tensor, Any]:
        """The features, and the model's own output. The unembedding gets a single row, whose logits go unused."""
        read: list[Tensor] = []

        def intercept(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            read.append(args[0])
            return args[0][:, -1:].detach()

        # On several ranks, the unembedding's own hook sums the features' gradient. That belongs to `logits`.
        with self._head.register_forward_pre_hook(intercept, prepend=True), self._model.router.use(routes):
            output = self._model.stock(input_ids=upload([tokens[None]], self._model.device)[0], **options)
        return read[-1].squeeze(0), output


@contextmanager
def _skipped(module: nn.Module, output: Any) -> Iterator[None]:
    before = vars(module).get("forward")
    module.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before


def choose_plain_backend(model: AdaptedModel, check: Callable[[PlainBackend], object]) -> PlainBackend:
    """The fastest way to run the model for which `check` does not raise."""
    for use_cache, attention in product((True, False), ("sdpa", "eager") if _suits_sdpa(model) else ("eager",)):
        try:
            model.use_attention(attention)
            check(backend := PlainBackend(model, use_cache))
        except Exception as error:  # Model code can fail in any way.
            failure = error
        else:
            return backend
    raise EngineError(f"{type(model.stock).__name__} does not work with our LoRA layers: {failure}") from failure


class _BeyondSdpa(Exception):
    pass


@torch.no_grad()
def _suits_sdpa(model: AdaptedModel) -> bool:
    """Whether the model supports SDPA, and none of its layers asks for what SDPA lacks.

    Some releases of transformers drop such options without a word. Comparing logits would not be enough, since a cap
    may only matter on inputs that give higher scores.
    """
    if not model.stock._supports_sdpa:
        return False
    AttentionInterface.register("tinsmith_options", _inspect_options)
    try:
        model.use_attention("tinsmith_options")
        model.stock(input_ids=torch.zeros(1, 2, dtype=torch.int64, device=model.device), use_cache=False)
    except Exception as error:  # Model code may also refuse an attention that it does not know.
        return not isinstance(error, _BeyondSdpa)
    return True


def _inspect_options(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    if any(options.get(name) is not None for name in BEYOND_SDPA):
        raise _BeyondSdpa
    batch, heads, length, _size = query.shape
    return query.new_zeros(batch, length, heads, value.shape[-1]), None
