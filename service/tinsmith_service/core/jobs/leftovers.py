"""Clears away the runs and checkpoints that a job's attempts leave behind, so that they use up no quota."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy import select

from tinsmith.errors import NotFoundError
from tinsmith.protocol.wire import CheckpointPath
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.runs.journal import HAS_PENDING
from tinsmith_store.tables import Checkpoint, Job, Role, Run

from ..catalog.checkpoints import Checkpoints
from ..common import threaded
from ..tenancy.access import Caller, Quotas
from ..training.operations import Operations
from ..training.runs import Runs

Step = Callable[[], Awaitable[object]]


class Leftovers:
    def __init__(self, db: Database, runs: Runs, operations: Operations, checkpoints: Checkpoints) -> None:
        self._db, self._runs, self._operations, self._checkpoints = db, runs, operations, checkpoints

    async def clear(self, job_id: str, attempt: int, earlier: Collection[str] = (), only_earlier: bool = False) -> None:
        """Release a job's runs, and delete those of their checkpoints that its stored folder does not name.

        Args:
            earlier: The runs of earlier attempts, which are deleted unless they have a checkpoint left.
            only_earlier: Leave the other runs alone, since this attempt still writes them.
        """
        for step in await self._plan(job_id, attempt, earlier, only_earlier):
            with suppress(NotFoundError):
                await step()

    @threaded
    def _plan(self, job_id: str, attempt: int, earlier: Collection[str], only_earlier: bool) -> Sequence[Step]:
        """It is read at one moment, when no later attempt has begun. So it does no harm however late it is followed."""
        steps: list[Step] = []
        with self._db.read() as session:
            if (job := session.get(Job, job_id)) is None or job.attempt != attempt:
                return steps
            # The job's own key may have been revoked.
            caller = Caller(job.tenant_id, "", job.key_id, Role.MEMBER, Quotas(None, None, None, None, None))
            runs = select(Run.id, Run.released_at, HAS_PENDING).where(Run.job_id == job_id, Run.deleted_at.is_(None))
            for run_id, released_at, is_busy in session.execute(runs).all():
                if only_earlier and run_id not in earlier:
                    continue
                saved = select(Checkpoint.kind, Checkpoint.name).where(Checkpoint.run_id == run_id)
                paths = {str(CheckpointPath(run_id, *row)) for row in session.execute(saved)}
                if run_id in earlier and paths.isdisjoint(job.checkpoints):
                    whole = pb.DeleteRunRequest(run_id=run_id, delete_checkpoints=True)
                    steps.append(partial(self._runs.delete, caller, whole))
                    continue
                if is_busy:
                    pending = pb.CancelOperationsRequest(run_id=run_id, all=True)
                    steps.append(partial(self._operations.cancel, caller, pending))
                if released_at is None:
                    steps.append(partial(self._runs.release, caller, pb.ReleaseRunRequest(run_id=run_id)))
                for path in paths.difference(job.checkpoints):
                    steps.append(partial(self._checkpoints.delete, caller, pb.DeleteCheckpointRequest(path=path)))
        return steps
