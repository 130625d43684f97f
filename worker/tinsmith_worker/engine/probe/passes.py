"""Runs a few passages through a backend in each of the ways that it will be used."""

import logging
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.cached_attention import EMPTY_STATE, RESERVED_STATES, KvCache, Span
from ..attention.hook import LayerRules
from ..attention.tree import pack
from ..attention.tree_attention import TreeAttention
from ..config import CacheShape
from ..errors import EngineError
from ..lora.adapter import Adapter, Layout, LoraSpec, initial_adapter
from ..lora.routes import Route
from ..lora.sites import table_rows
from ..model.adapted import AdaptedModel
from ..model.backends import Backend, PackedBackend
from .reference import Mismatch, Reference, has_experts
from .text import passages
from .widened import widened

logger = logging.getLogger(__name__)

LENGTH, PREFIX, PROMPT = 12, 7, 10
"""A passage's tokens, those that a pair shares, and those that are prefilled."""
KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "hybrid", "conv", "mlp", "moe"}
"""Other types, such as chunked or sparse attention, go wrong only on sequences that are longer than the probe."""


class Probe:
    """A few passages, of which each pair shares a prefix, with the logits of the unmodified model."""

    def __init__(self, stock: Any, tokenizer: Any = None, seed: int = 0) -> None:
        # Telling a fault from chance takes more passages. Seven make 63 nodes, which the decode-size kernels accept.
        count = 3 if stock.dtype is torch.float32 and not has_experts(stock) else 7
        tokens_SL = passages(tokenizer, table_rows(stock.get_input_embeddings()), count, LENGTH, seed)
        tokens_SL[1::2, :PREFIX] = tokens_SL[:-1:2, :PREFIX]
        self.sequences = list(tokens_SL)
        self._reference = Reference(stock, tokens_SL)
        self._rounded = stock.dtype is not torch.float32
        self._window = 0
        self._packed_SLV: Tensor | None = None
        self.is_exact = False
        """Whether the last checks of packing and of decoding gave the same bits."""

    @torch.no_grad()
    def run_briefly(self, backend: Backend) -> None:
        backend.encode(pack([[self.sequences[0][:2]]]), [])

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

    def check_packing(self, model: AdaptedModel, backend: Backend) -> None:
        # B is zero, so these adapters exercise the routing and leave the logits alone.
        adapter = initial_adapter(Layout(LoraSpec(rank=1), model.sites, [1] * len(model.sites)), 0, model.device)
        self._check_packing(backend, adapter)

    @torch.no_grad()
    def _check_packing(self, backend: Backend, adapter: Adapter | None) -> None:
        forest = pack([self.sequences[first : first + 2] for first in range(0, len(self.sequences), 2)])
        features = backend.encode(forest, [Route(*bounds, adapter) for bounds in forest.bounds])
        nodes_SL = np.stack([path for group in forest.paths for path in group])
        # Only in a tree's second branch do the mask and the positions differ from those of one plain sequence.
        branched_SL = nodes_SL - nodes_SL[:, :1] != np.arange(LENGTH)
        kinds = {"packed": ~branched_SL, "branched": branched_SL}
        self._packed_SLV = backend.logits(features, [])[torch.from_numpy(nodes_SL)]
        self._reference.compare(self._packed_SLV, kinds, self._rounded)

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
            features_TD = backend.encode(pack([[tokens] for tokens in self.sequences[:3]]), [])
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
        steps = []
        for start, end in pairwise([0, *range(PROMPT, LENGTH + 1)]):
            spans = [
                Span(tokens[:end], start, end - start, None, i * LENGTH + np.arange(end), memo=memos[i])
                for i, tokens in enumerate(self.sequences)
            ]
            for slot, span in enumerate(spans, RESERVED_STATES):
                span.states = [(start, slot if start else EMPTY_STATE), (end, slot)]
            steps.append(backend.logits(backend.extend(spans, cache), []).unflatten(0, (count, -1)))
        decoded_SL = np.tile(np.arange(LENGTH) >= PROMPT, (count, 1))
        logits_SLV = torch.cat(steps, 1)
        self._reference.compare(logits_SLV, {"prefilled": ~decoded_SL, "decoded": decoded_SL}, self._rounded)
        self.is_exact = self._packed_SLV is not None and torch.equal(logits_SLV, self._packed_SLV)
        window_token_bytes = cache.sliding.token_bytes if cache.sliding else 0
        return CacheShape(cache.token_bytes, self._window, window_token_bytes, cache.state_bytes)

    def check_widened(self, backend: Backend) -> None:
        """Check a bfloat16 model again in float32, where a fault cannot hide in the noise.

        This is for the reference implementations only, since a kernel reads the weights as they are stored.
        """
        if not self._reference.is_widened:
            return
        self._rounded = False
        try:
            with widened():
                self._check_packing(backend, None)
                self.check_decoding(backend)
        except Mismatch:
            raise
        except Exception as error:  # The same passes have just run in bfloat16, so the fault is in the widening.
            logger.warning("the check at load ran in bfloat16 only (%s: %s)", type(error).__name__, error)
        finally:
            self._rounded = True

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
