"""Runs one side in a process of its own, and watches the memory of that process and all its children."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from .workload import RlStep

WATCH_SECONDS = 0.25


@dataclass(frozen=True)
class Measurement:
    warm_up_seconds: float
    step_seconds: list[float]
    peak_bytes: int

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.step_seconds)


def measure(side: str, work: RlStep) -> Measurement:
    """`side` names a module of this package that has `step_seconds(work)`."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "seconds.json"
        command = [sys.executable, "-m", __name__, side, json.dumps(asdict(work)), str(output)]
        peak = 0
        with subprocess.Popen(command, env=environment) as process:
            root = psutil.Process(process.pid)
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]))
                time.sleep(WATCH_SECONDS)
        if process.returncode:
            raise SystemExit(f"{side} failed with exit code {process.returncode}")
        warm_up, *seconds = json.loads(output.read_text())
    return Measurement(warm_up, seconds, peak)


if __name__ == "__main__":
    _, name, settings, path = sys.argv
    module = importlib.import_module(f"benchmarks.{name}")
    Path(path).write_text(json.dumps(module.step_seconds(RlStep(**json.loads(settings)))))
