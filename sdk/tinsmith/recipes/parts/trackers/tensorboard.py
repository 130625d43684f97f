"""Event files in the run's folder."""

from collections.abc import Sequence

from tensorboardX import SummaryWriter

from ....types import RunEnding
from .interface import Line, TrackedRun


class TensorBoard:
    def begin(self, run: TrackedRun, known_id: str | None) -> tuple[str, int]:
        first = run.next_step if known_id else 0
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=first)
        return "tensorboard", first

    def log(self, lines: Sequence[Line]) -> None:
        for step, metrics, time in lines:
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, step, time)
        self._writer.flush()

    def end(self, ending: RunEnding, reason: str) -> None:
        self._writer.close()
