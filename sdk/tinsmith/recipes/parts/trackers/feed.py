"""Feeds trackers from threads of their own, so that a slow or broken one never holds up a step."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from ....errors import BadRequestError, TinsmithError
from ....extras import require_extra
from ....protocol.masking import without_secrets
from ....systems.waiting import all_done
from ....types import RunEnding
from ..config import LoopConfig
from ..public import digest
from .interface import Line, TrackedRun, Tracker

T = TypeVar("T")
Steps = Sequence[tuple[int, Mapping[str, float]]]

START_SECONDS, END_SECONDS = 30, 60
"""The libraries themselves retry for minutes."""
BATCH_LINES = 20


class Feeds:
    """All of a run's trackers."""

    def __init__(self, config: LoopConfig, warn: Callable[[str], None]) -> None:
        """Raises for a missing package or key, and for a server out of reach."""
        self._trackers = {flag: _starting(flag, make) for flag, make in _chosen(config).items()}
        self._warn, self._feeds = warn, list[_Feed]()
        self._known: dict[str, dict[str, Any]] = {}

    def begin(self, run: TrackedRun, earlier: Steps) -> None:
        """Sends each tracker the `earlier` steps that it lacks."""
        self._path, started = run.folder / "trackers.json", digest(json.dumps(run.settings))
        with suppress(OSError, ValueError):
            self._known = json.loads(self._path.read_bytes())
        for flag, tracker in self._trackers.items():
            entry = self._known.get(flag, {})
            # Before its first checkpoint, a folder may start again with other settings.
            entry = entry if run.next_step or entry.get("started") == started else {}
            tracked_id, first = _starting(flag, partial(tracker.begin, run, entry.get("id")))
            first = entry.get("next_step", 0) if first is None else first
            self._known[flag] = {"id": tracked_id, "started": started, "next_step": first}
            self._save()
            self._feeds.append(_Feed(flag, tracker, first, self._warn))
        for step, metrics in earlier:
            self.log(step, metrics)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for feed in self._feeds:
            feed.put(Line(step, metrics, time.time()))

    def end(self, ending: RunEnding, reason: str) -> None:
        feeds, self._feeds = self._feeds, []
        ended = [feed.end(ending, reason) for feed in feeds]
        all_done(ended, END_SECONDS)
        for feed, future in zip(feeds, ended, strict=True):
            if not future.done():
                self._warn(f"{feed.flag} did not take everything in {END_SECONDS} s")
            elif future.result():
                self._known[feed.flag]["next_step"] = feed.next_step
                with suppress(OSError):  # At worst, a resume sends some steps twice.
                    self._save()

    def _save(self) -> None:
        self._path.write_text(json.dumps(self._known), encoding="utf-8", newline="\n")


class _Feed:
    def __init__(self, flag: str, tracker: Tracker, first: int, warn: Callable[[str], None]) -> None:
        self.flag, self._tracker, self.next_step, self._warn = flag, tracker, first, warn
        self._lines, self._batch = deque[Line](), list[Line]()
        self._events: SimpleQueue[tuple[RunEnding, str] | None] = SimpleQueue()
        self._failing = False
        self._done = _in_thread(self._run)

    def put(self, line: Line) -> None:
        if line.step >= self.next_step:
            self._lines.append(line)
            if self._events.empty():  # One is enough, and each costs a failing tracker an attempt.
                self._events.put(None)

    def end(self, ending: RunEnding, reason: str) -> Future[bool]:
        """The result says whether the tracker took everything."""
        self._events.put((ending, reason))
        return self._done

    def _run(self) -> bool:
        while not (ending := self._events.get()):
            try:
                self._send()
                self._failing = False
            except Exception as error:  # The libraries share no error class.
                if not self._failing:
                    self._warn(f"{self.flag} failed, and will be tried again as training goes on: {_shown(error)}")
                self._failing = True
        whole = True
        for finish in (self._send, partial(self._tracker.end, *ending)):
            try:
                finish()
            except Exception as error:
                self._warn(f"{self.flag} failed at the end, but metrics.jsonl has every step: {_shown(error)}")
                whole = False
        return whole

    def _send(self) -> None:
        while self._batch or self._lines:
            self._batch = self._batch or [self._lines.popleft() for _ in range(min(len(self._lines), BATCH_LINES))]
            self._tracker.log(self._batch)
            self.next_step, self._batch = self._batch[-1].step + 1, []


def _chosen(config: LoopConfig) -> dict[str, Callable[[], Tracker]]:
    chosen: dict[str, Callable[[], Tracker]] = {}
    if config.tensorboard:
        require_extra("recipes", "--tensorboard", ["tensorboardX"])
        from .tensorboard import TensorBoard

        chosen["--tensorboard"] = TensorBoard
    if config.wandb:
        require_extra("wandb", "--wandb", ["wandb"])
        from .wandb import Wandb

        chosen[f"--wandb {config.wandb}"] = partial(Wandb, config.wandb)
    if config.mlflow:
        require_extra("mlflow", "--mlflow", ["mlflow"])
        from .mlflow import Mlflow

        chosen[f"--mlflow {config.mlflow}"] = partial(Mlflow, config.mlflow)
    return chosen


def _starting(flag: str, call: Callable[[], T]) -> T:
    future = _in_thread(call)
    if not all_done([future], START_SECONDS):
        raise TinsmithError(f"{flag} got no answer from its server in {START_SECONDS} s")
    if (error := future.exception()) and not isinstance(error, TinsmithError):
        raise BadRequestError(f"{flag} cannot start: {_shown(error)}") from error
    return future.result()


def _in_thread(call: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tracker", daemon=True).start()
    return future


def _shown(error: BaseException) -> str:
    return without_secrets(f"{type(error).__name__}: {error}")
