"""Everything that has failed, in one list: runs, jobs, operations, samples and workers."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    LargeBinary,
    Select,
    Subquery,
    case,
    exists,
    false,
    func,
    literal,
    select,
    true,
    union_all,
)
from sqlalchemy.orm import Session

from tinsmith.errors import NotFoundError
from tinsmith.protocol.wire import show
from tinsmith.v1 import common_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.tables import Job, JobState, Operation, Run, SampleFailure, Tenant, Worker
from tinsmith_store.workers import roster

from ..common import threaded
from ..errors import FAILURE_SECONDS, WITHHELD, code_name
from ..sampling.failed_samples import REFUSALS
from ..tenancy.access import Caller
from ..tenancy.ownership import overseen
from ..validation.checks import check_text
from .timelines import FAILED

SAMPLE_STATE = case((SampleFailure.error_code.in_(REFUSALS), "refused"), else_="failed")
_DEATH = "it ended or fell silent without handing its runs over; they are restored on the next worker"


class Failure(NamedTuple):
    id: str
    source: str
    """run, job, operation, sample or worker."""
    kind: str
    """An operation's kind."""
    state: str
    """failed, refused, cancelled, or for a worker died."""
    time: float
    repeats: int
    """How many samples failed alike. For any other source it is 1."""
    owner: str
    base_model: str
    run_id: str
    run_name: str
    job_name: str
    code: str
    message: str
    withheld: bool
    """The failure is another tenant's, so the message does not say what went wrong."""


class Found(NamedTuple):
    failures: list[Failure]
    """Newest first."""
    cursor: pb.Cursor
    counts: Counter[tuple[str, str]]
    """By source and state, over all pages."""

    def total(self, *states: str) -> int:
        return sum(count for (_, state), count in self.counts.items() if state in states)


class Failures:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def recent(self, caller: Caller, page: pb.Page, source: str = "", state: str = "") -> Found:
        """The last day's, of any source and state unless one is given. A cancellation is deliberate and left out."""
        each = _in_view(caller).c
        lately = each.time > time.time() - FAILURE_SECONDS, each.state != "cancelled", each.listed
        query = select(*each).where(*lately)
        for name, wanted in ("source", source), ("state", state):
            check_text(name, wanted)
            query = query.where(each[name] == wanted) if wanted else query
        return self._page(caller, query, page)

    @threaded
    def of_run(self, caller: Caller, run_id: str, page: pb.Page) -> Found:
        """The run's operations and samples that did not succeed, for as long as the service keeps them."""
        each = _in_view(caller).c
        own = select(*each).where(each.run_id == run_id, each.source.in_(["operation", "sample"]))
        return self._page(caller, own, page)

    @threaded
    def get(self, caller: Caller, failure_id: str) -> Failure:
        check_text("the failure's id", failure_id)
        each = _in_view(caller).c
        with self._db.read() as session:
            if row := session.execute(select(*each).where(each.id == failure_id)).first():
                return _describe(session, caller, row)
        raise NotFoundError(
            f"there is no failure {show(failure_id)}; it has expired, or its run was resumed or deleted"
        )

    def _page(self, caller: Caller, query: Select[Any], page: pb.Page) -> Found:
        each, counts, rows = query.selected_columns, Counter[tuple[str, str]](), 0
        newest = query.order_by(each.time.desc(), each.position.desc(), each.id).limit(page.limit).offset(page.offset)
        totals = query.with_only_columns(each.source, each.state, func.sum(each.repeats), func.count())
        with self._db.read() as session:
            for source, state, repeats, count in session.execute(totals.group_by(each.source, each.state)):
                counts[source, state], rows = int(repeats), rows + count
            failures = [_describe(session, caller, row) for row in session.execute(newest).all()]
        return Found(failures, pb.Cursor(limit=page.limit, offset=page.offset, total_count=rows), counts)


def _in_view(caller: Caller) -> Subquery:
    return union_all(*_sources(caller)).subquery()


