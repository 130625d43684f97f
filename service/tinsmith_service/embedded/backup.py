"""An embedded service's backup: a tar file of its blobs, its first key and, last, its database."""

import os
import shutil
import sqlite3
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.exc import DatabaseError

from tinsmith.errors import TinsmithError
from tinsmith_store.blobs import DamagedBlobError
from tinsmith_store.blobs.base import KEY, OWNER
from tinsmith_store.blobs.folder import FolderBlobs
from tinsmith_store.database.outage import cause_of
from tinsmith_store.database.sqlite import Sqlite
from tinsmith_store.runs import rewinds
from tinsmith_store.store import BLOB_FOLDER, DATABASE_FILE
from tinsmith_store.tables import BLOB_COLUMNS, REVISION

from ..home import KEY_FILE, locked
from .store import opened_store


def back_up(home: Path, target: Path) -> list[str]:
    """The service may be running. Returns an error message for each damaged blob that had to be left out."""
    if not (home / DATABASE_FILE).is_file() or not (home / BLOB_FOLDER).is_dir():
        raise TinsmithError(
            f"{home} is not the home of a `tinsmith serve`, which has {DATABASE_FILE} and {BLOB_FOLDER}"
        )
    if target.exists():
        raise TinsmithError(f"{target} exists; choose another name")
    faults = []
    with _failing(f"cannot back {home} up to {target}"), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        blobs, draft, database = FolderBlobs(home / BLOB_FOLDER), Path(scratch, "tar"), Path(scratch, DATABASE_FILE)
        draft.touch(0o600)
        with blobs.pinned(), tarfile.open(draft, "w", dereference=True) as archive:
            _copy_database(home / DATABASE_FILE, database)
            for key in sorted(_needed(database, blobs)):
                try:
                    with blobs.open(key) as file:
                        archive.addfile(archive.gettarinfo(home / BLOB_FOLDER / key, f"{BLOB_FOLDER}/{key}"), file)
                except DamagedBlobError as error:
                    faults.append(error.message)
            for name in f"{BLOB_FOLDER}/{OWNER}", KEY_FILE:
                if (home / name).exists():
                    archive.add(home / name, name)
            archive.add(database, DATABASE_FILE)  # Last, so that a truncated backup lacks the database.
        _sync(draft)
        draft.rename(target)
        _sync(target.parent)
    return faults


def restore_home(source: Path, home: Path) -> None:
    with locked(home), _failing(f"cannot restore {source} to {home}"):
        if taken := [*home.glob(f"{DATABASE_FILE}*"), *home.glob(f"{BLOB_FOLDER}/*"), *home.glob(KEY_FILE)]:
            raise TinsmithError(f"{home} already has {taken[0].name}; restore to a new --home, or move this one away")
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            _unpack(source, draft := Path(scratch))
            with opened_store(draft) as (db, blobs):
                for key in blobs.stored_keys():
                    with blobs.open(key):
                        pass
                with db.write() as session:
                    if (verdict := session.connection().exec_driver_sql("PRAGMA quick_check").scalar()) != "ok":
                        raise TinsmithError(f"the database in {source} is damaged: {verdict}")
                    rewinds.mark_restore(session)
            for name in BLOB_FOLDER, KEY_FILE, DATABASE_FILE:
                if (draft / name).exists():
                    _sync(draft / name)
                    (draft / name).replace(home / name)
        _sync(home)


def _copy_database(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as live, closing(sqlite3.connect(target)) as copy:
        live.backup(copy)


def _needed(database: Path, blobs: FolderBlobs) -> set[str]:
    """Returns the keys of the blobs to back up.

    An unmigrated database refers to blobs in other columns, so in that case all blobs are taken.
    """
    db = Sqlite(database)
    try:
        if db.revision() != REVISION:
            return blobs.stored_keys()
        with db.read() as session:
            return {key for column in BLOB_COLUMNS for key in session.scalars(select(column).distinct()) if key}
    finally:
        db.engine.dispose()


def _unpack(source: Path, folder: Path) -> None:
    (folder / BLOB_FOLDER).mkdir()
    with tarfile.open(source) as archive:
        for member in archive:
            name = member.name.removeprefix(f"{BLOB_FOLDER}/")
            known = (name == OWNER or KEY.fullmatch(name)) if name != member.name else name in (KEY_FILE, DATABASE_FILE)
            if not (known and member.isfile() and (content := archive.extractfile(member))):
                raise TinsmithError(f"{source} is not from `tinsmith backup`: it holds {member.name!r}")
            (path := folder / member.name).touch(0o600)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            _sync(path)
    if not (folder / DATABASE_FILE).exists():
        raise TinsmithError(f"{source} has no {DATABASE_FILE}, so it was cut short or is not from `tinsmith backup`")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError) as error:
        raise TinsmithError(f"{what}: it is no whole tar file ({str(error).partition(':')[0]})") from None
    except (OSError, sqlite3.Error, DatabaseError, DamagedBlobError) as error:
        raise TinsmithError(f"{what}: {cause_of(error)}") from None
