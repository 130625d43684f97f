"""Every RPC and route, with another tenant's ids, with too small a role, and with no valid key."""

import json
import re
import time
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest

from tests.support.jobs import job_request
from tests.support.rest import ok, rest_client
from tests.support.services import close, probe, probe_sampler, train
from tinsmith._transport import encode
from tinsmith.protocol.wire import CheckpointPath
from tinsmith.v1 import activity_pb2, common_pb2, episodes_pb2, jobs_pb2, logs_pb2, runs_pb2, sampling_pb2, text_pb2
from tinsmith.v1 import admin_pb2 as admin
from tinsmith.v1 import checkpoints_pb2 as files
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.api.rest import plain
from tinsmith_service.api.rpcs import RPCS
from tinsmith_store.tables import Job, Sampler

METHODS = pb.DESCRIPTOR.services_by_name["TinsmithService"].methods_by_name
ROLES = ["read_only", "member", "admin", "operator"]
VICTIM = "victim"
LINES = {name: rpc.route for name, rpc in RPCS.items()} | {
    "SubmitOperations": "POST /runs/{run_id}/operations",
    "Sample": "POST /samples",
    "ImportAdapter": "POST /imports",
}
STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}


@pytest.fixture(scope="module")
def victim(service, model):
    """Afterwards all that it owns must be as it was."""
    with service.raw() as call:
        made = call("CreateApiKey", admin.CreateApiKeyRequest(tenant=VICTIM, role="ROLE_ADMIN"))
    with service.client(made.key) as client, service.raw(made.key) as call:
        trainer = train(client.create_lora_training_client(model, rank=4), [0])
        path, weights = trainer.save_state("secret").result().path, probe(trainer)
        sampler = (held := trainer.save_weights_and_get_sampling_client()).weight_version

        def belongings():
            lists = {
                "ListRuns": pb.ListRunsRequest(),
                "ListCheckpoints": pb.ListCheckpointsRequest(),
                "ListJobs": jobs_pb2.ListJobsRequest(),
                "ListTenants": admin.ListTenantsRequest(),
                "ListApiKeys": admin.ListApiKeysRequest(),
                "ListAuditEvents": admin.ListAuditEventsRequest(),
            }
            answers = [call(method, request) for method, request in lists.items()]
            answers[0].runs[0].ClearField("state")  # It turns idle with time.
            return answers

        folder = service.store.blobs.put("job", b"folder")
        keys = {role: service.new_key(VICTIM, role) for role in ROLES[:3]}
        job = call("CreateJob", job_request(model)).job.id
        call("CancelJob", jobs_pb2.CancelJobRequest(job_id=job))
        with service.store.db.write() as session:
            session.get_one(Job, job).folder_blob = folder
        before = belongings()
        episode = call("OpenEpisode", episodes_pb2.OpenEpisodeRequest(sampler_id=sampler)).episode_id
        ids = {"run": trainer.model_id, "sampler": sampler, "episode": episode, "key_id": made.api_key.id}
        yield SimpleNamespace(path=path, keys=keys, job=job, **ids)
        call("DeleteEpisode", episodes_pb2.DeleteEpisodeRequest(episode_id=episode))
        assert belongings() == before
        assert probe(trainer) == weights and close(probe_sampler(held), weights)


