"""Every RPC and route, with another tenant's ids, with too small a role, and with no valid key."""

from types import SimpleNamespace

import grpc
import pytest

from tests.support.services import get, probe, train
from tinsmith._transport import encode
from tinsmith.v1 import admin_pb2 as admin
from tinsmith.v1 import common_pb2, sampling_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.api.http import create_app

METHODS = pb.DESCRIPTOR.services_by_name["TinsmithService"].methods_by_name
ROLES = ["read_only", "member", "admin", "operator"]
VICTIM = "victim"


@pytest.fixture(scope="module")
def victim(service, model):
    """Afterwards all that it owns must be as it was."""
    with service.raw() as call:
        made = call("CreateApiKey", admin.CreateApiKeyRequest(tenant=VICTIM, role="ROLE_ADMIN"))
    with service.client(made.key) as client, service.raw(made.key) as call:
        trainer = train(client.create_lora_training_client(model, rank=4), [0])
        path, weights = trainer.save_state("secret").result().path, probe(trainer)
        sampler = trainer.save_weights_and_get_sampling_client().weight_version

        def belongings():
            lists = {
                "ListRuns": pb.ListRunsRequest(),
                "ListCheckpoints": pb.ListCheckpointsRequest(),
                "ListTenants": admin.ListTenantsRequest(),
                "ListApiKeys": admin.ListApiKeysRequest(),
                "ListAuditEvents": admin.ListAuditEventsRequest(),
            }
            return [call(method, request) for method, request in lists.items()]

        keys = {role: service.new_key(VICTIM, role) for role in ROLES[:3]}
        before = belongings()
        yield SimpleNamespace(run=trainer.model_id, path=path, sampler=sampler, key_id=made.api_key.id, keys=keys)
        assert belongings() == before
        assert probe(trainer) == weights


@pytest.fixture(scope="module")
def calls(victim, model):
    """For each RPC: the least role that may make it, and a request that names the victim's objects if it can."""
    run, path, operation = victim.run, victim.path, f"{victim.run}:1:1"
    sample = sampling_pb2.SampleRequest(sampler_id=victim.sampler, prompt=encode.tokens([1]))
    zero_grad = [{"sequence": 99, "zero_grad": {}}]
    calls = {
        "ListModels": ("read_only", pb.ListModelsRequest()),
        "GetTokenizer": ("read_only", pb.GetTokenizerRequest(base_model=model)),
        "CreateRun": ("member", pb.CreateRunRequest(request_id="r", state_path=path)),
        "AttachRun": ("member", pb.AttachRunRequest(request_id="r", run_id=run)),
        "GetRun": ("read_only", pb.GetRunRequest(run_id=run)),
        "ListRuns": ("read_only", pb.ListRunsRequest()),
        "ReleaseRun": ("member", pb.ReleaseRunRequest(run_id=run)),
        "DeleteRun": ("member", pb.DeleteRunRequest(run_id=run, delete_checkpoints=True)),
        "SubmitOperations": ("member", pb.SubmitOperationsRequest(run_id=run, epoch=1, operations=zero_grad)),
        "WaitOperations": ("read_only", pb.WaitOperationsRequest(run_id=run, operation_ids=[operation])),
        "CancelOperations": ("member", pb.CancelOperationsRequest(run_id=run, operation_ids=[operation])),
        "ListCheckpoints": ("read_only", pb.ListCheckpointsRequest(run_id=run)),
        "DeleteCheckpoint": ("member", pb.DeleteCheckpointRequest(path=path)),
        "OpenSampler": ("member", pb.OpenSamplerRequest(checkpoint_path=path)),
        "Sample": ("member", sample),
        "SampleStream": ("member", pb.SampleStreamRequest(requests={0: sample})),
        "CreateTenant": ("operator", admin.CreateTenantRequest(name=VICTIM)),
        "ListTenants": ("read_only", admin.ListTenantsRequest()),
        "SetQuotas": ("operator", admin.SetQuotasRequest(tenant=VICTIM, quotas={"open_runs": 0})),
        "GetUsage": ("read_only", admin.GetUsageRequest(tenant=VICTIM)),
        "ListAuditEvents": ("admin", admin.ListAuditEventsRequest(tenant=VICTIM)),
        "ListWorkers": ("operator", admin.ListWorkersRequest()),
        "CreateApiKey": ("admin", admin.CreateApiKeyRequest(tenant=VICTIM)),
        "ListApiKeys": ("admin", admin.ListApiKeysRequest(tenant=VICTIM)),
        "ExpireApiKey": ("admin", admin.ExpireApiKeyRequest(key_id=victim.key_id)),
        "RevokeApiKey": ("admin", admin.RevokeApiKeyRequest(key_id=victim.key_id)),
    }
    assert set(calls) == set(METHODS)
    return calls


