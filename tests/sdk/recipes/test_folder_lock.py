"""One recipe at a time writes to a folder."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tinsmith.errors import BadRequestError, ConflictError
from tinsmith.recipes.parts.folder import Folder


@dataclass
class Settings:
    out: Path = field(metadata={"free": True})
    steps = 1


def test_a_folder_in_use_is_refused_to_every_thread_and_any_thread_frees_it(tmp_path):
    def take():
        return Folder(Settings(tmp_path), "sft", {})

    with ThreadPoolExecutor(1) as other:
        folder = take()
        with pytest.raises(ConflictError, match="another recipe is writing to"):
            take()
        assert isinstance(other.submit(take).exception(), ConflictError)
        other.submit(folder.close).result()
    take().close()


def test_a_refused_folder_is_not_left_locked(tmp_path):
    (tmp_path / "state.json").write_text("{")
    with pytest.raises(BadRequestError, match="is damaged") as refusal:
        Folder(Settings(tmp_path), "sft", {})
    (tmp_path / "state.json").unlink()
    assert refusal.traceback  # It keeps the first folder alive, so no finalizer has freed the lock.
    Folder(Settings(tmp_path), "sft", {}).close()
