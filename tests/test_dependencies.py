"""An install with the `server` extra alone has every package that the service imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FROM_A_GPUS_TORCH = {"triton"}


def brought_by(texts):
    """The distributions that installing these requirements brings."""
    waiting, seen = list(map(Requirement, texts)), set()
    while waiting:
        own = waiting.pop()
        for extra in {"", *own.extras}:
            if (key := (canonicalize_name(own.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, requires(own.name) or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def imported_at_the_top(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_server_extra_brings_all_that_the_service_imports():
    extras = PROJECT["optional-dependencies"]
    brought, providers = (
        brought_by(PROJECT["dependencies"] + extras["api"] + extras["worker"]),
        packages_distributions(),
    )
    missing = {
        f"{path.relative_to(ROOT)}: {name}"
        for folder in ("service", "store", "worker", "migrations")
        for path in (ROOT / folder).rglob("*.py")
        for name in imported_at_the_top(path)
        if name not in sys.stdlib_module_names | FROM_A_GPUS_TORCH and not name.startswith("tinsmith")
        if not brought & set(map(canonicalize_name, providers.get(name, ())))
    }
    assert not missing
