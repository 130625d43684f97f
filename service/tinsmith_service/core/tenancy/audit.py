"""The audit log. An event is written in the same transaction as its change, so neither exists without the other."""

from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.tables import ApiKey, AuditEvent, Tenant

from ..common import paged, threaded, timestamp
from .access import Caller, is_operator
from .ownership import tenants_in_view


class Audit:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def list(self, caller: Caller, request: pb.ListAuditEventsRequest) -> pb.ListAuditEventsResponse:
        caller.require_admin("read the audit log")
        with self._db.read() as session:
            query = select(AuditEvent).join(Tenant).where(tenants_in_view(session, caller, request.tenant))
            rows, cursor = paged(session, query.order_by(AuditEvent.id.desc()), request.page)
            return pb.ListAuditEventsResponse(events=_describe(session, caller, rows), cursor=cursor)


def record(session: Session, key_id: str, tenant_id: str, action: str, target: str, **details: object) -> None:
    texts = {name: str(value) for name, value in details.items()}
    session.add(AuditEvent(key_id=key_id, tenant_id=tenant_id, action=action, target=target, details=texts))


def record_own(session: Session, caller: Caller, action: str, target: str, **details: object) -> None:
    """Record an event on an object that belongs to the caller's own tenant."""
    record(session, caller.key_id, caller.tenant_id, action, target, **details)


def _describe(session: Session, caller: Caller, events: Sequence[AuditEvent]) -> Iterator[pb.AuditEvent]:
    targets = {event.id: event.target for event in events if event.action.startswith("key.")}
    named = ApiKey.id.in_({*targets.values(), *(event.key_id for event in events)})
    names, operators = {}, set()
    for key, tenant in session.execute(select(ApiKey, Tenant.name).join(Tenant).where(named)):
        if caller.is_operator or key.tenant_id == caller.tenant_id:  # A label is its tenant's text.
            names[key.id] = key.name
        if is_operator(tenant, key.role):
            operators.add(key.id)
    for event in events:
        yield pb.AuditEvent(
            time=timestamp(event.at),
            key_id=event.key_id,
            key_name=names.get(event.key_id, ""),
            by_operator=event.key_id in operators,
            tenant=session.get_one(Tenant, event.tenant_id).name,
            action=event.action,
            target=event.target,
            target_name=names.get(event.target, "") if event.id in targets else "",
            details=event.details,
        )
