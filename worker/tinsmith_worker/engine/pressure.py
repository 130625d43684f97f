"""Running out of memory makes passes smaller for a while."""

from dataclasses import replace

import torch

from .config import Budgets
from .errors import EngineError

CALM_PASSES = 200
"""After this many passes without trouble, the budgets double again. The shortage may have been another process's."""


def is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator has no error class of its own.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def out_of_memory(what: str) -> EngineError:
    return EngineError(f"the worker is out of memory even with {what} in a pass of its own")


class Pressure:
    def __init__(self, budgets: Budgets) -> None:
        self._full = self.budgets = budgets
        self._halvings = self._calm = 0

    def shrink(self, below_tokens: int) -> None:
        """Halve the budgets, as often as it takes to rule out a pass of this size."""
        self._set(max(self._halvings + 1, (self._full.pass_tokens // max(below_tokens, 1)).bit_length()))

    def relax(self) -> None:
        self._calm += 1
        if self._halvings and self._calm >= CALM_PASSES:
            self._set(self._halvings - 1)

    def forget(self) -> None:
        """Work that fits no budget was the cause, and it is gone."""
        self._set(0)

    @property
    def exhausted(self) -> bool:
        return self.budgets.pass_tokens == self.budgets.max_sequences == self.budgets.logit_rows == 1

    def _set(self, halvings: int) -> None:
        sizes = {name: getattr(self._full, name) for name in ("pass_tokens", "max_sequences", "logit_rows")}
        self._halvings, self._calm = min(halvings, max(sizes.values()).bit_length()), 0
        self.budgets = replace(self._full, **{name: max(1, size >> halvings) for name, size in sizes.items()})
