"""Settings as the service and trackers may see them: without secrets, and without rows of data."""

import hashlib
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

from ...data import Data, Examples
from ...data.sources import Opened
from ...protocol.masking import without_secrets
from .settings import Settings

MAX_CHARACTERS, MAX_ITEMS = 200, 16


def public_settings(config: Settings) -> dict[str, Any]:
    """All settings but `out`, as JSON."""
    hints, given = get_type_hints(type(config)), {each.name: getattr(config, each.name) for each in fields(config)}
    return {
        name: public(_named(value) if hints[name] in (Data, Data | None) else value)
        for name, value in given.items()
        if name != "out"
    }


def public(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple):
        items = list(map(public, value))
        more = [f"and {len(items) - MAX_ITEMS} more ({digest(str(items))})"] if len(items) > MAX_ITEMS else []
        return items[:MAX_ITEMS] + more
    if not isinstance(value, str | Path):
        return getattr(value, "__qualname__", type(value).__qualname__)
    text = without_secrets(str(value))
    # The hash keeps long texts apart that begin alike.
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}... ({digest(text)})"


def digest(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def _named(data: Any) -> Any:
    if isinstance(data, Examples):
        return data.name
    data = [source.name for source in data] if isinstance(data, Opened) else data
    if isinstance(data, list | tuple) and all(isinstance(each, str | Path) for each in data):
        return data[0] if len(data) == 1 else data or None
    return data if data is None or isinstance(data, str | Path) else "in memory"
