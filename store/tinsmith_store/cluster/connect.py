"""Opening a cluster's services at start. Whatever is wrong is said together with its fix."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import redis
from sqlalchemy import select, text
from sqlalchemy.exc import DBAPIError

from tinsmith.errors import TinsmithError

from ..blobs.s3 import S3Blobs
from ..database.postgres import Postgres
from ..outage import cause_of
from ..settings import RedisSettings, StoreSettings
from ..store import Store
from ..tables import REVISION, Installation


def open_store(settings: StoreSettings) -> Store:
    with _opening(settings) as (db, blobs):
        if (revision := db.revision()) != REVISION:
            fix = "install that release" if (revision or "") > REVISION else "run `tinsmith db upgrade`"
            raise TinsmithError(f"{db.name} has schema {revision or 'none'}, and this release needs {REVISION}: {fix}")
        with db.read() as session:
            installation = session.scalar(select(Installation.id))
        if (owner := blobs.owner()) is None:
            raise TinsmithError(f"{blobs.url} is not set up: correct --s3-url, or run `tinsmith db upgrade`")
        _require_same(owner, installation, db, blobs)
    return Store(db, blobs)


def upgrade_store(settings: StoreSettings) -> None:
    with _opening(settings) as (db, blobs):
        db.upgrade()
        with db.write() as session:
            session.execute(text(f"LOCK TABLE {Installation.__tablename__}"))
            if (installation := session.scalar(select(Installation.id))) is None:
                session.add(Installation(id=(installation := secrets.token_hex(16))))
        blobs.ensure_bucket()
        if (owner := blobs.owner()) is None:
            blobs.set_owner(owner := installation)
        _require_same(owner, installation, db, blobs)
    db.engine.dispose()  # A local cluster's process lives on as its API, with a pool of its own.


def check_redis(settings: RedisSettings) -> None:
    try:
        with redis.Redis.from_url(settings.redis_url, socket_timeout=5, socket_connect_timeout=5) as client:
            client.ping()
    except (redis.RedisError, ValueError, TypeError) as error:
        raise TinsmithError(f"cannot use Redis: {str(error).rstrip('.')}. Start it, or correct --redis-url") from None


def _require_same(owner: str, installation: str | None, db: Postgres, blobs: S3Blobs) -> None:
    if owner != installation:
        raise TinsmithError(
            f"{blobs.url} holds the files of another database than {db.name}, whose housekeeping would delete "
            "them: correct --database-url, or give --s3-url a prefix of its own"
        )


@contextmanager
def _opening(settings: StoreSettings) -> Iterator[tuple[Postgres, S3Blobs]]:
    try:
        db = Postgres(settings.database_url, settings.database_pool)
        yield db, S3Blobs(settings.s3_url, settings.s3_endpoint_url)
    except DBAPIError as error:
        raise TinsmithError(f"cannot use PostgreSQL: {cause_of(error)}. Start it, or correct --database-url") from None
    except OSError as error:
        raise TinsmithError(
            f"cannot use {settings.s3_url}: {error.__cause__ or error}. Check --s3-endpoint-url, AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY; `tinsmith db upgrade` makes a missing bucket"
        ) from None
