"""The audit log."""

from fastapi import Response

from tinsmith.v1.admin_pb2 import ListAuditEventsRequest

from ..routing import Viewing, new_router

router = new_router()


@router.get("/admin/audit")
async def audit(view: Viewing) -> Response:
    request = ListAuditEventsRequest(tenant=view.text("tenant"), page=view.paging(rows=50))
    found = await view.call("ListAuditEvents", request)
    return await view.page("audit.html", found=found, tenants=await view.core.tenants.names(view.caller))
