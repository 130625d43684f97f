"""An agent's tasks, from files, in splits that share none."""

import hashlib
import json
import logging
import random
import unicodedata
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

from ..data import Data, DataError, Record
from ..data.records import Columns
from ..data.sources import open_sources
from ..data.tables import normalise
from ..envs.tasks import SPLITS, Split, Task
from ..protocol.wire import show

HELD_OUT_SHARE = 0.1
"""For each of selection and test. It is no option, since two commands with different shares would overlap."""
_SPLITS: dict[str, Split] = {"train": "train", "test": "test"}
_SPLITS |= dict.fromkeys(["selection", "validation", "valid", "val", "eval", "dev"], "selection")
_LABELS = {"split", "id", "uuid", "task_id"}
"""Columns that do not make one task differ from another."""
_BY_ID = "if tasks differ only in an id, name that column with --column task=YOURS"


@dataclass(frozen=True)
class _Row:
    task: Task
    record: Record
    place: float
    """From 0 to 1, by the hash of its content. Duplicates have the same."""


class TaskFile:
    def __init__(
        self,
        data: Data | None,
        eval_data: Data | None,
        seed: int,
        columns: Columns | None = None,
        encoding: str | None = None,
    ) -> None:
        """`columns` gives columns further names, for the split and for rewards. The agent does not see those."""
        names = {normalise(ours): normalise(theirs) for ours, theirs in (columns or {}).items() if theirs}
        rows, held_out = _read(data, names, encoding), _read(eval_data, names, encoding)
        if absent := set(names.values()).difference(*(row.record.fields for row in (*rows, *held_out))):
            raise DataError(f"no task has the column {show(min(absent))}")
        if any("split" in row.record.fields for row in rows):
            self._splits = _as_marked(rows)
        else:
            self._splits = {"train": rows} if held_out else _by_hash(rows)
        unseen = {row.place for split in SPLITS[1:] for row in [*self._splits.get(split, ()), *held_out]}
        if held_out:
            self._splits |= dict.fromkeys(SPLITS[1:], held_out)
        listed = self._splits.get("train", [])
        self._splits["train"] = train = [row for row in listed if row.place not in unseen]
        if repeated := len(listed) - len(train):
            warn = logging.getLogger("tinsmith").warning
            warn("%d training tasks are held out too, and are left out; %s", repeated, _BY_ID)
        content = [[row.task for row in self._splits.get(split, ())] for split in SPLITS]
        self.digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        self.records = [row.record for row in (*rows, *held_out)]
        self._records = {json.dumps(row.task): row.record for row in (*rows, *held_out)}
        random.Random(seed).shuffle(train)

    def count(self, split: Split, wanted: int) -> int:
        if not self._splits.get(split):
            advice = "give --data" if split == "train" else "mark some in the split column, or give --eval-data"
            raise DataError(f"there is no task in the {split} split; {advice}")
        return min(wanted, len(self._splits[split]))

    def at(self, split: Split, index: int, difficulty: int | None = None) -> Task:
        return self._splits[split][index % self.count(split, index + 1)].task

    def first(self, split: Split, count: int, difficulty: int | None = None) -> list[Task]:
        return [self.at(split, index) for index in range(self.count(split, count))]

    def record(self, task: Task) -> Record:
        return self._records[json.dumps(task)]


def _by_hash(rows: list[_Row]) -> dict[Split, list[_Row]]:
    """A task's split follows from its content, so it stays as the file grows or is sorted."""
    if len(places := sorted({row.place for row in rows})) < len(SPLITS):
        advice = "give more, or --eval-data" + f"; {_BY_ID}" * (len(rows) > len(places))
        raise DataError(f"{len(places)} different tasks are too few for three splits; {advice}")
    low, high = max(HELD_OUT_SHARE, places[0]), min(1 - HELD_OUT_SHARE, places[-1])
    splits: dict[Split, list[_Row]] = {split: [] for split in SPLITS}
    for row in sorted(rows, key=lambda row: row.place):
        splits["test" if row.place <= low else "selection" if row.place >= high else "train"].append(row)
    return splits


def _as_marked(rows: list[_Row]) -> dict[Split, list[_Row]]:
    """If the file has one held-out split, it serves as both."""
    splits: dict[Split, list[_Row]] = {split: [] for split in SPLITS}
    for row in rows:
        if (name := row.record.text("split").strip().lower()) not in _SPLITS:
            raise row.record.error("split", f"is {show(name)}; it must be one of {', '.join(_SPLITS)}")
        splits[_SPLITS[name]].append(row)
    return splits | {"selection": splits["selection"] or splits["test"], "test": splits["test"] or splits["selection"]}


def _read(data: Data | None, names: Mapping[str, str], encoding: str | None) -> list[_Row]:
    """`read_records` would rename a task's fields and drop its empty ones, which the agent expects as they are."""
    rows, labels = [], (_LABELS | {names.get(label) for label in _LABELS}) - {names.get("task")}
    for source in open_sources(data) if data else ():
        for where, given in source.rows(_EveryName(), encoding):
            if not isinstance(task := json.loads(json.dumps(given, default=str)), dict):
                raise DataError(f"{where}: the task is {show(task)}; it must be an object with named fields")
            if fields := {normalise(name): value for name, value in task.items() if _is_filled(value)}:
                content = _folded({name: value for name, value in fields.items() if name not in labels} or fields)
                fields |= {ours: fields[theirs] for ours, theirs in names.items() if theirs in fields}
                digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()
                rows.append(_Row(task, Record(where, fields), int.from_bytes(digest[:6]) / 2**48))
    if data and not rows:
        raise DataError(f"{show(data)} has no tasks")
    return rows


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _folded(value: Any) -> Any:
    """Without differences of case, spacing and the encoding of accents. A number is text, as it is in a table."""
    if isinstance(value, dict):
        return {name: _folded(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_folded, value))
    return " ".join(unicodedata.normalize("NFC", str(value)).casefold().split())


class _EveryName(Set[str]):
    """The columns that the readers are to know, since a task may have any."""

    def __contains__(self, name: object) -> bool:
        return bool(name)

    def __and__(self, names: Set[Any]) -> Set[str]:
        return set(filter(None, names))

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0
