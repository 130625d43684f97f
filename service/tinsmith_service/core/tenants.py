"""Tenants and their API keys."""

import hashlib
import secrets
import uuid
from dataclasses import dataclass

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from tinsmith._wire import KEY_PATTERN
from tinsmith.errors import AuthenticationError, BadRequestError, PermissionDeniedError
from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.statement import Statement
from tinsmith_store.store import Store
from tinsmith_store.tables import ApiKey, Tenant

from .common import threaded
from .validation.checks import check_name

FIRST_KEY_ID = "first-admin"
ADMIN_TENANT = "admin"

_CALLER = Statement(select(Tenant.id, Tenant.name, ApiKey.role).join(ApiKey).where(ApiKey.sha256 == bindparam("hash")))


@dataclass(frozen=True)
class Caller:
    tenant_id: str
    tenant_name: str
    is_admin: bool


def new_key() -> str:
    return f"tml-{secrets.token_urlsafe(32)}"


class Tenants:
    def __init__(self, store: Store) -> None:
        self._db = store.db

    async def authenticate(self, key: str | None) -> Caller:
        """Asks the database every time, so that a key which is gone stops working at once on every replica."""
        return await self._db.brief(self._find_caller, key)

    def _find_caller(self, key: str | None) -> Caller:
        if not key:
            raise AuthenticationError("no API key was sent; the service expects `authorization: Bearer KEY`")
        with self._db.direct() as direct:
            if (row := _CALLER.first(direct, hash=_hash(key))) is None:
                raise AuthenticationError("this service does not know the API key; check TINSMITH_API_KEY")
        return Caller(row.id, row.name, row.role == "admin")

    @threaded
    def create_key(self, caller: Caller, request: pb.CreateApiKeyRequest) -> pb.CreateApiKeyResponse:
        if not caller.is_admin:
            raise PermissionDeniedError("only an admin key can create keys")
        check_name("tenant", request.tenant)
        key = new_key()
        with self._db.write() as session:
            tenant_id = _ensure_tenant(session, request.tenant)
            session.add(ApiKey(id=uuid.uuid4().hex, tenant_id=tenant_id, sha256=_hash(key), role="member"))
        return pb.CreateApiKeyResponse(key=key)

    def has_first_admin_key(self) -> bool:
        with self._db.read() as session:
            return session.get(ApiKey, FIRST_KEY_ID) is not None

    def set_first_admin_key(self, key: str) -> None:
        """It takes the place of the one before."""
        if not KEY_PATTERN.fullmatch(key):
            raise BadRequestError("the admin key must be `tml-` and then 1 to 250 ASCII characters without spaces")
        with self._db.write() as session:
            tenant_id = _ensure_tenant(session, ADMIN_TENANT)
            session.merge(ApiKey(id=FIRST_KEY_ID, tenant_id=tenant_id, sha256=_hash(key), role="admin"))


def _hash(key: str) -> str:
    # Keys are random and long, so a slow password hash would add nothing but latency.
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _ensure_tenant(session: Session, name: str) -> str:
    if (tenant := session.scalar(select(Tenant).where(Tenant.name == name))) is None:
        session.add(tenant := Tenant(id=uuid.uuid4().hex, name=name))
        session.flush()
    return tenant.id
