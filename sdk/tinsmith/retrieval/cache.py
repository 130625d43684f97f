"""Keeps every vector in the user's cache folder, so that a text is embedded once, whichever search needs it."""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from ..data.progress import Progress
from .embedder import Embedder

BATCH = 64


def embed_once(embedder: Embedder, texts: Sequence[str], queries: bool) -> np.ndarray:
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    path = (root if root.is_absolute() else Path.home() / ".cache") / "tinsmith" / "embeddings.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return _through(path, embedder, texts, queries)
    except (OSError, sqlite3.Error) as error:
        logging.getLogger("tinsmith").warning("cannot keep embeddings in %s: %s", path, error)
        return _through(":memory:", embedder, texts, queries)


def _through(path: Path | str, embedder: Embedder, texts: Sequence[str], queries: bool) -> np.ndarray:
    """Each batch is committed, so a killed command loses only the one in progress."""
    model = (embedder, embedder.room(), queries, np.rint(embedder.probe() * 1000).astype(int).tolist())
    salt, vectors = hashlib.sha256(repr(model).encode()).digest(), list[np.ndarray]()
    with closing(sqlite3.connect(path, timeout=60)) as cache, Progress("embedding", "texts") as progress:
        cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL)")
        for start in range(0, len(texts), BATCH):
            batch = texts[start : start + BATCH]
            keys = [hashlib.sha256(salt + text.encode(errors="replace")).digest() for text in batch]
            found = dict(cache.execute(f"SELECT * FROM vectors WHERE key IN ({','.join('?' * len(keys))})", keys))
            if missing := {key: text for key, text in zip(keys, batch, strict=True) if key not in found}:
                embedded = embedder.embed(list(missing.values()), queries)
                new = {key: vector.tobytes() for key, vector in zip(missing, embedded, strict=True)}
                with cache:
                    cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", new.items())
                found |= new
            vectors += [np.frombuffer(found[key], np.float32) for key in keys]
            if progress.is_due():
                progress.show(len(vectors), len(vectors) / len(texts))
    return np.stack(vectors)
