"""Making tenants and setting their quotas."""

import uuid
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.database.dialects import upsert
from tinsmith_store.tables import Tenant

from ..common import paged, threaded, timestamp
from ..validation.checks import check_name, in_range
from . import audit
from .access import Caller, Quotas
from .ownership import find_tenant, tenants_in_view


class Tenants:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def create(self, caller: Caller, request: pb.CreateTenantRequest) -> pb.CreateTenantResponse:
        caller.require_operator("create tenants")
        with self._db.write() as session:
            created = _add_if_new(session, caller.key_id, request.name)
            tenant = find_tenant(session, caller, request.name)
            return pb.CreateTenantResponse(tenant=_describe(tenant), created=created)

    @threaded
    def names(self, caller: Caller) -> Sequence[str]:
        """All the tenants that an operator can choose from. Other callers have no choice, and get none."""
        if not caller.is_operator:
            return []
        with self._db.read() as session:
            return session.scalars(select(Tenant.name).order_by(Tenant.name)).all()

    @threaded
    def list(self, caller: Caller, request: pb.ListTenantsRequest) -> pb.ListTenantsResponse:
        with self._db.read() as session:
            query = select(Tenant).where(tenants_in_view(session, caller, "")).order_by(Tenant.name)
            tenants, cursor = paged(session, query, request.page)
        return pb.ListTenantsResponse(tenants=map(_describe, tenants), cursor=cursor)

    @threaded
    def set_quotas(self, caller: Caller, request: pb.SetQuotasRequest) -> pb.SetQuotasResponse:
        caller.require_operator("set quotas")
        changes: dict[str, int | None] = {}
        for field, value in request.quotas.ListFields():
            # With calls_per_second at 0, an operator could not make the call that undoes the setting.
            in_range(field.name, value, 1 if field.name == "calls_per_second" else 0)
            changes[field.name] = value
        for name in request.lift:
            if name not in Quotas._fields:
                raise BadRequestError(f"unknown quota {show(name)}; the quotas are {', '.join(Quotas._fields)}")
            if request.quotas.HasField(name):  # type: ignore[arg-type]
                raise BadRequestError(f"{name} is both set and lifted")
            changes[name] = None
        with self._db.write() as session:
            tenant = find_tenant(session, caller, request.tenant)
            session.refresh(tenant, with_for_update={"key_share": True})
            if changes := {name: value for name, value in changes.items() if getattr(tenant, name) != value}:
                for name, value in changes.items():
                    setattr(tenant, name, value)
                tenant.stored_bound = None
                details = {name: "lifted" if value is None else value for name, value in changes.items()}
                audit.record(session, caller.key_id, tenant.id, "quotas.set", tenant.name, **details)
        return pb.SetQuotasResponse(tenant=_describe(tenant))


def ensure_tenant(session: Session, by_key_id: str, name: str) -> Tenant:
    """Find or create the tenant, and lock its row."""
    _add_if_new(session, by_key_id, name)
    return session.scalars(select(Tenant).where(Tenant.name == name).with_for_update(key_share=True)).one()


def _add_if_new(session: Session, by_key_id: str, name: str) -> bool:
    check_name("tenant", name)
    insert = upsert(session.connection().dialect, Tenant).values(id=uuid.uuid4().hex, name=name)
    if id_ := session.scalar(insert.on_conflict_do_nothing().returning(Tenant.id)):
        audit.record(session, by_key_id, id_, "tenant.create", name)
    return id_ is not None


def _describe(tenant: Tenant) -> pb.Tenant:
    quotas = pb.Quotas(**{name: getattr(tenant, name) for name in Quotas._fields})
    return pb.Tenant(name=tenant.name, quotas=quotas, create_time=timestamp(tenant.created_at))
