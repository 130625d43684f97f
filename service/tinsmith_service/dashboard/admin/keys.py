"""Listing, creating and revoking keys."""

import time

from fastapi import Response

from tinsmith.errors import BadRequestError, ConflictError
from tinsmith.protocol.wire import show
from tinsmith.v1 import admin_pb2 as pb

from ...core.tenancy.access import OPERATORS
from ...core.tenancy.quotas import DAY
from ...core.validation.checks import MAX_TTL_SECONDS
from ..formats import role_name
from ..routing import View, Viewing, done, new_router

router = new_router()

ROLES = {role_name(role): role for role in (pb.ROLE_MEMBER, pb.ROLE_READ_ONLY, pb.ROLE_ADMIN)}
MOST_DAYS = MAX_TTL_SECONDS // DAY


@router.get("/admin/keys")
async def keys(view: Viewing) -> Response:
    found = await view.call("ListApiKeys", pb.ListApiKeysRequest(tenant=view.text("tenant"), page=view.paging()))
    return await view.page(
        "keys.html",
        keys=[(key, _state(key)) for key in found.api_keys],
        cursor=found.cursor,
        roles=ROLES,
        tenants=await view.core.tenants.names(view.caller),
        operators=OPERATORS,
    )


@router.post("/admin/keys")
async def create_key(view: Viewing) -> Response:
    # The API's default is the caller's own tenant, whose admin key would be another operator's.
    if view.caller.is_operator and not view.text("tenant"):
        raise BadRequestError("choose the tenant that the key is for")
    if (role := ROLES.get(view.text("role"))) is None:
        raise BadRequestError(f"the role is {show(view.text('role'))}; it must be {' or '.join(ROLES)}")
    request = pb.CreateApiKeyRequest(
        tenant=view.text("tenant"),
        role=role,
        name=view.text("name"),
        ttl_seconds=_seconds_to_live(view),
        request_id=view.request_id,
    )
    try:
        made = await view.call("CreateApiKey", request)
    except ConflictError:  # The form's last answer was lost, and the key that it made has been revoked since.
        request.ClearField("request_id")
        made = await view.call("CreateApiKey", request)
    kind = "operator's key" if made.api_key.operator else f"{role_name(role)} key of {made.api_key.tenant}"
    return done(f"The {kind} is ready.", secret=made.key)


@router.post("/admin/keys/revoke")
async def revoke_key(view: Viewing) -> Response:
    await view.call("RevokeApiKey", pb.RevokeApiKeyRequest(key_id=view.text("key_id")))
    return done("The key is revoked.")


def _seconds_to_live(view: View) -> int | None:
    if not (days := view.text("days")):
        return None
    if not (days.isascii() and days.isdigit() and len(days) < 10 and 1 <= int(days) <= MOST_DAYS):
        raise BadRequestError(f"“Days to live” is {show(days)}; it must be a whole number from 1 to {MOST_DAYS}")
    return int(days) * DAY


def _state(key: pb.ApiKey) -> str:
    if key.HasField("revoke_time"):
        return "revoked"
    return "expired" if key.HasField("expire_time") and key.expire_time.seconds <= time.time() else "active"
