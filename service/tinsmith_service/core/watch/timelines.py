"""A run's timeline: its operations with their timings, and its recoveries."""

import time

from sqlalchemy import select
from sqlalchemy.orm import defer

from tinsmith.v1 import activity_pb2 as pb
from tinsmith.v1.common_pb2 import Error, ErrorCode
from tinsmith_store.database import Database
from tinsmith_store.tables import Operation, Recovery, Status

from ..common import paged, threaded, timestamp
from ..errors import WITHHELD
from ..tenancy.access import Caller
from ..tenancy.ownership import find_overseen_run

RECOVERIES = 20
FAILED = Operation.status.in_([Status.FAILED, Status.REFUSED])


class Timelines:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def list(self, caller: Caller, request: pb.ListOperationsRequest) -> pb.ListOperationsResponse:
        with self._db.read() as session:
            run = find_overseen_run(session, caller, request.run_id)
            query = select(Operation).options(defer(Operation.request), defer(Operation.result))
            query = query.where(Operation.run_id == run.id).order_by(Operation.position.desc())
            operations, cursor = paged(session, query.where(FAILED) if request.failed else query, request.page)
            moves = select(Recovery).where(Recovery.run_id == run.id).order_by(Recovery.fence.desc())
            return pb.ListOperationsResponse(
                operations=(_describe_operation(each, own=run.tenant_id == caller.tenant_id) for each in operations),
                cursor=cursor,
                recoveries=map(_describe_recovery, session.scalars(moves.limit(RECOVERIES))),
            )


def _describe_operation(operation: Operation, own: bool) -> pb.OperationRecord:
    compute = operation.compute_seconds or 0
    code, message = operation.error_code, operation.error_message if own else WITHHELD
    return pb.OperationRecord(
        id=operation.id,
        run_id=operation.run_id,
        kind=operation.kind,
        state=operation.status,
        tokens=operation.tokens,
        create_time=timestamp(operation.created_at),
        # Clamped at 0, since the start and end times come from different hosts' clocks.
        wait_seconds=max((operation.finished_at or time.time()) - operation.created_at - compute, 0),
        compute_seconds=compute,
        error=Error(code=ErrorCode.ValueType(code), message=message or "") if code else None,
    )


def _describe_recovery(recovery: Recovery) -> pb.Recovery:
    return pb.Recovery(
        time=timestamp(recovery.at),
        cause=recovery.cause,
        from_worker=recovery.from_worker,
        to_worker=recovery.to_worker or "",
        replayed_operations=recovery.replayed_operations or 0,
    )
