"""Counting a tenant's stored bytes, and keeping them within its quota."""

import time
from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Select, Subquery, bindparam, func, or_, select, union_all, update
from sqlalchemy.orm import Session

from tinsmith.errors import QuotaExceededError

from ..database.statement import Statement
from ..tables import POINT_BYTES, Checkpoint, Episode, Job, Operation, Run, Sampler, Tenant
from . import expiry

SLACK = 0.1
"""The share of a quota that is freed beyond what is needed, so that the next steps need no recount."""

_TENANT = Tenant.id == bindparam("tenant")
_LOCK = Statement(select(Tenant.storage_bytes, Tenant.stored_bound).where(_TENANT).with_for_update(key_share=True))
_SET_BOUND = Statement(update(Tenant).where(_TENANT).values(stored_bound=bindparam("bound")))
_RAISE_BOUND = Statement(
    update(Tenant)
    .where(_TENANT, Tenant.stored_bound.is_not(None))
    .values(stored_bound=Tenant.stored_bound + bindparam("more"))
)


def unexpired() -> ColumnElement[bool]:
    return or_(Checkpoint.expires_at.is_(None), Checkpoint.expires_at > time.time())


def stored(tenant_id: str | None = None) -> Subquery:
    """A subquery of (tenant id, API key id, bytes) for everything that one tenant stores, or all."""

    def parts() -> "Iterator[Select[*tuple[Any, ...]]]":
        own = Run.tenant_id, Run.key_id
        yield select(Run.tenant_id, Checkpoint.key_id, Checkpoint.size_bytes).join(Checkpoint).where(unexpired())
        yield select(*own, Sampler.size_bytes).join(Sampler).where(~expiry.SAVED)
        counted = Run.state_bytes + Run.journal_bytes + POINT_BYTES * Run.metric_points + Run.rollout_bytes
        yield select(*own, counted).where(counted > 0)
        # As a subquery, so that only the operations after each snapshot are read.
        newer = select(func.sum(expiry.OPERATION_BYTES)).where(Operation.run_id == Run.id)
        newer = newer.where(Operation.position > Run.state_position)
        behind = Run.last_position > Run.state_position, Run.deleted_at.is_(None)
        yield select(*own, func.coalesce(newer.scalar_subquery(), 0)).where(*behind)

    episodes = select(Episode.tenant_id, Episode.key_id, Episode.size_bytes).where(Episode.size_bytes > 0)
    jobs = select(Job.tenant_id, Job.key_id, Job.size_bytes)
    if tenant_id is None:
        return union_all(*parts(), episodes, jobs).subquery()
    of_runs = (part.where(Run.tenant_id == tenant_id) for part in parts())
    others = episodes.where(Episode.tenant_id == tenant_id), jobs.where(Job.tenant_id == tenant_id)
    return union_all(*of_runs, *others).subquery()


def require_room(session: Session, tenant_id: str, more_bytes: int) -> None:
    if refusal := make_room(session, tenant_id, more_bytes):
        raise refusal


def make_room(session: Session, tenant_id: str, more_bytes: int) -> QuotaExceededError | None:
    """Charge `more_bytes` to the tenant, expiring old data if needed. Returns an error if they still do not fit."""
    [(limit, bound)] = _LOCK.run(session, tenant=tenant_id)
    if limit is None or more_bytes <= 0:
        return None
    if bound is None or bound + more_bytes > limit:
        bound = _count_within(session, tenant_id, limit - more_bytes)
    _SET_BOUND.run(session, tenant=tenant_id, bound=bound + more_bytes)
    return _refusal(session, tenant_id, limit, bound, more_bytes) if bound + more_bytes > limit else None


def note_growth(session: Session, tenant_id: str, more_bytes: int) -> None:
    """Charge bytes that the quota never refuses, such as a snapshot's."""
    if more_bytes > 0:
        _RAISE_BOUND.run(session, tenant=tenant_id, more=more_bytes)


def recount(session: Session, tenant_id: str) -> None:
    """Recompute the tenant's `stored_bound`, which misses the growth of journals between snapshots."""
    [(limit, _)] = _LOCK.run(session, tenant=tenant_id)
    if limit is not None:
        _SET_BOUND.run(session, tenant=tenant_id, bound=_count_within(session, tenant_id, limit))


def _count_within(session: Session, tenant_id: str, limit: int) -> int:
    own = Run.tenant_id == tenant_id
    if (total := _total(session, tenant_id)) > limit:
        total -= expiry.expire_samplers(session, total - int(limit * (1 - SLACK)), own)
    if total > limit:
        for run_id in (long_ones := expiry.runs_to_trim(session, expiry.EARLIEST, own)):
            expiry.trim_journal(session, run_id, expiry.EARLIEST)
        total = _total(session, tenant_id) if long_ones else total
    return total


def _total(session: Session, tenant_id: str) -> int:
    return int(session.scalar(select(func.sum(stored(tenant_id).c.size_bytes))) or 0)


def _refusal(session: Session, tenant_id: str, limit: int, total: int, more_bytes: int) -> QuotaExceededError:
    owned = Checkpoint.run_id == Run.id, Run.tenant_id == tenant_id, Checkpoint.expires_at > time.time()
    expiring = select(Checkpoint.expires_at, Checkpoint.size_bytes).where(*owned).order_by(Checkpoint.expires_at)
    excess, retry_after, advice = total + more_bytes - limit, None, "delete runs or checkpoints, then retry"
    for expires_at, size in session.execute(expiring).all():
        if (excess := excess - size) <= 0 and expires_at:
            retry_after = max(expires_at - time.time(), 0)
            advice = f"delete runs or checkpoints, or retry in {retry_after:.0f} s, when enough have expired"
            break
    return QuotaExceededError(
        f"the quota storage_bytes is {limit}; {total} are stored and this adds at least {more_bytes}: {advice}",
        limit=limit,
        retry_after=retry_after,
    )
