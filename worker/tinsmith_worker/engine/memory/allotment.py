"""How an engine divides a GPU's memory at the start. `tinsmith plan` uses the same arithmetic."""

from dataclasses import dataclass, replace

from ..config import MOST_KV_TOKENS, Budgets, CacheShape, EngineConfig, budgets_within
from ..device_memory import headroom, spare_bytes
from .pass_shape import PassShape
from .token_cost import TokenCost

LEAST_PREFILL_TOKENS = 2048
"""A GPU's products reach full speed at about this many rows."""
PREFILL_SHARE = 32
"""A prefill pass is made smaller if it would take more than one part in this many of the spare memory."""


@dataclass(frozen=True)
class ModelSizes:
    """On one rank."""

    weight_bytes: int
    context_length: int
    pass_tokens: int
    """The default."""
    cache: CacheShape
    passes: PassShape
    cost: TokenCost
    paged: bool = True
    """False on the plain path, where each sequence allocates its own cache, and the budget only counts tokens."""


@dataclass(frozen=True)
class Allotment:
    training: Budgets
    sampling: Budgets
    """With the KV cache's first size."""
    least_kv_tokens: int
    """Samples can count on this many, so it bounds their length."""
    most_kv_tokens: int
    sampling_bytes: int = 0
    """What a sampling pass needs beside the cache."""

    @classmethod
    def fixed(cls, budgets: Budgets) -> "Allotment":
        return cls(budgets, budgets, budgets.kv_cache_tokens, budgets.kv_cache_tokens)

    def frozen(self) -> "Allotment":
        """With a KV cache that keeps its first size."""
        tokens = self.sampling.kv_cache_tokens
        return replace(self, least_kv_tokens=tokens, most_kv_tokens=tokens)

    def paced(self, cost: TokenCost) -> "Allotment":
        """With passes that shrink where the context is long."""
        return replace(self, training=cost.paced(self.training), sampling=cost.paced(self.sampling))


def allot(total: int, idle: int, config: EngineConfig, model: ModelSizes) -> Allotment:
    """Training's sizes ignore `idle`, since a restarted worker must cut batches as its predecessor did."""
    spare, cache, shape = spare_bytes(total, model.weight_bytes), model.cache, model.passes
    training = budgets_within(spare, True, replace(config, pass_tokens=config.pass_tokens or model.pass_tokens), cache)
    prefill = training.pass_tokens
    while prefill >= 2 * LEAST_PREFILL_TOKENS and prefill * shape.layer_token_bytes > spare // PREFILL_SHARE:
        prefill //= 2
    sampling = budgets_within(min(spare, idle), True, replace(config, pass_tokens=config.pass_tokens or prefill), cache)
    sampling = replace(sampling, logit_rows=config.logit_rows or min(sampling.logit_rows, sampling.max_sequences))
    working = sampling.pass_tokens * shape.layer_token_bytes + sampling.logit_rows * shape.logit_row_bytes
    share = sampling.kv_cache_tokens
    if config.kv_cache_tokens or not (config.samples and model.paged):
        return Allotment(training, sampling, share, share, working)
    if not config.trains:
        room = min(spare, idle - headroom(total)) - working - sampling.state_slots * cache.state_bytes
        sampling = cache.resized(sampling, max(share, cache.tokens_within(room, sampling)))
    return Allotment(training, sampling, min(share, model.context_length), MOST_KV_TOKENS, working)
