"""`Engine`, the entry point for training and sampling jobs."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import torch
from torch import Tensor

from .check import CheckedModel, adapt_and_check
from .config import EngineConfig, choose_budgets
from .device_memory import Withheld, measure
from .errors import EngineError
from .kernels.registry import KERNEL_NAMES, Poll
from .lora.adapter import Adapter, Layout, LoraSpec, initial_adapter
from .lora.optimizer import AdamSettings, Factors, TrainState, adamw_step
from .memory.allotment import Allotment, ModelSizes, allot
from .memory.pass_shape import PassShape
from .memory.pool import MemoryPool, Need
from .memory.token_cost import TokenCost
from .model.checksums import describe_tables
from .model.fsdp import ShardedBase
from .model.loading import load_model, load_tokenizer
from .model.shards import Shards
from .out_of_memory import require_device
from .sampling.jobs import SampleJob
from .sampling.prefix_cache import PrefixCache
from .sampling.sampler import Sampler
from .sharded.lead import LeadBackend
from .sharded.orders import Group
from .sharded.rank import Rank
from .training.jobs import TrainJob
from .training.pass_size import default_pass_tokens
from .training.recorded_experts import check_experts
from .training.trainer import Trainer

T = TypeVar("T")


class KvUse(NamedTuple):
    """In tokens."""

    active: int
    cached: int
    limit: int


class Engine:
    """Submit jobs, call `step` while `busy`, and read each job's future. Use it from one thread."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        config: EngineConfig | None = None,
        kernels: Collection[str] | None = None,
        part: tuple[Group, Shards] | None = None,
        base: ShardedBase | None = None,
        poll: Poll | None = None,
    ) -> None:
        """Take over a causal language model that has eager attention and is on the config's device.

        `kernels` names the CUDA kernels to try: by default all of them on CUDA, and none elsewhere. `load` passes
        `part` when the model is sharded, and `model` is then rank 0's shard. With a `base`, the engine may be used only
        inside `round`, of which the caller must first end the one that loading began. Replicas agree on their kernels
        through `poll`.
        """
        config = config or EngineConfig()
        checked = _checked(model, tokenizer, kernels, part and part[1], base, poll, config)
        self._lead, self.base = part and LeadBackend(checked, part[0], config, base), base
        if self._lead:
            checked = replace(checked, backend=self._lead)
        self.sites = checked.model.whole_sites
        self.kernels = checked.kernels
        self.model, self.tokenizer = checked.model, tokenizer
        self.fallback_reason = checked.fallback_reason
        memory = measure(self.model.device)
        if memory and base:
            memory = Withheld(memory, base.gather_bytes)
        sizes = _sizes(checked, gpu=memory is not None)
        if memory:
            allotment = allot(memory.total, memory.idle(), config, sizes)
            if base:  # A resize runs a pass, and could come between two rounds.
                allotment = allotment.frozen()
        else:
            sized = replace(config, pass_tokens=config.pass_tokens or sizes.pass_tokens)
            allotment = Allotment.fixed(choose_budgets(sized, sizes.weight_bytes, sizes.cache))
        allotment = allotment.paced(sizes.cost)
        self.budgets = replace(allotment.training, kv_cache_tokens=allotment.sampling.kv_cache_tokens)
        """Training's budgets, and the KV cache's first size."""
        self.training_length = self.context_length = self.model.context_length
        if config.samples:  # Any one sample must fit the cache, or preemption could not make room for it.
            self.context_length = min(self.context_length, allotment.least_kv_tokens)
        named = self.model.eos_tokens | ({tokenizer.eos_token_id} - {None} if tokenizer else set())
        self.eos = frozenset(token for token in named if 0 <= token < self.model.vocab_size)
        """The tokens that end a sample. A config may name some outside the vocabulary, which masks and vLLM refuse."""
        torch.cuda.empty_cache()  # A KV cache that was cut from the check's freed blocks would pin the rest of them.
        self._sampler = Sampler(checked, allotment.sampling, self.eos, self.decode)
        self._pool = MemoryPool(memory, self.model.device, self._sampler, allotment, sizes.cache, config)
        self._trainer = Trainer(checked, allotment.training, sizes, self._pool)
        self._training_lead = 0.0
        self._sampling_paused = False

    @classmethod
    def load(
        cls,
        name: str,
        config: EngineConfig | None = None,
        group: Group | None = None,
        kernels: Collection[str] | None = None,
        base: ShardedBase | None = None,
        poll: Poll | None = None,
    ) -> Self:
        """Load a model from the Hugging Face hub or a folder, without remote code or pickles.

        In a group this is for rank 0, and the others call `follow` with the same arguments.
        """
        config, part = config or EngineConfig(), (group, Shards(group.mesh)) if group else None
        with _current(config.pick_device()):
            model = load_model(name, config, part and part[1], base)
            return cls(model, load_tokenizer(name, config.revision), config, kernels, part, base, poll)

    @staticmethod
    def follow(
        name: str,
        config: EngineConfig,
        group: Group,
        kernels: Collection[str] | None = None,
        base: ShardedBase | None = None,
        poll: Poll | None = None,
    ) -> Callable[[], NoReturn]:
        """Load this rank's shard, and return its main loop.

        The loop computes this rank's part of every pass, and raises when rank 0 is gone.
        """
        device, shards = config.pick_device(), Shards(group.mesh)
        with _current(device):
            model, tokenizer = load_model(name, config, shards, base), load_tokenizer(name, config.revision)
            rank = Rank(_checked(model, tokenizer, kernels, shards, base, poll, config), shards, base)

        def run() -> NoReturn:
            with _current(device):
                while True:
                    rank.perform(group.receive(device))

        return run

    @contextmanager
    def round(self) -> Iterator[None]:
        """With a sharded base, all data ranks must enter this together, even those that have nothing to compute."""
        if self.base:
            self.base.in_round = True
        yield
        if self.base:
            with _current(self.model.device):
                (self._lead.finish_round if self._lead else self.base.finish)()
            self.base.in_round = False

    def describe_tables(self) -> dict[str, Any]:
        with _current(self.model.device):
            return self._lead.describe_tables() if self._lead else describe_tables(self.model)

    def new_state(self, spec: LoraSpec, seed: int) -> TrainState:
        layout = Layout(spec, self.sites)
        return self.place(lambda: TrainState(initial_adapter(layout, seed, self.model.device)), 4 * layout.size)

    def place(self, make: Callable[[], T], size_bytes: int) -> T:
        """Make room on the device for weights or a state that will stay there, and call `make` to put them there."""
        with _current(self.model.device):
            made = self._pool.place(make, size_bytes)
            if self.base:
                self.base.require_room()
            return made

    def spread(self, state: TrainState) -> TrainState:
        """The state with its moments sharded across the data ranks, if there are several."""
        return state

    def conform(self, state: TrainState, spec: LoraSpec) -> TrainState:
        """Add or drop the scalar head to match `spec`, since a run may start from a checkpoint that differs in that."""
        if state.adapter.layout.spec.scalar_head == spec.scalar_head:
            return state
        return TrainState(state.adapter.with_head(spec.scalar_head))

    def optim_step(self, state: TrainState, settings: AdamSettings) -> tuple[TrainState, float]:
        """The next state, and the gradient's norm before clipping."""
        copies = 1 if state.disposable and state.exp_avg is not None else 3  # The new weights, and new moments.
        update = self.kernels.adam_update
        return self.with_room(lambda: adamw_step(state, settings, update), copies * state.adapter.flat.nbytes)

    def step_range(
        self, weights: Tensor, gradient: Tensor, moments: Tensor | None, factors: Factors
    ) -> tuple[Tensor, Tensor] | None:
        """A data rank's part of a step: new weights and new moments, `[2, values]`, or None if they would overflow."""

        def update() -> tuple[Tensor, Tensor] | None:
            old, own = weights.to(self.model.device), gradient.to(self.model.device)
            after = old.new_zeros(2, len(old)) if moments is None else moments.clone()
            new = self.kernels.adam_update(old, own, after[0], after[1], factors) if len(old) else old
            return None if new is None else (new, after)

        return self.with_room(update, 5 * weights.nbytes)

    def with_room(self, work: Callable[[], T], size_bytes: int) -> T:
        """For the work of a step. Unlike `place`, it borrows the KV cache before it fails."""
        with _current(self.model.device):
            try:
                return self._pool.run(lambda _: work(), Need(size_bytes, last_resort=True))
            except RuntimeError:
                require_device(self.model.device)
                raise

    def submit(self, job: TrainJob | SampleJob) -> None:
        self._check(job)
        if isinstance(job, TrainJob):
            self._trainer.submit(job)
        else:
            self._sampler.submit(job)
            self._pool.expect(job)

    def _check(self, job: TrainJob | SampleJob) -> None:
        if isinstance(job, TrainJob):
            _require_fit(max(len(datum.tokens) for datum in job.datums), self.training_length)
            if job.reads_head:
                _require_head(job.run.state.adapter, "this batch needs a run")
            check_experts(job, self.model.routing.shape)
        else:
            _require_fit(job.longest, self.context_length)
            if job.options.stop_strings and self.tokenizer is None:
                raise EngineError("stop strings need a tokenizer, and this model has none")
            if job.options.score:
                _require_head(job.weights.adapter, "a score needs weights")

    @property
    def busy(self) -> bool:
        return self._trainer.busy or self._sampling

    @property
    def kv_cache(self) -> PrefixCache:
        return self._sampler.scheduler.cache

    @property
    def kv_use(self) -> KvUse:
        """Any thread may read this."""
        cache = self.kv_cache
        return KvUse(cache.capacity - cache.available, cache.evictable, cache.capacity)

    @property
    def unheard_seconds(self) -> float:
        """The longest time that another data rank has been in one pass. Any thread may read this."""
        return 0.0

    @property
    def _sampling(self) -> bool:
        return self._sampler.busy and not self._sampling_paused

    def pause_sampling(self, paused: bool) -> None:
        """Paused samples keep their place and their cache, and take no passes."""
        self._sampling_paused = paused

    def step(self) -> None:
        """Run one pass. When both have work, training and sampling get equal time."""
        contested = self._trainer.busy and self._sampling
        train = self._training_lead < 0 if contested else self._trainer.busy
        started = time.perf_counter()
        with _current(self.model.device):
            if train:
                # A sampling pass may still be running. Its time is sampling's, and its tokens should not wait.
                self._sampler.catch_up()
                self._training_lead -= time.perf_counter() - started
                started = time.perf_counter()
                self._trainer.step()
            else:
                self._pool.prepare_sampling()
                self._sampler.step()
        elapsed = time.perf_counter() - started
        # Work that arrives during a pass has waited for it, so that pass counts even if it began uncontested.
        self._training_lead = self._training_lead * contested + (elapsed if train else -elapsed)

    def drain(self) -> None:
        while self.busy:
            self.step()

    def forget(self, version: str) -> None:
        """Free the cached prefixes of weights that will not be sampled again soon."""
        self._sampler.scheduler.forget(version)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def _checked(
    model: Any,
    tokenizer: Any,
    kernels: Collection[str] | None,
    shards: Shards | None,
    base: ShardedBase | None,
    poll: Poll | None,
    config: EngineConfig,
) -> CheckedModel:
    if kernels is None:
        # A CUDA graph would have to capture the collectives between ranks, and no check covers that.
        barred = {"decode_graphs"} if shards or base else set()
        kernels = {*KERNEL_NAMES} - barred if model.device.type == "cuda" else ()
    with _current(model.device):
        choices = None if shards else config.kernel_choices.get(config.device_name())  # Only rank 0 has the record.
        return adapt_and_check(model, kernels, shards, tokenizer, choices, poll)


def _sizes(checked: CheckedModel, gpu: bool) -> ModelSizes:
    model, ranks = checked.model, checked.model.shards.ranks if checked.model.shards else 1
    return ModelSizes(
        weight_bytes=model.weight_bytes,
        context_length=model.context_length,
        pass_tokens=default_pass_tokens(gpu, model.whole_sites, model.config),
        cache=checked.cache_shape,
        passes=PassShape.of(model.sites, model.config, model.vocab_size, model.dtype.itemsize),
        cost=TokenCost.of(model.whole_sites, model.config, checked.cache_shape, model.dtype.itemsize, gpu, ranks),
        paged=checked.backend.shares,
    )


def _require_fit(length: int, limit: int) -> None:
    if length > limit:
        raise EngineError(f"{length} tokens exceed the context length of {limit}")


def _require_head(adapter: Adapter | None, what: str) -> None:
    if adapter is None or not adapter.layout.spec.scalar_head:
        raise EngineError(f"{what} with a scalar head, which a run gets from scalar_head=True at its creation")


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` current, since Triton and CUDA graphs use the thread's current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