def _sources(caller: Caller) -> Iterator[Select[Any]]:
    def own(tenant_id: Any) -> ColumnElement[bool]:
        return true() if caller.is_operator else tenant_id == caller.tenant_id

    of_run = {"tenant_id": Run.tenant_id, "base_model": Run.base_model, "run_id": Run.id, "run_name": Run.name}
    # A job that fails after its run tells the run's error again, so only the job is listed.
    retold = exists().where(Job.id == Run.job_id, Job.state == JobState.FAILED, Job.ended_at >= Run.ended_at)
    yield _select("run", id=Run.id, time=Run.ended_at, message=Run.ending_reason, listed=~retold, **of_run).where(
        overseen(caller), Run.ending == "failed"
    )
    last_run = select(Run.id).where(Run.job_id == Job.id, Run.deleted_at.is_(None)).order_by(Run.created_at.desc())
    yield _select(
        "job",
        id=Job.id,
        time=Job.ended_at,
        tenant_id=Job.tenant_id,
        run_id=last_run.limit(1).scalar_subquery(),
        job_name=Job.name,
        error=Job.error,
    ).where(own(Job.tenant_id), Job.state == JobState.FAILED)
    yield _select(
        "operation",
        id=Operation.id,
        kind=Operation.kind,
        state=case((Operation.error_code == pb.ERROR_CODE_CANCELLED, "cancelled"), else_=Operation.status),
        time=Operation.finished_at + 0,  # Adding 0 keeps a query off this column's index, and on that of the status.
        position=Operation.position,
        code=Operation.error_code,
        message=Operation.error_message,
        **of_run,
    ).where(Operation.run_id == Run.id, overseen(caller), FAILED)
    samples = _select(
        "sample",
        id=SampleFailure.id,
        state=SAMPLE_STATE,
        time=SampleFailure.last_at,
        repeats=SampleFailure.samples,
        tenant_id=SampleFailure.tenant_id,
        base_model=SampleFailure.base_model,
        run_id=Run.id,
        run_name=Run.name,
        code=SampleFailure.error_code,
        message=SampleFailure.error_message,
    )
    # A deleted run's checkpoints can still be sampled.
    its_run = (Run.id == SampleFailure.run_id) & Run.deleted_at.is_(None)
    yield samples.outerjoin_from(SampleFailure, Run, its_run).where(own(SampleFailure.tenant_id))
    yield _select(
        "worker",
        id=Worker.id,
        state=case((Worker.load_error.is_(None), "died"), else_="failed"),
        time=Worker.expires_at,
        base_model=Worker.base_model,
        message=func.coalesce(literal("it cannot load its model: ") + Worker.load_error, _DEATH),
    ).where(roster.FAILED if caller.is_operator else false())


def _select(source: str, **given: Any) -> Select[Any]:
    """One source's failures, with the columns that all sources share."""
    texts = dict.fromkeys(("id", "kind", "tenant_id", "base_model", "run_id", "run_name", "job_name", "message"), "")
    defaults = {"source": source, "state": "failed", "time": 0, "position": 0, "repeats": 1, "code": 0, **texts}
    columns: dict[str, Any] = {name: literal(value) for name, value in defaults.items()}
    columns |= {"error": literal(b"", LargeBinary), "listed": true(), **given}
    return select(*(column.label(name) for name, column in columns.items()))


def _describe(session: Session, caller: Caller, row: Any) -> Failure:
    error = pb.Error.FromString(row.error) if row.error else pb.Error(code=row.code, message=row.message)
    tenant = session.get(Tenant, row.tenant_id) if row.tenant_id else None
    withheld = row.tenant_id not in ("", caller.tenant_id)
    return Failure(
        id=row.id,
        source=row.source,
        kind=row.kind,
        state=row.state,
        time=row.time,
        repeats=row.repeats,
        owner=tenant.name if tenant else "",
        base_model=row.base_model,
        run_id=row.run_id or "",
        run_name=row.run_name or "",
        job_name=row.job_name,
        code=code_name(error.code).replace("_", " ") if error.code else "",
        message=WITHHELD if withheld else error.message or "its client gave no reason",
        withheld=withheld,
    )
