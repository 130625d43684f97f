"""The table of unary RPCs. gRPC and REST are both served from it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from tinsmith.protocol.wire import MAX_MESSAGE_BYTES

from ..core import Caller, Core
from .decoding import PLAIN_BYTES


@dataclass(frozen=True)
class CallLimits:
    max_bytes: int = PLAIN_BYTES
    counted: bool = True
    """Whether the call counts against `calls_per_second`.

    That limit must not keep a tenant from cancelling work, or from revoking a key that floods the service.
    """
    slow: bool = False
    """Whether the call may take minutes.

    Such calls have their own read slots, so that training does not wait for them.
    """

    @property
    def bulky(self) -> bool:
        return self.max_bytes > PLAIN_BYTES


PLAIN, BULKY, UNCOUNTED = CallLimits(), CallLimits(MAX_MESSAGE_BYTES), CallLimits(counted=False)
BULKY_JSON = CallLimits(16 << 20)
"""JSON grows tenfold when it is parsed, and parsing it holds the GIL."""
UPLOAD = CallLimits(2 << 20, slow=True)
"""For an adapter import. The size limit applies only to the header, since the core limits the weights."""


@dataclass(frozen=True)
class Rpc:
    method: Callable[[Core], Callable[[Caller, Any], Awaitable[Message]]]
    route: str | None
    """The RPC's REST route. None if `rest/` has a hand-written route for it, which also accepts text."""
    limits: CallLimits = PLAIN


