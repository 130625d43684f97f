"""Runs that belong together: a sweep's, a pipeline's stages, and a recipe's roles and resumes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tinsmith.runs.names import LEADS

from .formats import group_name, run_status
from .run_columns import STATUSES, Row


@dataclass(frozen=True)
class Group:
    name: str
    rows: list[Row]
    """Critics and copies go after the runs that they serve."""

    @property
    def id(self) -> str:
        """It stays the same when the runs are sorted anew."""
        return min(self.rows, key=lambda row: row.run.create_time.ToMicroseconds()).run.id

    @property
    def kind(self) -> str:
        records = [row.run.record for row in self.rows]
        if any(record.sweep for record in records):
            return "sweep"
        if len({record.name for record in records}) == 1:
            return "recipe"
        return "pipeline" if len({record.recipe for record in records}) > 1 else "group"

    @property
    def statuses(self) -> list[tuple[str, int]]:
        counts = Counter(run_status(row.run) for row in self.rows)
        return [(status, counts[status]) for status in STATUSES if counts[status]]

    @property
    def leads(self) -> list[str]:
        return [row.run.id for row in self.rows if not _serves(row)]


def grouped(rows: Sequence[Row]) -> list[Group]:
    """Each group has the place of its first run. A run that belongs with no other is a group of one."""
    keys = [(row.run.owner, group_name(row.run)) for row in rows]
    wholes = {key for key, row in zip(keys, rows, strict=True) if row.run.record.sweep or "/" in row.run.record.name}
    members = defaultdict(list)
    for (owner, name), row in zip(keys, rows, strict=True):
        # Unrelated runs can have the same name, and only their series tells them apart.
        series = "" if (owner, name) in wholes else row.run.record.series
        members[owner, name, series if name else row.run.id].append(row)
    return [Group(name, sorted(own, key=_serves)) for (_, name, _), own in members.items()]


def _serves(row: Row) -> bool:
    return row.run.record.role not in LEADS
