"""The columns that the list of runs can have: what each shows, how it sorts, and which suit the runs at hand."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tinsmith.protocol import metrics
from tinsmith.protocol.settings import all_settings, differing, in_full
from tinsmith.protocol.wire import HELD_OUT, unpack_json
from tinsmith.v1.runs_pb2 import Run

from .formats import age, duration, number, run_name, run_status, short_fingerprint, short_model

SETTING = "settings."
STATUSES = "stuck", "failed", "running", "idle", "interrupted", "cancelled", "finished", "released"
"""Those that need attention go first."""
DEFAULT_METRICS, DEFAULT_SETTINGS, MOST_OFFERED = 2, 2, 100
_USUAL_SETTINGS = "learning_rate", "rank"


class Row:
    """A run, with its held-out metrics and its settings by name."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.held_out = {point.name: point for point in run.held_out}

    @cached_property
    def settings(self) -> dict[str, Any]:
        run = self.run
        return all_settings(run.record.recipe, run.base_model, run.lora.rank, unpack_json(run.record.settings) or {})


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    value: Callable[[Row], Any]
    """What it sorts by. None if the run has no value."""
    format: Callable[[Any], str] = str
    descending: bool = False
    """The order at the first click, which puts the best or the latest first."""
    numeric: bool = False
    step: Callable[[Row], int | None] = lambda row: None
    """When the value was measured."""

    def text(self, row: Row) -> str:
        return "" if (value := self.value(row)) is None else self.format(value)

    def sort(self, rows: Sequence[Row], reverse: bool) -> list[Row]:
        """Runs without a value go last in either direction, and equal ones keep their order."""
        pairs = [(self.value(row), row) for row in rows]
        valued = [(_order(value), row) for value, row in pairs if value is not None]
        valued.sort(key=lambda pair: pair[0], reverse=self.descending != reverse)
        return [row for _, row in valued] + [row for value, row in pairs if value is None]


