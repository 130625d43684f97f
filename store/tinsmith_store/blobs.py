"""Large, immutable values in a folder."""

import hashlib
import os
import uuid
from pathlib import Path
from typing import NamedTuple

from tinsmith.errors import InternalServerError

INLINE_BYTES = 64 << 10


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

    def put(self, label: str, data: bytes) -> str:
        key = f"{label}-{uuid.uuid4().hex}-{_checksum(data)}"
        with (self._folder / key).open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        return key

    def get(self, key: str) -> bytes:
        try:
            data = (self._folder / key).read_bytes()
        except FileNotFoundError:
            raise DamagedBlobError(f"the stored file {key} is missing") from None
        if not key.endswith(_checksum(data)):
            raise DamagedBlobError(f"the stored file {key} is damaged: its checksum does not match")
        return data

    def delete(self, key: str) -> None:
        (self._folder / key).unlink(missing_ok=True)

    def stored_keys(self) -> set[str]:
        return {path.name for path in self._folder.iterdir() if path.is_file()}

    def stow(self, label: str, data: bytes) -> Payload:
        return Payload(data, None) if len(data) <= INLINE_BYTES else Payload(None, self.put(label, data))

    def fetch(self, payload: Payload) -> bytes | None:
        return payload.inline if payload.blob is None else self.get(payload.blob)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
