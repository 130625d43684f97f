"""Tinker's RestClient and CLI, and what is not offered."""

import json
import secrets
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import tinker
from click.testing import CliRunner
from safetensors.numpy import load_file
from tinker.cli.__main__ import main_cli

from tests.support.needs import lacking
from tests.support.services import close, get
from tests.support.tinker_client import (
    probe,
    probe_sampler,
    tinker_client,
    tinker_environment,
    tinker_rest,
    tinker_wire,
    train,
)

FILES = ["adapter_config.json", "adapter_model.safetensors"]


@pytest.fixture
def owner(service, model, monkeypatch):
    """A tenant with one run and two checkpoints, whose key is in the environment."""
    key = service.new_key(tenant := f"tinker-{secrets.token_hex(4)}")
    for name, value in tinker_environment(service, key).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tinker.lib.internal_client_holder.sessionless_holder_cache, "_holders", {})
    with tinker_client(service, key, user_metadata={"recipe": "test"}, display_name="mine") as client:
        trainer = client.create_lora_training_client(model, 2, train_mlp=False, user_metadata={"a": "b"}).result()
        state = train(trainer, [0]).save_state("state", ttl_seconds=3600, user_metadata={"step": "1"}).result().path
        weights = trainer.save_weights_for_sampler("weights").result().path
        rest = tinker_rest(service, key)
        yield SimpleNamespace(tenant=tenant, client=client, trainer=trainer, rest=rest, state=state, weights=weights)


def cli(*arguments, **options):
    return CliRunner().invoke(main_cli, [*map(str, arguments)], catch_exceptions=False, **options).stdout


def cli_json(*arguments):
    return json.loads(cli("--format=json", *arguments))


def assert_trained_adapter(folder):
    assert sorted(file.name for file in folder.iterdir()) == FILES
    assert json.loads((folder / FILES[0]).read_text())["r"] == 2
    assert any(values.any() for name, values in load_file(folder / FILES[1]).items() if "lora_B" in name)


def test_models_runs_checkpoints_and_sessions_are_described(owner, model):
    rest, run_id, session_id = owner.rest, owner.trainer.model_id, owner.client.holder.get_session_id()
    [offered] = rest.get_server_capabilities().result().supported_models
    assert (offered.model_name, offered.max_context_length) == (model, 256)

    later = owner.client.create_lora_training_client(model, 2).result()
    page = rest.list_training_runs(limit=1, offset=1).result()
    [run], (weights, state) = page.training_runs, rest.list_checkpoints(run_id).result().checkpoints
    assert run == rest.get_training_run_by_tinker_path(owner.state).result() and page.cursor.total_count == 2
    assert (run.training_run_id, run.model_owner, run.user_metadata) == (run_id, owner.tenant, {"a": "b"})
    assert (run.last_checkpoint, run.last_sampler_checkpoint) == (state, weights)
    assert rest.get_training_run(later.model_id).result().last_checkpoint is None
    assert (state.checkpoint_id, state.checkpoint_type, state.tinker_path) == ("weights/state", "training", owner.state)
    assert state.user_metadata == {"step": "1"} and state.size_bytes > weights.size_bytes > 0
    assert (state.expires_at - state.time).total_seconds() == pytest.approx(3600) and weights.expires_at is None
    assert rest.list_user_checkpoints(limit=1).result().checkpoints == [weights]
    info = rest.get_weights_info_by_tinker_path(owner.state).result()
    assert (info.base_model, info.lora_rank, info.train_mlp, info.train_unembed) == (model, 2, False, False)

    assert owner.client.create_sampling_client(owner.weights).result().get_base_model() == model
    owner.trainer.save_weights_and_get_sampling_client().result()
    session = rest.get_session(session_id).result()
    assert rest.list_sessions().result().sessions == [session_id]
    assert session.training_run_ids == [run_id, later.model_id]
    assert (session.display_name, session.user_metadata) == ("mine", {"recipe": "test"})
    assert [rest.get_sampler(name).result().model_path for name in session.sampler_ids] == [owner.weights, None]


def test_a_published_checkpoint_can_be_sampled_and_its_copy_outlives_it(owner, service, theirs):
    weights = probe(owner.trainer)
    owner.rest.publish_checkpoint_from_tinker_path(owner.weights).result()
    assert close(probe_sampler(theirs.create_sampling_client(owner.weights).result()), weights)
    copy = tinker_rest(service).copy_weights(owner.weights, "default").result()
    owner.rest.unpublish_checkpoint_from_tinker_path(owner.weights).result()
    with pytest.raises(tinker.NotFoundError, match="there is no checkpoint"):
        theirs.create_sampling_client(owner.weights).result()
    owner.rest.delete_checkpoint(owner.trainer.model_id, "sampler_weights/weights").result()
    assert close(probe(theirs.create_training_client_from_state(copy).result()), weights)


