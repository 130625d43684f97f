"""The rows that a save writes. The lease calls these inside its fenced transactions."""

import time

from sqlalchemy.orm import Session

from tinsmith._ids import weight_version
from tinsmith._wire import CHECKPOINT_KINDS, CheckpointPath
from tinsmith.errors import ConflictError
from tinsmith.v1 import operations_pb2 as pb
from tinsmith.v1.runs_pb2 import CHECKPOINT_KIND_SAMPLER

from . import usage
from .tables import Checkpoint, Operation, Sampler


class Saving:
    def __init__(self, tenant_id: str, operation: Operation, save: pb.SaveCheckpoint) -> None:
        self._tenant_id, self._operation, self._save = tenant_id, operation, save
        self._path = CheckpointPath(operation.run_id, CHECKPOINT_KINDS[save.kind], save.name)
        version = weight_version(operation.run_id, operation.position) if save.kind == CHECKPOINT_KIND_SAMPLER else ""
        self.result = pb.OperationResult(path=str(self._path), sampler_id=version)

    def require_room(self, session: Session, size: int) -> None:
        old = session.get(Checkpoint, tuple(self._path), with_for_update=True)
        replaced = old if old and (old.expires_at is None or old.expires_at > time.time()) else None
        if replaced and not self._save.overwrite:
            raise ConflictError(f"{self._path} exists; choose another name, or pass overwrite=True")
        usage.require_storage(session, self._tenant_id, size - (replaced.size_bytes if replaced else 0))

    def add(self, session: Session, blob: str, size: int) -> None:
        self.require_room(session, size)
        operation, save, now = self._operation, self._save, time.time()
        checkpoint = Checkpoint(
            **self._path._asdict(),
            position=operation.position,
            blob=blob,
            size_bytes=size,
            key_id=operation.key_id,
            user_metadata=dict(save.user_metadata),
            created_at=now,
            expires_at=now + save.ttl_seconds if save.HasField("ttl_seconds") else None,
            public=False,
            age_recipients=list(save.age_recipients) or None,
        )
        session.merge(checkpoint)
        # Opened here, since by the client's next call the name may mean later weights.
        if version := self.result.sampler_id:
            session.add(Sampler(id=version, run_id=operation.run_id, position=operation.position, blob=blob))