@pytest.fixture(scope="module", params=["grpc", "rest"])
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def calls(victim, model, protocol):
    """For each RPC: the least role that may make it, and a request that names the victim's objects if it can."""
    run, path, operation = victim.run, victim.path, f"{victim.run}:1:1"
    sample = sampling_pb2.SampleRequest(sampler_id=victim.sampler, prompt=encode.tokens([1]))
    zero_grad = [{"sequence": 99, "zero_grad": {}}]
    calls = {
        "ListModels": ("read_only", pb.ListModelsRequest()),
        "GetTokenizer": ("read_only", pb.GetTokenizerRequest(base_model=model)),
        "Tokenize": ("member", text_pb2.TokenizeRequest(base_model=model, text="Tin")),
        "Detokenize": ("member", text_pb2.DetokenizeRequest(base_model=model, tokens=[1])),
        "CreateRun": ("member", pb.CreateRunRequest(request_id="r", state_path=path)),
        "AttachRun": ("member", pb.AttachRunRequest(request_id="r", run_id=run)),
        "GetRun": ("read_only", pb.GetRunRequest(run_id=run)),
        "ListRuns": ("read_only", pb.ListRunsRequest()),
        "RecordRun": ("member", runs_pb2.RecordRunRequest(run_id=run, record={"name": "taken"})),
        "RecordEnding": ("member", runs_pb2.RecordEndingRequest(run_id=run, ending="RUN_ENDING_FAILED")),
        "ReleaseRun": ("member", pb.ReleaseRunRequest(run_id=run)),
        "DeleteRun": ("member", pb.DeleteRunRequest(run_id=run, delete_checkpoints=True)),
        "SubmitOperations": ("member", pb.SubmitOperationsRequest(run_id=run, epoch=1, operations=zero_grad)),
        "WaitOperations": ("read_only", pb.WaitOperationsRequest(run_id=run, operation_ids=[operation])),
        "CancelOperations": ("member", pb.CancelOperationsRequest(run_id=run, operation_ids=[operation])),
        "ListOperations": ("read_only", activity_pb2.ListOperationsRequest(run_id=run)),
        "LogMetrics": ("member", logs_pb2.LogMetricsRequest(run_id=run, metrics=[{"name": "loss", "value": 1}])),
        "ListMetrics": ("read_only", logs_pb2.ListMetricsRequest(run_id=run)),
        "LogRollouts": ("member", logs_pb2.LogRolloutsRequest(request_id="r", run_id=run, rollouts=[{"step": 1}])),
        "ListRollouts": ("read_only", logs_pb2.ListRolloutsRequest(run_id=run)),
        "ListCheckpoints": ("read_only", pb.ListCheckpointsRequest(run_id=run)),
        "DeleteCheckpoint": ("member", pb.DeleteCheckpointRequest(path=path)),
        "GetCheckpoint": ("read_only", files.GetCheckpointRequest(path=path)),
        "UpdateCheckpoint": ("member", files.UpdateCheckpointRequest(path=path, public=True)),
        "CopyCheckpoint": ("member", files.CopyCheckpointRequest(request_id="r", path=path)),
        "ExportCheckpoint": ("member", files.ExportCheckpointRequest(path=path)),
        "CreateDownloadLinks": ("member", files.CreateDownloadLinksRequest(path=path)),
        "ImportAdapter": ("member", files.ImportAdapterRequest(header={"request_id": "r"})),
        "OpenSampler": ("member", pb.OpenSamplerRequest(checkpoint_path=path)),
        "HoldSamplers": ("member", pb.HoldSamplersRequest(sampler_ids=["none"])),
        "CloseSamplers": ("member", pb.CloseSamplersRequest(sampler_ids=["none"])),
        "Sample": ("member", sample),
        "SampleStream": ("member", pb.SampleStreamRequest(requests={0: sample})),
        "OpenEpisode": ("member", episodes_pb2.OpenEpisodeRequest(sampler_id=victim.sampler)),
        "FinishEpisode": ("member", episodes_pb2.FinishEpisodeRequest(episode_id=victim.episode)),
        "DeleteEpisode": ("member", episodes_pb2.DeleteEpisodeRequest(episode_id=victim.episode)),
        "CreateJob": ("member", job_request(path)),
        "UploadJobData": ("member", jobs_pb2.UploadJobDataRequest(job_id=victim.job, data=b"x")),
        "GetJob": ("read_only", jobs_pb2.GetJobRequest(job_id=victim.job)),
        "ListJobs": ("read_only", jobs_pb2.ListJobsRequest(all_tenants=True)),
        "ReadJobLog": ("read_only", jobs_pb2.ReadJobLogRequest(job_id=victim.job)),
        "GetJobFolder": ("read_only", jobs_pb2.GetJobFolderRequest(job_id=victim.job)),
        "CancelJob": ("member", jobs_pb2.CancelJobRequest(job_id=victim.job)),
        "DeleteJob": ("member", jobs_pb2.DeleteJobRequest(job_id=victim.job)),
        "CreateTenant": ("operator", admin.CreateTenantRequest(name=VICTIM)),
        "ListTenants": ("read_only", admin.ListTenantsRequest()),
        "SetQuotas": ("operator", admin.SetQuotasRequest(tenant=VICTIM, quotas={"open_runs": 0})),
        "GetUsage": ("read_only", admin.GetUsageRequest(tenant=VICTIM)),
        "ListAuditEvents": ("admin", admin.ListAuditEventsRequest(tenant=VICTIM)),
        "ListWorkers": ("operator", admin.ListWorkersRequest()),
        "DrainWorker": ("operator", admin.DrainWorkerRequest(worker_id="none")),
        "ListModelStates": ("read_only", admin.ListModelStatesRequest()),
        "AddModel": ("operator", admin.AddModelRequest(name=model)),
        "RemoveModel": ("operator", admin.RemoveModelRequest(name="none")),
        "CreateApiKey": ("admin", admin.CreateApiKeyRequest(tenant=VICTIM)),
        "ListApiKeys": ("admin", admin.ListApiKeysRequest(tenant=VICTIM)),
        "ExpireApiKey": ("admin", admin.ExpireApiKeyRequest(key_id=victim.key_id)),
        "RevokeApiKey": ("admin", admin.RevokeApiKeyRequest(key_id=victim.key_id)),
    }
    assert set(calls) == set(METHODS)
    return {name: call for name, call in calls.items() if protocol == "grpc" or name in LINES}


