"""What tenants and their keys have used, on a page and as a spreadsheet."""

import csv
import io
import re
from datetime import UTC, date, datetime, time
from typing import NamedTuple

from fastapi import Response

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith.v1 import admin_pb2 as pb

from ..routing import View, Viewing, new_router
from .meters import paged_rows

router = new_router()

SHOWN_TENANTS = 10
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-+=@\uff1d\uff0b\uff0d\uff20])")


class Period(NamedTuple):
    """Whole days in UTC, including both ends. Without `first`, it goes back to the service's start."""

    first: date | None
    last: date


@router.get("/admin/usage")
async def usage(view: Viewing) -> Response:
    standings = await view.core.usage.standings(view.caller, view.text("tenant"))
    rows, cursor = paged_rows(sorted(standings, key=lambda each: -each.share), view.paging(rows=SHOWN_TENANTS))
    try:
        period, problem = _period(view), ""
    except BadRequestError as error:  # The form stays, so that the days can be put right.
        period, problem = None, error.message
    return await view.page(
        "usage.html",
        tenants=await view.core.tenants.names(view.caller),
        rows=rows,
        cursor=cursor,
        unreadable=[name for name in ("from", "to") if view.text(name) and not _day(view.text(name))],
        period=period,
        problem=problem,
        keys=await _used(view, period) if period else [],
    )


@router.get("/admin/usage.csv")
async def usage_csv(view: Viewing) -> Response:
    period, columns, file = _period(view), list(pb.KeyUsage.DESCRIPTOR.fields_by_name), io.StringIO()
    first, last = period.first or "start", period.last
    rows = [[*(_cell(getattr(key, column)) for column in columns), first, last] for key in await _used(view, period)]
    csv.writer(file).writerows([[*columns, "from", "to"], *rows])
    # The usage was found, so this is a tenant's name, which is safe in a header.
    whose = view.text("tenant") or ("all-tenants" if view.caller.is_operator else view.caller.tenant_name)
    headers = {"Content-Disposition": f'attachment; filename="usage-{whose}-{first}-to-{last}.csv"'}
    # Excel reads a file as UTF-8 only if it begins with a byte order mark.
    return Response(file.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")


async def _used(view: View, period: Period) -> list[pb.KeyUsage]:
    request = pb.GetUsageRequest(tenant=view.text("tenant"))
    if period.first:
        request.start_time.FromDatetime(datetime.combine(period.first, time.min, UTC))
    request.end_time.FromDatetime(datetime.combine(period.last, time.max, UTC))
    return list((await view.call("GetUsage", request)).keys)


def _period(view: View) -> Period:
    for name in ("from", "to"):
        if (text := view.text(name)) and not _day(text):
            raise BadRequestError(f"“{name.title()}” is {show(text)}, which is not a day such as 2026-01-31")
    first, last = _day(view.text("from")), _day(view.text("to"))
    period = Period(first, last or datetime.now(UTC).date())
    if first and first > period.last:
        raise BadRequestError(f"“From” is {first}, which is after {'“To”' if last else 'today'}, {period.last}")
    return period


def _day(text: str) -> date | None:
    """Takes only the form that a date field can show."""
    try:
        return day if str(day := date.fromisoformat(text)) == text else None
    except ValueError:
        return None


def _cell(value: str | int) -> str | int:
    """Escapes text that a spreadsheet would run as a formula, also after a semicolon, which some use as a separator."""
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value
