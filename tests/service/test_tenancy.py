"""Usage, the audit log, and the limits that every call meets."""

import queue
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

import tinsmith
from tests.support.services import batch, journal_bytes, train
from tinsmith._transport import encode
from tinsmith.v1 import operations_pb2 as ops
from tinsmith.v1 import sampling_pb2
from tinsmith.v1 import service_pb2 as pb

METHODS = pb.DESCRIPTOR.services_by_name["TinsmithService"].methods_by_name


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


def test_usage_is_by_key_and_only_for_work_that_succeeded(service, client, model, tenant_name):
    operator = client.create_admin_client()
    keys = [operator.create_api_key(tenant_name, name=name).result() for name in ("trains", "samples")]
    with service.client(keys[0].key) as first, service.client(keys[1].key) as second:
        trainer = train(first.create_lora_training_client(model, rank=4), range(2))
        trainer.forward(batch(0, size=1), "cross_entropy").result()
        path = trainer.save_weights_for_sampler("kept").result().path
        sampler = second.create_sampling_client(path)
        sampler.sample([1, 2, 3], 4, tinsmith.SamplingParams(max_tokens=5, stop=[])).result()
        for failing in (trainer.forward(batch(0), "no such loss"), sampler.sample([-1], 1, tinsmith.SamplingParams())):
            with pytest.raises(tinsmith.BadRequestError):
                failing.result()
        [checkpoint] = second.create_rest_client().list_user_checkpoints().result().checkpoints

    def usage(**period):
        rows = operator.get_usage(tenant_name, **period).result()
        return {r.key_name: (r.prefill_tokens, r.sampled_tokens, r.trained_tokens, r.stored_bytes) for r in rows}

    now, hour = datetime.now(UTC), timedelta(hours=1, minutes=1)
    stored = checkpoint.size_bytes + journal_bytes(service, trainer.model_id)
    assert usage() == usage(since=now - hour) == {"trains": (15, 0, 90, stored), "samples": (3, 20, 0, 0)}
    assert usage(since=now + hour) == usage(until=now - hour) == {"trains": (0, 0, 0, stored)}


def test_a_sample_that_is_sent_again_is_the_same_and_counts_once(service, model, tenant_name):
    key, fields = service.new_key(tenant_name), {"sampler_id": f"base:{model}", "prompt": encode.tokens([1])}

    def sample(url, request_id, length=20):
        params = {"max_tokens": length, "ignore_eos": True}
        with service.raw(key, url) as call:
            response = call("Sample", sampling_pb2.SampleRequest(**fields, params=params, request_id=request_id))
        return response.sequences[0].tokens.data

    assert len({sample(url, "once") for url in service.urls * 2}) == 1
    assert len({sample(service.url, "once", 21)[:80], *(sample(service.url, id_) for id_ in ("", "", "other"))}) == 4
    with service.client(key) as client:
        assert client.create_admin_client().get_usage().result()[0].sampled_tokens == 20 + 21 + 3 * 20


def test_the_audit_log_says_who_changed_what(service, client, model, tenant_name):
    operator, label = client.create_admin_client(), "'); DROP TABLE api_keys; --\n<b>é"
    key = operator.create_api_key(tenant_name, role="admin", name=label).result()
    for _ in range(2):
        operator.set_quotas(tenant_name, open_runs=5).result()
    with service.client(key.key) as own:
        admin, rest, run = (
            own.create_admin_client(),
            own.create_rest_client(),
            own.create_lora_training_client(model, 4),
        )
        path, spare = run.save_state("a").result().path, admin.create_api_key().result()
        own.attach_training_client(run.model_id)
        rest.delete_checkpoint_from_tinker_path(path).result()
        rest.delete_training_run(run.model_id).result()
        admin.expire_api_key(spare.key_id, 60).result()
        admin.revoke_api_key(spare.key_id).result()
        events = admin.list_audit_events().result()[::-1]
    assert [(event.key_id, event.action, event.target) for event in events] == [
        ("first-admin", "tenant.create", tenant_name),
        ("first-admin", "key.create", key.key_id),
        ("first-admin", "quotas.set", tenant_name),
        (key.key_id, "run.create", run.model_id),
        (key.key_id, "key.create", spare.key_id),
        (key.key_id, "run.attach", run.model_id),
        (key.key_id, "checkpoint.delete", path),
        (key.key_id, "run.delete", run.model_id),
        (key.key_id, "key.expire", spare.key_id),
        (key.key_id, "key.revoke", spare.key_id),
    ]
    assert (events[1].details, events[2].details) == ({"role": "admin", "name": label}, {"open_runs": "5"})
    assert not any(secret.key in str(events) for secret in (key, spare))


