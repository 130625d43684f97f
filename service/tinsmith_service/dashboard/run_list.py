"""The list of runs, as the address asks for it: filtered, sorted, grouped and cut into pages."""

from collections.abc import Sequence

from tinsmith.v1.common_pb2 import Cursor
from tinsmith.v1.runs_pb2 import Run

from . import run_columns
from .formats import group_name, run_status, state_name
from .routing import View
from .run_columns import NEWEST_FIRST, Row
from .run_groups import Group, grouped

FILTERS = "search", "base_model", "tenant", "state", "group", "set"


class RunList:
    """It works on all the runs that match, so that the order and the groups do not depend on the page."""

    SHOWN_IN_GROUP = 8

    def __init__(self, view: View, runs: Sequence[Run]) -> None:
        self.filtered = any(map(view.text, FILTERS))
        rows = [Row(run) for run in runs if _passes(run, view.text("state"), view.text("group"))]
        self.sets = run_columns.held_out_sets(rows)
        if wanted := view.text("set"):
            rows = [row for row in rows if row.run.record.held_out_fingerprint.strip() == wanted]
        self.count = len(rows)

        asked = run_columns.column_for(view.fields.get("sort", ""))
        self.sorted_by, self.reverse = asked or NEWEST_FIRST, bool(view.text("reverse"))
        self.caveats = list(run_columns.caveats(self.sorted_by, rows))
        keys = view.texts("column") or run_columns.default_keys(rows)
        self.columns = run_columns.arranged([*keys, asked.key] if asked else keys)
        self.sortable = run_columns.arranged([*keys, self.sorted_by.key, NEWEST_FIRST.key])
        self.on_offer = run_columns.on_offer(rows, self.columns) if view.text("choosing") else {}

        rows = self.sorted_by.sort(rows, self.reverse)
        groups = [Group("", [row]) for row in rows] if view.text("flat") or view.text("group") else grouped(rows)
        page = view.paging()
        self.groups = groups[page.offset : page.offset + page.limit]
        self.cursor = Cursor(offset=page.offset, limit=page.limit, total_count=len(groups))


def _passes(run: Run, state: str, group: str) -> bool:
    """A run that has ended is also found by its state, which is what the overview counts."""
    in_state = not state or state in (run_status(run), state_name(run.state))
    return in_state and (not group or group == group_name(run).strip())
