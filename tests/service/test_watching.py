"""What the service says of runs and workers, through the SDK and to Prometheus, in both modes."""

import random
import re
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select, update

import tinsmith
from tests.support.commands import tinsmith_command
from tests.support.deployment import wait_for
from tests.support.services import ADAM, PROBE, batch, probe, train
from tinsmith_store.tables import Run, SampleFailure, Tenant, WorkerReport


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


@pytest.fixture
def rest(client):
    return client.create_rest_client()


def scrape(url, key=""):
    answer = httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"} if key else {}, trust_env=False)
    answer.raise_for_status()
    return [sample for family in text_string_to_metric_families(answer.text) for sample in family.samples]


def total(samples, name, **labels):
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_each_update_adds_points_for_its_own_batches(new_run, rest):
    trainer = new_run()
    trainer.forward_backward(batch(9), "cross_entropy")
    trainer.zero_grad()
    trainer.forward(batch(8), "cross_entropy")
    parts = [trainer.forward_backward(batch(seed, size), "cross_entropy") for seed, size in ((0, 1), (1, 3))]
    norm = trainer.optim_step(ADAM).result().grad_norm
    loss = sum(part.result().metrics["loss:sum"] for part in parts)
    group = (
        trainer.save_weights_and_get_sampling_client().sample(PROBE, 2, tinsmith.SamplingParams(max_tokens=4)).result()
    )
    gradient = trainer.forward_backward(tinsmith.datums_from_samples(PROBE, group, [1, -1]), "ppo")
    trainer.optim_step(ADAM).result()

    def curve(name):
        return rest.get_metrics(trainer.model_id, f"service/{name}").result()[f"service/{name}"]

    assert (curve("loss")[1], curve("grad_norm")[1]) == (pytest.approx(loss), norm)
    assert curve("sampler_gap") == {2: pytest.approx(gradient.result().metrics["sampler_gap:mean"])}
    run = rest.get_training_run(trainer.model_id).result()
    assert (run.steps, run.loss, run.reward) == (2, curve("loss")[2], None)
    assert rest.get_metrics(trainer.model_id).result() == {}
    trainer.log_metrics(7, {"reward": 1}).result()
    assert rest.get_training_run(trainer.model_id).result().steps == 7
    with pytest.raises(tinsmith.BadRequestError, match="service's own"):
        trainer.log_metrics(1, {"service/loss": 0}).result()


def test_a_frozen_worker_shows_as_waiting_and_then_as_stuck(service, new_run, rest):
    trainer = train(new_run(), [0])

    def run():
        return rest.get_training_run(trainer.model_id).result()

    with service.worker_frozen():
        service.date_reports(0)
        waiting = trainer.forward_backward(batch(1), "cross_entropy")
        assert wait_for(lambda: (now := run()).pending_operations and now.state) == "running"
        service.date_reports(-100)
        assert "has not reported" in run().waiting_for
        assert trainer.model_id in [
            each.training_run_id for each in rest.list_training_runs(state="stuck").result().training_runs
        ]
        samples = scrape(service.http_url, service.key)
        assert total(samples, "tinsmith_runs", state="stuck") >= 1
        assert total(samples, "tinsmith_queued_tokens") >= 45
        [pending] = rest.list_operations(trainer.model_id, 1).result().operations
    waiting.result()
    [done] = rest.list_operations(trainer.model_id, 1).result().operations
    assert (pending.state, done.state, done.tokens) == ("pending", "done", 45)
    assert done.compute_seconds > 0 == pending.compute_seconds
    assert run().waiting_for is None


def test_a_run_that_waits_for_samples_can_be_stuck_and_stopping_it_ends_them(service, client, new_run, rest):
    trainer, params = train(new_run(), [0]), tinsmith.SamplingParams(max_tokens=2)
    saved = client.create_sampling_client(trainer.save_weights_for_sampler("kept").result().path)
    unsaved = train(trainer, [1]).save_weights_and_get_sampling_client().result()

    def run():
        return rest.get_training_run(trainer.model_id).result()

    with service.worker_frozen():
        service.date_reports(0)
        served, waiting = saved.sample(PROBE, 1, params), unsaved.sample(PROBE, 1, params)
        assert "generate its samples" in wait_for(lambda: run().waiting_for)
        service.date_reports(-100)
        assert (run().state, run().pending_operations) == ("stuck", 0)
        rest.cancel_training_run(trainer.model_id, stop=True).result()
        with pytest.raises(tinsmith.ConflictError, match="was cancelled"):
            waiting.result()
    assert len(served.result().sequences) == 1
    with pytest.raises(tinsmith.ConflictError, match="was cancelled"):
        unsaved.sample(PROBE, 1, params).result()
    assert run().state == "cancelled"


