"""The database, the queue and the blobs, in both modes."""

import shutil
import socket
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from tinsmith.errors import TinsmithError
from tinsmith_store.settings import DoctorSettings, RedisSettings, StoreSettings

from .finding import Problem

LEAST_FREE_BYTES = 1 << 30
_UPGRADE = "run `tinsmith db upgrade`"


def sqlite(home: Path) -> str:
    from tinsmith_store.store import DATABASE_FILE
    from tinsmith_store.tables import REVISION

    if not (path := home / DATABASE_FILE).exists():
        return f"SQLite; the first start makes {path}"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
            [revision] = db.execute("SELECT version_num FROM alembic_version").fetchone()
    except sqlite3.Error as error:
        fix = "check the file's owner, restore the home from a backup, or choose another --home"
        raise Problem(f"cannot read {path}: {error}", fix) from None
    if revision > REVISION:
        raise Problem(f"{path} has schema {revision}, of a later release", "install that release")
    return f"SQLite at {path}, schema {revision}" + ("; the next start migrates it" if revision < REVISION else "")


def pipe() -> str:
    try:
        for end in socket.socketpair():
            end.close()
    except OSError as error:
        raise Problem(f"cannot open a socket pair: {error}", "allow Unix sockets, or more open files") from None
    return "a pipe to the worker; embedded mode needs no Redis"


def folder(home: Path) -> str:
    nearest = next(each for each in (home / "blobs", home, *home.parents) if each.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest) as file:
            file.write(b"probe")
    except OSError as error:
        raise Problem(f"cannot write in {nearest}: {error.strerror}", "change its owner, or --home") from None
    found = f"{nearest} can be written, and has {(free := shutil.disk_usage(nearest).free) / 2**30:.1f} GiB free"
    if free < LEAST_FREE_BYTES:
        raise Problem(found, "free some space, as by `tinsmith runs delete`, or move --home")
    return found


def postgres(settings: DoctorSettings) -> str:
    from sqlalchemy.exc import SQLAlchemyError

    from tinsmith_store.database.postgres import Postgres
    from tinsmith_store.outage import cause_of
    from tinsmith_store.tables import REVISION

    try:
        revision = (db := Postgres(_given(settings.database_url, "--database-url"), 1)).revision()
        db.engine.dispose()
    except SQLAlchemyError as error:
        raise Problem(f"cannot use PostgreSQL: {cause_of(error)}", "start it, or correct --database-url") from None
    if revision != REVISION:
        fix = "install that release" if (revision or "") > REVISION else _UPGRADE
        raise Problem(f"{db.name} has schema {revision or 'none'}, and this release needs {REVISION}", fix)
    return f"{db.name}, schema {revision}"


def redis(settings: DoctorSettings) -> str:
    from tinsmith_store.cluster.connect import check_redis

    try:
        check_redis(RedisSettings(_given(settings.redis_url, "--redis-url")))
    except TinsmithError as error:
        raise Problem(error.message.rpartition(". ")[0], "start it, or correct --redis-url") from None
    return "Redis answers"


def s3(settings: DoctorSettings, database_works: bool) -> str:
    from tinsmith_store.blobs.s3 import S3Blobs

    url = _given(settings.s3_url, "--s3-url")
    try:
        if (blobs := S3Blobs(url, settings.s3_endpoint_url)).owner() is None:
            raise Problem(f"{url} is not set up", f"correct --s3-url, or {_UPGRADE}")
        blobs.get(key := blobs.put("probe", b"probe"))
        blobs.delete(key)
    except (OSError, TinsmithError) as error:
        fix = f"check --s3-endpoint-url, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; for a missing bucket, {_UPGRADE}"
        raise Problem(f"cannot use {url}: {error.__cause__ or error}", fix) from None
    if database_works:
        _require_one_installation(settings)
    return f"{url} can be written, read and cleaned"


def _require_one_installation(settings: DoctorSettings) -> None:
    from tinsmith_store.cluster.connect import open_store

    assert settings.database_url and settings.s3_url
    store = StoreSettings(1, settings.database_url, settings.s3_url, settings.s3_endpoint_url)
    try:
        open_store(store).db.engine.dispose()
    except TinsmithError as error:
        found, _, fix = error.message.rpartition(": ")
        raise Problem(found, fix) from None


def _given(url: str | None, flag: str) -> str:
    if not url:
        raise Problem("its URL is not set, though another of a cluster's is", f"give {flag}")
    return url