def test_the_cli_shows_and_changes_runs_and_checkpoints(owner):
    def state():
        return cli_json("checkpoint", "info", owner.state)

    run_id = owner.trainer.model_id
    assert [run["training_run_id"] for run in cli_json("run", "list")["runs"]] == [run_id]
    assert cli_json("run", "info", run_id)["lora_rank"] == 2 and "2 checkpoints" in cli("checkpoint", "list")
    cli("checkpoint", "publish", owner.state)
    cli("checkpoint", "set-ttl", owner.state, "--ttl=86400")
    assert state()["public"] and datetime.fromisoformat(state()["expires_at"]) > datetime.now(UTC) + timedelta(hours=9)
    cli("checkpoint", "unpublish", owner.state)
    cli("checkpoint", "set-ttl", owner.state, "--remove")
    assert (state()["public"], state()["expires_at"]) == (False, None)
    assert cli_json("checkpoint", "delete", owner.state, "--yes") == {"deleted_count": 1, "failed": []}
    left = cli_json("checkpoint", "list", "--run-id", run_id)["checkpoints"]
    assert [checkpoint["tinker_path"] for checkpoint in left] == [owner.weights]


def test_the_cli_logs_in_and_downloads_each_kind(owner, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert f"({owner.tenant})" in cli("auth", "login", input=owner.client._api_key)
    assert "Tinker accessible: yes" in cli("auth", "status")
    external = owner.trainer.save_weights_external("external").result().path
    for number, path in enumerate([owner.state, owner.weights, external]):
        cli("checkpoint", "download", path, "--output", tmp_path / str(number))
        assert_trained_adapter(next((tmp_path / str(number)).iterdir()))
    assert len(owner.rest.list_user_checkpoints().result().checkpoints) == 3


def test_the_cookbook_downloads_through_age(owner, tmp_path):
    try:
        from tinker_cookbook import weights
    except ModuleNotFoundError:
        lacking("tinker-cookbook is not installed")
    weights.download(tinker_path=owner.weights, output_dir=str(tmp_path))
    assert_trained_adapter(tmp_path)


@pytest.mark.filterwarnings("ignore:.*is experimental")
def test_what_is_not_offered_says_so_at_once(service, theirs, model):
    rest, admin = tinker_rest(service), tinker.AdminClient(base_url=service.http_url, api_key=service.key)
    session_id, dimuon = theirs.holder.get_session_id(), tinker.types.DimuonOptimizerConfig()
    for future, what in [
        (admin.get_billing_usage("2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"), "billing"),
        (admin.get_audit_log(), "Tinker's audit log"),
        (rest.export_session_trace(session_id), "traces"),
        (rest.assign_session_project(session_id, "mine"), "projects"),
        (rest.list_training_runs(project_id="mine"), "projects"),
        (rest.search_sessions(tinker.types.SessionSearchRequest()), "search"),
        (rest.external_weights_upload_start(model, tinker.LoraConfig(rank=2)), "uploads"),
        (theirs.create_lora_training_client(model, optimizer=dimuon), "the optimizer"),
    ]:
        with pytest.raises(tinker.BadRequestError) as raised:
            future.result()
        assert raised.value.body["detail"].startswith(f"Tinsmith does not offer {what}")


def test_bad_requests_get_statuses_that_the_sdk_does_not_retry(service, theirs):
    with pytest.raises(tinker.NotFoundError, match="unknown base model 'other'"):
        theirs.create_lora_training_client("other").result()
    with pytest.raises(tinker.AuthenticationError):
        tinker_rest(service, "tml-unknown")
    with tinker_wire(service) as http, tinker_wire(service, service.new_key("tinker-reader", "read_only")) as reader:
        for reply, status, message in [
            (http.post("teleport"), 400, "does not offer POST '/api/v1/teleport'"),
            (http.post("create_session", json={"colour": 1}), 400, "unknown field 'colour'"),
            (http.post("asample", content=b"{"), 400, "JSON"),
            (http.post("optim_step", json={"model_id": "\0", "seq_id": 1}), 400, "NUL"),
            (http.post("retrieve_future", json={"request_id": "\0"}), 400, "NUL"),
            (http.get("samplers/%00"), 400, "NUL"),
            (http.get("training_runs", params={"limit": -1}), 400, "limit"),
            (http.get("checkpoints", params={"sort": "name"}), 400, "unknown field 'sort'"),
            (reader.post("create_session", json={}), 403, "read-only"),
        ]:
            assert reply.status_code == status and message in reply.json()["detail"], reply.text
        assert http.post("telemetry", json={"events": []}).json() == {"status": "accepted"}
    assert not [path for path in get(f"{service.http_url}/openapi.json")[1]["paths"] if path.startswith("/api/")]
