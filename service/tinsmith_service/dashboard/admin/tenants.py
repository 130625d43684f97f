"""Creating tenants and setting their quotas."""

from urllib.parse import urlencode

from fastapi import Response

from tinsmith.errors import BadRequestError, ConflictError
from tinsmith.protocol.amounts import read_limit
from tinsmith.protocol.wire import show
from tinsmith.v1 import admin_pb2 as pb

from ...core.tenancy.access import Quotas
from ..labels import label
from ..routing import View, Viewing, done, new_router
from .meters import paged_rows

router = new_router()


@router.get("/admin/tenants")
async def tenants(view: Viewing) -> Response:
    standings, search = await view.core.usage.standings(view.caller), view.text("search").lower()
    rows, cursor = paged_rows([each for each in standings if search in each.tenant.lower()], view.paging())
    full = sum(each.share >= 1 for each in standings)
    return await view.page("tenants.html", rows=rows, cursor=cursor, full=full, quotas=Quotas._fields)


@router.post("/admin/tenants")
async def create_tenant(view: Viewing) -> Response:
    name = view.text("name")
    if not (await view.call("CreateTenant", pb.CreateTenantRequest(name=name))).created:
        raise ConflictError(f"there is already a tenant {show(name)}")
    return done(go=f"/admin/keys?{urlencode({'tenant': name, 'role': 'admin'})}")


@router.post("/admin/quotas")
async def set_quotas(view: Viewing) -> Response:
    view.caller.require_operator("set quotas")
    if not (edits := {quota: _limit(view, quota) for quota in Quotas._fields if quota in view.fields}):
        return done("No quota was edited.")
    tenant, lift = view.text("tenant"), [quota for quota, limit in edits.items() if limit is None]
    await view.call("SetQuotas", pb.SetQuotasRequest(tenant=tenant, quotas=pb.Quotas(**edits), lift=lift))
    return done(f"The quotas of {tenant} are saved.")


def _limit(view: View, quota: str) -> int | None:
    try:
        return read_limit(view.text(quota)) if view.text(quota) else None
    except BadRequestError as error:
        raise BadRequestError(f"{label(quota)}: {error.message}") from None
