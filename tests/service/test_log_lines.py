"""The servers' log has ids, and neither keys nor users' text."""

import json
import logging
import sqlite3
import sys
from contextlib import closing

import httpx
import pytest

import tinsmith
from tests.support.services import ADAM, PROBE, Service, batch, probe, train
from tinsmith_store.process.log_lines import Lines

TEXT = "private-words"


@pytest.mark.slow
def test_a_runs_life_as_json(model, tmp_path):
    with Service(model, tmp_path, "--log-format=json", "--log-level=debug") as service, service.client() as client:
        trainer = train(client.create_lora_training_client(model, 4, user_metadata={"name": TEXT}), [0])
        with pytest.raises(tinsmith.BadRequestError, match=TEXT):
            trainer.forward_backward(batch(0), TEXT).result()
        with pytest.raises(tinsmith.RequestFailedError, match=TEXT):
            trainer.optim_step(ADAM).result()
        client.create_sampling_client(base_model=model).sample(
            PROBE, 1, tinsmith.SamplingParams(max_tokens=2, stop=TEXT)
        ).result()
        httpx.post(f"{service.http_url}/v1/runs/{TEXT}/zero_grad", headers={"x-api-key": service.key}, trust_env=False)
        service.kill_worker()
        probe(trainer)
        [recovery] = client.create_rest_client().list_operations(trainer.model_id).result().recoveries
        assert (recovery.cause, recovery.replayed_operations) == ("died", 4)
    log = service.log.read_text()
    assert TEXT not in log
    assert service.key not in log
    lines = [json.loads(line) for line in log.splitlines()]
    assert any(f"dashboard is at {service.http_url}" in line["message"] for line in lines)
    own = {
        (line["process"], line["message"], line.get("operation_id", "")[-1:])
        for line in lines
        if line.get("run_id") == trainer.model_id
    }
    assert own >= {
        ("serve", "forward_backward was accepted", "1"),
        ("worker", "forward_backward is done", "1"),
        ("serve", "forward_backward was refused", "3"),
        ("worker", "optim_step failed with RequestFailedError", "4"),
        ("worker", "restoring the run from its snapshot and 4 operations", ""),
    }


@pytest.mark.parametrize("as_json", [False, True])
def test_a_traceback_keeps_its_frames_and_the_systems_words_but_no_quoted_value(as_json):
    try:
        try:
            int(TEXT)
        except ValueError as error:
            raise OSError("the disk is full") from error
    except OSError:
        record = logging.LogRecord("", logging.ERROR, "", 0, "got %s", ("tml-0123456789",), sys.exc_info())
    line = Lines("api", as_json).format(record)
    assert all(words in line for words in ("int(TEXT)", "ValueError", "OSError: the disk is full", "got tml-..."))
    assert TEXT not in line


def test_a_databases_error_keeps_its_code_and_asyncio_quotes_nothing():
    with closing(sqlite3.connect(":memory:")) as db, pytest.raises(sqlite3.Error) as raised:
        db.execute(f"SELECT * FROM '{TEXT}'")
    message = f"Task exception was never retrieved\nfuture: {raised.value!r}"
    record = logging.LogRecord("asyncio", logging.ERROR, "", 0, message, (), (raised.type, raised.value, raised.tb))
    line = Lines("api", as_json=False).format(record)
    assert ("OperationalError (SQLITE_ERROR)" in line, TEXT in line) == (True, False)