@pytest.fixture
def connect(service, protocol):
    """Gives `answer(method, request)`: the name of the error's gRPC status, or the response as text."""

    @contextmanager
    def connect(key=None, replica=0):
        if protocol == "grpc":
            with service.raw(key, service.urls[replica]) as call:
                yield lambda method, request: over_grpc(call, method, request)
        else:
            with rest_client(service, key, replica) as api:
                yield lambda method, request: over_rest(api, method, request)

    return connect


def over_grpc(call, method, request):
    try:
        response = call(method, iter([request]) if METHODS[method].client_streaming else request)
        if method != "SampleStream":
            return str(list(response) if METHODS[method].server_streaming else response)
        [outcome] = next(response).outcomes.values()
        return "NOT_FOUND" if outcome.error.code == common_pb2.ERROR_CODE_NOT_FOUND else str(outcome)
    except grpc.RpcError as error:
        return error.code().name


def over_rest(api, method, request):
    verb, url = LINES[method].split()
    given = {field.name for field, _ in request.ListFields()} - {"request_id"}
    fields = {name: value for name, value in json.loads(plain.dump(plain.write(request))).items() if name in given}
    if "path" in fields:
        fields |= CheckpointPath.parse(fields.pop("path"))._asdict()
    url = re.sub(r"{(\w+)}", lambda match: fields.pop(match[1], "none"), url)
    response = api.request(verb, url, **{"params" if verb in ("GET", "DELETE") else "json": fields})
    return response.text if response.is_success else STATUSES[response.status_code]


@pytest.mark.parametrize("state", ["none", "unknown", "revoked", "expired", "an episode's"])
def test_without_a_valid_key_every_call_is_refused(service, connect, calls, state, model):
    key = {"none": "", "unknown": "tml-wrong"}.get(state)
    if state == "an episode's":
        with service.raw() as call:
            key = call("OpenEpisode", episodes_pb2.OpenEpisodeRequest(sampler_id=f"base:{model}")).key
    if key is None:
        with service.raw() as call:
            made = call("CreateApiKey", admin.CreateApiKeyRequest(role="ROLE_ADMIN"))
            with service.raw(key := made.key) as doomed:
                assert doomed("ListWorkers", admin.ListWorkersRequest()).workers
            if state == "revoked":
                call("RevokeApiKey", admin.RevokeApiKeyRequest(key_id=made.api_key.id))
            else:
                call("ExpireApiKey", admin.ExpireApiKeyRequest(key_id=made.api_key.id))
    for replica in range(len(service.urls)):
        with connect(key, replica) as answer:
            answers = {method: answer(method, request) for method, (_, request) in calls.items()}
        assert answers == dict.fromkeys(calls, "UNAUTHENTICATED")


