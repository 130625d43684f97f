"""A user's function or class, from `FILE.py:NAME` or `MODULE:NAME`."""

import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import BadRequestError
from .protocol.wire import show


def load_named(source: str, what: str, forms: str) -> Callable[..., Any]:
    """Import the callable that `source` names. `what` and `forms` word the error if `source` is malformed."""
    place, _, name = source.rpartition(":")
    if not place or not name.isidentifier():
        raise BadRequestError(f"{show(source)} is no {what}; give {forms}")
    try:
        # As under `python FILE` and `python -m MODULE`, the user's code can import the modules beside it.
        sys.path.append(str(Path(place).resolve().parent if place.endswith(".py") else Path.cwd()))
        names = _run(Path(place)) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:
        raise BadRequestError(f"cannot load {place}: {type(error).__name__}: {error}") from error
    if not callable(found := names.get(name)):
        raise BadRequestError(f"{place} has no function or class {name}")
    return found  # type: ignore[no-any-return]


def _run(path: Path) -> dict[str, Any]:
    """`runpy` forgets a file's module, in which type hints and pickle look up names later."""
    name = f"_loaded_{path.stem.replace('.', '_')}"
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(runpy.run_path(str(path), run_name=name))
    return vars(module)
