"""Estimates the memory that one rank needs for a workload. docs/scaling.md compares estimates with measurements."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..engine.config import EngineConfig, budgets_within, context_length
from ..engine.device_memory import GPU_RUNTIME, spare_bytes
from ..engine.errors import EngineError
from ..engine.layers.quantized import BYTES_PER_VALUE
from ..engine.memory.allotment import Allotment, ModelSizes, allot
from ..engine.memory.pass_shape import FLOAT32_BYTES, PassShape
from ..engine.memory.token_cost import TokenCost
from ..engine.training.pass_size import default_pass_tokens
from ..engine.training.slicing import Slicing
from .footprint import Footprint
from .layout import RankLayout

RANKS = (1, 2, 4, 8, 16, 32, 64)
CPU_RUNTIME = 380 << 20
"""Python, torch and transformers."""
GPU_HOST_RUNTIME = 4 << 30
"""What a GPU's worker takes of its host: Python, CUDA's libraries, Triton's compiler and pinned buffers."""
LOADING_COPIES = 3
"""Of the weight that is being read: as it is stored, converted, and cut or quantized. Each is at most float32."""
STATE_COPIES = 4
"""Adapter-sized tensors per run: the weights, their gradient and Adam's two moments."""
MOMENTS = 2
PASS_COPIES = 1
"""A pass keeps each run's gradient apart until it has succeeded. Between passes, a step's new weights take as much."""
SAMPLER_COPIES = 2
"""A new weight version arrives while the previous one is still in use."""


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
    fixed_cache: bool = True
    """If False, a GPU's cache follows the work, and `kv_cache_tokens` is only what the samples would like."""


@dataclass(frozen=True)
class Estimate:
    layout: RankLayout
    runtime: int
    weights: int
    adapters: int
    kv_cache: int
    """With the recurrent layers' states."""
    logits: int
    activations: int
    least_adapters: int
    """Adapter memory if no two runs share a pass."""
    least_kv_cache: int
    """The KV cache's memory once it has given back all that it can."""
    least_activations: int
    """Activation memory if every layer is recomputed in the backward pass, and slices keep only what they must."""
    loading: int
    """Peak memory while the model loads."""
    host: int
    """The host memory that a rank on a GPU needs, without that for offloaded runs. Zero on a CPU."""
    fixed_cache: bool
    context_length: int
    """The longest sample."""
    kv_tokens: int
    """The most that the cache can hold, with no adapter on the device."""
    kv_tokens_beside_adapters: int
    max_sequences: int

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    @property
    def total(self) -> int:
        return max(self.loading, self._standing + self.kv_cache + self.adapters + self.activations)

    @property
    def least(self) -> int:
        return max(self.loading, self._standing + self.least_kv_cache + self.least_adapters + self.least_activations)

    @property
    def _standing(self) -> int:
        return self.runtime + self.weights + self.logits