def test_a_frozen_or_hung_worker_is_not_ready_anywhere(service, client, model):
    admin, sampler = client.create_admin_client(), client.create_sampling_client(base_model=model)
    sampler.compute_logprobs(PROBE).result()

    def states():
        return [worker.state for worker in admin.list_workers().result()]

    with service.worker_frozen():
        waiting = sampler.compute_logprobs(PROBE)
        service.date_reports(-11)
        assert [worker["state"] for worker in tinsmith_command(service, "workers", "--json")] == states() == ["silent"]
        assert "has not reported" in tinsmith_command(service, "models", "list", "--json")[0]["reason"]
        for url in service.http_urls:
            wait_for(lambda url=url: total(scrape(url, service.key), "tinsmith_stuck_samples") == 1)
            samples = scrape(url, service.key)
            assert [total(samples, "tinsmith_workers", state=state) for state in ("ready", "silent")] == [0, 1]
            assert total(samples, "tinsmith_model_ready") == 0 < total(samples, "tinsmith_queue_wait_seconds")
        service.date_reports(0)
        with service.store.db.write() as session:
            for report in session.scalars(select(WorkerReport)):
                report.body = report.body | {"pass_seconds": 700}
        assert states() == ["hung"]
    waiting.result()
    wait_for(lambda: states() == ["ready"])


