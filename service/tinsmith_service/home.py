"""A local service's folder: its lock, its first key, and the files by which local clients find it."""

import fcntl
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tinsmith._local import ADDRESS_FILE, key_link
from tinsmith.errors import TinsmithError

from .core.keys import Keys, new_key

logger = logging.getLogger(__name__)

KEY_FILE = "admin.key"


@contextmanager
def locked(home: Path) -> Iterator[None]:
    """Two services on one folder would take runs from each other without end."""
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (home / "lock").open("w")
    except OSError as error:
        raise TinsmithError(f"cannot use {home} as --home: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TinsmithError(f"another service is running on {home}; stop it, or choose another --home") from None
        (home / ADDRESS_FILE).unlink(missing_ok=True)
        yield


def ensure_admin_key(home: Path, keys: Keys) -> None:
    path = home / KEY_FILE
    if key := os.environ.get("TINSMITH_ADMIN_KEY"):
        keys.set_first_admin_key(key)
        if path.exists() and path.read_text().strip() != key:
            path.unlink()
    elif not keys.has_first_admin_key():
        key = new_key()
        # The file comes first: a key that is set but was never written down could not be recovered.
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(key + "\n")
        keys.set_first_admin_key(key)
        logger.info("made an admin key and stored it in %s", path)


@contextmanager
def advertised(home: Path, grpc_url: str, http_url: str, grpc_port: int) -> Iterator[None]:
    link, address = key_link(grpc_port), home / ADDRESS_FILE
    try:
        link.unlink(missing_ok=True)
        if (home / KEY_FILE).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(home / KEY_FILE)
    except OSError as error:
        logger.warning("local clients will need TINSMITH_API_KEY, since %s cannot be written: %s", link, error.strerror)
    draft = address.with_suffix(".new")
    draft.write_text(json.dumps({"grpc": grpc_url, "http": http_url}))
    draft.replace(address)
    try:
        yield
    finally:
        address.unlink(missing_ok=True)
        with suppress(OSError):
            link.unlink()