def estimate(model: Footprint, hardware: Hardware, work: Work, data: int = 1, sharded: bool = False) -> Estimate:
    """For rank 0 of `data` replicas, each of which has the footprint's ranks."""
    item, trains = hardware.item_bytes, work.runs > 0 and work.role != "sample"
    runtime = GPU_RUNTIME * (not hardware.started) if hardware.gpu else CPU_RUNTIME
    read, weights = _sharded_bytes(model, hardware, work, data) if sharded else _replicated_bytes(model, hardware, work)
    sizes, samples = model_sizes(model, hardware, read), work.role != "train"
    if sharded:  # Its cache keeps its first size, which had better be the size that the work needs.
        fixed = work.fixed_cache or work.kv_cache_tokens >= work.context
        allotment = _allotment(sizes, hardware, replace(work, fixed_cache=fixed)).frozen()
    else:
        allotment = _allotment(sizes, hardware, work)
    sampling, adapters = allotment.sampling, _adapter_bytes(model, hardware, work, data, together=work.runs)
    states = sampling.state_slots * sizes.cache.state_bytes

    def cache_bytes(tokens: int) -> int:
        cached = sizes.cache.kv_bytes(tokens, sampling.pass_tokens, sampling.max_sequences) + states
        return cached if work.kv_cache_tokens and samples else 0

    def tokens_beside(held: int) -> int:
        room = spare_bytes(hardware.memory_bytes, read) - allotment.sampling_bytes - states - held
        return least_tokens if fixed else max(least_tokens, sizes.cache.tokens_within(room, sampling))

    least_tokens = allotment.least_kv_tokens
    fixed = least_tokens == allotment.most_kv_tokens
    if trains:
        kept, passing = model.kept_per_token, model.passing_per_token
        activations = max(work.context, sizes.pass_tokens) * (kept + passing) * item
        recomputing = (model.layers * model.hidden + kept // model.layers + passing) * item
        least_activations = work.context * recomputing
        slicing = Slicing(sizes.cost, sizes.cost.paced(allotment.training), kept * item)
        possible = not hardware.gpu or (item < FLOAT32_BYTES and not sizes.cache.window)
        if possible and work.context and slicing.is_long(work.context, work.context):
            held = slicing.least_bytes(work.context, len(slicing.bounds(np.arange(work.context))) - 1, backward=True)
            activations, sliced = activations + held, held + slicing.rows * recomputing
            # Only a GPU notices that slices do not fit, and then runs the datum whole.
            least_activations = min(sliced, least_activations) if hardware.gpu else sliced
    else:
        activations = least_activations = sampling.pass_tokens * sizes.passes.layer_token_bytes * (work.runs > 0)
    logit_rows = (allotment.training if trains else sampling).logit_rows
    whole_weight = not hardware.gpu and (model.ranks > 1 or sharded or bool(work.quantize))
    return Estimate(
        layout=RankLayout(data, model.ranks, sharded),
        runtime=runtime,
        weights=weights,
        adapters=adapters,
        kv_cache=cache_bytes(max(least_tokens, work.kv_cache_tokens)),
        logits=logit_rows * sizes.passes.logit_row_bytes * (work.runs > 0),
        activations=activations,
        least_adapters=_adapter_bytes(model, hardware, work, data, together=1),
        least_kv_cache=cache_bytes(least_tokens),
        least_activations=least_activations,
        loading=runtime + read + model.largest * item * whole_weight,
        host=_host_bytes(model, work, data) * hardware.gpu,
        fixed_cache=fixed,
        context_length=min(sizes.context_length, least_tokens) if samples else sizes.context_length,
        kv_tokens=tokens_beside(0) * samples,
        kv_tokens_beside_adapters=tokens_beside(adapters) * samples,
        max_sequences=sampling.max_sequences,
    )


def _replicated_bytes(model: Footprint, hardware: Hardware, work: Work) -> tuple[int, int]:
    """The weights as they are read, and as the engine works with them."""
    item, quantized = hardware.item_bytes, model.quantizable if work.quantize else 0
    read = (model.parameters - quantized) * item + int(quantized * BYTES_PER_VALUE.get(work.quantize or "", 0))
    # A quantized weight is unpacked for each product. A CPU keeps the others in bfloat16, if that is exact.
    saved = 2 * max(0, model.packable - quantized) * (not hardware.gpu and item == 4)
    return read, read + model.unpacked * item * bool(quantized) - saved


def _sharded_bytes(model: Footprint, hardware: Hardware, work: Work, data: int) -> tuple[int, int]:
    """Likewise. A gathered unit lies beside the buffer that it arrived in, and then beside one unpacked weight."""
    item = hardware.item_bytes
    plain = 2 if model.packable else item
    packed = BYTES_PER_VALUE.get(work.quantize or "", plain)
    units = [int((unit.parameters - unit.quantizable) * plain + unit.quantizable * packed) for unit in model.units]
    read = (model.parameters - sum(unit.parameters for unit in model.units)) * item + sum(units) // data
    in_place = not hardware.gpu and item == FLOAT32_BYTES  # The CPU's kernels unpack only what is quantized.
    unpacked = model.unpacked * bool(work.quantize) if in_place else model.gathered
    return read, read + max(units) + max(*units, unpacked * item)


def model_sizes(model: Footprint, hardware: Hardware, weight_bytes: int) -> ModelSizes:
    config, cache = model.outline.config.get_text_config(), model.cache(hardware.item_bytes)
    return ModelSizes(
        weight_bytes=weight_bytes,
        context_length=context_length(config),
        pass_tokens=default_pass_tokens(hardware.gpu, model.sites, config),
        cache=cache,
        passes=PassShape.of(model.sites, config, model.vocabulary, hardware.item_bytes),
        cost=TokenCost.of(model.whole_sites, config, cache, hardware.item_bytes, hardware.gpu, model.ranks),
    )


def _allotment(sizes: ModelSizes, hardware: Hardware, work: Work) -> Allotment:
    """What the engine would choose. The cache is fixed if the engine's own choice could not hold the work's context."""
    config, total = EngineConfig(samples=work.role != "train", trains=work.role != "sample"), hardware.memory_bytes
    fixed = replace(config, kv_cache_tokens=work.kv_cache_tokens)
    if not hardware.gpu:
        spare = max(0, total - CPU_RUNTIME - sizes.weight_bytes)
        return Allotment.fixed(budgets_within(spare, False, replace(fixed, pass_tokens=sizes.pass_tokens), sizes.cache))
    own = allot(total, total, config, sizes)
    enough = own.least_kv_tokens >= min(work.context, sizes.context_length)
    return own if enough and not work.fixed_cache else allot(total, total, fixed, sizes)


def _host_bytes(model: Footprint, work: Work, data: int) -> int:
    """Each resident run can have a state on its way to or from storage, and each sampler its weights."""
    copies = {"sample": SAMPLER_COPIES, "train": STATE_COPIES}.get(work.role, STATE_COPIES + SAMPLER_COPIES)
    copies += data * (data > 1 and work.role != "sample")  # The gradient, and the other replicas' shares of the next.
    moving = work.runs and work.runs * copies * model.adapter(work.lora_rank, True, work.expert_rank)
    return GPU_HOST_RUNTIME + 4 * max(LOADING_COPIES * model.largest, moving)


def _adapter_bytes(model: Footprint, hardware: Hardware, work: Work, data: int, together: int) -> int:
    """`together` runs share a pass, or on a worker that only samples, change their weights at once."""
    if not work.runs:
        return 0
    wholes: float
    if work.role == "sample":
        wholes = parts = work.runs + together * (SAMPLER_COPIES - 1)
    else:
        versions = 1 if work.role == "train" else SAMPLER_COPIES
        wholes = work.runs * (STATE_COPIES + versions - 1) + together * PASS_COPIES
        wholes += model.ranks > 1  # The ranks' gradients are summed into one more.
        wholes += STATE_COPIES * (not hardware.gpu)  # A snapshot that a step overtakes goes on from host memory.
        if data > 1:
            wholes -= work.runs * MOMENTS * (1 - 1 / data)
            wholes += MOMENTS / data + 1  # A step's new moments, and a share that is handed out ahead.
            # The run's gradient is then in host memory, and the copy on the device is that of this rank's share.
            wholes += together * data * (not hardware.gpu)
        parts = work.runs * versions + together * PASS_COPIES
    whole, part = (model.adapter(work.lora_rank, whole, work.expert_rank) for whole in (True, False))
    return int(4 * (wholes * whole + parts * part * (model.ranks > 1)))


def needs_shards(model: Footprint, hardware: Hardware, work: Work, data: int) -> bool:
    """Whether a replicated base would leave no room for the work, and a sharded one would leave more."""
    replicated, sharded = (estimate(model, hardware, work, data, each).least for each in (False, True))
    return data > 1 and replicated > max(sharded, hardware.memory_bytes)


def until_it_fits(outline: Any, hardware: Hardware, work: Work, like: RankLayout | None = None) -> Iterator[Estimate]:
    """Yield estimates for more and more ranks, until the work fits without recomputing activations.

    They are data ranks if `like` has several, and otherwise tensor ranks. Unsuitable counts are skipped.
    """
    layouts = [RankLayout(tensor=ranks) for ranks in RANKS]
    for layout in [replace(like, data=count) for count in RANKS[1:]] if like and like.data > 1 else layouts:
        with suppress(EngineError):
            model = Footprint.of(outline, layout.tensor)
            yield (found := estimate(model, hardware, work, layout.data, layout.sharded))
            if found.total <= hardware.memory_bytes:
                return
