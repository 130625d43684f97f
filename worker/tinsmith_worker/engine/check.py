"""The check at load: trust the fast path only where it reproduces the stock forward.

Some architectures mix tokens outside the attention hook, and would give wrong logits without an error.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import AttentionInterface

from .attention.hook import IMPLEMENTATION, attention_hook
from .config import CacheShape
from .errors import EngineError
from .kernels.cpu.install import choose_operators
from .kernels.registry import Kernels, Poll
from .model.adapted import AdaptedModel
from .model.backends import Backend, PackedBackend
from .model.plain import choose_plain_backend
from .model.shards import Shards
from .probe.passes import Probe
from .probe.routing import connect_routing
from .recurrent.hook import Mixers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedModel:
    model: AdaptedModel
    backend: Backend
    fallback_reason: str | None
    cache_shape: CacheShape
    activation_token_bytes: int
    kernels: Kernels


def adapt_and_check(
    stock: Any,
    wanted_kernels: Collection[str] = (),
    shards: Shards | None = None,
    tokenizer: Any = None,
    choices: Mapping[str, str] | None = None,
    poll: Poll | None = None,
) -> CheckedModel:
    """Adapt a model that was loaded with eager attention, and choose its backend and its kernels.

    `wanted_kernels` names the CUDA kernels to try. With `shards` or `poll`, all ranks must call this together.
    """
    try:
        probe = Probe(stock, tokenizer)
    except RuntimeError as error:
        if shards is None:
            raise
        raise EngineError(f"{type(stock).__name__} does not run on several ranks: {error}") from error
    recurrent = Mixers(stock).found  # First, so that a layer which is computed again finds its pass's states.
    model = AdaptedModel(stock, choose_operators(stock.device, stock.dtype), shards)
    backend, reason, cache_shape = _checked_backend(model, probe, recurrent)
    connect_routing(model, backend, probe.sequences[0])
    if recorded := model.routing.recorded:
        cache_shape = replace(cache_shape, token_bytes=cache_shape.token_bytes + recorded.token_bytes)
    kernels = Kernels(model, backend, probe, wanted_kernels, choices, poll)
    return CheckedModel(model, backend, reason, cache_shape, probe.activation_bytes(model, backend), kernels)


def _checked_backend(model: AdaptedModel, probe: Probe, recurrent: bool) -> tuple[Backend, str | None, CacheShape]:
    """Return the backend, the reason for any fallback to the plain one, and what the backend caches."""
    stock = model.stock
    AttentionInterface.register(IMPLEMENTATION, attention_hook)
    try:
        model.use_attention(IMPLEMENTATION)
        packed = PackedBackend(model, recurrent)
        probe.check_windows(model, packed)
        if matmul := model.operators.matmul:
            packed.latents.compress_in_training(matmul, model.shards.input_of if model.shards else None)
            model.make_invariant(matmul, partial(probe.run_briefly, packed))
        probe.check_packing(model, packed)
        probe.check_isolation(model, packed)
        cache_shape = probe.check_decoding(packed)
        probe.check_widened(packed)
        model.exact = matmul is not None and probe.is_exact
        if matmul and not model.exact:
            logger.warning("%s gives logprobs whose last bits depend on the batch", type(stock).__name__)
        return packed, None, cache_shape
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
