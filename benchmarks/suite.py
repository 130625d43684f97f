"""What the workloads share: the settings, the inputs, and the way to run sides."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from transformers import AutoConfig

from tinsmith.errors import TinsmithError
from tinsmith_service.local.backing import require_programs

from . import random_models
from .flops import Flops
from .inputs import Inputs
from .measure import BenchmarkError, Job, Measurement, SideProcess, alone, alternate
from .results import Result
from .work import RANK, Groups, Sizes, Tokens

OURS = "Tinsmith"


@dataclass(frozen=True)
class Settings:
    model: str
    repeats: int = 3
    peers: bool = True
    gsm8k: Path | None = None
    llama_cpp: Path | None = None
    sizes: Sizes = field(default_factory=Sizes)
    matrix_size: int = 2048
    smoke: bool = False
    """Use the one model and the same processes for everything. It starts far sooner, and its figures mean nothing."""


class Suite(ExitStack):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings, self.sizes, self.model = settings, settings.sizes, settings.model
        self.turns = 1 + settings.repeats
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.inputs = Inputs(self.model)
        self.config = AutoConfig.from_pretrained(self.model)
        self.flops = Flops.of(self.config, RANK)
        self.results: dict[str, Result] = {}
        self.matrix_rate = 0.0
        """The machine's best FLOP/s so far, from which floors follow."""
        self._sides: list[SideProcess] = []
        self._cluster: SideProcess | None = None
        self.callback(self._end_sides)
        self.callback(self._end_cluster)

    @cached_property
    def tiny_model(self) -> str:
        return self.model if self.settings.smoke else random_models.llama(self.folder / "tiny", width=32, layers=2)

    @cached_property
    def small_model(self) -> str:
        """Quick to train, but with adapters of 1.3 MB, so that keeping hundreds of them would show."""
        return self.model if self.settings.smoke else random_models.llama(self.folder / "small", width=256, layers=4)

    @cached_property
    def long_model(self) -> str:
        """The tiny model, with a longer context."""
        context = self.sizes.longest_datum_tokens
        return self.model if self.settings.smoke else random_models.llama(self.folder / "long", 32, 2, context)

    @cached_property
    def hybrid_model(self) -> str:
        return random_models.hybrid(self.folder / "hybrid", self.sizes.hybrid, self.inputs.tokenizer)

    @cached_property
    def mixture_model(self) -> str:
        return random_models.mixture(self.folder / "mixture", self.sizes.mixture, self.inputs.tokenizer)

    def prompts(self, groups: Groups, times: int = 1) -> list[list[Tokens]]:
        """For each turn, fresh prompts for `times` as many groups."""
        return [self.inputs.prompts(times * groups.prompts, groups.prompt_tokens) for _ in range(self.turns)]

    def measure(
        self, ours: Job, peers: Mapping[str, Job] | None = None, warm_up: bool = True
    ) -> dict[str, Measurement]:
        """A side whose title starts with `OURS` is a variant of Tinsmith, so it runs even when peers are left out."""
        self._end_cluster()
        others = {title: job for title, job in (peers or {}).items() if self.settings.peers or title.startswith(OURS)}
        jobs = {OURS: ours, **others}
        with ExitStack() as ending:
            ending.callback(self._end_sides)
            self._sides += [SideProcess() for _ in range(len(jobs) - len(self._sides))]
            sides = dict(zip(jobs, self._sides, strict=False))
            for title, side in sides.items():
                side.start(jobs[title])
            measurements = alternate(sides, warm_up)
            if self.settings.smoke:
                ending.pop_all()
        return measurements

    def measure_cluster(self, job: Job, shared: bool = False, warm_up: bool = False) -> Measurement:
        """A cluster is slow to start, so consecutive `shared` jobs reuse the same cluster."""
        try:
            require_programs()
        except TinsmithError as error:
            raise BenchmarkError(str(error)) from None
        if not shared:
            self._end_cluster()
        self._cluster = side = self._cluster or SideProcess()
        with ExitStack() as ending:
            ending.callback(self._end_cluster)
            side.start(job)
            measurement = alone(side, warm_up)
            if shared:
                ending.pop_all()
        return measurement

    def measure_alone(self, job: Job, warm_up: bool = False) -> Measurement:
        """For a job that starts and stops services of its own."""
        self._end_cluster()
        with closing(SideProcess()) as side:
            side.start(job)
            return alone(side, warm_up)

    def _end_sides(self) -> None:
        while self._sides:
            self._sides.pop().close()

    def _end_cluster(self) -> None:
        if self._cluster:
            self._cluster.close()
            self._cluster = None
