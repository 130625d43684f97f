"""Puts the CUDA kernels into a model, and keeps track of which are in use and why the others are not."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..config import CacheShape
from ..errors import EngineError
from ..lora.optimizer import AdamUpdate, plain_update
from ..model.adapted import AdaptedModel
from ..model.backends import Backend
from ..model.shards import Shards
from .cuda.choice import Choices
from .cuda.install import KERNELS
from .cuda.kernel import Kernel, Probe, Unsuited

logger = logging.getLogger(__name__)

KERNEL_NAMES = tuple(kernel.name for kernel in KERNELS)

Poll = Callable[[object], list[Any]]
"""Every replica gives a value, and gets those of all replicas in their order."""


class _Vetoed(EngineError):
    pass


@dataclass
class _Together:
    """A `Probe` for a sharded model.

    Ranks vote before each model check, since a rank whose own check has failed would never join its collectives.
    """

    probe: Probe
    shards: Shards | None

    def vote(self, fine: bool) -> None:
        if self.shards and not self.shards.all_agree(fine) and fine:
            raise _Vetoed("it failed on another rank")

    def check_packing(self, model: AdaptedModel, backend: Backend) -> None:
        self.vote(True)
        self.probe.check_packing(model, backend)

    def check_decoding(self, backend: Backend) -> CacheShape:
        self.vote(True)
        return self.probe.check_decoding(backend)


class Kernels:
    def __init__(
        self,
        model: AdaptedModel,
        backend: Backend,
        probe: Probe,
        wanted: Collection[str],
        recorded: Mapping[str, str] | None = None,
        poll: Poll | None = None,
    ) -> None:
        """`recorded` is the `choices.made` of an earlier load on the same kind of device."""
        if unknown := ", ".join(sorted(set(wanted) - set(KERNEL_NAMES))):
            raise EngineError(f"there is no kernel {unknown}; the kernels are {', '.join(KERNEL_NAMES)}")
        self.adam_update: AdamUpdate = plain_update
        # Ranks that each timed for themselves could choose differently, and only one choice is recorded.
        self.choices = Choices(recorded or {}, timed=model.device.type == "cuda" and not model.shards)
        self.inactive: dict[str, str] = {}
        """For each wanted kernel that is not in use, the reason."""
        self._undo: dict[str, ExitStack] = {}
        together = _Together(probe, model.shards)
        for kind in (kind for kind in KERNELS if kind.name in wanted):
            attempt = partial(self._attempt, kind, model, backend, together)
            attempt()
            if poll:
                self._agree(kind.name, attempt, poll)

    def _attempt(self, kind: type[Kernel], model: AdaptedModel, backend: Backend, together: _Together) -> None:
        undo = self._undo[kind.name] = ExitStack()
        kernel = kind(self, model, backend, together, undo)
        try:
            kernel.find()
            kernel.check()
            kernel.install()
            kernel.check_model()
            together.vote(True)
        except _Vetoed as error:
            self.drop(kernel.name, error)
        except Exception as error:  # A compiler, a driver or model code can fail in any way.
            together.vote(False)
            self.drop(kernel.name, error)

    def _agree(self, name: str, attempt: Callable[[], None], poll: Poll) -> None:
        """All replicas take the first one's candidate, or none has the kernel. Otherwise they would round apart."""
        first = poll(own := self.choices.made.get(name))[0]
        if own and first and own != first:
            logger.info("%s uses %s instead of %s, as the first replica does", name, first, own)
            self._undo.pop(name, ExitStack()).close()
            self.inactive.pop(name, None)
            self.choices.recorded[name] = first
            attempt()
        outcomes = poll([self.choices.made.get(name), name in self._undo])
        if any(each != outcomes[0] for each in outcomes):
            self.drop(name, EngineError("the replicas cannot all use it in the same way"))

    @property
    def active(self) -> tuple[str, ...]:
        return tuple(self._undo)

    def drop(self, name: str, error: Exception) -> None:
        """Put the reference implementation back."""
        if name in self._undo:
            self._undo.pop(name).close()
            self.inactive[name] = str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
            level = logging.INFO if isinstance(error, Unsuited) else logging.WARNING
            message = "the kernel %s is off and its reference implementation takes over: %s"
            logger.log(level, message, name, self.inactive[name])
