"""A run's record, progress and ending."""

import enum
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import tinsmith
from tests.support.rest import ok, refusal, rest_client
from tests.support.services import train
from tinsmith.clients.recording import encode_record
from tinsmith.protocol.wire import unpack_json
from tinsmith_store.tables import Run


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


def described(tenant, trainer):
    return tenant.rest.get_training_run(trainer.model_id).result()


def change(service, trainer, **columns):
    with service.store.db.write() as session:
        for name, value in columns.items():
            setattr(session.get_one(Run, trainer.model_id), name, value)


def test_a_block_records_its_settings_its_latest_held_out_metrics_and_its_ending(tenant):
    trainer = tenant.new_run()
    given = {"recipe": "mine", "settings": {"rate": 0.1, "é": ["<b>\0"]}, "planned_steps": 3, "data_fingerprint": "d"}
    with trainer.record("first <try>", **given):
        assert described(tenant, trainer).ending is None
        trainer.log_metrics(3, {"loss": 1, "eval/loss": 2}).result()
        trainer.log_metrics(1, {"eval/loss": 5, "eval/accuracy": 0.5})
    run = described(tenant, trainer)
    assert run.record == tinsmith.RunRecord("first <try>", series=trainer.model_id, **given)
    assert run.held_out == {"eval/accuracy": 0.5, "eval/loss": 2}
    assert run.held_out_steps == {"eval/accuracy": 1, "eval/loss": 3}
    assert (run.ending, run.ending_reason, run.seconds_left) == ("finished", None, None)
    assert run.ended_at > run.created_at
    for filters in {"name": "first <try>"}, {"search": "TRY"}:
        assert tenant.rest.list_training_runs(**filters).result().training_runs == [run]
    assert not tenant.rest.list_training_runs(name="first").result().training_runs


@pytest.mark.parametrize(
    ("error", "ending", "reason"),
    [
        (KeyboardInterrupt(), "interrupted", "KeyboardInterrupt"),
        (SystemExit(143), "interrupted", "SystemExit: 143"),
        (ValueError("a\0\ud800\n\x1b[2J"), "failed", "ValueError: a\\x00\\ud800\n\\x1b[2J"),
        (OSError("no https://me:word@host/a"), "failed", "OSError: no https://host/a"),
        (OSError("\0" * 5000), "failed", ("OSError: " + "\\x00" * 500)[:2000]),
    ],
    ids=["Ctrl-C", "exit", "odd text", "a password", "long text"],
)
def test_an_exception_is_recorded_and_passes_on(tenant, error, ending, reason):
    trainer = tenant.new_run()
    with pytest.raises(type(error)), trainer.record():
        raise error
    run = described(tenant, trainer)
    assert (run.ending, run.ending_reason) == (ending, reason)


def test_the_first_ending_counts_until_the_work_begins_again(tenant):
    trainer = tenant.new_run()
    with trainer.record("a") as recording:
        with pytest.raises(tinsmith.BadRequestError, match="finished or interrupted or failed"):
            recording.end("done")
        recording.end("failed", "no reward")
    assert described(tenant, trainer).ending_reason == "no reward"
    assert trainer.record().record.name == "a"
    assert described(tenant, trainer).ending is None


def test_a_run_whose_client_is_gone_is_interrupted_until_it_comes_back(service, tenant):
    trainer, unrecorded = tenant.new_run(), tenant.new_run()
    trainer.record(planned_steps=10)
    trainer.log_metrics(1, {"loss": 1}).result()
    change(service, trainer, last_request_at=time.time() - 100)
    run = described(tenant, trainer)
    assert (run.state, run.ending, run.seconds_left) == ("idle", None, None)
    for each in trainer, unrecorded:
        tenant.rest.release_training_run(each.model_id).result()  # As housekeeping does with an idle run.
    run = described(tenant, trainer)
    assert (run.ending, run.ending_reason) == ("interrupted", "its client left or fell silent")
    assert described(tenant, unrecorded).ending is None
    trainer.zero_grad().result()
    assert described(tenant, trainer).ending is None


