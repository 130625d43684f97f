"""Progress on stderr: a bar for each run on a terminal, and a line for each step in a log."""

import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from ...runs.pace import clock, rate

RECENT_STEPS = 100
"""The rate is a mean over this many, so that it includes the evaluations and saves between them."""


class Pace:
    """Counts only the steps that this process took, so a resume does not look fast."""

    def __init__(self, total: int) -> None:
        self.total, self._ends = total, deque[float](maxlen=RECENT_STEPS + 1)

    def mark(self, step: int) -> str:
        """Note that `step` has ended, and say how far the run is. The first call starts the clock."""
        self._ends.append(time.monotonic())
        if len(self._ends) == 1:
            return f"step {step}/{self.total}"
        seconds = max((self._ends[-1] - self._ends[0]) / (len(self._ends) - 1), 1e-3)
        return f"step {step}/{self.total}, {rate(seconds)}, {clock(seconds * (self.total - step))} left"


class Display:
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.is_live = self.console.is_interactive
        # On a narrow terminal, the metrics give way first.
        headline = TextColumn("{task.fields[headline]}", markup=False, table_column=Column(ratio=1, no_wrap=True))
        name, pace = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[pace]}")
        self.bars = Progress(name, BarColumn(8), pace, headline, console=self.console, transient=True, expand=True)

    def showing(self) -> AbstractContextManager[object]:
        return self.bars if self.is_live else nullcontext()

    def say(self, text: str, label: str = "", warning: bool = False) -> None:
        line = (label and f"{label}: ") + "Warning: " * warning + text
        self.console.print(line, style="yellow" if warning else None, soft_wrap=True)
