"""Runs' settings side by side."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def all_settings(recipe: str, base_model: str, rank: int, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """What the service knows of every run, and what its client recorded. Nested names are joined, as in `adam.eps`."""
    settings = {"recipe": recipe or None, "base_model": base_model, "rank": rank} | dict(_flat(recorded))
    # A recipe records the rank for a new adapter, but one that starts from a checkpoint has the checkpoint's.
    return settings | {"rank": rank}


def differing(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names of the settings that are not the same in all these runs. One that a run lacks counts as None."""
    every = dict.fromkeys(name for own in runs for name in own)
    return [name for name in every if any(own.get(name) != runs[0].get(name) for own in runs)]


def in_full(setting: object) -> str:
    """A setting without rounding, which could hide how two differ. Empty for None."""
    if setting is None:
        return ""
    return setting if setting and isinstance(setting, str) else json.dumps(setting, ensure_ascii=False)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
