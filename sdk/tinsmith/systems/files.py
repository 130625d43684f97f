"""Replacing a file that another program may have open."""

import sys
import time
from contextlib import suppress
from pathlib import Path

PAUSES = (0.01, 0.1, 0.5, 1, 2, 4) if sys.platform == "win32" else ()
"""Windows refuses to rename a file while anything reads it, as virus scanners and indexers do with each new file."""


def put_in_place(draft: Path, path: Path) -> None:
    """Rename the finished `draft`, which must be closed, over `path`."""
    for seconds in PAUSES:
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(seconds)
    draft.replace(path)
