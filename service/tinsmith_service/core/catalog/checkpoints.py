"""Finding, listing, changing and deleting checkpoints. Saving one is an operation of its run."""

import json
import time
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Select, or_, select
from sqlalchemy.orm import Session

from tinsmith.errors import BadRequestError, NotFoundError
from tinsmith.protocol.wire import CHECKPOINT_KINDS, CheckpointPath, is_checkpoint, show
from tinsmith.v1 import checkpoints_pb2, runs_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.text_pb2 import ChatFormat
from tinsmith_store.database import Database
from tinsmith_store.storage import garbage
from tinsmith_store.storage.quota import unexpired
from tinsmith_store.tables import Checkpoint, Model, Run
from tinsmith_store.workers.identities import pinned_revision

from ..common import paged, threaded, timestamp
from ..tenancy import audit
from ..tenancy.access import Caller
from ..tenancy.ownership import find_run
from ..validation.checks import MAX_TTL_SECONDS, check_text, in_range
from .chat_formats import format_of
from .records import record_of

_KINDS = {name: kind for kind, name in CHECKPOINT_KINDS.items()}


class Checkpoints:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def list(self, caller: Caller, request: pb.ListCheckpointsRequest) -> pb.ListCheckpointsResponse:
        with self._db.read() as session:
            rows, cursor = paged(session, _listed(session, caller, request.run_id), request.page)
            runs = {run.id: run for run in session.scalars(select(Run).where(Run.id.in_({row.run_id for row in rows})))}
            checkpoints = [describe_checkpoint(row, runs[row.run_id]) for row in rows]
        return pb.ListCheckpointsResponse(checkpoints=checkpoints, cursor=cursor)

    @threaded
    def unpaged(self, caller: Caller, run_id: str = "") -> Sequence[runs_pb2.Checkpoint]:
        """For protocols whose lists have no pages."""
        check_text("run_id", run_id)
        with self._db.read() as session:
            rows = session.execute(_listed(session, caller, run_id).join(Run).add_columns(Run))
            return [describe_checkpoint(*row) for row in rows]

    @threaded
    def get(
        self, caller: Caller, request: checkpoints_pb2.GetCheckpointRequest
    ) -> checkpoints_pb2.GetCheckpointResponse:
        with self._db.read() as session:
            checkpoint, run = find_usable(session, caller, request.path)
            base = select(Model.end_tokens, Model.identity).where(Model.name == run.base_model)
            base_ends, identity = session.execute(base).first() or (None, None)
            chat_format = format_of(run) or ChatFormat(end_tokens=json.loads(base_ends or "[]"))
        described = describe_checkpoint(checkpoint, run)
        if run.tenant_id != caller.tenant_id:  # Publishing a checkpoint shares its weights, not its metadata.
            described.ClearField("user_metadata")
        elif record := record_of(run):
            described.record.CopyFrom(record)
        return checkpoints_pb2.GetCheckpointResponse(
            checkpoint=described, chat_format=chat_format, base_revision=pinned_revision(identity) or ""
        )

    @threaded
    def update(
        self, caller: Caller, request: checkpoints_pb2.UpdateCheckpointRequest
    ) -> checkpoints_pb2.UpdateCheckpointResponse:
        caller.require_member("change checkpoints")
        changes: dict[str, object] = {}
        with self._db.write() as session:
            checkpoint, run = find_checkpoint(session, caller, request.path)
            if request.HasField("ttl_seconds"):
                in_range("ttl_seconds", request.ttl_seconds, 1, MAX_TTL_SECONDS)
                checkpoint.expires_at, changes["ttl_seconds"] = time.time() + request.ttl_seconds, request.ttl_seconds
            elif request.HasField("keep"):
                if not request.keep:
                    raise BadRequestError("keep is false; to let the checkpoint expire, give ttl_seconds")
                checkpoint.expires_at, changes["keep"] = None, True
            if request.HasField("public"):
                checkpoint.public = changes["public"] = request.public
            described = describe_checkpoint(checkpoint, run)
            if changes:
                audit.record_own(session, caller, "checkpoint.update", described.path, **changes)
        return checkpoints_pb2.UpdateCheckpointResponse(checkpoint=described)

    @threaded
    def delete(self, caller: Caller, request: pb.DeleteCheckpointRequest) -> pb.DeleteCheckpointResponse:
        caller.require_member("delete checkpoints")
        with self._db.write() as session:
            session.delete(checkpoint := find_checkpoint(session, caller, request.path)[0])
            garbage.drop(session, [checkpoint.blob])
            audit.record_own(session, caller, "checkpoint.delete", str(CheckpointPath.parse(request.path)))
        return pb.DeleteCheckpointResponse()


def sampler_for(model: str) -> pb.OpenSamplerRequest:
    return pb.OpenSamplerRequest(**{"checkpoint_path" if is_checkpoint(model) else "base_model": model})


def owned_checkpoints(caller: Caller) -> Select[Checkpoint]:
    return _newest_first(Checkpoint.tenant_id == caller.tenant_id)


def _newest_first(which: ColumnElement[bool]) -> Select[Checkpoint]:
    query = select(Checkpoint).where(which, unexpired())
    return query.order_by(Checkpoint.created_at.desc(), Checkpoint.run_id, Checkpoint.position)


def _listed(session: Session, caller: Caller, run_id: str) -> Select[Checkpoint]:
    if not run_id:
        return owned_checkpoints(caller)
    # A deleted run is accepted here, since its checkpoints may have been kept.
    return _newest_first(Checkpoint.run_id == find_run(session, caller, run_id, even_deleted=True).id)


def find_checkpoint(session: Session, caller: Caller, path: str) -> tuple[Checkpoint, Run]:
    """One of the caller's checkpoints, locked for a change, and the run that saved it."""
    return _find(session, owned_checkpoints(caller).with_for_update(of=Checkpoint), path)


def find_usable(session: Session, caller: Caller, path: str, base_model: str = "") -> tuple[Checkpoint, Run]:
    """One of the caller's checkpoints or a public one, and its run. A given `base_model` must match the run's."""
    usable = select(Checkpoint).join(Run).where(or_(Run.tenant_id == caller.tenant_id, Checkpoint.public), unexpired())
    checkpoint, run = _find(session, usable, path)
    if base_model and base_model != run.base_model:
        raise BadRequestError(f"base_model is {show(base_model)}, but {path} was trained on {run.base_model}")
    return checkpoint, run


def _find(session: Session, among: Select[Checkpoint], path: str) -> tuple[Checkpoint, Run]:
    query = among.where(
        *(getattr(Checkpoint, part) == value for part, value in CheckpointPath.parse(path)._asdict().items())
    )
    if (checkpoint := session.scalar(query)) is None:
        raise NotFoundError(f"there is no checkpoint {show(path)}")
    return checkpoint, session.get_one(Run, checkpoint.run_id)


def describe_checkpoint(checkpoint: Checkpoint, run: Run) -> runs_pb2.Checkpoint:
    return runs_pb2.Checkpoint(
        path=str(CheckpointPath(run.id, checkpoint.kind, checkpoint.name)),
        kind=_KINDS[checkpoint.kind],
        base_model=run.base_model,
        size_bytes=checkpoint.size_bytes,
        user_metadata=checkpoint.user_metadata,
        create_time=timestamp(checkpoint.created_at),
        expire_time=timestamp(checkpoint.expires_at),
        public=checkpoint.public,
        lora=runs_pb2.LoraConfig(**run.lora),
    )
