"""Expiry, and the only place where blobs are deleted."""

import time
from dataclasses import dataclass

from sqlalchemy import delete, exists, or_, select, update

from tinsmith_store.store import Store
from tinsmith_store.tables import BLOB_COLUMNS, Checkpoint, Operation, Sampler

from .common import threaded
from .sampling import USE_LAG


@dataclass(frozen=True)
class Retention:
    sampler_idle_seconds: float = 3600
    result_seconds: float = 24 * 3600
    blob_grace_seconds: float = 600
    """Covers a blob that is written but not yet named, and one that is being read as its row goes."""


class Housekeeping:
    def __init__(self, store: Store, retention: Retention) -> None:
        self._store, self._retention = store, retention
        self._unnamed_since: dict[str, float] = {}

    @threaded
    def sweep(self) -> None:
        self._expire()
        self._delete_unnamed_blobs()

    def _expire(self) -> None:
        now = time.time()
        idle = Sampler.last_used_at < now - self._retention.sampler_idle_seconds * (1 + USE_LAG)
        named = exists().where(Checkpoint.run_id == Sampler.run_id, Checkpoint.position == Sampler.position)
        old = Operation.finished_at < now - self._retention.result_seconds
        kept = or_(Operation.result.is_not(None), Operation.result_blob.is_not(None))
        with self._store.db.write() as session:
            session.execute(delete(Checkpoint).where(Checkpoint.expires_at <= now))
            session.execute(delete(Sampler).where(idle, ~named))
            session.execute(update(Operation).where(old, kept).values(result=None, result_blob=None))

    def _delete_unnamed_blobs(self) -> None:
        unnamed = self._store.blobs.stored_keys()
        with self._store.db.read() as session:
            for column in BLOB_COLUMNS:
                unnamed.difference_update(session.scalars(select(column).where(column.is_not(None))))
        now = time.monotonic()
        self._unnamed_since = {key: self._unnamed_since.get(key, now) for key in unnamed}
        for key, since in self._unnamed_since.items():
            if now - since >= self._retention.blob_grace_seconds:
                self._store.blobs.delete(key)
