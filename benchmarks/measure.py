"""Runs each side (Tinsmith or a peer library) in its own process.

Sides take turns step by step, so that drift in the host's speed affects them equally.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from . import memory
from .work import Reading

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


class BenchmarkError(Exception):
    """A side failed, or did other work than it was given."""


class Job:
    """A function under `sides`, such as `ours.rl.run`, and its arguments after `turns`."""

    def __init__(self, function: str, **arguments: Any) -> None:
        self.function, self.arguments = function, arguments


@dataclass
class Measurement:
    warm_up: Reading | None = None
    repeats: list[Reading] = field(default_factory=list)
    peak_bytes: int = 0

    def each(self, name: str) -> list[float]:
        return [reading[name] for reading in self.repeats]

    def median(self, name: str) -> float:
        return statistics.median(self.each(name))

    def require(self, name: str, expected: list[int]) -> None:
        """A side that did less work must not be reported as faster."""
        if self.each(name) != expected:
            raise BenchmarkError(f"a side reports {name} of {self.each(name)}; the work has {expected}")


class SideProcess:
    def __init__(self) -> None:
        self._channel, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.sides", str(theirs.fileno())],
                cwd=Path(__file__).parent.parent,
                env=os.environ | QUIET,
                pass_fds=[theirs.fileno()],
                stdout=sys.__stderr__,
            )
        self._function = ""

    def start(self, job: Job) -> None:
        self._function = job.function
        self._send((job.function, job.arguments))

    def wants_turn(self) -> bool:
        """Waits until the side is idle. Returns False if its job is over."""
        return bool(self._receive())

    def turn(self) -> Reading:
        self._send(None)
        return dict(self._receive())

    def processes(self) -> list[int]:
        return sorted(memory.family(self._process.pid))

    def close(self) -> None:
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.terminate()
        self._process.wait()

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # The next receive reports how the process ended.
            self._channel.send(message)

    def _receive(self) -> Any:
        try:
            return self._channel.recv()
        except (EOFError, ConnectionError):
            raise BenchmarkError(f"{self._function} ended with exit code {self._process.wait()}") from None


def alone(side: SideProcess, warm_up: bool) -> Measurement:
    """Run one started job to its end. Its processes come and go, so no peak memory is recorded."""
    readings = []
    while side.wants_turn():
        readings.append(side.turn())
    return Measurement(readings.pop(0) if warm_up else None, readings)


def alternate(sides: Mapping[str, SideProcess], warm_up: bool) -> dict[str, Measurement]:
    """Run the started jobs to their ends. No side computes while another is timed."""
    results = {title: Measurement() for title in sides}
    waiting = [title for title, side in sides.items() if side.wants_turn()]
    processes = {title: side.processes() for title, side in sides.items()}
    while waiting:
        title = waiting.pop(0)
        side, result = sides[title], results[title]
        if warm_up and result.warm_up is None:
            result.warm_up = side.turn()
        else:
            result.repeats.append(side.turn())
        if side.wants_turn():
            waiting.append(title)
        elif side.processes() == processes[title]:
            result.peak_bytes = memory.peak_bytes(processes[title])
        else:
            raise BenchmarkError(f"{title} lost a process on the way, and its peak memory with it")
    return results
