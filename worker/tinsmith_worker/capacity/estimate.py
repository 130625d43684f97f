"""Estimates the memory that one rank needs for a workload. docs/scaling.md compares estimates with measurements."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..engine.config import EngineConfig, budgets_within
from ..engine.errors import EngineError
from ..engine.layers.quantized import BYTES_PER_VALUE
from ..engine.training.pass_size import default_pass_tokens
from .footprint import Footprint

RANKS = (1, 2, 4, 8, 16, 32, 64)
CPU_RUNTIME = 380 << 20
"""Python, torch and transformers."""
GPU_RUNTIME = 2 << 30
"""The CUDA context, workspaces and graphs, and the allocator's fragmentation."""
STATE_COPIES = 4
"""Adapter-sized tensors per run: the weights, their gradient and Adam's two moments."""
PASS_COPIES = 1
"""A pass keeps each run's gradient apart until it has succeeded. Between passes, a step's new weights take as much."""
SAMPLER_COPIES = 2
"""A new weight version arrives while the previous one is still in use."""
LOGIT_COPIES = 3


@dataclass(frozen=True)
class Hardware:
    gpu: bool
    item_bytes: int
    """Bytes per element of the base model's dtype."""
    memory_bytes: int
    started: bool = False
    """Whether the CUDA context already exists, so that `memory_bytes` is the memory left free beside it."""


@dataclass(frozen=True)
class Work:
    runs: int = 0
    lora_rank: int = 16
    context: int = 0
    """The longest sequence to train on."""
    kv_cache_tokens: int = 0
    role: str = "both"
    expert_rank: int | None = None
    quantize: str | None = None


@dataclass(frozen=True)
class Estimate:
    ranks: int
    runtime: int
    weights: int
    adapters: int
    kv_cache: int
    """With the recurrent layers' states."""
    logits: int
    activations: int
    least_adapters: int
    """Adapter memory if no two runs share a pass."""
    least_activations: int
    """Activation memory if every layer is recomputed in the backward pass."""
    loading: int
    """Peak memory while the model loads."""

    @property
    def total(self) -> int:
        return max(self.loading, self._standing + self.adapters + self.activations)

    @property
    def least(self) -> int:
        return max(self.loading, self._standing + self.least_adapters + self.least_activations)

    @property
    def _standing(self) -> int:
        return self.runtime + self.weights + self.kv_cache + self.logits


def estimate(model: Footprint, hardware: Hardware, work: Work) -> Estimate:
    item, trains = hardware.item_bytes, work.runs > 0 and work.role != "sample"
    runtime = GPU_RUNTIME * (not hardware.started) if hardware.gpu else CPU_RUNTIME
    quantized = model.quantizable if work.quantize else 0
    read = (model.parameters - quantized) * item + int(quantized * BYTES_PER_VALUE.get(work.quantize or "", 0))
    # A quantized weight is unpacked for each product. A CPU keeps the others in bfloat16, if that is exact.
    weights = read + model.unpacked * item * bool(quantized)
    weights -= 2 * max(0, model.packable - quantized) * (not hardware.gpu and item == 4)
    pass_tokens = default_pass_tokens(hardware.gpu, model.sites, model.outline.config.get_text_config())
    kept, passing = model.kept_per_token, model.passing_per_token
    whole_weight = not hardware.gpu and (model.ranks > 1 or bool(quantized))
    # The rows of logits and the recurrent states are no settings. The engine takes them from what the weights leave.
    cache, config = model.cache(item), EngineConfig(pass_tokens=pass_tokens, kv_cache_tokens=work.kv_cache_tokens)
    budgets = budgets_within(max(0, hardware.memory_bytes - runtime - read), hardware.gpu, config, cache)
    cached = cache.kv_bytes(work.kv_cache_tokens, pass_tokens, budgets.max_sequences)
    cached += budgets.state_slots * cache.state_bytes
    return Estimate(
        ranks=model.ranks,
        runtime=runtime,
        weights=weights,
        adapters=_adapter_bytes(model, hardware, work, together=work.runs),
        kv_cache=cached if work.kv_cache_tokens and work.role != "train" else 0,
        logits=LOGIT_COPIES * budgets.logit_rows * model.vocabulary * 4 * (work.runs > 0),
        activations=max(work.context, pass_tokens) * (kept + passing) * item * trains,
        least_adapters=_adapter_bytes(model, hardware, work, together=1),
        least_activations=work.context * (model.layers * model.hidden + kept // model.layers + passing) * item * trains,
        loading=runtime + read + model.largest * item * whole_weight,
    )


def _adapter_bytes(model: Footprint, hardware: Hardware, work: Work, together: int) -> int:
    """`together` runs share a pass."""
    if not work.runs:
        return 0
    if work.role == "sample":
        wholes = parts = work.runs * SAMPLER_COPIES
    else:
        versions = 1 if work.role == "train" else SAMPLER_COPIES
        wholes = work.runs * (STATE_COPIES + versions - 1) + together * PASS_COPIES
        wholes += model.ranks > 1  # The ranks' gradients are summed into one more.
        wholes += STATE_COPIES * (not hardware.gpu)  # A snapshot that a step overtakes goes on from host memory.
        parts = work.runs * versions + together * PASS_COPIES
    whole, part = (model.adapter(work.lora_rank, whole, work.expert_rank) for whole in (True, False))
    return 4 * (wholes * whole + parts * part * (model.ranks > 1))


def until_it_fits(outline: Any, hardware: Hardware, work: Work) -> Iterator[Estimate]:
    """Yield estimates for more and more ranks, until the work fits without recomputing activations.

    Rank counts that the model cannot be sharded over are skipped.
    """
    for ranks in RANKS:
        with suppress(EngineError):
            yield (found := estimate(Footprint.of(outline, ranks), hardware, work))
            if found.total <= hardware.memory_bytes:
                return
