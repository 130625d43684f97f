"""Blobs in a local folder."""

import fcntl
import io
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..disk import Disk
from .base import DRAFT, OWNER, Blobs

DRAFT_SECONDS = 600
"""A draft unmodified for this long is abandoned. S3 needs longer, since it reports only when an upload began."""


class _SparingWriter(io.BufferedWriter):
    def __init__(self, path: Path, disk: Disk) -> None:
        super().__init__(io.FileIO(path, "x"))
        self._disk = disk

    def write(self, data: Any) -> int:
        self._disk.require_room(memoryview(data).nbytes)
        return super().write(data)


class FolderBlobs(Blobs):
    disk: Disk

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        self.disk = Disk(folder)

    def set_owner(self, installation_id: str) -> None:
        def write(file: io.BufferedIOBase) -> str:
            file.write(installation_id.encode())
            return OWNER

        self._store(f"{OWNER}-{uuid.uuid4().hex}", write)

    def size(self, key: str) -> int:
        return (self._folder / key).stat().st_size

    def delete(self, key: str) -> None:
        """Raises `BlockingIOError` while any process has the blobs pinned."""
        with self._opened(fcntl.LOCK_SH | fcntl.LOCK_NB):
            (self._folder / key).unlink(missing_ok=True)

    def pinned(self) -> AbstractContextManager[object]:
        """Deletions share the lock, so that they do not fail each other. Backups therefore take turns."""
        return self._opened(fcntl.LOCK_EX)

    def drop_unfinished(self, older_than_seconds: float) -> None:
        for name in filter(DRAFT.fullmatch, self._names()):
            with suppress(FileNotFoundError):
                if time.time() - (self._folder / name).stat().st_mtime >= min(older_than_seconds, DRAFT_SECONDS):
                    (self._folder / name).unlink()

    def _store(self, draft: str, write: Callable[[io.BufferedIOBase], str]) -> str:
        path = self._folder / draft
        try:
            with _SparingWriter(path, self.disk) as file:
                key = write(file)
                file.flush()
                os.fsync(file.fileno())
            path.rename(self._folder / key)
        finally:
            path.unlink(missing_ok=True)  # Otherwise each retry on a full disk would use up any freed space.
        with self._opened() as folder:
            os.fsync(folder)
        return key

    @contextmanager
    def _opened(self, lock: int = 0) -> Iterator[int]:
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            if lock:
                fcntl.flock(folder, lock)
            yield folder
        finally:
            os.close(folder)

    def _fetch(self, key: str) -> io.BufferedIOBase | None:
        try:
            return (self._folder / key).open("rb")
        except FileNotFoundError:
            self._folder.stat()  # A missing folder, as after a lost mount, is an outage and not a damaged blob.
            return None

    def _names(self) -> Iterable[str]:
        return (path.name for path in self._folder.iterdir() if path.is_file())
