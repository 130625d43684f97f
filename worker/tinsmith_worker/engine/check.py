"""The check at load: trust the fast path only where it reproduces the stock forward.

Some architectures mix tokens outside the attention hook, and would give wrong logits without an error.
"""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from .attention.cached_attention import EMPTY_STATE, RESERVED_STATES, KvCache, Span
from .attention.hook import IMPLEMENTATION, LayerRules, attention_hook
from .attention.tree import pack
from .attention.tree_attention import TreeAttention
from .config import CacheShape
from .errors import EngineError
from .kernels.cpu.install import choose_operators
from .kernels.registry import Kernels
from .lora.adapter import Layout, LoraSpec, initial_adapter
from .lora.routes import Route
from .lora.sites import table_rows
from .model.adapted import AdaptedModel
from .model.backends import Backend, PackedBackend
from .model.plain import choose_plain_backend
from .model.shards import Shards
from .recurrent.hook import Mixers

logger = logging.getLogger(__name__)

# Bounds on a row's logit error, as a share of the spread of its logits.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
LENGTH = 12
KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "hybrid", "conv", "mlp", "moe"}
"""Other types, such as chunked or sparse attention, go wrong only on sequences that are longer than the probe."""


@dataclass(frozen=True)
class CheckedModel:
    model: AdaptedModel
    backend: Backend
    fallback_reason: str | None
    cache_shape: CacheShape
    activation_token_bytes: int
    kernels: Kernels


def adapt_and_check(
    stock: Any, wanted_kernels: Collection[str] = (), shards: Shards | None = None, tokenizer: Any = None
) -> CheckedModel:
    """Adapt a model that was loaded with eager attention, and choose its backend and its kernels.

    `wanted_kernels` names the CUDA kernels to try. With `shards`, all ranks must call this together.
    """
    try:
        probe = _Probe(stock)
    except RuntimeError as error:
        if shards is None:
            raise
        raise EngineError(f"{type(stock).__name__} does not run on several ranks: {error}") from error
    recurrent = Mixers(stock).found  # First, so that a layer which is computed again finds its pass's states.
    model = AdaptedModel(stock, choose_operators(stock.device, stock.dtype), shards)
    backend, reason, cache_shape = _checked_backend(model, probe, recurrent)
    kernels = Kernels(model, backend, probe, wanted_kernels)
    return CheckedModel(model, backend, reason, cache_shape, probe.activation_bytes(model, backend), kernels)


def _checked_backend(model: AdaptedModel, probe: "_Probe", recurrent: bool) -> tuple[Backend, str | None, CacheShape]:
    """Return the backend, the reason for any fallback to the plain one, and what the backend caches."""
    stock = model.stock
    AttentionInterface.register(IMPLEMENTATION, attention_hook)
    try:
        model.use_attention(IMPLEMENTATION)
        packed = PackedBackend(model, recurrent)
        probe.check_windows(model, packed)
        probe.check_packing(model, packed)
        probe.check_isolation(model, packed)
        return packed, None, probe.check_decoding(packed)
    except Exception as error:  # Model code that does not expect our hook can fail in any way.
        reason = f"{type(error).__name__}: {error}"
    plain = choose_plain_backend(model, probe.check_decoding)
    logger.warning(
        "%s runs on the plain path, one sequence at a time, because the fast path failed its check (%s)",
        type(stock).__name__,
        reason,
    )
    # The stock cache is opaque, so count it as full keys and values in every layer.
    token_bytes = 2 * model.config.num_hidden_layers * model.config.hidden_size * model.dtype.itemsize
    return plain, reason, CacheShape(token_bytes)


