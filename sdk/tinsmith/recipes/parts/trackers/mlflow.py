"""MLflow. Its own environment variables choose the server or the database, and the credentials."""

import os
import re
from collections.abc import Sequence

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag

from ....types import RunEnding
from .interface import Line, TrackedRun

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


class Mlflow:
    def __init__(self, experiment: str) -> None:
        # Its links would go to stdout, where scripts read the checkpoint's path.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        self._client = client = MlflowClient()
        found = client.get_experiment_by_name(experiment)
        self._experiment = found.experiment_id if found else client.create_experiment(experiment)

    def begin(self, run: TrackedRun, known_id: str | None) -> tuple[str, int]:
        client, tags = self._client, {"recipe": run.recipe} | ({"sweep": run.sweep} if run.sweep else {})
        tracked = (known_id and self._find(known_id)) or client.create_run(self._experiment, None, tags, run.name)
        self._id, old = tracked.info.run_id, tracked.data.params
        settings = {name: str(value) for name, value in run.settings.items()}
        # A parameter cannot change, but a resume may raise `steps`.
        changed = [
            RunTag(f"resumed.{name}", value) for name, value in settings.items() if old.get(name, value) != value
        ]
        new = [Param(name, value) for name, value in settings.items() if name not in old]
        client.log_batch(self._id, params=new, tags=[*changed, RunTag("ending", ""), RunTag("reason", "")])
        client.update_run(self._id, "RUNNING")
        # Each step but 0 logs its seconds.
        steps = [each.step for each in client.get_metric_history(self._id, "seconds")]
        return self._id, max(steps, default=0) + 1 if tracked.data.metrics else 0

    def log(self, lines: Sequence[Line]) -> None:
        """MLflow refuses other characters in a name, and drops a point that it already has with the same time."""
        points = [
            Metric(re.sub(r"[^/\w.\- ]", "_", name), value, int(time * 1000), step)
            for step, metrics, time in lines
            for name, value in metrics.items()
        ]
        self._client.log_batch(self._id, points, synchronous=True)

    def end(self, ending: RunEnding, reason: str) -> None:
        self._client.log_batch(self._id, tags=[RunTag("ending", ending), RunTag("reason", reason)])
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _find(self, run_id: str) -> Run | None:
        """None if the run was deleted, or is on another server."""
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None
