"""A RestClient's calls: models, runs, checkpoints and sessions."""

import secrets
from datetime import UTC
from typing import Annotated, Literal

from fastapi import Depends, Header, Query
from google.protobuf.timestamp_pb2 import Timestamp
from pydantic import Field

from tinsmith.protocol.wire import CheckpointPath
from tinsmith.v1 import checkpoints_pb2, common_pb2, runs_pb2
from tinsmith.v1 import service_pb2 as pb

from .. import downloads
from ..web import Context
from .protocol import Body, Int, Json, check_project, new_router, tinker_path

router = new_router()

_CHECKPOINT = "/training_runs/{run_id}/checkpoints/{kind}/{name}"
_TYPES = {
    runs_pb2.CHECKPOINT_KIND_TRAINING: "training",
    runs_pb2.CHECKPOINT_KIND_SAMPLER: "sampler",
    runs_pb2.CHECKPOINT_KIND_EXTERNAL: "external",
}


class Scope(Body):
    access_scope: Literal["owned", "accessible"] = "owned"
    """Both values mean the key's tenant."""


class Listing(Scope):
    limit: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    offset: Annotated[int, Field(ge=0, lt=2**32)] = 0
    project_id: str | None = None

    def page(self) -> common_pb2.Page:
        check_project(self.project_id)
        return common_pb2.Page(limit=self.limit, offset=self.offset)


class WeightsInfo(Body):
    tinker_path: str


class Ttl(Body):
    ttl_seconds: Int | None


class CopyWeights(Body):
    source_path: str
    destination_project_id: str | None = None
    ttl_seconds: Int | None = None


async def _path(run_id: str, kind: str, name: str) -> str:
    return f"tinker://{run_id}/{kind}/{name}"


Path = Annotated[str, Depends(_path)]


@router.get("/get_server_capabilities")
async def get_server_capabilities(context: Context) -> Json:
    models = (await context.call("ListModels", pb.ListModelsRequest())).models
    described = [{"model_name": each.name, "max_context_length": each.context_length or None} for each in models]
    return {"supported_models": [each | {"trainable": True, "sampleable": True} for each in described]}


@router.get("/training_runs")
async def list_runs(context: Context, query: Annotated[Listing, Query()]) -> Json:
    response = await context.call("ListRuns", pb.ListRunsRequest(page=query.page()))
    return {"training_runs": [_run(run) for run in response.runs], "cursor": _cursor(response.cursor)}


@router.get("/training_runs/{run_id}")
async def get_run(context: Context, run_id: str, query: Annotated[Scope, Query()]) -> Json:
    return _run((await context.call("GetRun", pb.GetRunRequest(run_id=run_id))).run)


@router.get("/training_runs/{run_id}/checkpoints")
async def list_checkpoints_of_run(context: Context, run_id: str) -> Json:
    """Not paged, since Tinker's SDK expects all of a run's checkpoints at once."""
    return {
        "checkpoints": [_checkpoint(each) for each in await context.core.checkpoints.unpaged(context.caller, run_id)]
    }


@router.get("/checkpoints")
async def list_checkpoints(context: Context, query: Annotated[Listing, Query()]) -> Json:
    response = await context.call("ListCheckpoints", pb.ListCheckpointsRequest(page=query.page()))
    return {"checkpoints": [_checkpoint(each) for each in response.checkpoints], "cursor": _cursor(response.cursor)}


@router.post("/weights_info")
async def weights_info(context: Context, body: WeightsInfo) -> Json:
    request = checkpoints_pb2.GetCheckpointRequest(path=body.tinker_path)
    checkpoint = (await context.call("GetCheckpoint", request)).checkpoint
    parts = {name: getattr(checkpoint.lora, name) for name in ("train_attn", "train_mlp", "train_unembed")}
    return {"base_model": checkpoint.base_model, "is_lora": True, "lora_rank": checkpoint.lora.rank, **parts}


@router.delete(_CHECKPOINT, status_code=204)
async def delete_checkpoint(context: Context, path: Path) -> None:
    await context.call("DeleteCheckpoint", pb.DeleteCheckpointRequest(path=path))


