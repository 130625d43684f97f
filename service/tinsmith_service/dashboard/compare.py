"""Several runs side by side: the selection in the address, and its overlay."""

from collections.abc import Sequence
from typing import NamedTuple

from fastapi import Response

from tinsmith.protocol.metrics import higher_is_better
from tinsmith.protocol.settings import in_full
from tinsmith.runs.comparison import Entry, compare_messages
from tinsmith.v1.runs_pb2 import Run

from ..core.tenancy.ownership import no_such_run
from .curves import charts
from .routing import View, Viewing, new_router
from .run_columns import SETTING, Row, arranged, varying
from .run_names import Piece, pieces, short_names

router = new_router()

MAX_RUNS = 8
"""The charts have as many colours."""
SETTINGS_BESIDE, SHORT_SETTING = 4, 40
"""If more or longer settings differ, they get a table of their own."""


class Selection(NamedTuple):
    runs: Sequence[Run]
    gone: list[str]
    """The ids of runs that do not exist, or no longer."""
    most: int = MAX_RUNS

    @property
    def room(self) -> int:
        return self.most - len(self.runs)

    @property
    def labelled(self) -> list[tuple[Run, str]]:
        return list(zip(self.runs, short_names(self.runs), strict=True))


class Line(NamedTuple):
    """A run in the overlay's tables."""

    row: Row
    entry: Entry
    colour: int
    label: str
    name: list[Piece]


async def selection(view: View) -> Selection:
    ids = view.texts("run")
    found = {run.id: run for run in await view.core.runs.get_many(view.caller, ids)} if ids else {}
    return Selection([found[id_] for id_ in ids if id_ in found], [id_ for id_ in ids if id_ not in found])


@router.get("/compare")
async def compare(view: Viewing) -> Response:
    chosen = await selection(view)
    runs = chosen.runs
    if chosen.gone and not runs:
        raise no_such_run(chosen.gone[0])
    if not runs or chosen.room < 0:
        return await view.page("compare.html", selection=chosen, comparison=None)
    if hidden := not all(map(view.caller.owns, runs)):
        for run in runs:  # Or each setting of the caller's own runs would seem to differ from the hidden ones.
            run.record.ClearField("settings")
    held_out = {point.name for run in runs for point in run.held_out}
    rankable = sorted(name for name in held_out if higher_is_better(name) is not None)
    comparison = compare_messages(runs, view.text("by") if view.text("by") in rankable else None)
    entries = {entry.run.training_run_id: entry for entry in comparison.entries}
    lines = {
        run.id: Line(Row(run), entries[run.id], colour, label, name)
        for colour, ((run, label), name) in enumerate(zip(chosen.labelled, pieces(runs), strict=True))
    }
    # Settings that some runs merely lack, as those of another recipe, go last.
    differing = list(comparison.entries[0].settings)
    settings = list(dict.fromkeys(varying([line.row for line in lines.values()], differing) + differing))
    values = [in_full(value) for entry in comparison.entries for value in entry.settings.values()]
    beside = len(settings) <= SETTINGS_BESIDE and all(len(value) <= SHORT_SETTING for value in values)
    results = [*filter(None, [comparison.metric]), *comparison.other_metrics] or ["loss", "reward"]
    return await view.page(
        "compare.html",
        selection=chosen,
        runs=runs,
        comparison=comparison,
        lines=[lines[id_] for id_ in entries],
        columns=arranged(["state", *(SETTING + name for name in settings if beside), "steps", *results])[1:],
        settings=settings,
        settings_beside=beside,
        settings_hidden=hidden,
        rankable=rankable,
        curves=charts(view, [(run, await view.core.curves.ends(view.caller, run.id)) for run in runs]),
    )
