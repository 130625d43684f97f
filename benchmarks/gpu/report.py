"""One stage's results. Time on a GPU is dear, so each is shown and written to the stage's file at once."""

import json
import platform
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch


class Report:
    def __init__(self, stage: str, toy: bool, folder: Path) -> None:
        self.toy, self.folder = toy, folder
        self.device, self.dtype = (torch.device("cpu"), torch.float32) if toy else (torch.device(0), torch.bfloat16)
        self._path, self._started = folder / f"{stage}.json", time.perf_counter()
        self._results: dict[str, Any] = {"failures": []}
        folder.mkdir(parents=True, exist_ok=True)
        print(f"\n{stage}")
        self.note("device", "cpu" if toy else torch.cuda.get_device_name(self.device))
        packages = {name: version(name) for name in ("torch", "triton", "transformers", "peft")}
        self.note("versions", {"python": platform.python_version()} | packages)

    def note(self, name: str, value: Any) -> None:
        self._results[name] = value
        self._path.write_text(json.dumps(self._results, indent=2) + "\n")
        print(f"  {name}: {_shown(value)}", flush=True)

    def require(self, holds: bool, failure: str) -> None:
        if not holds:
            self._results["failures"].append(failure)
            self._path.write_text(json.dumps(self._results, indent=2) + "\n")
            print(f"  FAILED {failure}", flush=True)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """An error in this block is a failure, after which the stage goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.require(False, f"{name}: {type(error).__name__}: {error}")

    def close(self) -> int:
        """Returns the exit code."""
        self.note("stage_seconds", time.perf_counter() - self._started)
        return 1 if self._results["failures"] else 0


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_shown(own)}" for name, own in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.{5 if abs(value) > 100 else 3}g}" if isinstance(value, float) else str(value)
