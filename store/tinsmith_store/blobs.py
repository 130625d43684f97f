"""Large, immutable values in a folder."""

import hashlib
import io
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tinsmith.errors import InternalServerError

INLINE_BYTES = 64 << 10
CHECKSUM_DIGITS = 32

Content = bytes | Iterable[bytes | memoryview]
"""A value whole, or in pieces that need never be in memory together."""


class DamagedBlobError(InternalServerError):
    """A blob is missing, or is not what was written."""


class Payload(NamedTuple):
    """A value that is small enough for its row, or else the key of its blob."""

    inline: bytes | None
    blob: str | None


class Blobs:
    """Every write gets a fresh key, which ends in the content's checksum.

    Nothing reads a blob before a row names it, so a write that is cut short leaves only garbage.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def put(self, label: str, data: Content) -> str:
        name, digest = f"{label}-{uuid.uuid4().hex}", hashlib.sha256()
        draft = self._folder / name
        try:
            with draft.open("xb") as file:
                for piece in [data] if isinstance(data, bytes) else data:
                    digest.update(piece)
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
            key = f"{name}-{digest.hexdigest()[:CHECKSUM_DIGITS]}"
            draft.rename(self._folder / key)
        finally:
            draft.unlink(missing_ok=True)  # Or each try on a full disk would take what room has come free.
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        return key

    @contextmanager
    def open(self, key: str) -> Iterator[io.BufferedIOBase]:
        """The blob as a file, once its checksum has been found right."""
        try:
            file = (self._folder / key).open("rb")
        except FileNotFoundError:
            raise DamagedBlobError(f"the stored file {key} is missing") from None
        with file:
            if not key.endswith(hashlib.file_digest(file, "sha256").hexdigest()[:CHECKSUM_DIGITS]):
                raise DamagedBlobError(f"the stored file {key} is damaged: its checksum does not match")
            file.seek(0)
            yield file

    def get(self, key: str) -> bytes:
        with self.open(key) as file:
            return file.read()

    def size(self, key: str) -> int:
        return (self._folder / key).stat().st_size

    def delete(self, key: str) -> None:
        (self._folder / key).unlink(missing_ok=True)

    def stored_keys(self) -> set[str]:
        return {path.name for path in self._folder.iterdir() if path.is_file()}

    def stow(self, label: str, data: bytes) -> Payload:
        return Payload(data, None) if len(data) <= INLINE_BYTES else Payload(None, self.put(label, data))

    def fetch(self, payload: Payload) -> bytes | None:
        return payload.inline if payload.blob is None else self.get(payload.blob)
