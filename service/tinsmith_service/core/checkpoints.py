"""Finding, listing and deleting checkpoints. Saving one is an operation of its run."""

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from tinsmith._wire import CHECKPOINT_KINDS, CheckpointPath, show
from tinsmith.errors import BadRequestError, NotFoundError
from tinsmith.v1 import runs_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.tables import Checkpoint, Run
from tinsmith_store.usage import unexpired

from . import audit
from .access import Caller
from .common import paged, threaded, timestamp
from .ownership import find_run

_KINDS = {name: kind for kind, name in CHECKPOINT_KINDS.items()}


class Checkpoints:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def list(self, caller: Caller, request: pb.ListCheckpointsRequest) -> pb.ListCheckpointsResponse:
        query = owned_checkpoints(caller)
        with self._db.read() as session:
            if request.run_id:
                # A deleted run still answers here, since its checkpoints may have been kept.
                run = find_run(session, caller, request.run_id, even_deleted=True)
                query = query.where(Checkpoint.run_id == run.id)
            rows, cursor = paged(session, query, request.page)
            checkpoints = [describe_checkpoint(row, session.get_one(Run, row.run_id)) for row in rows]
        return pb.ListCheckpointsResponse(checkpoints=checkpoints, cursor=cursor)

    @threaded
    def delete(self, caller: Caller, request: pb.DeleteCheckpointRequest) -> pb.DeleteCheckpointResponse:
        caller.require_member("delete checkpoints")
        with self._db.write() as session:
            session.delete(find_checkpoint(session, caller, request.path)[0])
            audit.record_own(session, caller, "checkpoint.delete", str(CheckpointPath.parse(request.path)))
        return pb.DeleteCheckpointResponse()


def owned_checkpoints(caller: Caller) -> Select[Checkpoint]:
    """Newest first."""
    query = select(Checkpoint).join(Run).where(Run.tenant_id == caller.tenant_id, unexpired())
    return query.order_by(Checkpoint.created_at.desc(), Checkpoint.run_id, Checkpoint.position)


def find_checkpoint(session: Session, caller: Caller, path: str, base_model: str = "") -> tuple[Checkpoint, Run]:
    """A checkpoint and the run that saved it. If the caller names a base model, it must be that run's."""
    query = owned_checkpoints(caller).where(
        *(getattr(Checkpoint, part) == value for part, value in CheckpointPath.parse(path)._asdict().items())
    )
    if (checkpoint := session.scalar(query)) is None:
        raise NotFoundError(f"there is no checkpoint {show(path)}")
    run = session.get_one(Run, checkpoint.run_id)
    if base_model and base_model != run.base_model:
        raise BadRequestError(f"base_model is {show(base_model)}, but {path} was trained on {run.base_model}")
    return checkpoint, run


def describe_checkpoint(checkpoint: Checkpoint, run: Run) -> runs_pb2.Checkpoint:
    return runs_pb2.Checkpoint(
        path=str(CheckpointPath(run.id, checkpoint.kind, checkpoint.name)),
        kind=_KINDS[checkpoint.kind],
        base_model=run.base_model,
        size_bytes=checkpoint.size_bytes,
        user_metadata=checkpoint.user_metadata,
        create_time=timestamp(checkpoint.created_at),
        expire_time=timestamp(checkpoint.expires_at),
    )
