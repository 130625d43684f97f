"""SQLite in WAL mode, shared by the embedded service and its workers."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from sqlalchemy import URL, PoolProxiedConnection, create_engine, event
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from ..disk import Disk
from .base import LOCK_SECONDS, Database
from .statement import ByKeys, Direct

P = ParamSpec("P")
T = TypeVar("T")

QUICK_COMMIT_SECONDS = 0.004
THREADS = 6
MOST_WAL_BYTES = 4 << 20
INCREMENTAL = 2

# A transaction that reads first and asks for the write lock later fails at once, without waiting.
_BEGIN_WRITE = "BEGIN IMMEDIATE"


class Sqlite(Database):
    """On a nearly full disk, `commit` is refused since it adds data. `write` is allowed, since it may free space."""

    _BEGIN_READ = "BEGIN"
    disk: Disk

    def __init__(self, path: Path) -> None:
        # The number of threads already limits the connections. A pool limit could block the event loop.
        url = URL.create("sqlite", database=str(path))
        engine = create_engine(url, connect_args={"timeout": LOCK_SECONDS}, hide_parameters=True, max_overflow=-1)
        event.listen(engine, "connect", self._configure)
        super().__init__(engine, str(path), THREADS)
        self.disk, self._wal = Disk(path.parent), path.with_name(f"{path.name}-wal")
        # SQLite waits for its write lock by sleeping and polling, so threads queue on this lock instead.
        self._write_lock = threading.Lock()
        self._spare: list[PoolProxiedConnection] = []
        self._commit_seconds = 0.0
        """A moving average."""

    @property
    def _wal_bytes(self) -> int:
        return min(self.disk.reserve // 2, MOST_WAL_BYTES) or MOST_WAL_BYTES

    @contextmanager
    def direct(self) -> Iterator[Direct]:
        try:
            pooled = self._spare.pop()
        except IndexError:
            pooled = self._connect()
        try:
            yield Direct(pooled.driver_connection, self.engine.dialect)
        finally:
            self._spare.append(pooled)

    @contextmanager
    def write(self) -> Iterator[Session]:
        with self._write_lock:
            self.disk.draw_on_reserve()
            with self._sessions.begin() as session:
                session.connection().exec_driver_sql(_BEGIN_WRITE)
                yield session
            self._checkpoint_if_due()

    async def commit(self, change: Callable[[Direct], T], small: bool = True) -> T:
        """Run a small transaction on the event loop itself, if recent commits were fast and the write lock is free.

        Switching to a thread and back costs as much as an fsync on a fast disk.
        """
        self.disk.require_room()
        if small and self._commit_seconds < QUICK_COMMIT_SECONDS and self._write_lock.acquire(blocking=False):
            try:
                with self.direct() as direct:
                    if _begin_if_free(direct):
                        return self._complete(direct, change)
            finally:
                self._write_lock.release()
        return await self.call(self._commit_when_free, change)

    async def call_small(self, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Read on the event loop itself. In WAL mode readers never block, so this is cheaper than using a thread."""
        return read(*args, **kwargs)

    async def look_up(self, query: ByKeys, keys: Sequence[str]) -> dict[str, Any]:
        return self._rows(query, keys)

    def empty_wal(self) -> None:
        """Checkpoint and truncate the WAL, so that the database file alone is a complete copy.

        No other process may be writing.
        """
        with self._write_lock, self.direct() as direct:
            self.disk.draw_on_reserve()
            direct.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def allow_shrinking(self) -> None:
        """Turn on incremental vacuum. This rewrites the file once, at the first start with enough free space."""
        with self._write_lock, self.direct() as direct, suppress(OperationalError):
            size = direct.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0]
            if direct.execute("PRAGMA auto_vacuum") != [(INCREMENTAL,)] and self.disk.has_room(2 * size):
                direct.execute(f"PRAGMA auto_vacuum={INCREMENTAL}")
                direct.execute("VACUUM")

    def shrink(self) -> None:
        """Return the space of deleted rows to the disk, in steps small enough to fit in the disk's reserve."""
        while self._vacuum(self._wal_bytes // 16384 + 1):
            pass

    def _vacuum(self, pages: int) -> bool:
        with self._write_lock, self.direct() as direct:
            if (unused := direct.execute("PRAGMA freelist_count")) == [(0,)]:
                return False
            self.disk.draw_on_reserve()
            # The pragma frees one page per step, and `execute` would stop after the first step.
            direct.connection.executescript(f"PRAGMA incremental_vacuum({pages})")
            self._checkpoint()
            return direct.execute("PRAGMA freelist_count") < unused

    def _checkpoint_if_due(self) -> None:
        with suppress(OSError, OperationalError):  # The commit has succeeded, and the next one retries the checkpoint.
            if self._wal.stat().st_size > self._wal_bytes:
                self._checkpoint()

    def _checkpoint(self) -> None:
        """Before SQLite 3.51.3, a commit that restarts the WAL during another connection's checkpoint can be lost.

        Automatic checkpoints allow concurrent writers, so they are turned off, and this one holds the write lock.
        """
        with self.direct() as guard, self.direct() as direct:
            if _begin_if_free(guard):
                try:
                    direct.execute("PRAGMA wal_checkpoint(PASSIVE)")
                finally:
                    guard.connection.rollback()

    def _configure(self, connection: Any, _: Any) -> None:
        connection.isolation_level = None  # The driver would otherwise choose when transactions begin.
        # A WAL is truncated to the limit when it restarts, so a file above the limit has commits to checkpoint.
        wal = "journal_mode=WAL", "wal_autocheckpoint=0", f"journal_size_limit={self._wal_bytes}"
        for pragma in (*wal, "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    def _commit_when_free(self, change: Callable[[Direct], T]) -> T:
        with self._write_lock, self.direct() as direct:
            direct.execute(_BEGIN_WRITE)
            return self._complete(direct, change)

    def _complete(self, direct: Direct, change: Callable[[Direct], T]) -> T:
        started = time.perf_counter()
        try:
            result = change(direct)
            direct.execute("COMMIT")
        except BaseException:
            direct.connection.rollback()
            raise
        self._commit_seconds += (time.perf_counter() - started - self._commit_seconds) / 4
        self._checkpoint_if_due()
        return result


def _begin_if_free(direct: Direct) -> bool:
    direct.execute("PRAGMA busy_timeout=0")
    try:
        direct.execute(_BEGIN_WRITE)
    except OperationalError:
        return False
    finally:
        direct.execute(f"PRAGMA busy_timeout={LOCK_SECONDS * 1000}")
    return True
