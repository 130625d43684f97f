"""Backing a home up while it is served, and what a database that has gone back in time does to blobs and clients."""

import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

import tinsmith
from tests.support.commands import tinsmith_command
from tests.support.services import ADAM, Service, batch, probe, probe_sampler, train
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.core.housekeeping import Housekeeping
from tinsmith_service.embedded.store import opened_store
from tinsmith_store.blobs.folder import FolderBlobs
from tinsmith_store.process.settings import Retention
from tinsmith_store.storage import garbage
from tinsmith_store.store import Store


def command(*arguments, **options):
    return tinsmith_command(None, *arguments, **options)


@pytest.fixture(scope="module")
def story(model, tmp_path_factory):
    """A service is backed up in the middle of a step, goes on, is lost, and is restored on the same ports."""
    folder = tmp_path_factory.mktemp("backup")
    home, file = folder / "home", folder / "backup.tar"
    with Service(model, home) as service, service.client() as client:
        trainer, idle = (train(client.create_lora_training_client(model, rank=4, seed=0), [0]) for _ in range(2))
        path, sampler = trainer.save_state("kept").result().path, trainer.save_weights_and_get_sampling_client()
        first = probe_sampler(sampler)
        trainer.forward_backward(batch(1, size=300, length=80), "cross_entropy").result()
        episode = sampler.open_episode()
        command("backup", file, "--home", home)
        trainer.optim_step(ADAM).result()
        second = probe(trainer)
        service.stop()
        shutil.rmtree(home)
        command("restore", file, "--home", home)
        service.start()
        yield SimpleNamespace(**locals())


def test_a_backup_of_a_running_service_has_all_that_was_acknowledged(story):
    assert story.file.stat().st_mode & 0o077 == 0
    assert probe_sampler(story.sampler) == story.first == probe_sampler(story.client.create_sampling_client(story.path))
    with pytest.raises(tinsmith.ConflictError, match="may lack operations that were acknowledged"):
        story.trainer.forward_backward(batch(2), "cross_entropy").result()
    resumed = story.client.attach_training_client(story.trainer.model_id)
    resumed.optim_step(ADAM).result()
    assert probe(resumed) == story.second


def test_an_episode_that_was_open_is_lost(story):
    with pytest.raises(tinsmith.EpisodeLostError, match="restored from a backup"):
        story.episode.finish()


def test_a_writer_that_keeps_no_count_is_stopped_too(story):
    request = pb.SubmitOperationsRequest(run_id=story.idle.model_id, operations=[{"sequence": 9, "zero_grad": {}}])
    request.epoch = 1
    with story.service.raw() as call, pytest.raises(grpc.RpcError, match="was restored"):
        call("SubmitOperations", request)


def test_nothing_is_overwritten(story, tmp_path):
    assert "exists; choose another name" in command("backup", story.file, "--home", story.home, fail=True)
    assert "is not the home" in command("backup", tmp_path / "new.tar", "--home", tmp_path, fail=True)
    assert "another service is running" in command("restore", story.file, "--home", story.home, fail=True)
    command("restore", story.file, "--home", tmp_path)
    assert "already has tinsmith.db" in command("restore", story.file, "--home", tmp_path, fail=True)


@pytest.mark.parametrize("harm", ["cut", "cut at a file", "flipped", "text", "foreign"])
def test_a_bad_backup_is_refused_and_leaves_nothing(story, tmp_path, harm):
    data, bad = bytearray(story.file.read_bytes()), tmp_path / "bad.tar"
    with tarfile.open(story.file) as archive:
        first, *_, last = archive.getmembers()
    data[first.offset_data] ^= harm == "flipped"
    harmed = {"cut": data[: last.offset_data + 9], "cut at a file": data[: last.offset], "text": b"text"}
    bad.write_bytes(harmed.get(harm, data))
    if harm == "foreign":
        with tarfile.open(bad, "a") as archive:
            archive.add(__file__, "../outside")
    expected = {"cut at a file": "cut short", "flipped": "checksum", "foreign": "../outside"}.get(harm, "no whole tar")
    assert expected in command("restore", bad, "--home", tmp_path / "home", fail=True)
    assert {path.name for path in tmp_path.rglob("*")} == {"bad.tar", "home", "lock"}


def test_no_blob_goes_while_a_backup_reads(tmp_path):
    with opened_store(tmp_path) as opened:
        store = Store(*opened)
        key = store.blobs.put("snapshot", b"superseded")
        with store.db.write() as session:
            garbage.drop(session, [key])
        collector = Housekeeping(store, Retention()).collector
        with Store.in_folder(tmp_path).blobs.pinned(), pytest.raises(BlockingIOError):
            collector.collect()
        assert store.blobs.stored_keys() == {key}
        collector.collect()
        assert store.blobs.stored_keys() == set()


def test_one_deletion_is_no_backup_to_another(tmp_path, monkeypatch):
    blobs, unlink = FolderBlobs(tmp_path / "blobs"), Path.unlink
    first, second = (blobs.put("snapshot", content) for content in (b"first", b"second"))

    def unlink_both(path, missing_ok):
        if path.name == first:
            blobs.delete(second)
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", unlink_both)
    blobs.delete(first)
    assert blobs.stored_keys() == set()


@pytest.mark.slow
def test_an_older_database_stops_the_client_and_spares_the_newer_blobs(model, tmp_path, caplog):
    home, old, new = tmp_path / "home", tmp_path / "old.db", tmp_path / "new.db"

    def swap_in(database):
        service.stop()
        if database == old:
            shutil.copy(home / "tinsmith.db", new)
        for path in home.glob("tinsmith.db*"):
            path.unlink()
        shutil.copy(database, home / "tinsmith.db")
        service.start()

    with Service(model, home) as service, service.client() as client:
        trainer = client.create_lora_training_client(model, rank=4)
        with closing(sqlite3.connect(home / "tinsmith.db")) as live, closing(sqlite3.connect(old)) as copy:
            live.backup(copy)
        path, expected = train(trainer, [0]).save_state("newer").result().path, probe(trainer)
        swap_in(old)
        for _ in range(2):
            with pytest.raises(tinsmith.ConflictError, match="may lack operations"):
                train(trainer, [1])
        Housekeeping(service.store, Retention(blob_grace_seconds=0)).sweep()
        assert "unknown to this database" in caplog.text
        swap_in(new)
        assert probe(client.create_training_client_from_state(path)) == expected


def test_strays_go_only_when_asked(tmp_path):
    with opened_store(tmp_path) as (db, blobs):
        stray, store = blobs.put("checkpoint", b"of another database"), Store(db, blobs)
        own = blobs.put("checkpoint", b"about to be named")
        Housekeeping(store, Retention()).sweep()
        assert blobs.stored_keys() == {stray, own}
        Housekeeping(store, Retention(stray_seconds=0)).sweep()
        assert blobs.stored_keys() == {own}
