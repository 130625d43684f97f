"""The outcome of a doctor check. A check returns a description of what it found, or raises `Problem`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "off", "skipped", "failed"]
    """What is `off` costs only speed."""
    found: str
    fix: str | None = None


class Problem(Exception):
    def __init__(self, found: object, fix: str) -> None:
        self.found, self.fix = str(found).strip().partition("\n")[0], fix


class Skipped(Problem):
    """There was nothing to check."""
