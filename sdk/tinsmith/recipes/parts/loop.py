"""The steps of a recipe: updates, evaluations, logs, and checkpoints to resume from."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import tinsmith
from tinsmith.protocol.wire import is_checkpoint

from . import scope
from .config import LoopConfig
from .folder import Folder
from .interrupt import Interrupt
from .open_runs import OpenRuns
from .record import Record
from .report import Report
from .trackers import Feeds

Metrics = dict[str, float]


@dataclass(frozen=True)
class Outcome:
    path: str
    """The last checkpoint. It can be sampled, exported and trained from."""
    run_id: str
    """The service's run that has the metrics and rollouts."""
    steps: int
    metrics: Metrics
    """The last value of each metric."""
    best_path: str | None = None
    """In RL, the checkpoint that did best on the held-out prompts."""
    stopped: str | None = None
    """Why it ended early, if it did."""


class Loop(ExitStack):
    """Use it in a `with` block: make the trainer, then loop over `steps`."""

    def __init__(
        self,
        report: Report,
        config: LoopConfig,
        service: tinsmith.ServiceClient,
        total_steps: int,
        digests: Mapping[str, str],
    ) -> None:
        """`digests` are hashes of the recipe's inputs, by name. A resume with different hashes is refused."""
        super().__init__()
        feeds = Feeds(config, partial(report.say, warning=True))
        self.method, self.config, self.service, self.total_steps = report.method, config, service, total_steps
        self.report = self.enter_context(report)
        self._folder = Folder(config, self.method, digests)
        self.callback(self._folder.close)
        self.step: int = self._folder.saved.get("step", 0)
        self.state: dict[str, Any] = self._folder.saved.get("state", {})
        """Whatever else the loop must remember, as JSON. It is saved with each checkpoint."""
        self.chat_format: tinsmith.ChatFormat | None = None
        """Set it before making a trainer, whose checkpoints then remember it."""
        self.record = Record(self.method, config, total_steps, self.step, digests)
        self._scope = scope.current()
        self._interrupt = self._scope.peers.interrupt if self._scope.peers else Interrupt()
        self._trainers: dict[str, tinsmith.TrainingClient] = {}
        self._obsolete: list[str] = []
        self._metrics: Metrics = {}
        self._feeds = feeds
        self._runs, self._pass_seconds = OpenRuns(service, self._scope.peers, report.say), 0.0
        # These unwind in reverse, so a slow tracker keeps no run open.
        self.callback(lambda: feeds.end(*self.record.ending))
        self.callback(self._runs.release)
        self.push(lambda kind, error, traceback: self.record.end(error, self.state.get("stopped")))

    def trainer(
        self, name: str = "policy", start: str | None = None, scalar_head: bool = False
    ) -> tinsmith.TrainingClient:
        """A training client that the loop checkpoints and resumes. The first one created is the recipe's result."""
        if self._scope.checking:
            raise scope.Checked
        config, service, start = self.config, self.service, start or self.config.model
        # A recipe that has ended still needs a trainer. It is deleted again, and must not take over the name meanwhile.
        ended = self._has_ended()
        about = {} if ended else self.record.metadata(name)
        common: dict[str, Any] = {"user_metadata": about, "chat_format": self.chat_format}
        if path := self._folder.saved.get("checkpoints", {}).get(name):
            create = partial(service.create_training_client_from_state_with_optimizer, path, **common)
        elif is_checkpoint(start):
            create = partial(service.create_training_client_from_state, start, scalar_head=scalar_head, **common)
        else:
            common |= {"expert_rank": config.expert_rank, "scalar_head": scalar_head, "train_unembed": False}
            create = partial(service.create_lora_training_client, start, config.rank, config.seed, **common)
        self._trainers[name] = trainer = self._runs.open(create, keep=not ended)
        if not ended:
            self.record.begin(trainer, name, planned=len(self._trainers) == 1)
        return trainer

    def steps(self, evaluate: Callable[[], Mapping[str, float]]) -> Iterator[int]:
        """Yield step numbers, from 1 or from after the last checkpoint. Between steps it evaluates, logs and saves.

        Ctrl-C lets the step end and saves it; a second one leaves at once.
        """
        config, first = self.config, next(iter(self._trainers.values()))
        self._runs.end_turn()
        earlier = [(int(line.pop("step")), line) for line in self._folder.lines()]
        self._feeds.begin(self.record.tracked(), earlier)
        if self._has_ended():
            self.report.say(f"{config.out} has ended, after step {self.step}")
            self._record_late_ending()
            return
        self.report.begin(self._folder, first, self.total_steps, self._feeds, earlier)
        self.report.say(f"run {first.model_id}" + (f", resumed after step {self.step}" if self.step else ""))
        stepping = self.enter_context(ExitStack())
        if self._scope.peers:
            stepping.enter_context(self._scope.peers.stepping())
        if not self.step:
            started = time.monotonic()
            self._folder.save(0)
            self._end_step(evaluate)
            self._pass_seconds = time.monotonic() - started
        self.enter_context(self._interrupt.catching())
        self.push(self._say_how_to_resume)
        self.report.start_clock(self.step)
        while not self._has_ended():
            self.step, started = self.step + 1, time.monotonic()
            yield self.step
            self._metrics["seconds"] = time.monotonic() - started
            self._end_step(evaluate if self.step == self.total_steps or self.step % config.eval_every == 0 else None)
            interrupted = self._interrupt.requested
            if interrupted or self._has_ended() or self.step % config.save_every == 0:
                self.save()
            if interrupted:
                if self._has_ended():  # No later run will say so.
                    self.record.end(None, self.state.get("stopped"))
                self.report.say(f"saved after step {self.step}; the same command resumes")
                raise KeyboardInterrupt
        stepping.close()
        self.report.flush()

    def update(
        self,
        trainer: tinsmith.TrainingClient,
        data: Sequence[tinsmith.Datum],
        loss: tinsmith.LossFnType,
        options: Mapping[str, float | str] | None = None,
    ) -> Metrics:
        """Run `forward_backward` and `optim_step` at the scheduled rate. Returns the loss's metrics and `grad_norm`."""
        config = self.config
        self._metrics["learning_rate"] = rate = config.learning_rate_at(self.step, self.total_steps)
        adam = tinsmith.AdamParams(
            rate, eps=1e-8, weight_decay=config.weight_decay, grad_clip_norm=config.grad_clip_norm
        )
        if self._scope.peers:
            self._scope.peers.meet(patience=self._pass_seconds)
        started = time.monotonic()
        gradient = trainer.forward_backward(data, loss, options, skip_unused_logprobs=True)
        step = trainer.optim_step(adam)
        step.future()  # Submit the step, but read the batch's result first: its error has the cause.
        metrics = gradient.result().metrics | {"grad_norm": step.result().grad_norm}
        self._pass_seconds = time.monotonic() - started
        return metrics

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add metrics to this step's line of `metrics.jsonl`."""
        self._metrics |= {name: float(value) for name, value in metrics.items()}

    def stop(self, reason: str) -> None:
        self.state["stopped"] = reason

    def retire(self, path: str) -> None:
        """Deletes a checkpoint once no resume can need it."""
        self._obsolete.append(path)

    def save(self) -> None:
        saving = {name: trainer.save_state(f"step-{self.step}") for name, trainer in self._trainers.items()}
        obsolete, self._obsolete = {*self._obsolete, *self._folder.saved.get("checkpoints", {}).values()}, []
        checkpoints = {name: future.result().path for name, future in saving.items()}
        self._folder.save(self.step, checkpoints=checkpoints, state=self.state)
        self.report.flush()
        for path in obsolete.difference(self.state.get("given", ())):
            with suppress(tinsmith.NotFoundError):
                self.service.create_rest_client().delete_checkpoint_from_tinker_path(path).result()

    def outcome(self, drop_head: bool = False) -> Outcome:
        """`drop_head` gives copies without the scalar head, which would make an export a classifier."""
        latest = {name: value for line in self._folder.lines() for name, value in line.items() if name != "step"}
        if "learning_rate" not in latest:  # Every update logs it.
            raise tinsmith.BadRequestError(
                f"nothing was trained in {self.step} steps, since no group's rewards differed. Check the reward, or "
                "try easier tasks or larger groups. An agent's episodes are compared only if they begin alike"
            )
        checkpoints, best = self._folder.saved["checkpoints"], self.state.get("best_path")
        last = next(iter(checkpoints.values()))
        # Checkpoints returned to the user are kept even if the run is extended.
        given = self.state.setdefault("given", {})
        for path in {last, best or last} - given.keys():
            given[path] = self._without_head(path, "result" if path == last else "best") if drop_head else path
        self._folder.save(self.step, checkpoints=checkpoints, state=self.state)
        return Outcome(given[last], last.split("/")[2], self.step, latest, given.get(best), self.state.get("stopped"))

    def _has_ended(self) -> bool:
        return self.step >= self.total_steps or bool(self.state.get("stopped"))

    def _record_late_ending(self) -> None:
        """A recipe may have been killed just after its last save, or have been interrupted and given fewer steps."""
        role, path = next(iter(self._folder.saved["checkpoints"].items()))
        with suppress(tinsmith.NotFoundError, tinsmith.ConflictError):
            run = self.service.create_rest_client().get_training_run(path.split("/")[2]).result()
            if run.record.planned_steps and run.ending != "finished":
                self._runs.release()
                attach = partial(self.service.attach_training_client, run.training_run_id)
                self.record.begin(self._runs.open(attach), role, planned=True)
                self._runs.end_turn()

    def _without_head(self, path: str, role: str) -> str:
        """The trainers go first. A sweep whose runs all waited for one more place would never get it."""
        self.record.end(None, self.state.get("stopped"))
        self._runs.release()
        about, create = self.record.metadata(role) | {"from": path}, self.service.create_training_client_from_state
        copy = self._runs.open(partial(create, path, user_metadata=about, scalar_head=False))
        self.record.begin(copy, role, planned=False)
        return copy.save_state(path.rpartition("/")[2]).result().path

    def _end_step(self, evaluate: Callable[[], Mapping[str, float]] | None) -> None:
        if evaluate:
            self.log({f"eval/{name}": value for name, value in evaluate().items()})
        if self._metrics:
            self.report.log(self.step, self._metrics)
        self._metrics = {}

    def _say_how_to_resume(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, tinsmith.ConflictError | tinsmith.RequestCancelledError):
            self.report.say(f"the same command resumes after step {self._folder.saved['step']}")
