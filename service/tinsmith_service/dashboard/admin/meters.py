"""A tenant's usage beside its quotas, as the pages show it."""

from collections.abc import Sequence
from typing import NamedTuple

from tinsmith.protocol.amounts import BINARY_UNITS, write_limit
from tinsmith.v1.common_pb2 import Cursor, Page

from ...core.tenancy.usage import Gauge, Standing
from ..formats import count, size

NEAR = 0.9
"""A request that does not fit is refused whole, so a tenant can be held up before it has reached a limit."""


class Meter(NamedTuple):
    quota: str
    gauge: Gauge
    used: str
    limit: str
    """It reads back exactly. Empty if there is none."""
    mark: str


class Row(NamedTuple):
    tenant: str
    created_at: float
    meters: list[Meter]
    mark: str


def paged_rows(standings: Sequence[Standing], page: Page) -> tuple[list[Row], Cursor]:
    rows = [
        Row(each.tenant, each.created_at, [_meter(*gauge) for gauge in each.gauges.items()], _mark(each.share))
        for each in standings[page.offset : page.offset + page.limit]
    ]
    return rows, Cursor(offset=page.offset, limit=page.limit, total_count=len(standings))


def _meter(quota: str, gauge: Gauge) -> Meter:
    of_bytes = quota == "storage_bytes"
    limit = "" if gauge.limit is None else write_limit(gauge.limit, of_bytes)
    used = "" if gauge.used is None else _size_beside(limit, gauge.used) if of_bytes else count(gauge.used)
    return Meter(quota, gauge, used, limit, _mark(gauge.share))


def _size_beside(limit: str, used: int) -> str:
    """In the limit's kind of unit, since 21 GB would seem to be more than 20GiB."""
    fitting = [(unit, factor) for unit, factor in BINARY_UNITS.items() if used >= factor]
    if not (limit.endswith("iB") and fitting):
        return size(used)
    unit, factor = fitting[-1]
    return f"{used / factor:.1f} {unit}B"


def _mark(share: float) -> str:
    return "at limit" if share >= 1 else "near limit" if share >= NEAR else ""
