"""Weights & Biases. Its own environment variables choose the server, the key and offline mode."""

import secrets
import threading
from collections.abc import Sequence

import wandb

from ....errors import BadRequestError
from ....types import RunEnding
from .interface import Line, TrackedRun

_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}
_STARTING = threading.Lock()
"""`wandb.init` changes state that all runs of a process share."""


class Wandb:
    def __init__(self, project: str) -> None:
        self._entity, _, self._project = project.rpartition("/")
        wandb.Settings(project=self._project)  # It refuses a bad name.
        with _STARTING:
            if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled") and not wandb.login(prompt=False):
                raise BadRequestError("--wandb needs a key: set WANDB_API_KEY, or else WANDB_MODE=offline")

    def begin(self, run: TrackedRun, known_id: str | None) -> tuple[str, int | None]:
        # By default it would also upload the command line and the terminal's output, which may hold secrets and rows.
        private = wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True, disable_git=True, quiet=True)
        with _STARTING:
            self._run = wandb.init(
                entity=self._entity or None,
                project=self._project,
                dir=run.folder,
                id=known_id or secrets.token_hex(8),
                name=run.name,
                group=run.sweep,
                job_type=run.recipe,
                config=dict(run.settings),
                resume="allow",
                reinit="create_new",
                settings=private,
            )
        # Offline, there is no server to ask how far the run had come, and a kill loses what it had buffered.
        return self._run.id, None if self._run.offline else self._run.step

    def log(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._run.log(dict(line.metrics), step=line.step, commit=True)

    def end(self, ending: RunEnding, reason: str) -> None:
        self._run.summary.update({"ending": ending, "reason": reason})
        self._run.finish(_EXIT_CODES[ending])
