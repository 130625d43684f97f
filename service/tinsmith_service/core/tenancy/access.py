"""Who is calling, and what they may do."""

import hashlib
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from tinsmith.errors import AuthenticationError, PermissionDeniedError, RateLimitError
from tinsmith.v1.runs_pb2 import Run
from tinsmith_store.database import Database
from tinsmith_store.database.statement import ByKeys, Statement
from tinsmith_store.process import log_lines
from tinsmith_store.tables import ApiKey, Episode, Job, Role, Tenant

from ..deployment import CallCounter

OPERATORS = "admin"
"""The tenant whose admin keys manage every tenant."""
EPISODE_KEY_PREFIX = "tml-episode."
JOB_KEY_PREFIX = "tml-job."
"""No other keys that the service makes have a dot."""


class Quotas(NamedTuple):
    tokens_per_day: int | None
    open_runs: int | None
    queued_tokens: int | None
    storage_bytes: int | None
    calls_per_second: int | None

    @property
    def meter_tokens(self) -> bool:
        return self.tokens_per_day is not None or self.queued_tokens is not None


class CallingEpisode(NamedTuple):
    id: str
    sampler_id: str


@dataclass(frozen=True)
class Caller:
    tenant_id: str
    tenant_name: str
    key_id: str
    role: str
    quotas: Quotas
    episode: CallingEpisode | None = None
    """Set for an episode's key. The other fields then describe the key that opened the episode."""
    job_id: str | None = None
    """Set for a job's key, which acts as a member for the key that submitted the job."""

    @property
    def is_member(self) -> bool:
        return self.role in (Role.MEMBER, Role.ADMIN)

    @property
    def is_admin(self) -> bool:
        return self.role == Role.ADMIN

    @property
    def is_operator(self) -> bool:
        return is_operator(self.tenant_name, self.role)

    def owns(self, run: Run) -> bool:
        """An operator also watches other tenants' runs, but reads none of their weights or rollouts."""
        return run.owner == self.tenant_name

    def require_member(self, to: str) -> None:
        if not self.is_member:
            raise PermissionDeniedError(f"a read-only key cannot {to}")

    def require_admin(self, to: str) -> None:
        if not self.is_admin:
            raise PermissionDeniedError(f"only an admin key can {to}")

    def require_operator(self, to: str) -> None:
        if not self.is_operator:
            raise PermissionDeniedError(f"only an admin key of the tenant {OPERATORS} can {to}")


_KEYS = ByKeys(
    select(ApiKey.sha256, ApiKey.tenant_id, Tenant.name, ApiKey.id, ApiKey.role, ApiKey.expires_at, ApiKey.revoked_at)
    .add_columns(*(getattr(Tenant, name) for name in Quotas._fields))
    .join(Tenant)
)
_EPISODE = Statement(
    select(Episode.id, Episode.sampler_id, Episode.key_sha256, Episode.expires_at, Episode.finished).where(
        Episode.sha256 == bindparam("hash")
    )
)
_JOB = Statement(select(Job.id, Job.key_sha256).where(Job.sha256 == bindparam("hash")))


class Access:
    def __init__(self, db: Database, calls: CallCounter) -> None:
        self._db, self._calls = db, calls

    async def authenticate(self, key: str | None, for_episodes: bool = False) -> Caller:
        """Asks the database every time, so that a revoked key stops working at once on every replica."""
        if not key:
            raise AuthenticationError("no API key was sent; the service expects `authorization: Bearer KEY`")
        if (of_episode := key.startswith(EPISODE_KEY_PREFIX)) and not for_episodes:
            raise AuthenticationError("an episode's key can only ask the model for a reply")
        key_hash = hash_key(key)
        if of_episode or key.startswith(JOB_KEY_PREFIX):
            caller = await self._db.call_small(self._episode_caller if of_episode else self._job_caller, key_hash)
        else:
            caller = _caller((await self._db.look_up(_KEYS, [key_hash])).get(key_hash))
        log_lines.begin(tenant=caller.tenant_name, key_id=caller.key_id)
        return caller

    async def count_call(self, caller: Caller) -> None:
        if (limit := caller.quotas.calls_per_second) is not None:
            second, past = divmod(time.time(), 1)
            if await self._calls.count(caller.tenant_id, int(second)) > limit:
                message = f"the quota calls_per_second is {limit}; retry in {1 - past:.1f} s"
                raise RateLimitError(message, limit=limit, retry_after=1 - past)

    def caller_of(self, key_hash: str) -> Caller:
        with self._db.direct() as direct:
            return _caller(_KEYS.run(direct, [key_hash]).get(key_hash))

    def _episode_caller(self, key_hash: str) -> Caller:
        with self._db.direct() as direct:
            row = _EPISODE.first(direct, hash=key_hash)
        if row is None or row.finished or row.expires_at <= time.time():
            raise AuthenticationError("the key's episode is over")
        return replace(self.caller_of(row.key_sha256), episode=CallingEpisode(row.id, row.sampler_id))

    def _job_caller(self, key_hash: str) -> Caller:
        with self._db.direct() as direct:
            if (row := _JOB.first(direct, hash=key_hash)) is None:
                raise AuthenticationError("the key's attempt at its job is over")
        return replace(self.caller_of(row.key_sha256), role=Role.MEMBER, job_id=row.id)


def _caller(row: Any) -> Caller:
    if row is None:
        raise AuthenticationError("this service does not know the API key; check TINSMITH_API_KEY")
    if row.revoked_at is not None:
        raise AuthenticationError(f"the API key {row.id} was revoked")
    if row.expires_at is not None and row.expires_at <= time.time():
        raise AuthenticationError(f"the API key {row.id} has expired")
    return Caller(row.tenant_id, row.name, row.id, row.role, Quotas(*row[-len(Quotas._fields) :]))


def is_operator(tenant_name: str, role: str) -> bool:
    return role == Role.ADMIN and tenant_name == OPERATORS


def hash_key(key: str) -> str:
    # Keys are random and long, so a slow password hash would add nothing but latency.
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