CHECKPOINT = "/checkpoints/{run_id}/{kind}/{name}"
SECTIONS: dict[str, dict[str, Rpc]] = {
    "Models": {
        "ListModels": Rpc(lambda core: core.models.list, "GET /base-models"),
        "ListModelStates": Rpc(lambda core: core.hosting.list, "GET /base-models/states"),
        "AddModel": Rpc(lambda core: core.hosting.add, "POST /base-models"),
        "RemoveModel": Rpc(lambda core: core.hosting.remove, "DELETE /base-models"),
        "GetTokenizer": Rpc(lambda core: core.models.tokenizer, "GET /tokenizer"),
        "Tokenize": Rpc(lambda core: core.texts.tokenize, "POST /tokenize", BULKY_JSON),
        "Detokenize": Rpc(lambda core: core.texts.detokenize, "POST /detokenize", BULKY_JSON),
    },
    "Runs": {
        "CreateRun": Rpc(lambda core: core.runs.create, "POST /runs"),
        "ListRuns": Rpc(lambda core: core.runs.list, "GET /runs"),
        "GetRun": Rpc(lambda core: core.runs.get, "GET /runs/{run_id}"),
        "DeleteRun": Rpc(lambda core: core.runs.delete, "DELETE /runs/{run_id}"),
        "AttachRun": Rpc(lambda core: core.runs.attach, "POST /runs/{run_id}/attach"),
        "RecordRun": Rpc(lambda core: core.runs.record, "POST /runs/{run_id}/record"),
        "RecordEnding": Rpc(lambda core: core.runs.record_ending, "POST /runs/{run_id}/ending"),
        "ReleaseRun": Rpc(lambda core: core.runs.release, "POST /runs/{run_id}/release", UNCOUNTED),
    },
    "Training": {
        "SubmitOperations": Rpc(lambda core: core.operations.submit, None, BULKY),
        "WaitOperations": Rpc(lambda core: core.operations.wait, "POST /runs/{run_id}/wait", UNCOUNTED),
        "CancelOperations": Rpc(lambda core: core.operations.cancel, "POST /runs/{run_id}/cancel", UNCOUNTED),
        "ListOperations": Rpc(lambda core: core.timelines.list, "GET /runs/{run_id}/operations"),
    },
    "Logs": {
        "LogMetrics": Rpc(lambda core: core.logs.log_metrics, "POST /runs/{run_id}/metrics"),
        "ListMetrics": Rpc(lambda core: core.logs.list_metrics, "GET /runs/{run_id}/metrics"),
        "LogRollouts": Rpc(lambda core: core.logs.log_rollouts, "POST /runs/{run_id}/rollouts", BULKY_JSON),
        "ListRollouts": Rpc(lambda core: core.logs.list_rollouts, "GET /runs/{run_id}/rollouts"),
    },
    "Sampling": {
        "OpenSampler": Rpc(lambda core: core.samplers.open, "POST /samplers"),
        "HoldSamplers": Rpc(lambda core: core.samplers.hold, "POST /samplers/hold", UNCOUNTED),
        "CloseSamplers": Rpc(lambda core: core.samplers.close, "POST /samplers/close", UNCOUNTED),
        "Sample": Rpc(lambda core: core.sampling.sample, None, BULKY),
    },
    "Episodes": {
        "OpenEpisode": Rpc(lambda core: core.episodes.open, "POST /episodes"),
        "FinishEpisode": Rpc(lambda core: core.episodes.finish, "POST /episodes/{episode_id}/finish"),
        "DeleteEpisode": Rpc(lambda core: core.episodes.delete, "DELETE /episodes/{episode_id}", UNCOUNTED),
    },
    "Jobs": {
        "CreateJob": Rpc(lambda core: core.jobs.create, "POST /jobs"),
        "UploadJobData": Rpc(lambda core: core.jobs.upload, "POST /jobs/{job_id}/data", BULKY_JSON),
        "ListJobs": Rpc(lambda core: core.jobs.list, "GET /jobs"),
        "GetJob": Rpc(lambda core: core.jobs.get, "GET /jobs/{job_id}"),
        "ReadJobLog": Rpc(lambda core: core.jobs.read_log, "GET /jobs/{job_id}/log"),
        "GetJobFolder": Rpc(lambda core: core.jobs.folder, "GET /jobs/{job_id}/folder"),
        "CancelJob": Rpc(lambda core: core.jobs.cancel, "POST /jobs/{job_id}/cancel", UNCOUNTED),
        "DeleteJob": Rpc(lambda core: core.jobs.delete, "DELETE /jobs/{job_id}"),
    },
    "Checkpoints": {
        "ListCheckpoints": Rpc(lambda core: core.checkpoints.list, "GET /checkpoints"),
        "GetCheckpoint": Rpc(lambda core: core.checkpoints.get, f"GET {CHECKPOINT}"),
        "UpdateCheckpoint": Rpc(lambda core: core.checkpoints.update, f"PATCH {CHECKPOINT}"),
        "DeleteCheckpoint": Rpc(lambda core: core.checkpoints.delete, f"DELETE {CHECKPOINT}"),
        "CopyCheckpoint": Rpc(lambda core: core.exchange.copy, f"POST {CHECKPOINT}/copy"),
        "CreateDownloadLinks": Rpc(lambda core: core.exchange.create_links, f"POST {CHECKPOINT}/links"),
    },
    "Administration": {
        "CreateTenant": Rpc(lambda core: core.tenants.create, "POST /tenants"),
        "ListTenants": Rpc(lambda core: core.tenants.list, "GET /tenants"),
        "SetQuotas": Rpc(lambda core: core.tenants.set_quotas, "PATCH /tenants/{tenant}"),
        "CreateApiKey": Rpc(lambda core: core.keys.create, "POST /keys"),
        "ListApiKeys": Rpc(lambda core: core.keys.list, "GET /keys"),
        "ExpireApiKey": Rpc(lambda core: core.keys.expire, "POST /keys/{key_id}/expire", UNCOUNTED),
        "RevokeApiKey": Rpc(lambda core: core.keys.revoke, "DELETE /keys/{key_id}", UNCOUNTED),
        "GetUsage": Rpc(lambda core: core.usage.get, "GET /usage"),
        "ListAuditEvents": Rpc(lambda core: core.audit.list, "GET /audit"),
        "ListWorkers": Rpc(lambda core: core.fleet.list, "GET /workers"),
        "DrainWorker": Rpc(lambda core: core.fleet.drain, "POST /workers/{worker_id}/drain"),
    },
}
"""The RPCs, keyed by section of the OpenAPI document and then by their name in the protos."""
RPCS = {name: rpc for section in SECTIONS.values() for name, rpc in section.items()}
