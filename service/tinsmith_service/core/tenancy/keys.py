"""Creating, listing, expiring and revoking API keys."""

import hashlib
import secrets
import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from tinsmith.errors import BadRequestError, ConflictError, NotFoundError
from tinsmith.protocol.wire import KEY_PATTERN, show
from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.runs import usage
from tinsmith_store.tables import ApiKey, Role, Tenant

from ..common import paged, threaded, timestamp
from ..validation.checks import MAX_NAME, MAX_TTL_SECONDS, in_range
from . import audit
from .access import OPERATORS, Caller, hash_key, is_operator
from .ownership import find_tenant, tenants_in_view
from .tenants import ensure_tenant

FIRST_KEY_ID = "first-admin"

_ROLES = {pb.ROLE_READ_ONLY: Role.READ_ONLY, pb.ROLE_MEMBER: Role.MEMBER, pb.ROLE_ADMIN: Role.ADMIN}


def new_key() -> str:
    return f"tml-{secrets.token_urlsafe(32)}"


class Keys:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def create(self, caller: Caller, request: pb.CreateApiKeyRequest) -> pb.CreateApiKeyResponse:
        caller.require_admin("create keys")
        if (role := _ROLES.get(request.role or pb.ROLE_MEMBER)) is None:
            raise BadRequestError(f"role is {request.role}; it must be read-only, member or admin")
        for field in ("name", "request_id"):
            in_range(f"the length of {field}", len(getattr(request, field)), 0, MAX_NAME)
        if expires := request.HasField("ttl_seconds"):
            in_range("ttl_seconds", request.ttl_seconds, 1, MAX_TTL_SECONDS)
        origin = f"{caller.key_id}/{request.request_id or secrets.token_hex()}"
        id_, secret = f"key-{hashlib.sha256(origin.encode()).hexdigest()[:16]}", new_key()
        with self._db.write() as session:
            name = request.tenant or caller.tenant_name
            tenant = ensure_tenant(session, caller.key_id, name) if caller.is_operator else None
            tenant = tenant or find_tenant(session, caller, name)
            usage.lock_tenant(session, tenant.id)
            if (key := session.get(ApiKey, id_)) is None:
                key = ApiKey(id=id_, tenant_id=tenant.id, role=role, name=request.name, created_at=time.time())
                action = "key.create"
            elif (key.tenant_id, key.role, key.name, key.revoked_at) == (tenant.id, role, request.name, None):
                action = "key.reissue"
            else:
                raise ConflictError(f"request_id {show(request.request_id)} was used before for another key")
            key.sha256, key.expires_at = hash_key(secret), time.time() + request.ttl_seconds if expires else None
            session.add(key)
            audit.record(session, caller.key_id, tenant.id, action, id_, role=role, name=request.name)
            return pb.CreateApiKeyResponse(key=secret, api_key=_describe(session, key))

    @threaded
    def list(self, caller: Caller, request: pb.ListApiKeysRequest) -> pb.ListApiKeysResponse:
        caller.require_admin("list keys")
        with self._db.read() as session:
            query = select(ApiKey).join(Tenant).where(tenants_in_view(session, caller, request.tenant))
            keys, cursor = paged(session, query.order_by(ApiKey.created_at.desc(), ApiKey.id), request.page)
            return pb.ListApiKeysResponse(api_keys=[_describe(session, key) for key in keys], cursor=cursor)

    @threaded
    def expire(self, caller: Caller, request: pb.ExpireApiKeyRequest) -> pb.ExpireApiKeyResponse:
        caller.require_admin("expire keys")
        in_range("ttl_seconds", request.ttl_seconds, 0, MAX_TTL_SECONDS)
        with self._db.write() as session:
            key = _find(session, caller, request.key_id)
            key.expires_at = time.time() + request.ttl_seconds
            audit.record(session, caller.key_id, key.tenant_id, "key.expire", key.id, ttl_seconds=request.ttl_seconds)
            return pb.ExpireApiKeyResponse(api_key=_describe(session, key))

    @threaded
    def revoke(self, caller: Caller, request: pb.RevokeApiKeyRequest) -> pb.RevokeApiKeyResponse:
        caller.require_admin("revoke keys")
        with self._db.write() as session:
            if (key := _find(session, caller, request.key_id)).revoked_at is None:
                key.revoked_at = time.time()
                audit.record(session, caller.key_id, key.tenant_id, "key.revoke", key.id)
            return pb.RevokeApiKeyResponse(api_key=_describe(session, key))

    def has_first_admin_key(self) -> bool:
        with self._db.read() as session:
            return session.get(ApiKey, FIRST_KEY_ID) is not None

    def set_first_admin_key(self, secret: str) -> None:
        """A new secret revokes the previous one, which a replica with a stale setting then cannot restore."""
        if not KEY_PATTERN.fullmatch(secret):
            raise BadRequestError("the admin key must be `tml-` and then 1 to 250 ASCII characters without spaces")
        with self._db.write() as session:
            tenant = ensure_tenant(session, "", OPERATORS)
            if same := session.scalar(select(ApiKey).where(ApiKey.sha256 == hash_key(secret))):
                if same.id != FIRST_KEY_ID:
                    raise ConflictError(f"TINSMITH_ADMIN_KEY has been used before, by {same.id}; give it a new value")
                return
            if old := session.get(ApiKey, FIRST_KEY_ID):
                old.id, old.revoked_at = f"key-{secrets.token_hex(8)}", old.revoked_at or time.time()
                old.name = f"once {FIRST_KEY_ID}"
                session.flush()
            session.add(ApiKey(id=FIRST_KEY_ID, tenant_id=tenant.id, sha256=hash_key(secret), role=Role.ADMIN))
            audit.record(session, "", tenant.id, "key.create", FIRST_KEY_ID, role=Role.ADMIN)


def _find(session: Session, caller: Caller, key_id: str) -> ApiKey:
    query = select(ApiKey).join(Tenant).where(ApiKey.id == key_id, tenants_in_view(session, caller, ""))
    if (key := session.scalar(query.with_for_update(of=ApiKey))) is None:
        raise NotFoundError(f"there is no key {show(key_id)}")
    return key


def _describe(session: Session, key: ApiKey) -> pb.ApiKey:
    tenant = session.get_one(Tenant, key.tenant_id).name
    return pb.ApiKey(
        id=key.id,
        tenant=tenant,
        operator=is_operator(tenant, key.role),
        role=next(number for number, role in _ROLES.items() if role == key.role),
        name=key.name,
        create_time=timestamp(key.created_at),
        expire_time=timestamp(key.expires_at),
        revoke_time=timestamp(key.revoked_at),
    )