def test_another_tenants_ids_are_like_none_even_to_its_admin(service, connect, victim, calls):
    with connect(service.new_key("outsider", "admin")) as answer:
        for method, (role, request) in calls.items():
            said = answer(method, request)
            if role == "operator":
                assert said == "PERMISSION_DENIED", method
            elif any(name in str(request) for name in (victim.run, victim.episode, victim.job, victim.key_id, VICTIM)):
                assert said == "NOT_FOUND", method
            else:
                assert said == "INVALID_ARGUMENT" if method == "ImportAdapter" else not said.isupper(), method
            unfiltered = answer(method, type(request)()) if method.startswith(("List", "Get")) else ""
            assert not any(name in said + unfiltered for name in (victim.run, victim.job, victim.key_id, VICTIM)), (
                method
            )


def test_an_operator_watches_and_cancels_others_runs_and_reaches_no_further(connect, victim, calls):
    with connect() as answer:
        answers = {
            method: answer(method, request) for method, (_, request) in calls.items() if victim.run in str(request)
        }
    reached = {method for method, said in answers.items() if said != "NOT_FOUND"}
    assert reached == {"GetRun", "ListOperations", "ListMetrics", "CancelOperations"}
    assert victim.path not in answers["GetRun"]
    assert len(answers) >= 17


def test_an_operator_watches_and_cancels_others_jobs_and_reaches_no_further(connect, victim, calls):
    with connect() as answer:
        naming = {method: request for method, (_, request) in calls.items() if victim.job in str(request)}
        assert {method for method in naming if answer(method, naming[method]) != "NOT_FOUND"} == {"GetJob", "CancelJob"}
        assert victim.job in answer("ListJobs", calls["ListJobs"][1])
        assert victim.job not in answer("ListJobs", jobs_pb2.ListJobsRequest())


@pytest.mark.parametrize("held", ROLES[:3])
def test_each_role_stops_where_it_should(connect, victim, calls, held):
    with connect(victim.keys[held]) as answer:
        for method, (role, request) in calls.items():
            if ROLES.index(role) > ROLES.index(held):
                assert answer(method, request) == "PERMISSION_DENIED", method
            elif role == "read_only":
                assert not answer(method, request).isupper(), method


def test_another_tenants_samplers_are_passed_over_like_those_that_have_closed(service, victim):
    with service.raw(service.new_key("outsider")) as call:
        call("HoldSamplers", pb.HoldSamplersRequest(sampler_ids=[victim.sampler], seconds=0))
        call("CloseSamplers", pb.CloseSamplersRequest(sampler_ids=[victim.sampler]))
    with service.store.db.read() as session:
        assert session.get_one(Sampler, victim.sampler).held_until > time.time()


def test_routes_that_are_no_rpc_keep_tenants_apart_too(service, victim):
    with rest_client(service, service.new_key("outsider")) as api:
        ok(api.get(f"/operations/{victim.run}:1:1"), 404)
        ok(api.get(f"/models/{victim.path}"), 404)
        ok(api.post(f"/runs/{victim.run}/zero_grad"), 404)
        ok(api.post(f"/runs/{victim.run}/forward_backward", content="not JSON"), 404)
        ok(api.post(f"/runs/{victim.run}/forward_backward", json={"data": [{"text": "Tin"}]}), 404)
        for route in ("samples", "completions"):
            ok(api.post(f"/{route}", json={"model": victim.path, "prompt": "Tin"}), 404)
        assert victim.run not in api.get("/models").text


def test_only_health_checks_and_signed_links_need_no_key(service):
    with rest_client(service, "") as api:
        paths = ok(api.get(f"{service.http_url}/openapi.json"))["paths"]
        lines = [(verb, path) for path, verbs in paths.items() for verb in verbs]
        keyless = {path for verb, path in lines if api.request(verb, service.http_url + path).status_code != 401}
    assert keyless == {"/healthz", "/readyz", "/v1/downloads/{file_name}"}