def test_a_cancelled_run_is_interrupted_though_its_client_sees_an_error(tenant):
    trainer = tenant.new_run()
    with pytest.raises(tinsmith.ConflictError), trainer.record():
        tenant.rest.cancel_training_run(trainer.model_id, stop=True).result()
        trainer.zero_grad().result()
    run = described(tenant, trainer)
    assert (run.ending, run.ending_reason) == ("interrupted", "it was cancelled")


def test_a_client_that_was_shut_out_cannot_end_its_successors_work(tenant):
    trainer = tenant.new_run()
    with pytest.raises(tinsmith.ConflictError), trainer.record("old"):
        tenant.client.attach_training_client(trainer.model_id).record("new")
        trainer.record("older")
    run = described(tenant, trainer)
    assert (run.record.name, run.ending) == ("new", None)


def test_an_ending_that_cannot_be_sent_hides_no_error(tenant, caplog):
    client = tenant.connect()
    with pytest.raises(ZeroDivisionError), caplog.at_level(logging.WARNING), tenant.new_run(client).record():
        client.close()
        raise ZeroDivisionError
    assert "could not record" in caplog.text


@pytest.mark.parametrize(
    ("record", "rewards", "losses", "steps"),
    [
        ({}, [0], [], 6),
        ({"planned_steps": 9}, [0], [], 6),
        ({}, [0, 4], [], 6),
        ({}, [0], [1, 2, 3], 3),
        ({"planned_steps": 9}, [2], [], 2),
        ({"planned_steps": 3, "start_step": 3}, [3], [], 3),
        ({}, [8], [], 8),
    ],
    ids=["a baseline", "with a plan", "sparse", "each step", "its own count", "recorded late", "skipped updates"],
)
def test_six_updates_are_six_steps_unless_the_loop_keeps_its_own_count(tenant, record, rewards, losses, steps):
    trainer = tenant.new_run()
    trainer.record(**record)
    for name, logged in ("reward", rewards), ("loss", losses):
        for step in logged:
            trainer.log_metrics(step, {name: 1}).result()
    run = described(tenant, train(trainer, range(6)))
    assert (run.steps, run.updates) == (steps, 6)


def test_a_resumed_loop_counts_on_from_its_step_and_not_from_its_optimizers(tenant):
    path = train(tenant.new_run(), range(4)).save_state("step-1").result().path
    trainer = tenant.client.create_training_client_from_state_with_optimizer(path)
    trainer.record(planned_steps=3, start_step=1)
    assert described(tenant, trainer).steps == 1
    run = described(tenant, train(trainer, [0]))
    assert (run.steps, run.updates) == (2, 5)


def test_search_finds_values_in_any_case_but_no_keys_and_no_chance_parts_of_ids(tenant, service):
    def new_run(**metadata):
        return tenant.client.create_lora_training_client(service.model, 4, user_metadata=metadata)

    trainers = [new_run(name="Étain", note="a\0b"), new_run(name="other", colour="Renamed"), new_run()]
    trainers[2].record(recipe="own-method")
    ids = [trainer.model_id for trainer in trainers]

    def found(words):
        runs = tenant.rest.list_training_runs(search=words).result().training_runs
        return [ids.index(run.training_run_id) for run in runs]

    searches = {"name": [1], "colour": [], "éTAIN": [0], '": "': [], "run-": [], ids[1][-6:]: [1], "own-method": [2]}
    assert {words: found(words) for words in searches} == searches


def test_the_rate_leaves_out_the_steps_of_earlier_runs(service, tenant):
    trainer = tenant.new_run()
    trainer.record(planned_steps=100, start_step=40)
    trainer.log_metrics(40, {"loss": 1}).result()
    assert described(tenant, trainer).seconds_per_step is None
    trainer.log_metrics(50, {"loss": 1}).result()
    change(service, trainer, recorded_at=time.time() - 10_000)
    run = described(tenant, trainer)
    assert (run.seconds_per_step, run.seconds_left) == pytest.approx((1000, 50_000), rel=0.01)
    change(service, trainer, last_request_at=time.time() - 5000)
    assert described(tenant, trainer).seconds_per_step == pytest.approx(500, rel=0.01)
    assert trainer.record().record.start_step == 50


