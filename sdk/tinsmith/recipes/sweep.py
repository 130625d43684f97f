"""Train a run for each combination of some settings' values, all at once, so that they share the worker's passes."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar, get_args, get_type_hints

from ..clients.service import ServiceClient
from ..errors import BadRequestError, NotFoundError, TinsmithError
from ..protocol.wire import printable, show
from ..runs import Comparison, compare
from ..runs.names import runs_with
from ..systems.waiting import all_done
from .parts import Outcome, scope
from .parts.config import LoopConfig
from .parts.peers import Peers
from .parts.public import digest, public
from .parts.record import series_of

C = TypeVar("C", bound=LoopConfig)
T = TypeVar("T", bound=Outcome)

Grid = Mapping[str, Iterable[Any]]
"""The values of each setting. To choose their folders' names, give them as a dict by name."""

AT_ONCE = 16
MAX_RUNS = 1000
MAX_VALUE_CHARACTERS, MAX_NAME_CHARACTERS = 32, 100


@dataclass(frozen=True)
class Sweep(Generic[T]):
    name: str
    outcomes: dict[str, T]
    """Of the runs that finished, by the names of their folders."""
    errors: dict[str, BaseException]
    """Of those that failed."""
    comparison: Comparison | None
    """Of those that finished, if any did."""

    @property
    def best(self) -> str | None:
        """The name of the run with the best held-out result."""
        best = self.comparison and self.comparison.best
        return next((name for name, own in self.outcomes.items() if best and own.run_id == best.training_run_id), None)


def members(config: C, grid: Grid) -> dict[str, C]:
    """Each run's settings, by the name of its folder in `out`. A name depends on nothing but the run's own values."""
    hints = get_type_hints(type(config))
    names = [each.name for each in fields(config) if each.name in grid and each.name != "out"]
    if unknown := grid.keys() - set(names):
        raise BadRequestError(f"{show(min(unknown))} is no setting that can be swept")
    if not names:
        raise BadRequestError("a sweep needs a setting and its values")
    axes = [_axis(name, grid[name], float in (hints[name], *get_args(hints[name]))).items() for name in names]
    if len(points := list(itertools.islice(itertools.product(*axes), MAX_RUNS + 1))) > MAX_RUNS:
        raise BadRequestError(f"the sweep has more than {MAX_RUNS} runs")
    found = {}
    for point in points:
        name = "_".join(label for label, _ in point)
        name = name if len(name) <= MAX_NAME_CHARACTERS else f"{name[: MAX_NAME_CHARACTERS - 9]}-{digest(name)}"
        values = {setting: value for setting, (_, value) in zip(names, point, strict=True)}
        found[name] = replace(config, out=config.out / name, **values)
    return found


def train(
    recipe: Callable[[C, ServiceClient], T], config: C, service: ServiceClient, grid: Grid, at_once: int = AT_ONCE
) -> Sweep[T]:
    """Checks every run before any starts. Later, one's failure does not stop the others, and the same call resumes.

    Ctrl-C saves every run, and then raises `KeyboardInterrupt`.
    """
    runs, peers, sweep = members(config, grid), Peers(), config.out.resolve().name
    series, rest = scope.current().series or series_of(config.out), service.create_rest_client()

    def as_member(name: str) -> AbstractContextManager[None]:
        return scope.within(name=f"{sweep}/{name}", sweep=sweep, series=series, label=name, peers=peers)

    def run(name: str) -> T:
        if peers.interrupt.requested:
            raise KeyboardInterrupt
        try:
            with as_member(name):
                return recipe(runs[name], service)
        except Exception as error:
            peers.display.say(f"failed: {printable(str(error))}", name, warning=True)
            if not isinstance(error, TinsmithError):
                logging.getLogger("tinsmith").exception("%s raised an unexpected error", name)
            raise

    for name, own in runs.items():
        try:
            with as_member(name):
                scope.check(recipe, own, service)
        except Exception:
            peers.display.say("it cannot start, so no run of the sweep has", name)
            raise
    # The runs of a killed attempt would keep their places in the quota for minutes. No process has their folders.
    for old in runs_with(rest, search=max(sweep.split(), key=len, default="")):
        if old.record.series == series and not old.ending and runs.keys() & old.record.name.split("/"):
            rest.release_training_run(old.training_run_id).result()
    threads = ThreadPoolExecutor(at_once, "sweep")
    with peers.display.showing(), peers.interrupt.catching():
        started = {name: threads.submit(run, name) for name in runs}
        threads.shutdown(wait=False)
        all_done(started.values())
    if peers.interrupt.requested:
        raise KeyboardInterrupt
    errors = {name: error for name, future in started.items() if (error := future.exception())}
    outcomes = {name: future.result() for name, future in started.items() if name not in errors}
    run_ids = []
    for name, outcome in outcomes.items():
        try:
            run_ids.append(rest.get_training_run(outcome.run_id).result().training_run_id)
        except NotFoundError:
            peers.display.say("its run has been deleted, so it is not compared", name, warning=True)
    return Sweep(sweep, outcomes, errors, compare(rest, run_ids) if run_ids else None)


def _axis(setting: str, values: Iterable[Any], is_float: bool) -> dict[str, Any]:
    """A setting's values, by their parts of a folder's name."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise BadRequestError(f"the values of {setting} must be a list")
    axis: dict[str, Any] = {}
    for named, given in values.items() if isinstance(values, Mapping) else ((each, each) for each in values):
        value = float(given) if is_float and type(given) is int else given
        label = f"{setting.replace('_', '-')}-{_label(value if named is given else named)}"
        if (other := axis.setdefault(label, value)) is not value and other != value:
            raise BadRequestError(f"two values of {setting} would share the folder {label}; give a dict by name")
    if not axis:
        raise BadRequestError(f"{setting} is swept over no values")
    return axis


def _label(value: Any) -> str:
    """Safe in a file's name on any system, also where case is ignored. A hash stands for whatever had to go."""
    shown = public(value)
    shown = shown[0] if isinstance(shown, list) and len(shown) == 1 else None if shown in ([], "") else shown
    text = shown if isinstance(shown, str) else str(shown).lower()
    tail = re.sub(r"[^a-z0-9.+-]+", "-", text.lower())[-MAX_VALUE_CHARACTERS:].strip("-.")
    if tail == text and text:
        return text
    return f"{tail}-{digest(str(shown))}".lstrip("-")