@router.api_route(f"{_CHECKPOINT}/publish", methods=["POST", "DELETE"], status_code=204)
async def publish_or_withdraw(context: Context, path: Path) -> None:
    public = context.request.method == "POST"
    await context.call("UpdateCheckpoint", checkpoints_pb2.UpdateCheckpointRequest(path=path, public=public))


@router.put(f"{_CHECKPOINT}/ttl", status_code=204)
async def set_ttl(context: Context, path: Path, body: Ttl) -> None:
    request = checkpoints_pb2.UpdateCheckpointRequest(path=path, keep=True)
    if body.ttl_seconds is not None:
        request.ttl_seconds = body.ttl_seconds
    await context.call("UpdateCheckpoint", request)


@router.get(f"{_CHECKPOINT}/external_weights_urls")
async def external_weights_urls(context: Context, path: Path) -> Json:
    response = await context.call("CreateDownloadLinks", checkpoints_pb2.CreateDownloadLinksRequest(path=path))
    # The cookbook's build_hf_model and build_lora_adapter read only Tinker's layout.
    urls = {name: downloads.absolute(context.request, f"{link}&layout=tinker") for name, link in response.links.items()}
    return {"urls": urls, "expires": _time(response.expire_time)}


@router.post("/copy_weights")
async def copy_weights(context: Context, body: CopyWeights, x_idempotency_key: Annotated[str, Header()] = "") -> Json:
    """On this route alone, Tinker's SDK sends the same `X-Idempotency-Key` with every retry."""
    check_project(body.destination_project_id)
    request = checkpoints_pb2.CopyCheckpointRequest(
        request_id=x_idempotency_key or secrets.token_hex(), path=body.source_path, ttl_seconds=body.ttl_seconds
    )
    return {"tinker_path": tinker_path((await context.call("CopyCheckpoint", request)).checkpoint.path)}


@router.get("/sessions")
async def list_sessions(context: Context, query: Annotated[Listing, Query()]) -> Json:
    return {"sessions": await context.core.sessions.ids(context.caller, query.page())}


@router.get("/sessions/{session_id}")
async def get_session(context: Context, session_id: str, query: Annotated[Scope, Query()]) -> Json:
    session = await context.core.sessions.get(context.caller, session_id)
    return {
        "training_run_ids": session.run_ids,
        "sampler_ids": session.sampler_names,
        "user_metadata": session.user_metadata or None,
        "display_name": session.display_name,
    }


def _run(run: runs_pb2.Run) -> Json:
    newest = ("last_checkpoint", "last_sampler_checkpoint")
    return {
        "training_run_id": run.id,
        "base_model": run.base_model,
        "model_owner": run.owner,
        "is_lora": True,
        "lora_rank": run.lora.rank,
        "last_request_time": _time(run.last_request_time),
        "user_metadata": dict(run.user_metadata) or None,
        **{name: _checkpoint(getattr(run, name)) for name in newest if getattr(run, name).path},
    }


def _checkpoint(checkpoint: runs_pb2.Checkpoint) -> Json:
    path = CheckpointPath.parse(checkpoint.path)
    return {
        "checkpoint_id": f"{path.kind}/{path.name}",
        "checkpoint_type": _TYPES[checkpoint.kind],
        "tinker_path": tinker_path(checkpoint.path),
        "base_model": checkpoint.base_model,
        "size_bytes": checkpoint.size_bytes,
        "public": checkpoint.public,
        "time": _time(checkpoint.create_time),
        "expires_at": _time(checkpoint.expire_time) if checkpoint.HasField("expire_time") else None,
        "user_metadata": dict(checkpoint.user_metadata) or None,
    }


def _cursor(cursor: common_pb2.Cursor) -> Json:
    return {"offset": cursor.offset, "limit": cursor.limit, "total_count": cursor.total_count}


def _time(moment: Timestamp) -> str:
    return moment.ToDatetime(UTC).isoformat()
