"""Where a run's metrics go: its folder, the service, the trackers and the terminal."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import tinsmith

from . import scope
from .display import Display, Pace
from .folder import Folder
from .trackers import Feeds, Steps

HEADLINE = ("loss", "accuracy", "reward", "success", "kl", "teacher_kl", "length")


class Report(ExitStack):
    def __init__(self, method: str) -> None:
        super().__init__()
        self.method, self._scope = method, scope.current()
        self._display = self._scope.peers.display if self._scope.peers else Display()
        self._sent: list[tinsmith.APIFuture[None]] = []

    def say(self, text: str, warning: bool = False) -> None:
        if not self._scope.checking:  # The run itself will say it.
            self._display.say(text, self._scope.label, warning)

    def begin(self, folder: Folder, trainer: tinsmith.TrainingClient, steps: int, feeds: Feeds, earlier: Steps) -> None:
        """Start reporting. A resumed recipe has a new run on the service, so earlier metrics are sent to it again."""
        self._folder, self._trainer, self._feeds = folder, trainer, feeds
        for step, metrics in earlier:
            self._send_metrics(step, metrics)
        if not self._scope.peers:  # A sweep shows its runs' bars itself.
            self.enter_context(self._display.showing())
        self._pace, bars = Pace(steps), self._display.bars
        self._bar = bars.add_task(self._scope.label or self.method, total=steps, pace="starting", headline="")
        self.callback(bars.remove_task, self._bar)

    def start_clock(self, step: int) -> None:
        self._display.bars.update(self._bar, completed=step, pace=self._pace.mark(step))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._folder.append({"step": step, **metrics})
        self._send_metrics(step, metrics)
        self._feeds.log(step, metrics)
        if step:
            pace = self._pace.mark(step)
            shown = (*HEADLINE, "sampler_gap") if metrics.get("sampler_gap") else HEADLINE
            headline = "  ".join(f"{name} {metrics[name]:.4g}" for name in shown if name in metrics)
            self._display.bars.update(self._bar, completed=step, pace=pace, headline=headline)
            if not self._display.is_live:
                self.say(pace + (headline and f": {headline}"))
        if held_out := [f"{name[5:]} {value:.4g}" for name, value in metrics.items() if name.startswith("eval/")]:
            self.say(f"step {step}, held out: {'  '.join(held_out)}")

    def log_rollouts(self, step: int, rollouts: Sequence[tinsmith.Rollout]) -> None:
        self._send(self._trainer.log_rollouts(step, rollouts))

    def flush(self, leave: int = 0) -> None:
        """Wait for all but `leave` log calls. A refused call only warns, since the folder has every metric."""
        while len(self._sent) > leave:
            try:
                self._sent.pop(0).result()
            except (tinsmith.BadRequestError, tinsmith.QuotaExceededError) as error:
                self.say(f"the service did not take a log: {error}", warning=True)

    def _send_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """The service would refuse the whole step for one value that is not finite."""
        if finite := {name: value for name, value in metrics.items() if math.isfinite(value)}:
            self._send(self._trainer.log_metrics(step, finite))

    def _send(self, future: tinsmith.APIFuture[None]) -> None:
        self._sent.append(future)
        self.flush(leave=8)
