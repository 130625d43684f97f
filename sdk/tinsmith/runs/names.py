"""What a run's name means.

One piece of work can be several runs with one name: a recipe makes a new run each time it resumes, and one for each
role. Those share a series, and the name means their newest policy. Runs of different series are unrelated, and nothing
here chooses between them.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from .._transport.paging import read_all
from ..clients.rest import RestClient
from ..errors import BadRequestError, NotFoundError
from ..protocol.wire import CHECKPOINT_KINDS, show
from ..types import Checkpoint, TrainingRun

LISTED = 20
_ID = re.compile(r"run-[0-9a-f]{16}|session-[0-9a-f]{16}:train:\d+")
_PATH = re.compile(rf"tinsmith://((?:(?!://).)+?)/((?:{'|'.join(CHECKPOINT_KINDS.values())})/[\w.+=@-]+)")
LEADS = "", "policy", "reward"
"""The roles of the runs that a name means."""
_COPIES = "result", "best"
"""The roles of the runs that hold a policy's checkpoints without their scalar head."""


def is_id(text: str) -> bool:
    """Text in the form of an id is never looked up as a name, so no name can stand in for another run."""
    return bool(_ID.fullmatch(text))


def label(run: TrainingRun) -> str:
    """The run's name, with its role if the name alone means another run. Empty if it has no name."""
    record = run.record
    return f"{record.name} ({record.role})" if record.name and record.role not in LEADS else record.name


def find_run(rest: RestClient, run: str) -> TrainingRun:
    """The run with this id, or the one that this name means."""
    return rest.get_training_run(run).result() if is_id(run) else lead_of(runs_named(rest, run))


def lead_of(runs: Sequence[TrainingRun]) -> TrainingRun:
    """The run that stands for one piece of work, given its runs from the newest."""
    return next((run for run in runs if run.record.role in LEADS), runs[0])


def runs_named(rest: RestClient, name: str) -> list[TrainingRun]:
    """The runs of the one piece of work that has this name, newest first."""
    if not (runs := runs_with(rest, name=name)):
        raise not_found(rest, name)
    return related(name, runs)


def related(name: str, runs: list[TrainingRun]) -> list[TrainingRun]:
    # A critic or a copy can be a series of its own, since only its client knows which policy it belongs to.
    if len({run.record.series for run in runs if run.record.role not in ("critic", *_COPIES)}) > 1:
        raise BadRequestError(f"unrelated runs have the name {show(name)}; give one of their ids:{listing(runs)}")
    return runs


def runs_with(rest: RestClient, **filters: Any) -> list[TrainingRun]:
    if not all(filters.values()):  # The service would read an empty filter as all runs.
        return []
    return read_all(
        lambda page: rest.list_training_runs(page.limit, page.offset, **filters).result().training_runs,
        lambda run: run.training_run_id,
    )


def checkpoints_of(rest: RestClient, run: str) -> list[Checkpoint]:
    """The checkpoints of the run with this id. For a name, also those from before a resume, but not a critic's."""
    ids = [run] if is_id(run) else [each.training_run_id for each in _since_the_start(runs_named(rest, run))]
    return [checkpoint for id_ in ids for checkpoint in rest.list_checkpoints(id_).result().checkpoints]


def _since_the_start(runs: Sequence[TrainingRun]) -> Iterable[TrainingRun]:
    """The policy's runs, back to the newest that began at step 0. Any before it trained other weights."""
    role = lead_of(runs).record.role
    for run in runs:
        if run.record.role in (role, *_COPIES):
            yield run
        if run.record.role == role and not run.record.start_step:
            return


def has_named_path(text: str) -> bool:
    return any(not is_id(match[1]) for match in _PATH.finditer(text))


def resolve_path(rest: RestClient, text: str, exact: bool = False) -> str:
    """`text` with each `tinsmith://NAME/KIND/CHECKPOINT` in it replaced by the path that has the run's id.

    If several runs of that name have such a checkpoint, this takes the newest, or with `exact` refuses to choose.
    """

    def by_id(match: re.Match[str]) -> str:
        if is_id(match[1]):
            return match[0]
        try:
            owned = checkpoints_of(rest, match[1])
        except NotFoundError as error:
            raise NotFoundError(f"there is no checkpoint {show(match[0])}: {error}") from None
        if not (paths := [each.path for each in owned if each.checkpoint_id == match[2]]):
            others = ", ".join(each.checkpoint_id for each in owned[:LISTED]) or "none"
            raise NotFoundError(f"there is no checkpoint {show(match[0])}; that run has {others}")
        if exact and len(paths) > 1:
            raise BadRequestError(f"{show(match[0])} could be {' or '.join(paths)}; give one of those paths")
        return paths[0]

    return _PATH.sub(by_id, text)


def not_found(rest: RestClient, name: str) -> NotFoundError:
    """The error for an unknown name. It lists the runs that have the name as a part, as a sweep's and stages do."""
    word = max(name.split(), key=len, default="")
    near = rest.list_training_runs(LISTED, search=word).result().training_runs if word else []
    near = [run for run in near if name.lower() in f"{run.record.name} {run.record.sweep}".lower()]
    advice = f"; these are similar:{listing(near)}" if near else ""
    return NotFoundError(f"there is no run with the name or id {show(name)}{advice}")


def listing(runs: Sequence[TrainingRun]) -> str:
    """Lines for an error message, by which a person can tell the runs apart."""
    lines = [
        f"{run.training_run_id}  {label(run)}  {run.record.recipe or '-'}  {run.ending or run.state} at step "
        f"{run.steps}, started {run.created_at:%Y-%m-%dT%H:%M:%SZ}"
        for run in runs[:LISTED]
    ]
    more = [f"and {len(runs) - LISTED} more"] if len(runs) > LISTED else []
    return "".join(f"\n  {line}" for line in lines + more)