def _order(value: object) -> tuple[int, Any]:
    """Numbers go before texts, and numbers within a text count as such, so that seed-2 is before seed-10."""
    if isinstance(value, int | float):
        return 0, value
    parts = re.split(r"([0-9]{1,18}(?:\.[0-9]{1,18})?(?:e[-+][0-9]{1,2})?)", in_full(value).casefold())
    return 1, [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _optional(field: str) -> Callable[[Row], Any]:
    return lambda row: getattr(row.run, field) if row.run.HasField(field) else None  # type: ignore[arg-type]


def _moment(field: str, title: str) -> Column:
    def seconds(row: Row) -> float:
        return float(getattr(row.run, field).ToMicroseconds() / 1e6)

    return Column(field, title, seconds, age, descending=True, numeric=True)


def _of_batch(field: str, descending: bool) -> Column:
    step = _optional(f"{field}_step")
    return Column(field, f"Last batch's {field}", _optional(field), number, descending, numeric=True, step=step)


FACTS = {
    column.key: column
    for column in (
        Column("name", "Run", lambda row: run_name(row.run)),
        Column("state", "State", lambda row: STATUSES.index(run_status(row.run))),
        Column("tenant", "Tenant", lambda row: row.run.owner),
        Column("model", "Model", lambda row: short_model(row.run.base_model)),
        Column("recipe", "Recipe", lambda row: row.run.record.recipe or None),
        Column("steps", "Steps", lambda row: row.run.steps, descending=True, numeric=True),
        Column("left", "Time left", _optional("seconds_left"), duration, numeric=True),
        Column("pace", "Time a step", _optional("seconds_per_step"), duration, numeric=True),
        Column("set", "Held-out set", lambda row: row.run.record.held_out_fingerprint or None, short_fingerprint),
        _of_batch("loss", descending=False),
        _of_batch("reward", descending=True),
        _moment("create_time", "Started"),
        _moment("last_request_time", "Last call"),
    )
}
NEWEST_FIRST = FACTS["create_time"]
_PLACES = (
    *("name", "state", "tenant", "model", "recipe", SETTING),
    *("steps", "left", "pace", HELD_OUT, "set", "loss", "reward"),
)


def column_for(key: str) -> Column | None:
    if key.startswith(HELD_OUT):

        def of_point(field: str) -> Callable[[Row], Any]:
            return lambda row: getattr(row.held_out.get(key), field, None)

        highest_first = metrics.higher_is_better(key) is not False
        return Column(key, key, of_point("value"), number, highest_first, numeric=True, step=of_point("step"))
    if key.startswith(SETTING):
        name = key.removeprefix(SETTING)
        return Column(key, name, lambda row: row.settings.get(name), in_full)
    return FACTS.get(key)


def arranged(keys: Iterable[str]) -> list[Column]:
    """The columns with these keys, from what a run is to how it did. The name is always among them."""

    def place(column: Column) -> int:
        return next((at for at, start in enumerate(_PLACES) if _is_kind(column.key, start)), len(_PLACES))

    return sorted(filter(None, map(column_for, dict.fromkeys(["name", *keys]))), key=place)


def _is_kind(key: str, kind: str) -> bool:
    return key.startswith(kind) if kind in (SETTING, HELD_OUT) else key == kind


def default_keys(rows: Sequence[Row]) -> list[str]:
    """What tells these runs apart, and what they are best judged by."""
    unjudged = [row for row in rows if not row.held_out]
    return [
        "state",
        "steps",
        *(key for key in ("tenant", "model") if len(set(map(FACTS[key].value, rows))) > 1),
        *(SETTING + name for name in _telling_settings(rows)[:DEFAULT_SETTINGS]),
        *metrics.fitting([row.held_out for row in rows])[:DEFAULT_METRICS],
        *(["set"] if len(held_out_sets(rows)) > 1 else []),
        *(key for key in ("loss", "reward") if any(FACTS[key].value(row) is not None for row in unjudged)),
        NEWEST_FIRST.key,
    ]


def _telling_settings(rows: Sequence[Row]) -> list[str]:
    """Those that were swept, by how many runs that concerns, and then the usual ones if they vary."""
    sweeps = defaultdict(list)
    for row in rows:
        if row.run.record.sweep and row.run.record.settings.text:
            sweeps[row.run.owner, row.run.record.sweep].append(row.settings)
    swept: Counter[str] = Counter()
    for members in sweeps.values():
        swept.update(dict.fromkeys(differing(members), len(members)))
    names = [name for name, _ in swept.most_common()] + varying(rows, _USUAL_SETTINGS)
    return [name for name in dict.fromkeys(names) if name not in ("base_model", "recipe")]


def varying(rows: Sequence[Row], names: Iterable[str]) -> list[str]:
    """The settings that differ among the runs that have them. Another recipe or tenant may show none."""
    values = {name: [row.settings[name] for row in rows if name in row.settings] for name in names}
    return [name for name, own in values.items() if any(each != own[0] for each in own)]


def on_offer(rows: Sequence[Row], shown: Sequence[Column]) -> dict[str, list[Column]]:
    """The columns to choose from, by heading."""

    def commonest(prefix: str, keys: Iterable[str]) -> list[Column]:
        found = {key for key, _ in Counter(keys).most_common(MOST_OFFERED)}
        return arranged(sorted(found | {each.key for each in shown if each.key.startswith(prefix)}))[1:]

    settings = (SETTING + name for row in rows for name in row.settings if name not in ("base_model", "recipe"))
    return {
        "The run": list(FACTS.values())[1:],
        "Held-out metrics": commonest(HELD_OUT, (name for row in rows for name in row.held_out)),
        "Settings": commonest(SETTING, settings),
    }


def held_out_sets(rows: Iterable[Row]) -> Counter[str]:
    """How many runs were scored on each set, by its fingerprint. That is empty for runs that recorded none."""
    return Counter(row.run.record.held_out_fingerprint for row in rows if row.held_out)


def caveats(column: Column, rows: Sequence[Row]) -> Iterator[str]:
    """Why the order by this column may not be one from the best run to the worst."""
    if column.key in ("loss", "reward"):
        yield f"One training batch's {column.key} is noisy, and does not say which run is best. Held-out metrics do."
    if not column.key.startswith(HELD_OUT):
        return
    scored = [row for row in rows if column.key in row.held_out]
    if (sets := len(held_out_sets(scored))) > 1:
        yield f"These runs were scored on {sets} different held-out sets. Choose one set to compare like with like."
    if defining := varying(scored, metrics.DEFINED_BY.get(column.key, ())):
        yield f"These runs differ in {' and '.join(defining)}, which changes what {column.key} measures."
    if metrics.higher_is_better(column.key) is None:
        yield f"The name of {column.key} does not tell whether higher is better."
