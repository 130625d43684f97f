"""Reporting what tenants and their keys have used."""

from collections import defaultdict
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp
from sqlalchemy import func, select

from tinsmith.errors import BadRequestError
from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.runs.usage import HOUR, Tokens
from tinsmith_store.storage.quota import stored
from tinsmith_store.tables import ApiKey, Run, Tenant, Usage

from ..common import threaded
from ..validation.checks import check_text
from .access import Caller, Quotas
from .ownership import tenants_in_view
from .quotas import IS_OPEN, TokenCount, last_midnight, token_sums

_LAST_SECOND = 253_402_300_799
"""The most that a proto timestamp may hold."""


class Gauge(NamedTuple):
    """How much of one quota is in use."""

    used: int | None
    """None for `calls_per_second`, whose count lasts only a second."""
    limit: int | None

    @property
    def share(self) -> float:
        if self.used is None or self.limit is None:
            return 0
        return self.used / self.limit if self.limit else 1


class Standing(NamedTuple):
    """A tenant's usage beside its quotas."""

    tenant: str
    created_at: float
    gauges: dict[str, Gauge]
    """By the quota's name."""

    @property
    def share(self) -> float:
        """Of its fullest quota."""
        return max(gauge.share for gauge in self.gauges.values())


class UsageReports:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def get(self, caller: Caller, request: pb.GetUsageRequest) -> pb.GetUsageResponse:
        start = _seconds(request.start_time)
        end = _seconds(request.end_time) if request.HasField("end_time") else _LAST_SECOND
        if end < start:
            raise BadRequestError("end_time is before start_time")
        rows: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        with self._db.read() as session:
            in_view = tenants_in_view(session, caller, request.tenant)
            tokens = (
                select(Tenant.name, Usage.key_id, *(func.sum(getattr(Usage, name)) for name in Tokens._fields))
                .where(Usage.tenant_id == Tenant.id, in_view, Usage.hour > start - HOUR, Usage.hour < end)
                .group_by(Tenant.name, Usage.key_id)
            )
            for tenant, key_id, *sums in session.execute(tokens):
                rows[tenant, key_id] |= zip(Tokens._fields, map(int, sums), strict=True)
            kept = stored()
            sizes = (
                select(Tenant.name, kept.c.key_id, func.sum(kept.c.size_bytes))
                .where(kept.c.tenant_id == Tenant.id, in_view)
                .group_by(Tenant.name, kept.c.key_id)
            )
            for tenant, key_id, size in session.execute(sizes):
                rows[tenant, key_id]["stored_bytes"] = int(size)
            names = {key.id: key.name for key in session.scalars(select(ApiKey).join(Tenant).where(in_view))}
        return pb.GetUsageResponse(
            keys=[
                pb.KeyUsage(tenant=tenant, key_id=key_id, key_name=names.get(key_id, ""), **counts)
                for (tenant, key_id), counts in sorted(rows.items())
            ]
        )

    @threaded
    def standings(self, caller: Caller, name: str = "") -> list[Standing]:
        """For the named tenant or all that the caller may see, by name. They count what the quotas' checks count."""
        check_text("tenant", name)
        with self._db.read() as session:
            in_view, kept = (
                tenants_in_view(session, caller, name),
                stored(None if caller.is_operator else caller.tenant_id),
            )
            sizes = select(kept.c.tenant_id, func.sum(kept.c.size_bytes)).group_by(kept.c.tenant_id)
            stored_bytes = dict(session.execute(sizes).all())
            open_runs = select(func.count()).where(Run.tenant_id == Tenant.id, IS_OPEN).scalar_subquery()
            query = select(Tenant, open_runs, *token_sums(Tenant.id)).where(in_view).order_by(Tenant.name)
            return [
                _standing(tenant, TokenCount.of(sums), runs, int(stored_bytes.get(tenant.id, 0)))
                for tenant, runs, *sums in session.execute(query, {"midnight": last_midnight()})
            ]


def _standing(tenant: Tenant, tokens: TokenCount, open_runs: int, stored_bytes: int) -> Standing:
    used = Quotas(tokens.spent + tokens.reserved, open_runs, tokens.queued, stored_bytes, calls_per_second=None)
    gauges = {name: Gauge(amount, getattr(tenant, name)) for name, amount in used._asdict().items()}
    return Standing(tenant.name, tenant.created_at, gauges)


def _seconds(time: Timestamp) -> int:
    return min(max(time.seconds, 0), _LAST_SECOND)