def answer(call, method, request):
    """The name of the error's code, or the response as text."""
    try:
        if method != "SampleStream":
            return str(call(method, request))
        [outcome] = next(call(method, iter([request]))).outcomes.values()
        return "NOT_FOUND" if outcome.error.code == common_pb2.ERROR_CODE_NOT_FOUND else str(outcome)
    except grpc.RpcError as error:
        return error.code().name


@pytest.mark.parametrize("state", ["none", "unknown", "revoked", "expired"])
def test_without_a_valid_key_every_call_is_refused(service, calls, state):
    key = {"none": "", "unknown": "tml-wrong"}.get(state)
    if key is None:
        with service.raw() as call:
            made = call("CreateApiKey", admin.CreateApiKeyRequest(role="ROLE_ADMIN"))
            with service.raw(key := made.key) as doomed:
                assert doomed("ListWorkers", admin.ListWorkersRequest()).workers
            if state == "revoked":
                call("RevokeApiKey", admin.RevokeApiKeyRequest(key_id=made.api_key.id))
            else:
                call("ExpireApiKey", admin.ExpireApiKeyRequest(key_id=made.api_key.id))
    for url in service.urls:
        with service.raw(key, url) as call:
            answers = {method: answer(call, method, request) for method, (_, request) in calls.items()}
        assert answers == dict.fromkeys(calls, "UNAUTHENTICATED")


def test_another_tenants_ids_are_like_none_even_to_its_admin(service, victim, calls):
    with service.raw(service.new_key("outsider", "admin")) as call:
        for method, (role, request) in calls.items():
            said = answer(call, method, request)
            if role == "operator":
                assert said == "PERMISSION_DENIED", method
            elif any(name in str(request) for name in (victim.run, victim.key_id, VICTIM)):
                assert said == "NOT_FOUND", method
            else:
                assert not said.isupper(), method
            unfiltered = answer(call, method, type(request)()) if method.startswith(("List", "Get")) else ""
            assert not any(name in said + unfiltered for name in (victim.run, victim.key_id, VICTIM)), method


def test_an_operator_manages_tenants_but_cannot_reach_their_runs(service, victim, calls):
    with service.raw() as call:
        answers = [
            answer(call, method, request) for method, (_, request) in calls.items() if victim.run in str(request)
        ]
    assert answers == ["NOT_FOUND"] * 13


@pytest.mark.parametrize("held", ROLES[:3])
def test_each_role_stops_where_it_should(service, victim, calls, held):
    with service.raw(victim.keys[held]) as call:
        for method, (role, request) in calls.items():
            if ROLES.index(role) > ROLES.index(held):
                assert answer(call, method, request) == "PERMISSION_DENIED", method
            elif role == "read_only":
                assert not answer(call, method, request).isupper(), method


def test_the_only_routes_are_health_checks_which_name_no_tenant(service, victim):
    """A route that is added must get its place in the walk above."""
    routes = [route.path for route in create_app(core=None).routes]
    assert routes == ["/openapi.json", "/healthz", "/readyz"]
    assert [get(service.http_url + path)[1] for path in routes[1:]] == [{"status": "alive"}, {"status": "ready"}]