def test_samples_that_fail_are_counted_and_logged_through_every_front_end(service, model):
    key = service.new_key(tenant := f"t-{uuid.uuid4().hex[:8]}")
    http = httpx.Client(base_url=service.http_urls[-1], headers={"Authorization": f"Bearer {key}"}, trust_env=False)
    with service.client(key) as client, http:
        trainer = client.create_lora_training_client(model, 4)
        path = service.damage(trainer.save_state("spoiled").result().path)
        with pytest.raises(tinsmith.InternalServerError):
            client.create_sampling_client(path).compute_logprobs(PROBE).result()
        with pytest.raises(tinsmith.BadRequestError, match="987654"):
            client.create_sampling_client(base_model=model).compute_logprobs([1, 987654]).result()
        chat = {"model": path, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        for route, body in [
            ("/v1/completions", {"model": path, "prompt": "Hi", "stream": True}),
            ("/v1/messages", chat),
            ("/v1/samples", {"model": path, "prompt": PROBE.tolist()}),
        ]:
            assert "damaged" in http.post(route, json=body).text
        assert "context length" in http.post("/v1/chat/completions", json=chat | {"max_tokens": 10**6}).text

    def stored():
        rows = select(SampleFailure).join(Tenant, Tenant.id == SampleFailure.tenant_id).where(Tenant.name == tenant)
        with service.store.db.read() as session:
            return Counter(
                (row.run_id, row.base_model, row.error_code)
                for row in session.scalars(rows)
                for _ in range(row.samples)
            )

    run, failed, refused = trainer.model_id, tinsmith.InternalServerError.code, tinsmith.BadRequestError.code
    wait_for(lambda: stored().total() >= 6)
    assert stored() == {(run, model, failed): 4, (run, model, refused): 1, (None, model, refused): 1}
    samples = scrape(service.http_url, service.key)
    assert total(samples, "tinsmith_recent_sample_failures", model=model, state="failed") >= 4
    assert total(samples, "tinsmith_recent_sample_failures", model=model, state="refused") >= 2
    log = "".join(log.read_text() for log in service.home.glob("*.log"))
    assert re.search(rf"a sample failed \(internal\) tenant={tenant} .* run_id={run}", log)
    assert f"a sample was refused (bad_request) tenant={tenant}" in log and "987654" not in log


def test_an_operator_gets_the_code_of_another_tenants_error_but_not_its_text(service, model, rest):
    with service.tenant(f"t-{uuid.uuid4().hex[:8]}") as client:
        trainer = client.create_lora_training_client(model, 4)
        with pytest.raises(tinsmith.BadRequestError):
            trainer.save_state("a private name").result()
        [own] = client.create_rest_client().list_operations(trainer.model_id).result().operations
    [overseen] = rest.list_operations(trainer.model_id).result().operations
    assert "a private name" in str(own.error)
    assert "a private name" not in str(overseen) and "only its tenant" in str(overseen.error)


def test_runs_are_found_by_words_and_state(service, model):
    with service.tenant(name := f"t-{uuid.uuid4().hex[:8]}") as client, service.client() as operator:
        names = ['Zinn "é" 100%', "zinn 1000", "a_b", "a-b"]
        ids = [client.create_lora_training_client(model, 4, user_metadata={"name": n}).model_id for n in names]
        rest = client.create_rest_client()
        rest.release_training_run(ids[1]).result()
        with service.store.db.write() as session:
            session.execute(update(Run).where(Run.id == ids[2]).values(last_request_at=Run.last_request_at - 100))

        def found(rest=rest, **filters):
            runs = rest.list_training_runs(1000, **filters).result().training_runs
            return sorted(ids.index(run.training_run_id) for run in runs if run.training_run_id in ids)

        searches = ["ZINN", '"é" zinn', "100%", "a_b", ids[3][-8:]]
        assert [found(search=words) for words in searches] == [[0, 1], [0], [0], [2], [3]]
        assert [found(state=state) for state in ("running", "released", "idle")] == [[0, 3], [1], [2]]
        assert found(base_model="other") == []
        overseer = operator.create_rest_client()
        assert [found(overseer, **f) for f in ({}, {"tenant": name}, {"all_tenants": True})] == [
            [],
            *[[0, 1, 2, 3]] * 2,
        ]
        assert rest.list_training_runs(all_tenants=True).result().cursor.total_count == 4


def test_a_stopped_run_takes_nothing_until_a_client_attaches(client, new_run, rest):
    weights = probe(trainer := train(new_run(), [0]))
    assert rest.cancel_training_run(trainer.model_id, stop=True).result() == 0
    with pytest.raises(tinsmith.ConflictError, match="was cancelled"):
        train(trainer, [1])
    assert rest.get_training_run(trainer.model_id).result().state == "cancelled"
    assert probe(client.attach_training_client(trainer.model_id)) == weights
    assert rest.get_training_run(trainer.model_id).result().state == "running"


def test_a_drained_worker_hands_its_runs_over_and_the_timeline_says_so(service, client, new_run, rest):
    admin, weights = client.create_admin_client(), probe(trainer := train(new_run(), [0]))
    [worker] = wait_for(lambda: [each for each in admin.list_workers().result() if each.load.resident_runs])
    assert 1e7 < worker.load.memory_bytes < worker.load.memory_limit_bytes
    with ThreadPoolExecutor(4) as threads:
        drained, sampler = threading.Event(), client.create_sampling_client(base_model=worker.base_model)

        def keep_sampling():
            while not drained.is_set():
                sampler.sample(PROBE, 1, tinsmith.SamplingParams(max_tokens=random.randint(30, 90), stop=[])).result()

        loops = [threads.submit(keep_sampling) for _ in range(4)]
        try:
            admin.drain_worker(worker.worker_id).result()
            wait_for(lambda: worker.worker_id not in [each.worker_id for each in admin.list_workers().result()])
        finally:
            drained.set()
    assert [loop.exception() for loop in loops] == [None] * 4
    logs = [log.read_text() for log in service.home.glob("*.log")]
    assert logs and not any("drain was cut short" in log for log in logs)
    with pytest.raises(tinsmith.BadRequestError, match="NUL"):
        admin.drain_worker("\0").result()
    for gone in ("nobody", worker.worker_id):
        with pytest.raises(tinsmith.NotFoundError):
            admin.drain_worker(gone).result()
    assert probe(trainer) == weights
    [recovery], [heir] = rest.list_operations(trainer.model_id).result().recoveries, admin.list_workers().result()
    assert (recovery.cause, recovery.from_worker, recovery.to_worker) == ("drained", worker.worker_id, heir.worker_id)
    assert recovery.replayed_operations == 0


def test_metrics_count_the_work_and_name_no_tenant_run_or_path(service, mode, model):
    before = scrape(service.http_url, service.key)
    with service.client(key := service.new_key("measured", "admin")) as client:
        trainer = train(client.create_lora_training_client(model, 4), [0])
    for path in (f"/v1/runs/{trainer.model_id}", "/v1/runs/made-up", "/made-up"):
        httpx.get(service.http_url + path, headers={"Authorization": f"Bearer {key}"}, trust_env=False)
    after = scrape(service.http_url, service.key)

    def rise(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert rise("tinsmith_tokens_total", kind="trained") == 45
    assert rise("tinsmith_calls_total", route="CreateRun", status="OK") == 1
    assert rise("tinsmith_calls_total", route="GET /v1/runs/{run_id}", status="404") == 1
    assert total(after, "tinsmith_worker_kv_limit_tokens", slot="0") > 0
    assert not any(word in str(after) for word in ("measured", trainer.model_id, "made-up"))
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        scrape(service.http_url, key)
    if mode == "cluster":
        assert total(scrape(service.workers[0].http_url), "tinsmith_worker_memory_bytes", model=model) > 1e7


def test_the_example_alerts_use_metrics_that_exist(service, client):
    client.get_server_capabilities()
    used = set(re.findall(r"tinsmith_\w+", (Path(__file__).parents[2] / "deploy/prometheus/alerts.yaml").read_text()))
    assert len(used) > 5
    assert used <= {sample.name for sample in scrape(service.http_url, service.key)}
