"""Base models that an operator adds to a running service, and removes from it."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from grpc import insecure_channel
from grpc_health.v1 import health_pb2, health_pb2_grpc
from sqlalchemy import func, select

import tinsmith
from tests.support.commands import tinsmith_command
from tests.support.deployment import wait_for
from tests.support.models import CONTEXT, pieces_tokenizer, save_tiny_model
from tests.support.rest import ok, rest_client
from tests.support.services import ADAM, PROBE, Service, batch, get, probe, probe_sampler, train
from tests.support.tinker_client import tinker_wire
from tests.support.visitor import Visitor
from tinsmith_service.embedded import model_options
from tinsmith_store.process.settings import EngineSettings, WorkerSettings
from tinsmith_store.tables import AddedModel, AuditEvent, Blob, Model, Operation, Status, Worker

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def own(model, tmp_path_factory):
    with Service(model, tmp_path_factory.mktemp("hosting"), threads=1) as service:
        yield service


@pytest.fixture
def operator(own):
    """It leaves the service with its first model alone."""
    with own.client() as client:
        yield client
        admin = client.create_admin_client()
        for each in admin.list_models().result()[1:]:
            admin.remove_model(each.name, force=True).result()


@pytest.fixture
def admin(operator):
    return operator.create_admin_client()


@pytest.fixture
def other(tmp_path):
    return save_tiny_model("qwen3", tmp_path / "other")


def states(admin):
    return {each.name: each.state for each in admin.list_models().result()}


def workers_of(service, name):
    found = []
    for child in psutil.Process(service.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * (f'"model": "{name}"' in child.cmdline()[-1])
    return found


def offered(service):
    """The models that every front end lists, which must agree."""
    with service.client() as client, rest_client(service) as api:
        ours = [each.model_name for each in client.get_server_capabilities().supported_models]
        assert [each["id"] for each in ok(api.get("/models"))["data"] if not each["parent"]] == ours
    with tinker_wire(service) as tinker:
        assert [each["model_name"] for each in ok(tinker.get("/get_server_capabilities"))["supported_models"]] == ours
    return ours


def is_ready(service):
    with insecure_channel(service.url.removeprefix("grpc://")) as channel:
        request = health_pb2.HealthCheckRequest(service="tinsmith.v1.TinsmithService")
        serving = health_pb2_grpc.HealthStub(channel).Check(request).status == health_pb2.HealthCheckResponse.SERVING
    assert serving == (get(f"{service.http_url}/readyz")[0] == 200)
    return serving


def traces(service):
    with service.store.db.read() as session:
        tables = Model, AddedModel, Worker, AuditEvent, Blob
        return [session.scalar(select(func.count()).select_from(table)) for table in tables]


def pending(service):
    with service.store.db.read() as session:
        return session.scalar(select(func.count()).where(Operation.status == Status.PENDING))


def new_run(client, name):
    return client.create_lora_training_client(name, rank=4, seed=0).result()


@slow
def test_a_model_comes_and_goes_and_its_runs_go_on_with_equal_bits(own, operator, admin, model, other):
    bystander = train(new_run(operator, model), [0])
    assert "is ready" in tinsmith_command(own, "models", "add", other, "--quantize=int8", "--resident-runs=2")
    assert offered(own) == [model, other] and is_ready(own)
    listed = tinsmith_command(own, "models", "list", "--json")[1]
    assert (listed["state"], listed["options"]) == ("ready", {"quantize": "int8", "resident_runs": 2})
    [worker] = [each for each in admin.list_workers().result() if each.base_model == other]
    assert worker.load.resident_runs_limit == 2

    undisturbed = probe(train(new_run(operator, other), [0, 1, 2]))
    trainer = train(new_run(operator, other), [0, 1])
    path = trainer.save_weights_for_sampler("two").result().path
    saved = probe_sampler(unnamed := trainer.save_weights_and_get_sampling_client())
    trainer.forward_backward(batch(2), "cross_entropy").result()
    assert "open runs (2" in tinsmith_command(own, "models", "remove", other, fail=True)
    assert offered(own) == [model, other]

    assert tinsmith_command(own, "models", "remove", other, "--force") == f"Removed {other}."
    assert offered(own) == [model] and is_ready(own) and not workers_of(own, other)
    assert [each.base_model for each in admin.list_workers().result()] == [model]
    rest = operator.create_rest_client()
    assert rest.get_training_run(trainer.model_id).result().base_model == other
    assert len(rest.list_checkpoints(trainer.model_id).result().checkpoints) == 1
    for call in (lambda: probe_sampler(unnamed), lambda: operator.attach_training_client(trainer.model_id)):
        with pytest.raises(tinsmith.NotFoundError, match="work again once an operator adds it"):
            call()
    with pytest.raises(tinsmith.RequestFailedError, match="differs in its quantization") as refusal:
        admin.add_model(other).result()

    admin.add_model(other, quantize="int8").result()
    trainer.optim_step(ADAM).result()
    assert probe(trainer) == undisturbed
    assert probe_sampler(unnamed) == probe_sampler(operator.create_sampling_client(model_path=path)) == saved
    assert probe(train(bystander, [1])) == probe(train(new_run(operator, model), [0, 1]))
    events = [each for each in admin.list_audit_events().result() if each.target == other]
    assert [each.action for each in events] == ["model.add", "model.remove", "model.add"]
    assert events[0].details == {"quantize": "int8"} and events[1].details["force"] == "True"

    admin.remove_model(other, force=True).result()
    admin.add_model(other, accept_base=refusal.value.message.split()[-1]).result()
    assert probe(trainer) != undisturbed


@slow
def test_a_forced_removal_fails_waiting_calls_and_they_have_no_effect(own, operator, admin, other):
    admin.add_model(other).result()
    trainer, sampler = train(new_run(operator, other), [0]), operator.create_sampling_client(base_model=other)
    before = probe(trainer)
    with own.fault("slow-load"):  # So that the calls have no worker.
        workers_of(own, other)[0].kill()
        wait_for(lambda: states(admin)[other] == "waiting")
        calls = [trainer.forward_backward(batch(1), "cross_entropy"), trainer.optim_step(ADAM)]
        sample = sampler.sample(PROBE, 1, tinsmith.SamplingParams(max_tokens=4))
        wait_for(lambda: pending(own) == 2)
        wait_for(lambda: "open samples" in str(admin.remove_model(other).future().exception()))
        admin.remove_model(other, force=True).result()
    for call in calls:
        with pytest.raises(tinsmith.RequestCancelledError, match="an operator removed the base model"):
            call.result(30)
    with pytest.raises(tinsmith.NotFoundError, match="no longer served"):
        sample.result(30)
    admin.add_model(other).result()
    assert probe(trainer) == before
    trainer.zero_grad()  # As after any failed batch, or the next step would fail.
    assert probe(train(trainer, [1])) == probe(train(new_run(operator, other), [0, 1]))


@slow
def test_a_name_that_comes_back_as_another_model_keeps_nothing_of_the_last(own, operator, admin, other):
    def seen():
        sampler = operator.create_sampling_client(base_model=other)
        with rest_client(own) as api:
            tokens = ok(api.post("/tokenize", json={"base_model": other, "text": "a tin"}))["tokens"]
            length = ok(api.get(f"/models/{other}"))["max_model_len"]
            long = api.post("/detokenize", json={"base_model": other, "tokens": [1] * 100}).status_code
        assert sampler.get_tokenizer().encode("a tin") == tokens
        return {"tokens": tokens, "length": length, "long": long, "logprobs": probe_sampler(sampler)}

    admin.add_model(other, kv_cache_tokens=64).result()
    short = seen()
    admin.remove_model(other).result()
    admin.add_model(other).result()
    assert (short["length"], short["long"]) == (64, 400)
    assert seen() == short | {"length": CONTEXT, "long": 200}
    admin.remove_model(other).result()

    shutil.rmtree(other)
    save_tiny_model("gpt2", other, tokenizer=False, vocab_size=300)
    pieces_tokenizer().save_pretrained(other)
    admin.add_model(other).result()
    changed = seen()
    assert changed["tokens"] != short["tokens"] and changed["logprobs"] != short["logprobs"]
    trainer = new_run(operator, other)
    assert "[INST]" in trainer.get_tokenizer().chat_template
    assert probe(trainer) != probe(train(trainer, [0]))


@slow
def test_a_failed_add_says_why_and_leaves_no_trace(own, admin, model, other):
    before, [worker] = traces(own), workers_of(own, model)
    (weights := Path(other, "model.safetensors")).rename(aside := weights.with_name("aside"))
    assert "has no model.safetensors" in tinsmith_command(own, "models", "add", other, fail=True)
    aside.rename(weights)
    with own.fault("slow-load"):
        adding = admin.add_model(other)
        [doomed] = wait_for(lambda: workers_of(own, other))
        wait_for(lambda: traces(own) != before)
        assert states(admin) == {model: "ready", other: "adding"}
        assert offered(own) == [model] and is_ready(own)
        assert Path(f"/proc/{doomed.pid}/oom_score_adj").read_text().strip() == "1000"
        doomed.kill()
        with pytest.raises(tinsmith.RequestFailedError, match="signal 9; memory may be short"):
            adding.result()
    assert traces(own) == before and states(admin) == {model: "ready"} and workers_of(own, model) == [worker]


@slow
def test_a_model_is_refused_if_it_would_take_the_memory_that_another_counts_on(own, admin, other, tmp_path):
    admin.add_model(other, ranks=2, activation_mib=psutil.virtual_memory().total >> 20).result()
    [worker] = workers_of(own, other)
    assert Path(f"/proc/{worker.pid}/oom_score_adj").read_text() == Path("/proc/self/oom_score_adj").read_text()
    with pytest.raises(tinsmith.RequestFailedError, match="GiB that its other models need"):
        admin.add_model(str(shutil.copytree(other, tmp_path / "third"))).result()


@slow
def test_changes_at_the_same_time(own, admin, model, other, tmp_path):
    third = str(shutil.copytree(other, tmp_path / "third"))
    with own.fault("slow-load"):
        twins = [admin.add_model(other, pass_tokens=64), admin.add_model(other, pass_tokens=64)]
        wait_for(lambda: workers_of(own, other))
        queued = admin.add_model(third)
        wait_for(lambda: third in states(admin))
        with pytest.raises(tinsmith.ConflictError, match="with other options"):
            admin.add_model(other, pass_tokens=128).result()
        with own.client(own.new_key("team", "admin")) as tenant:
            assert states(tenant.create_admin_client()) == {model: "ready"}
        admin.remove_model(third).result()
        with pytest.raises(tinsmith.RequestCancelledError, match="was removed while it loaded"):
            queued.result()
    assert [each.result().state for each in twins] == ["ready"] * 2
    [worker] = workers_of(own, other)

    (frozen := own.worker_behind(worker.pid)).suspend()
    removals = [admin.remove_model(other), admin.remove_model(other)]
    wait_for(lambda: states(admin)[other] == "removing")
    again = admin.add_model(other)
    frozen.resume()
    assert not any(each.result() for each in removals) and again.result().options == {}
    assert len(workers_of(own, other)) == 1 and not worker.is_running()
    events = [each.action for each in admin.list_audit_events().result() if each.target == other]
    assert events == ["model.add", "model.remove", "model.add"]


@slow
def test_added_models_outlast_a_crash_and_one_that_is_lost_does_not_stop_the_start(model, other, tmp_path):
    lost = str(shutil.copytree(other, tmp_path / "lost"))
    with Service(model, home := tmp_path / "home", threads=1) as service, service.client() as client:
        admin = client.create_admin_client()
        for name in (lost, other):
            admin.add_model(name, quantize="int8").result()
        trainer, undisturbed = train(new_run(client, other), [0]), probe(train(new_run(client, other), [0, 1]))
        assert "the next start serves it again" in tinsmith_command(service, "models", "remove", model)
        workers = [service.worker_behind(each.pid) for name in (lost, other) for each in workers_of(service, name)]
        for worker in workers:
            worker.suspend()  # Or it would notice the service's death and snapshot.
        for process in (service.process, *workers):
            process.kill()
        service.process.wait()
        Path(lost).rename(tmp_path / "moved")

        service.start()
        assert probe(train(trainer, [1])) == undisturbed
        service.wait_until_ready()
        assert states(admin) == {model: "ready", other: "ready", lost: "failed"} and offered(service) == [model, other]
        assert f"cannot load {lost}" in tinsmith_command(service, "models")
        assert sorted(each.base_model for each in admin.list_workers().result()) == sorted([model, other])
        with Visitor(service) as visitor:
            assert f"{lost} is not served" in visitor.sign_in(service.key).get("/").text

        for name in (lost, other, model):
            admin.remove_model(name, force=True).result()
        assert offered(service) == [] and not is_ready(service)
        with Visitor(service) as visitor:
            visitor.sign_in(service.key)
            assert "a model to be added" in visitor.get("/").text
            for page in ("/runs", f"/runs/{trainer.model_id}", "/playground"):
                assert visitor.get(page).status_code == 200

    service = Service(model, home, threads=1)
    service._arguments.remove(f"--model={model}")
    try:
        with service.start().client() as client:
            admin = client.create_admin_client()
            assert states(admin) == {}
            admin.add_model(other, quantize="int8").result()
            assert is_ready(service) and probe(client.attach_training_client(trainer.model_id)) == undisturbed
    finally:
        service.stop()


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"name": ""}, "it must be a hub id"),
        ({"name": "a\nb"}, "it must be a hub id"),
        ({"name": "./mine"}, "absolute path"),
        ({"name": "/mine", "options": {"dtype": "float16"}}, "dtype: 'float16' is not one of"),
        ({"name": "/mine", "options": {"resident_runs": 0}}, "resident_runs: 0 is not in the range"),
        ({"name": "/mine", "options": {"accept_base": "yes"}}, "it takes OLD:NEW"),
    ],
)
def test_a_bad_request_is_refused_before_any_worker_starts(service, body, complaint):
    with rest_client(service) as api:
        response = api.post("/base-models", json=body)
    assert response.status_code == 400 and complaint in response.text


def test_a_revision_serves_one_load_and_the_services_own_is_not_inherited():
    def engine(options):
        own = WorkerSettings(), EngineSettings(quantize="int8", revision=("theirs",))
        return EngineSettings(**model_options.settings_for("org/name", options, *own)["engine"])

    asked = {"revision": "main", "quantize": "none"}
    first, later = engine(asked), engine(model_options.lasting(asked))
    assert (first.revision_of("org/name"), later.revision_of("org/name")) == ("main", None)
    assert first.quantize is later.quantize is None
    assert (engine({}).quantize, engine(None).revision_of("org/name")) == ("int8", "theirs")


def test_a_models_own_parallelism_replaces_the_services_whole_layout():
    def layout(options):
        own = WorkerSettings(), EngineSettings(parallel="data", tensor_ranks=2, base_weights="sharded")
        given = model_options.settings_for("org/name", options, *own)["engine"]
        return given["parallel"], given["tensor_ranks"], given["base_weights"]

    assert layout({"parallel": "tensor"}) == ("tensor", None, None)
    assert layout({"base_weights": "replicated"}) == ("data", 2, "replicated")


@pytest.mark.slow
def test_an_added_model_runs_on_data_ranks(model, hybrid_model, tmp_path):
    with Service(model, tmp_path) as service, service.client() as client:
        admin, options = client.create_admin_client(), {"parallel": "data", "base_weights": "sharded"}
        admin.add_model(hybrid_model, ranks=2, kv_cache_tokens=300, **options).result()
        train(client.create_lora_training_client(hybrid_model, rank=4), [0])
        [load] = wait_for(lambda: [own.load for own in admin.list_workers().result() if own.ranks == 2 and own.load])
        assert load.kv_limit_tokens == 2 * 300


def test_adding_what_is_served_changes_nothing(service, model):
    with rest_client(service) as api:
        state = ok(api.post("/base-models", json={"name": model, "options": {"dtype": "float32"}}))["model"]
        assert (state["state"], state["named_at_start"], state["added"]) == ("ready", True, False)
        ok(api.post("/base-models", json={"name": model, "options": {"quantize": "int4"}}), 409)
        ok(api.delete("/base-models", params={"name": "none"}), 404)


@slow
def test_a_cluster_says_how_its_models_come_and_go(cluster, model):
    assert "tinsmith worker --model" in tinsmith_command(cluster, "models", "add", "/mine", fail=True)
    assert "tinsmith workers drain" in tinsmith_command(cluster, "models", "remove", model, fail=True)
    assert [each["state"] for each in tinsmith_command(cluster, "models", "--json")] == ["ready"]
