"""A database and its blobs."""

from dataclasses import dataclass
from pathlib import Path

from .blobs import Blobs
from .database import Database


@dataclass(frozen=True)
class Store:
    db: Database
    blobs: Blobs

    @classmethod
    def in_folder(cls, home: Path) -> "Store":
        return cls(Database(home / "tinsmith.db"), Blobs(home / "blobs"))
