"""Publishing, copying and looking after checkpoints."""

from datetime import UTC, datetime, timedelta

import grpc
import pytest

from tests.support.adapters import gap
from tests.support.services import probe, probe_sampler, train
from tinsmith.errors import NotFoundError, QuotaExceededError
from tinsmith.v1 import checkpoints_pb2 as pb


def test_another_tenant_may_use_a_public_checkpoint_but_not_change_it(each_service, model, tenant, tmp_path):
    with each_service.tenant(f"{tenant}-owner") as owner, each_service.tenant(tenant) as guest:
        trainer = train(owner.create_lora_training_client(model, rank=4), [1])
        path, expected = trainer.save_state("s", user_metadata={"note": "private"}).result().path, probe(trainer)
        owners, guests = owner.create_rest_client(), guest.create_rest_client()

        def assert_hidden():
            for use in (
                lambda: guests.get_checkpoint(path).result(),
                lambda: guests.copy_weights(path).result(),
                lambda: guests.export_checkpoint(path, tmp_path / "hidden").result(),
                lambda: guest.create_training_client_from_state(path),
                lambda: probe_sampler(guest.create_sampling_client(path)),
            ):
                with pytest.raises(NotFoundError, match="there is no checkpoint"):
                    use()

        assert_hidden()
        owners.publish_checkpoint_from_tinker_path(path).result()
        assert owners.get_checkpoint(path).result().user_metadata == {"note": "private"}
        seen, copy = guests.get_checkpoint(path).result(), guests.copy_weights(path).result()
        assert (seen.public, seen.user_metadata) == (True, {})
        [listed] = guests.list_user_checkpoints().result().checkpoints
        assert (listed.path, listed.public, listed.user_metadata) == (copy, False, {})
        sampler, follower = guest.create_sampling_client(path), guest.create_training_client_from_state(path)
        assert gap(probe_sampler(sampler), expected) < 1e-4
        assert len(list(guests.export_checkpoint(path, tmp_path / "out").result().iterdir())) == 3
        for change in (
            lambda: guests.unpublish_checkpoint_from_tinker_path(path),
            lambda: guests.set_checkpoint_ttl_from_tinker_path(path, 1),
            lambda: guests.delete_checkpoint_from_tinker_path(path),
            lambda: guests.get_training_run_by_tinker_path(path),
        ):
            with pytest.raises(NotFoundError):
                change().result()

        owners.unpublish_checkpoint_from_tinker_path(path).result()
        assert_hidden()
        with pytest.raises(NotFoundError):
            probe_sampler(sampler)
        owners.delete_training_run(trainer.model_id, delete_checkpoints=True).result()
        assert probe(follower) == probe(guest.create_training_client_from_state(copy)) == expected


def test_a_copy_has_the_optimizer_and_is_made_once(service, client, new_run, tenant):
    trainer = train(new_run(), [1])
    path = trainer.save_state("s", user_metadata={"note": "kept"}).result().path
    request = pb.CopyCheckpointRequest(request_id=tenant, path=path, ttl_seconds=600)
    with service.raw() as call:
        copy = call("CopyCheckpoint", request).checkpoint
        assert call("CopyCheckpoint", request).checkpoint == copy
        request.ttl_seconds += 1
        with pytest.raises(grpc.RpcError, match="used before with other content"):
            call("CopyCheckpoint", request)
    assert copy.path != path and copy.path.endswith("/weights/s")
    assert copy.HasField("expire_time") and copy.user_metadata == {"note": "kept"}
    resumed = client.create_training_client_from_state_with_optimizer(copy.path)
    assert probe(train(resumed, [2])) == probe(train(trainer, [2]))


def test_copies_count_against_storage_until_their_run_is_deleted(service, client, command, new_run, tenant):
    path = new_run().save_weights_for_sampler("s").result().path
    size = command("publish", path, "--json")["size_bytes"]
    key = service.new_key(tenant, "admin", storage_bytes=2 * size, open_runs=0)
    with service.client(key) as guest:
        first = guest.copy_weights(path).result()
        with pytest.raises(QuotaExceededError, match="storage_bytes"):
            guest.copy_weights(path).result()
        command("delete", first.split("/")[2], "--with-checkpoints", key=key, group="runs")
        second = guest.copy_weights(path).result()
        events = guest.create_admin_client().list_audit_events().result()
    copies = [(event.target, event.details) for event in events if event.action == "checkpoint.copy"]
    assert copies == [(second, {"source": path}), (first, {"source": path})]


def test_a_read_only_key_may_only_look(service, command, new_run, tmp_path):
    path, key = new_run().save_state("s").result().path, service.new_key("admin", "read_only")
    assert command("info", path, "--json", key=key)["lora_rank"] == 4
    for name, *more in (["copy"], ["publish"], ["set-ttl", "1h"], ["delete"], ["export", tmp_path]):
        assert "a read-only key cannot" in command(name, path, *more, key=key, fail=True)
    with service.raw(key) as call, pytest.raises(grpc.RpcError, match="a read-only key cannot"):
        call("CreateDownloadLinks", pb.CreateDownloadLinksRequest(path=path))


def test_commands(service, command, model, tenant):
    key = service.new_key(tenant)
    with service.client(key) as client:
        trainer = client.create_lora_training_client(model, rank=2, train_mlp=False)
        path = trainer.save_state("s").result().path
    copy = command("copy", path, "--expires-in=1d", key=key)
    assert [each["path"] for each in command("list", "--json", key=key)] == [copy, path]
    _, row = command("list", "--run", trainer.model_id, key=key).splitlines()
    assert (row.split()[0], row.split()[-2:]) == (path, ["-", "no"])
    shown = dict(line.split(maxsplit=1) for line in command("info", path, key=key).splitlines())
    assert (shown["lora_rank"], shown["train_mlp"], shown["checkpoint_type"]) == ("2", "no", "training")

    assert command("publish", path, key=key).endswith("yes")
    changed = command("set-ttl", path, "2d", "--json", key=key)
    assert changed["public"]
    assert timedelta(1) < datetime.fromisoformat(changed["expires_at"]) - datetime.now(UTC) <= timedelta(2)
    assert command("unpublish", path, "--json", key=key) == changed | {"public": False}
    assert command("set-ttl", path, "none", "--json", key=key)["expires_at"] is None
    assert "ttl_seconds is 0" in command("set-ttl", path, "0s", key=key, fail=True)
    assert "not a duration" in command("set-ttl", path, "soon", key=key, fail=True)
    with service.raw(key) as call, pytest.raises(grpc.RpcError, match="keep is false"):
        call("UpdateCheckpoint", pb.UpdateCheckpointRequest(path=path, keep=False))

    assert command("delete", path, key=key) == f"Deleted {path}."
    assert "there is no checkpoint" in command("info", path, key=key, fail=True)