def test_the_audit_log_names_keys_but_an_operators_only_to_operators(service, client, tenant_name):
    with service.client(client.create_admin_client().create_api_key(role="admin", name="ops").result().key) as ops:
        key = ops.create_admin_client().create_api_key(tenant_name, role="admin", name="lead").result()
    with service.client(key.key) as own:
        admin = own.create_admin_client()
        admin.revoke_api_key(admin.create_api_key(name="laptop").result().key_id).result()
        logs = [each.list_audit_events(tenant_name).result() for each in (admin, client.create_admin_client())]
    for events, operators_name in zip(logs, ["", "ops"], strict=True):
        assert [(event.key_name, event.by_operator, event.action, event.target_name) for event in events] == [
            ("lead", False, "key.revoke", "laptop"),
            ("lead", False, "key.create", "laptop"),
            (operators_name, True, "key.create", "lead"),
            (operators_name, True, "tenant.create", ""),
        ]


@pytest.mark.parametrize(("text", "words"), [("a\0b", "NUL"), ("x" * 5000, "the limit is 4096")], ids=["NUL", "long"])
def test_every_text_field_of_every_call_refuses_what_a_database_cannot_take(service, text, words):
    with service.raw() as call:
        for name, method in METHODS.items():
            for field in (field for field in method.input_type.fields if field.type == field.TYPE_STRING):
                if name == "Tokenize" and field.name != "base_model":  # Its text is never stored.
                    continue
                request = GetMessageClass(method.input_type)(**{field.name: [text] if field.is_repeated else text})
                with pytest.raises(grpc.RpcError, match=words) as refusal:
                    list(call(name, request)) if method.server_streaming else call(name, request)
                assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT, (name, field.name)
        bundle = pb.SampleStreamRequest(requests={0: {"sampler_id": text}})
        assert words in next(call("SampleStream", iter([bundle]))).outcomes[0].error.message


def test_any_text_that_is_stored_comes_back(service, client, model):
    odd = "a\0b \N{SNOWMAN} ' %s \\ :name"
    trainer = client.create_lora_training_client(model, rank=4, user_metadata={odd: odd})
    assert client.create_rest_client().get_training_run(trainer.model_id).result().user_metadata == {odd: odd}
    abandon = [ops.Operation(sequence=1, abandon_batch={"reason": odd})]
    with service.raw() as call:
        response = call(
            "SubmitOperations", pb.SubmitOperationsRequest(run_id=trainer.model_id, epoch=1, operations=abandon)
        )
    assert response.statuses[0].error.message.endswith(odd.replace("\0", "\\0"))


def test_sizes_and_counts_beyond_the_limits(service, new_run):
    def submit(**batch):
        operations = [{"sequence": 1, "forward_backward": batch}]
        return call("SubmitOperations", pb.SubmitOperationsRequest(run_id=run_id, epoch=1, operations=operations))

    run_id = new_run().model_id
    with service.raw() as call:
        with pytest.raises(grpc.RpcError, match="67108864") as refusal:
            submit(loss_fn="x" * (64 << 20))
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        with pytest.raises(grpc.RpcError, match=r"GetRunRequest takes 300004 bytes; the limit is 262144"):
            call("GetRun", pb.GetRunRequest(run_id="x" * 300_000))
        message = submit(data=[{}] * 16_385).statuses[0].error.message
    assert "datums in one operation is 16385" in message
    assert "Traceback" not in "".join(log.read_text() for log in service.home.glob("api-*.log"))


def test_a_call_without_a_key_is_refused_before_its_body_is_sent(service):
    """A body that never comes would otherwise be waited for."""
    with grpc.insecure_channel(service.url.removeprefix("grpc://")) as channel:
        submit, never = channel.stream_unary("/tinsmith.v1.TinsmithService/SubmitOperations"), queue.SimpleQueue()
        assert submit.future(iter(never.get, None), timeout=30).code() == grpc.StatusCode.UNAUTHENTICATED
        never.put(None)
        for bodies, words in [([b"\xff\xff"], "is no tinsmith.v1.SubmitOperationsRequest"), ([], "no request")]:
            with pytest.raises(grpc.RpcError, match=words):
                submit(iter(bodies), metadata=[("authorization", f"Bearer {service.key}")])
