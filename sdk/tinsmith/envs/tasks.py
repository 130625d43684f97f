"""Which arguments of `reset` give the tasks of each split."""

from collections.abc import Mapping
from typing import Any, Literal, cast, get_args
from urllib.parse import quote

from ..errors import BadRequestError
from .server import Server

Split = Literal["train", "selection", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Task = dict[str, Any]
"""The arguments of `reset`."""

_NAMES = {"train": ["train"], "selection": ["selection", "validation", "val", "dev"], "test": ["test"]}


def split_of(seed: int) -> Split:
    return SPLITS[seed % len(SPLITS)]


class Tasks:
    """The tasks of each split. Splits never share a seed, nor a task from the server's task list if it has one."""

    def __init__(self, server: Server, extra: Mapping[str, Any] | None = None) -> None:
        self._extra, self._listed = dict(extra or {}), _listed(server)

    @property
    def are_listed(self) -> bool:
        return bool(self._listed)

    def count(self, split: Split, wanted: int) -> int:
        """`wanted`, or the number of tasks in the split if that is smaller."""
        if self._listed and not self._listed[split][1]:
            raise BadRequestError(f"the environment has too few tasks for a {split} split")
        return min(wanted, len(self._listed[split][1])) if self._listed else wanted

    def at(self, split: Split, index: int, difficulty: int | None = None) -> Task:
        """The split's task at `index`. If the server lists its tasks, the index wraps around."""
        index %= self.count(split, index + 1)
        task = self._extra | {"seed": index * len(SPLITS) + SPLITS.index(split)}
        if self._listed:
            task |= {"split": self._listed[split][0], "index": self._listed[split][1][index]}
        return task if difficulty is None else task | {"difficulty": difficulty}

    def first(self, split: Split, count: int, difficulty: int | None = None) -> list[Task]:
        return [self.at(split, index, difficulty) for index in range(self.count(split, count))]


def _listed(server: Server) -> dict[Split, tuple[str, range]]:
    """The server's split name and task indices for each split, from OpenEnv's task API.

    Each held-out split that the server lacks takes a fifth of the training tasks.
    """
    names = server.ask("/list_environments")
    root = f"/{quote(names[0], safe='')}" if names else None
    if not (theirs := (root and server.ask(f"{root}/splits")) or ()):
        return {}
    found = _matched({split["name"]: split.get("type") for split in theirs})
    counts = {split: server.ask(f"{root}/num_tasks", {"split": name}) for split, name in found.items()}
    if not all(counts.values()):
        return {}
    listed = {split: (name, range(counts[split]["num_tasks"])) for split, name in found.items()}
    name, rest = listed["train"]
    size = -(-len(rest) // 5)
    for split in (split for split in SPLITS if split not in found):
        listed[split], rest = (name, rest[len(rest) - size :]), rest[: len(rest) - size]
    return listed | {"train": (name, rest)}


def _matched(types: Mapping[str, str | None]) -> dict[Split, str]:
    """Which of the server's splits stands for each of ours, given the type of each by its name.

    OpenEnv gives the type `validation` to any split that is only a name it does not know, so that type says least.
    """
    usual = {name: split for split in SPLITS for name in _NAMES[split] if name in types}
    roles = {name: kind if kind in ("train", "test") else usual.get(name) for name, kind in types.items()}
    found: dict[Split, str] = {}
    for name in dict.fromkeys([*usual, *types]):
        if role := cast(Split | None, roles[name]):
            found.setdefault(role, name)
    others = [name for name in types if roles[name] is None]
    if "train" in found:
        declared = [name for name in others if types[name] == "validation"]
        return {"selection": declared[0], **found} if declared else found
    train = others[0] if others else found.get("selection") or found["test"]
    return {split: name for split, name in found.items() if name != train} | {"train": train}