def test_a_run_that_continues_another_exactly_is_of_its_series(tenant):
    first = train(tenant.new_run(), [0])
    path = first.save_state("a").result().path
    second = tenant.client.create_training_client_from_state_with_optimizer(path)
    third = tenant.client.create_training_client_from_state_with_optimizer(second.save_state("b").result().path)
    fork = tenant.client.create_training_client_from_state(path)
    assert [each.record().record.series for each in (third, fork)] == [first.model_id, fork.model_id]


def test_a_checkpoint_keeps_its_runs_record_and_shows_it_only_to_its_tenant(tenant, client):
    trainer = tenant.new_run()
    with pytest.raises(OSError), trainer.record("mine", settings={"data": "secret.csv"}, series="s"):
        path = trainer.save_state("a").result().path
        raise OSError("secret.csv")
    tenant.rest.publish_checkpoint_from_tinker_path(path).result()
    operator = client.create_rest_client()
    watched = operator.get_training_run(trainer.model_id).result()
    assert (watched.record.name, watched.ending) == ("mine", "failed") and "secret" not in repr(watched)
    tenant.rest.delete_training_run(trainer.model_id).result()
    assert tenant.rest.get_checkpoint(path).result().record.settings == {"data": "secret.csv"}
    assert operator.get_checkpoint(path).result().record is None
    continued = client.create_training_client_from_state_with_optimizer(path)
    assert continued.record().record == tinsmith.RunRecord(series=continued.model_id)


def test_a_run_keeps_a_bounded_number_of_held_out_metrics(tenant):
    trainer = tenant.new_run()
    trainer.log_metrics(1, {f"eval/task/{n}": n for n in range(100)} | {"eval/loss": 1}).result()
    held_out = described(tenant, trainer).held_out
    assert len(held_out) == 64 and "eval/loss" in held_out


def test_rest_records_and_refuses_what_could_not_be_shown_again(service, tenant):
    url = f"/runs/{tenant.new_run().model_id}"
    bad = {
        "printable": {"name": "a\0"},
        "256": {"sweep": "a" * 257},
        "planned_steps": {"planned_steps": -1},
        "an object": {"settings": [1]},
        "16384": {"settings": {"a": "b" * 20_000}},
        "nested": {"settings": {"a": [[[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]]}},
    }
    with rest_client(service, tenant.key.key) as api:
        ok(api.post(f"{url}/record", json={"record": {"name": "n", "settings": {"rate": 1e-4}}}))
        for cause, record in bad.items():
            assert cause in refusal(api.post(f"{url}/record", json={"record": record}))
        assert "ending" in refusal(api.post(f"{url}/ending", json={}))
        assert "reason" in refusal(api.post(f"{url}/ending", json={"ending": "failed", "reason": "a" * 2001}))
        ok(api.post(f"{url}/ending", json={"ending": "failed", "reason": "why"}))
        [run] = ok(api.get("/runs", params={"name": "n"}))["runs"]
    assert (run["record"]["settings"], run["ending"], run["ending_reason"]) == ({"rate": 1e-4}, "failed", "why")


@pytest.mark.parametrize("text", ['{"a": 1e999}', r'{"\ud800": 1}', r'{"a": ["\ud800"]}', "{"])
def test_grpc_settings_that_json_could_not_write_again_are_refused(tenant, text):
    connection = tenant.client._connection
    request = tinsmith.v1.runs_pb2.RecordRunRequest(run_id=tenant.new_run().model_id)
    request.record.settings.text = text
    with pytest.raises(tinsmith.BadRequestError, match="settings"):
        connection.call(connection.stub.RecordRun, request)


def test_settings_that_json_lacks_become_text_that_equal_runs_share():
    @dataclass
    class Settings:
        rate: float = np.float32(0.5)
        limit: float = float("inf")
        data: Path = Path("rows.csv")
        reward: object = described
        tags: frozenset = frozenset("ba")
        mode: enum.Enum = enum.Enum("Mode", "FAST").FAST
        thing: object = object()

    assert unpack_json(encode_record(Settings()).settings) == {
        "rate": 0.5,
        "limit": "inf",
        "data": "rows.csv",
        "reward": "described",
        "tags": ["a", "b"],
        "mode": "FAST",
        "thing": "object",
    }
    with pytest.raises(tinsmith.BadRequestError, match="a mapping or a dataclass"):
        encode_record([1])
