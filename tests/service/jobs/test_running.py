"""Jobs on a running service: their files, their endings, and their limits."""

import base64
import json
import re
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import tinsmith
from tests.support import manual
from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.deployment import wait_for
from tests.support.jobs import FOREVER, ROWS, assert_same, child_of, finish, job_request, start
from tests.support.models import CHAT_TEMPLATE
from tests.support.rest import ok, refusal, rest_client
from tests.support.services import Service, stored_bytes
from tinsmith.cli import main
from tinsmith.protocol.jobs import PIECE_BYTES
from tinsmith.recipes.jobs import submitting
from tinsmith.recipes.sft import SftConfig
from tinsmith.v1 import admin_pb2
from tinsmith.v1 import jobs_pb2 as pb
from tinsmith_store.tables import Job


def follow(service, key, job_id):
    variables = {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": key}
    return CliRunner().invoke(main, ["jobs", "follow", job_id], env=variables)


@pytest.fixture
def both_ways(service, model, tmp_path):
    def both_ways(method, *flags):
        arguments = ["train", method, "--model", model, "--rank=4", "--steps=2", *flags, "--out", tmp_path / "mine"]
        job_id = tinsmith_command(service, *arguments, "--detach")
        assert not (tmp_path / "mine").exists()
        job = finish(service, job_id, tmp_path / "job")
        local = tinsmith_command(service, *arguments, "--json")
        assert_same(service, job, tmp_path / "job", local, tmp_path / "mine")
        assert job["name"] == job["run"]["record"]["name"] == "mine"
        assert tinsmith_command(service, *arguments[:-1], tmp_path / "job") == job["path"]
        return job

    return both_ways


@pytest.mark.slow
def test_distillation_brings_its_files_in_any_format(both_ways, tmp_path):
    (tmp_path / "rows.csv").write_text("Frage;x\n" + "".join(f"Zinn {n} für?;1\n" for n in range(20)), "cp1252")
    (tmp_path / "chat.jinja").write_text("€" + CHAT_TEMPLATE, "utf-16")
    (tmp_path / "skill.json").write_text(json.dumps({"format": 1, "skill": "Solder."}))
    for name in "ab":
        (tmp_path / f"{name}.md").write_text(f"On {name}.\r\n")
    files = {"data": "rows.csv", "template": "chat.jinja", "skill": "skill.json", "document": "a.md"}
    flags = [f"--{name}={tmp_path / file}" for name, file in files.items()] + [f"--document={tmp_path}/b.md"]
    both_ways("distill", *flags, "--encoding=cp1252", "--column=prompt=Frage", "--max-tokens=4", "--hint=Tin")


@pytest.mark.slow
def test_a_pipeline_with_a_judge_and_raters(both_ways, model, pairs, tmp_path):
    chats = write_rows(tmp_path / "sft.jsonl", [json.loads(line) for line in ROWS.splitlines()])
    vote = {"prompt": "aa?", "response_a": "1", "response_b": "2", "rater": "ada", "choice": "a"}
    flags = [f"--data={pairs}", f"--sft-data={chats}", "--sft-steps=2", "--reward-steps=2", "--max-tokens=4"]
    flags += [f"--reward=0.5:judge:{model}", f"--evaluator=raters:{write_rows(tmp_path / 'votes.jsonl', [vote])}"]
    job = both_ways("rlhf", *flags, "--batch-size=4")
    assert "reward/judge" in job["metrics"]
    assert read_rows(tmp_path / "job/reward-0/metrics.jsonl") and (tmp_path / "job/to-rate/step-2.jsonl").exists()


@pytest.mark.slow
def test_the_manuals_sweep_is_a_job_for_each_run(service, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chats.jsonl").write_bytes(ROWS)
    [sweep] = (line for line in manual.commands(manual.samples("jobs.md", "sh", service)) if "--sweep" in line)
    tenant = SimpleNamespace(url=service.url, key=service.new_key("job-sweeper"))  # Others have a sweep of this name.
    with service.client(tenant.key) as client:
        jobs = [client.create_job_client().follow(job_id) for job_id in tinsmith_command(tenant, *sweep).split()]
    best = min(jobs, key=lambda job: job.metrics["eval/loss"])
    assert len({job.metrics["eval/loss"] for job in jobs}) == 2
    assert {job.run.record.sweep for job in jobs} == {"rates"}
    assert best.name in tinsmith_command(tenant, "runs", "compare", "rates").splitlines()[-1]


@pytest.mark.slow
def test_a_cancelled_job_saves_and_can_be_resumed_here(service, model, pairs, tmp_path):
    tenant = SimpleNamespace(url=service.url, key=service.new_key("canceller"))
    arguments = ["train", "dpo", "--model", model, "--data", pairs, "--rank=2", "--save-every=100000"]
    job_id = tinsmith_command(tenant, *arguments, "--steps=100000", "--detach")
    wait_for(lambda: re.search(r"running +- +[1-9]\d*/100,?000", tinsmith_command(tenant, "jobs", "list")))
    assert "cancel it first" in tinsmith_command(tenant, "jobs", "delete", job_id, fail=True)
    tinsmith_command(tenant, "jobs", "cancel", job_id)

    followed = follow(service, tenant.key, job_id)
    job = tinsmith_command(tenant, "jobs", "show", job_id, "--json")
    step = int(job["path"].rpartition("-")[2])
    assert (followed.exit_code, job["state"]) == (1, "cancelled") and job["path"] in followed.stderr
    assert "training rows" in followed.stderr

    tinsmith_command(tenant, "jobs", "download", job_id, tmp_path / "out")
    with service.client(tenant.key) as client:
        before = stored_bytes(client)
        tinsmith_command(tenant, "jobs", "delete", job_id)
        assert stored_bytes(client) < before
    assert tinsmith_command(tenant, "jobs", "list", "--json") == []
    tinsmith_command(tenant, *arguments, f"--steps={step + 1}", "--out", tmp_path / "out")
    assert [line["step"] for line in read_rows(tmp_path / "out/metrics.jsonl")] == list(range(step + 2))
    events = tinsmith_command(service, "audit", "--tenant=canceller", "--json")
    actions = [event["action"] for event in events if event["target"] == job_id]
    assert actions == ["job.delete", "job.end", "job.cancel", "job.create"]


@pytest.mark.slow
def test_revoking_the_submitters_key_ends_its_job_and_frees_its_run(service, model):
    watcher = service.new_key("revoker")
    with service.raw() as call, service.client(watcher) as client:
        made = call("CreateApiKey", admin_pb2.CreateApiKeyRequest(tenant="revoker"))
        job_id, jobs = start(service, made.key, model, **FOREVER), client.create_job_client()
        wait_for(lambda: jobs.get(job_id).run)
        call("RevokeApiKey", admin_pb2.RevokeApiKeyRequest(key_id=made.api_key.id))
        followed = follow(service, watcher, job_id)
        assert followed.exit_code == 3 and "was revoked" in followed.stderr
        assert jobs.get(job_id).run.state == "released"


@pytest.mark.slow
def test_a_job_waits_for_tomorrows_tokens(service, model):
    with service.client(key := service.new_key("thrifty", tokens_per_day=400)) as client:
        job_id, jobs = start(service, key, model, **FOREVER), client.create_job_client()
        wait_for(lambda: "tokens_per_day is 400" in (jobs.get(job_id).waiting_for or ""))
        assert jobs.get(job_id).state == "queued" and jobs.cancel(job_id).state == "cancelled"


@pytest.mark.slow
def test_a_job_does_not_wait_for_places_that_it_holds_itself(service, model):
    with service.client(key := service.new_key("cramped", open_runs=1)) as client:
        jobs = client.create_job_client()
        job_id = start(service, key, model, recipe="grpo", reward=["length"], temperature=2, max_tokens=2)
        wait_for(lambda: (job := jobs.get(job_id)).attempts and job.state != "running")
        assert "this recipe needs more" in (jobs.get(job_id).error or "")


@pytest.mark.slow
def test_a_job_that_keeps_crashing_fails(service, model):
    job_id, child = start(service, key := service.new_key("crasher"), model, **FOREVER), None
    for _ in range(3):
        (child := child_of(job_id, but=child)).kill()
    followed = follow(service, key, job_id)
    assert followed.exit_code == 1 and "ended with status -9" in followed.stderr and "attempt 3" in followed.stderr


@pytest.mark.slow
def test_a_template_cannot_take_the_services_memory(service, model):
    template = b"{{ ('x' * 10**10)[messages | length] }}"
    with service.raw() as call:
        request = job_request(model, len(ROWS), "memory", files=[{"setting": "template", "size_bytes": len(template)}])
        job = call("CreateJob", request).job
        call("UploadJobData", pb.UploadJobDataRequest(job_id=job.id, data=ROWS + template))
    followed = follow(service, service.key, job.id)
    assert followed.exit_code in (1, 2) and "memory" in followed.stderr.lower() and "attempt 2" not in followed.stderr


@pytest.mark.slow
def test_over_rest_in_pieces_and_a_bad_row_fails_with_its_place(service, model):
    data = ROWS + b" " * PIECE_BYTES + b'\n{"prompt": 5, "completion": []}\n'
    body = {"recipe": "sft", "settings": {"model": model}}
    body["files"] = [{"setting": "data", "name": "mine.jsonl", "size_bytes": len(data)}]
    with rest_client(service, key := service.new_key("rester")) as api:

        def send(offset, end=None):
            piece = base64.b64encode(data[offset : end or offset + PIECE_BYTES]).decode()
            return api.post(f"/jobs/{job['id']}/data", json={"offset": offset, "data": piece})

        job = ok(api.post("/jobs", json=body, headers={"Idempotency-Key": "once"}))["job"]
        assert "must have the offset 0" in refusal(send(PIECE_BYTES)) and "4194304 bytes" in refusal(send(0, 5))
        assert [ok(send(0))["job"]["state"] for _ in range(2)] == ["uploading"] * 2
        again = ok(api.post("/jobs", json=body, headers={"Idempotency-Key": "once"}))
        assert (again["job"]["id"], again["received_bytes"]) == (job["id"], PIECE_BYTES)
        refusal(api.post("/jobs", json=body | {"name": "other"}, headers={"Idempotency-Key": "once"}), 409)
        assert ok(send(PIECE_BYTES))["job"]["state"] == "queued"
        followed = follow(service, key, job["id"])
        assert followed.exit_code == 2 and "mine.jsonl:22" in followed.stderr
        assert ok(send(PIECE_BYTES))["job"]["state"] == "failed"
    overseen = tinsmith_command(service, "jobs", "show", job["id"], "--json")
    assert overseen["state"] == "failed" and "mine.jsonl" not in json.dumps(overseen)


def test_a_job_says_that_it_does_not_resume_a_local_run(service, client, model, pairs, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(submitting, "_upload", lambda *arguments: None)
    (tmp_path / "state.json").write_text('{"step": 40}')
    submitting.submit("sft", SftConfig(model=model, data=pairs, out=tmp_path), client)
    assert "a run at step 40" in caplog.text and "starts from step 0" in caplog.text


def test_the_client_reports_bad_input_at_once_and_submits_nothing(service, model, pairs, tmp_path):
    tenant = SimpleNamespace(url=service.url, key=service.new_key("careless"))
    bad = write_rows(tmp_path / "bad.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "c"}])
    for method, flags, complaint in [
        ("sft", ["--data", bad], "bad.jsonl:2"),
        ("sft", ["--data", pairs, "--max-length=4"], "the limit is 4"),
        ("sft", ["--data", pairs, "--sweep=max-length=100,4"], "the limit is 4"),
        ("sft", ["--data", pairs, "--tensorboard"], "cannot take --tensorboard"),
        ("sft", ["--data", pairs, "--sweep=seed=1,2", "--at-once=1"], "the service decides"),
        ("grpo", ["--data", pairs, "--reward=mine.py:score"], "runs none of your code"),
        ("dpo", ["--data", pairs, "--reference=absent"], "unknown base model"),
    ]:
        assert complaint in tinsmith_command(tenant, "train", method, "--model", model, *flags, "--detach", fail=True)
    assert tinsmith_command(tenant, "jobs", "list", "--json") == []


@pytest.mark.slow
def test_a_stop_hands_a_job_back_and_a_backup_carries_it_on(model, tmp_path):
    with Service(model, tmp_path / "old") as old, old.client() as client:
        job_id = start(old, old.key, model, steps=100, save_every=5, rank=2, batch_size=1)
        wait_for(lambda: client.create_job_client().get(job_id).path)
        (child := child_of(job_id)).suspend()
    assert not child.is_running()
    with old.store.db.read() as session:
        assert session.get_one(Job, job_id).state == "queued"
    tinsmith_command(None, "backup", tmp_path / "backup.tar", "--home", old.home)
    tinsmith_command(None, "restore", tmp_path / "backup.tar", "--home", tmp_path / "new")
    new = Service(model, tmp_path / "new")
    new.key = old.key
    with new:
        followed = follow(new, new.key, job_id)
    assert followed.stdout.endswith("/weights/step-100\n") and "resumed after step" in followed.stderr


@pytest.mark.slow
def test_a_job_keeps_its_model_and_outlasts_a_forced_removal(model, tmp_path):
    with Service(model, tmp_path) as service, service.raw() as call, service.client() as client:
        job = call("CreateJob", job_request(model)).job
        assert f"jobs (1, such as {job.id})" in tinsmith_command(service, "models", "remove", model, fail=True)
        tinsmith_command(service, "jobs", "cancel", job.id)
        tinsmith_command(service, "models", "remove", model)

        tinsmith_command(service, "models", "add", model)
        job_id = start(service, service.key, model, request_id="next", steps=30, save_every=5, rank=2, batch_size=1)
        jobs = client.create_job_client()
        wait_for(lambda: jobs.get(job_id).path)
        (child := child_of(job_id)).suspend()
        tinsmith_command(service, "models", "remove", model, "--force")
        child.resume()
        wait_for(lambda: jobs.get(job_id).state != "running")
        assert jobs.get(job_id).waiting_for == f"an operator to add the model {model}"
        tinsmith_command(service, "models", "add", model)
        assert (jobs.follow(job_id).steps, jobs.get(job_id).attempts) == (30, 2)


def test_the_service_checks_settings_models_and_room_itself(service, model, new_run, tmp_path):
    private = new_run().save_state("private").result().path
    with service.client(service.new_key("checked", storage_bytes=10_000)) as client:

        def create(*arguments, **settings):
            client.create_job_client().upload(job_request(*arguments, **settings), None, print)

        for name in (str(tmp_path), "owner/name", private):
            with pytest.raises(tinsmith.NotFoundError):
                create(name)
            with pytest.raises(tinsmith.NotFoundError):
                create(model, recipe="grpo", reward=[f"2:judge:{name}"])
        with pytest.raises(tinsmith.BadRequestError, match="runs none of your code"):
            create(model, recipe="grpo", reward=["os:getpid"])
        with pytest.raises(tinsmith.QuotaExceededError, match="storage_bytes"):
            create(model, 10_000)