class _Probe:
    """The check's test input: three sequences, two of which share a prefix, with the unmodified model's logits."""

    @torch.no_grad()
    def __init__(self, stock: Any) -> None:
        vocab = table_rows(stock.get_input_embeddings())
        self.sequences = list(np.random.default_rng(0).integers(vocab, size=(3, LENGTH)))
        self.sequences[1][: LENGTH // 2] = self.sequences[0][: LENGTH // 2]
        self._window = 0
        self.tolerance = TOLERANCE[stock.dtype]
        batch = torch.tensor(np.stack(self.sequences), device=stock.device)
        self.expected = stock.eval()(input_ids=batch, use_cache=False).logits.float()

    @torch.no_grad()
    def check_windows(self, model: AdaptedModel, backend: PackedBackend) -> None:
        """Check that the config's sliding window reaches our attention.

        The probe is too short for logits to show it.
        """
        asked = set()

        def record(layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
            asked.add(rules.window)
            return attention(layer, q_THD, k_THD, v_THD, rules)

        forest = pack([self.sequences])
        attention = TreeAttention(forest, model.device)
        backend.run(forest.tokens, forest.positions, [], record)
        kinds = set(getattr(model.config, "layer_types", None) or ())
        if unknown := kinds - KNOWN_LAYERS:
            raise EngineError(f"it has layers of type {', '.join(sorted(unknown))}")
        window = getattr(model.config, "sliding_window", None)
        if window and (not kinds or "sliding_attention" in kinds) and window not in asked:
            raise EngineError(f"its sliding window of {window} does not reach the attention hook")
        widest = max(filter(None, asked), default=0)
        self._window = widest if widest < model.context_length else 0

    @torch.no_grad()
    def check_packing(self, model: AdaptedModel, backend: Backend) -> None:
        forest = pack([self.sequences[:2], self.sequences[2:]])
        # B is zero, so these adapters exercise the routing and leave the logits alone.
        adapter = initial_adapter(Layout(LoraSpec(rank=1), model.sites, [1] * len(model.sites)), 0, model.device)
        features = backend.encode(forest, [Route(*bounds, adapter) for bounds in forest.bounds])
        nodes = np.concatenate([path for group in forest.paths for path in group])
        self._compare("packed", backend.logits(features, [])[nodes], self.expected.flatten(0, 1))

    @torch.enable_grad()
    def check_isolation(self, model: AdaptedModel, backend: Backend) -> None:
        """Check that a sequence's gradient with respect to its packed neighbours is exactly zero.

        This needs no tolerance, so even a small leak between sequences shows.
        """
        embedded: list[Tensor] = []

        def watch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with model.stock.get_input_embeddings().register_forward_hook(watch):
            features_TD = backend.encode(pack([[tokens] for tokens in self.sequences]), [])
        (gradient,) = torch.autograd.grad(features_TD[LENGTH : 2 * LENGTH, 0].sum(), embedded[0])
        before, _, after = gradient.squeeze(0).split(LENGTH)
        if before.any() or after.any():
            raise EngineError("packed sequences influence each other")

    @torch.no_grad()
    def check_decoding(self, backend: Backend) -> CacheShape:
        """Prefill, then decode the last tokens one by one."""
        count = len(self.sequences)
        cache = KvCache(count * LENGTH, count * LENGTH * bool(self._window), count)
        memos: list[dict[str, Any]] = [{} for _ in self.sequences]
        for start, end in [(0, LENGTH - 2), (LENGTH - 2, LENGTH - 1), (LENGTH - 1, LENGTH)]:
            spans = [
                Span(tokens[:end], start, end - start, None, i * LENGTH + np.arange(end), memo=memos[i])
                for i, tokens in enumerate(self.sequences)
            ]
            for slot, span in enumerate(spans, RESERVED_STATES):
                span.states = [(start, slot if start else EMPTY_STATE), (end, slot)]
            logits = backend.logits(backend.extend(spans, cache), [])
            self._compare("cached", logits, self.expected[:, start:end].flatten(0, 1))
        window_token_bytes = cache.sliding.token_bytes if cache.sliding else 0
        return CacheShape(cache.token_bytes, self._window, window_token_bytes, cache.state_bytes)

    def activation_bytes(self, model: AdaptedModel, backend: Backend) -> int:
        """Activation bytes per training token, measured as the growth in saved tensors between two lengths."""
        adapter = initial_adapter(Layout(LoraSpec(rank=1), model.sites), 0, model.device)

        def totals() -> Iterator[int]:
            for length in (LENGTH // 2, LENGTH):
                saved: dict[int, int] = {}

                def note(tensor: Tensor, saved: dict[int, int] = saved) -> Tensor:
                    saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                    return tensor.detach()

                with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                    backend.encode(pack([[self.sequences[0][:length]]]), [Route(0, length, adapter)])
                yield sum(saved.values())

        short, long = totals()
        return max(1, (long - short) // (LENGTH - LENGTH // 2))

    def _compare(self, what: str, logits_RV: Tensor, expected_RV: Tensor) -> None:
        errors = (logits_RV - expected_RV).square().mean(-1).sqrt() / expected_RV.std(-1)
        # In bfloat16, rounding can route a token to another expert, so use the mean error and not the worst row.
        error = float(errors.max() if self.tolerance == TOLERANCE[torch.float32] else errors.mean())
        if not error <= self.tolerance:
            raise EngineError(f"{what} logits differ from the stock forward by {error:.2g} of their spread")
