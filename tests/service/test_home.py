"""What a home keeps through copying, and from whom."""

import shutil

import pytest

from tests.support.services import Service, probe, train
from tinsmith.errors import TinsmithError
from tinsmith_service.embedded.store import opened_store
from tinsmith_store.store import Store


@pytest.mark.slow
def test_after_a_stop_the_database_file_and_the_blobs_are_a_whole_home(model, tmp_path):
    with Service(model, tmp_path / "home") as service, service.client() as client:
        trainer = train(client.create_lora_training_client(model, rank=4), [1])
        path, expected = trainer.save_state("kept").result().path, probe(trainer)
    shutil.copytree(tmp_path / "home/blobs", tmp_path / "copy/blobs")
    shutil.copy(tmp_path / "home/tinsmith.db", tmp_path / "copy")
    with Service(model, tmp_path / "copy") as service, service.client() as client:
        assert probe(client.create_training_client_from_state(path)) == expected


def home_with_a_blob(home):
    home.mkdir()
    with opened_store(home) as opened:
        return Store(*opened).blobs.put("checkpoint", b"weights")


@pytest.mark.parametrize("database", ["none", "another"])
def test_blobs_are_refused_to_a_database_that_is_not_theirs(tmp_path, database):
    key = home_with_a_blob(tmp_path / "first")
    (home := tmp_path / "mixed").mkdir()
    shutil.copytree(tmp_path / "first/blobs", home / "blobs")
    if database == "another":
        home_with_a_blob(tmp_path / "second")
        shutil.copy(tmp_path / "second/tinsmith.db", home)
    for _ in range(2):  # The first refusal must not make the second start look sound.
        with pytest.raises(TinsmithError, match="holds the files of another database"), opened_store(home):
            pass
    assert (home / "blobs" / key).read_bytes() == b"weights"


def test_a_home_that_others_could_read_is_adopted_and_closed_to_them(tmp_path):
    (earlier := Store.in_folder(tmp_path)).db.upgrade()
    key = earlier.blobs.put("checkpoint", b"weights")
    paths = [tmp_path / name for name in ("blobs", "tinsmith.db", "tinsmith.db-wal", "tinsmith.db-shm")]
    for path in paths:
        path.chmod(0o755)
    with opened_store(tmp_path) as (_, blobs):
        assert blobs.get(key) == b"weights" and blobs.owner()
        assert [path.stat().st_mode & 0o077 for path in paths] == [0] * 4
