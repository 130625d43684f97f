"""What each token of a long pass costs, in arithmetic and in memory that stays between its slices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tinsmith.protocol.adapter_files import Site

from ..config import Budgets, CacheShape
from ..lora.stacks import chosen_experts
from .pass_shape import FLOAT32_BYTES

SOFTMAX_WORK = 32
"""A score's exponential and sums take about as long as this many multiply-adds."""
SLICE_WORK = {False: 4 * 10**9, True: 5 * 10**13}
"""On a CPU and on a GPU, forward multiply-adds that train in well under a second. No slice shrinks below this."""


class _Heads(NamedTuple):
    """One layer's query heads."""

    number: int
    key_size: int
    value_size: int
    expanded: bool = False
    """Whether each head has keys and values of its own in training, where the KV cache has one latent for all."""

    @classmethod
    def of(cls, config: Any, expands: bool) -> "_Heads":
        number = getattr(config, "num_attention_heads", None) or 1
        if not (latent := getattr(config, "kv_lora_rank", None)):
            return cls(number, size := getattr(config, "head_dim", None) or config.hidden_size // number, size)
        if expands:
            return cls(number, config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim, True)
        return cls(number, latent + config.qk_rope_head_dim, latent + config.qk_rope_head_dim)

    @property
    def pair_work(self) -> int:
        return self.number * (self.key_size + self.value_size + SOFTMAX_WORK)


@dataclass(frozen=True)
class TokenCost:
    """Estimates, which follow from the model and the settings alone. Work is counted in forward multiply-adds."""

    work: int
    """That which does not grow with the context."""
    pair_work: int
    """For each earlier token, in the layers that attend to the whole context."""
    slice_work: int
    key_bytes: int
    """Keys, values and the final features, on one rank."""
    gradient_bytes: int
    """For the gradients of those."""
    output_bytes: int
    """The outputs of attention over the whole context."""
    state_bytes: int
    """The recurrent layers' states, which are kept once for each slice."""

    @classmethod
    def of(
        cls, sites: Sequence[Site], config: Any, cache: CacheShape, item_bytes: int, gpu: bool, ranks: int
    ) -> "TokenCost":
        """`sites` are those of the whole model, and `config` is that of its text model."""
        expands = gpu or item_bytes != FLOAT32_BYTES  # Only the CPU's kernels train on MLA's latents as they are.
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        layers = list(zip(kinds, config.per_layer_config, strict=False))
        full = [_Heads.of(own, expands) for kind, own in layers if kind in ("full_attention", "hybrid")]
        sliding = [_Heads.of(own, expands) for kind, own in layers if kind == "sliding_attention"]
        key_bytes = cache.token_bytes + cache.window_token_bytes
        if any(own.expanded for own in full):
            key_bytes = sum(own.number * (own.key_size + own.value_size) for own in full) * item_bytes // ranks
        key_bytes += config.hidden_size * item_bytes
        products = sum(site.inputs * site.outputs * (chosen_experts(config) if site.stack else 1) for site in sites)
        return cls(
            work=products + cache.window * sum(own.pair_work for own in sliding),
            pair_work=max(1, sum(own.pair_work for own in full)),
            slice_work=SLICE_WORK[gpu],
            key_bytes=key_bytes,
            gradient_bytes=key_bytes // item_bytes * FLOAT32_BYTES,
            output_bytes=sum(own.number * (own.value_size * item_bytes + FLOAT32_BYTES) for own in full) // ranks,
            state_bytes=cache.state_bytes,
        )

    def paced(self, budgets: Budgets) -> Budgets:
        """A pass shrinks once attention would double its time, unless it is very quick all the same."""
        work = max(self.work, self.slice_work // (2 * budgets.pass_tokens))
        return replace(budgets, even_context=max(1, work // self.pair_work))
