"""Checks a tenant's token and run quotas. A save's storage is checked by the run's lease, which knows its size."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, bindparam, case, func, select
from sqlalchemy.orm import Session

from tinsmith.errors import QuotaExceededError, RateLimitError
from tinsmith_store.database.dialects import Now
from tinsmith_store.database.statement import Direct, Statement
from tinsmith_store.process.settings import IdleSettings
from tinsmith_store.runs import usage
from tinsmith_store.runs.journal import HAS_PENDING
from tinsmith_store.tables import Operation, Reservation, Run, Status, Usage

from .access import Caller

DAY = 24 * 3600
QUEUE_RETRY_SECONDS = 0.5

_TENANT = bindparam("tenant", type_=Run.tenant_id.type)
_PENDING = Operation.run_id == Run.id, Operation.status == Status.PENDING


def _sum(name: str, value: Any, *where: ColumnElement[bool]) -> Any:
    return select(func.coalesce(func.sum(value), 0)).where(*where).scalar_subquery().label(name)


def token_sums(tenant_id: Any) -> list[Any]:
    """The columns that `TokenCount.of` takes. Their query needs the parameter `midnight`.

    They are read in one statement, so that work which ends meanwhile is seen either as queued or as used.
    """
    used = Usage.prefill_tokens + Usage.sampled_tokens + Usage.trained_tokens
    return [
        _sum("used", used, Usage.tenant_id == tenant_id, Usage.hour >= bindparam("midnight")),
        _sum("journalled", Operation.tokens, *_PENDING, Run.tenant_id == tenant_id),
        _sum("tokenless", case((Operation.tokens == 0, 1), else_=0), *_PENDING, Run.tenant_id == tenant_id),
        _sum("reserved", Reservation.tokens, Reservation.tenant_id == tenant_id, Reservation.expires_at > Now()),
    ]


def last_midnight() -> int:
    return int(time.time()) // DAY * DAY


class TokenCount(NamedTuple):
    spent: int
    """Tokens used today, plus those of pending operations."""
    reserved: int
    """Tokens reserved by open samples, which may end up using fewer."""
    queued: int

    @classmethod
    def of(cls, sums: Iterable[Any]) -> "TokenCount":
        used, journalled, tokenless, reserved = map(int, sums)
        return cls(used + journalled, reserved, journalled + tokenless + reserved)


IS_OPEN = Run.deleted_at.is_(None) & (Run.released_at.is_(None) | HAS_PENDING)
_TOKENS = Statement(select(*token_sums(_TENANT)))
_OPEN_RUNS = Statement(
    select(func.count().label("count_"), func.min(Run.last_request_at).label("oldest")).where(
        Run.tenant_id == _TENANT, IS_OPEN, Run.id != bindparam("run")
    )
)


class QuotaCheck:
    """Checks quotas within one transaction. For a tenant without quotas, it runs no query and takes no lock."""

    def __init__(self, via: Direct | Session, caller: Caller, idle: IdleSettings) -> None:
        self._via, self._tenant_id, self._quotas, self._idle = via, caller.tenant_id, caller.quotas, idle
        self._counted = False
        self._spent = self._reserved = self._queued = 0
        """As in `TokenCount`."""

    def open_run(self, run_id: str) -> None:
        if (limit := self._quotas.open_runs) is None:
            return
        usage.lock_tenant(self._via, self._tenant_id)
        [(count, oldest)] = _OPEN_RUNS.run(self._via, tenant=self._tenant_id, run=run_id)
        if count < limit:
            return
        if not limit:
            raise QuotaExceededError("the quota open_runs is 0; ask an operator to raise it", limit=0)
        wait = max(oldest + self._idle.run_idle_seconds - time.time(), 0) + self._idle.sweep_seconds
        raise QuotaExceededError(
            f"the quota open_runs is {limit}, and {count} are open; release or delete one, "
            f"or retry in {wait:.0f} s, when one that stays idle has been released",
            limit=limit,
            retry_after=wait,
        )

    def take(self, tokens: int) -> None:
        """Count an operation's tokens, or raise if a quota has no room for them."""
        self._require_room(tokens)
        self._spent += tokens
        self._queued += tokens or 1

    def reserve(self, tokens: int) -> None:
        """Reserve the most tokens that a sample can use, or raise if a quota has no room for them."""
        self._require_room(tokens)
        self._reserved += tokens
        self._queued += tokens

    def _require_room(self, tokens: int) -> None:
        if not self._quotas.meter_tokens:
            return
        if not self._counted:
            self._count()
        # An operation without tokens passes, so that a tenant who has run out can still step and save.
        daily, queue, weight = self._quotas.tokens_per_day if tokens else None, self._quotas.queued_tokens, tokens or 1
        for name, limit in (("tokens_per_day", daily), ("queued_tokens", queue)):
            if limit is not None and weight > limit:
                advice = "send less at a time" if limit else "ask an operator to raise it"
                message = f"the quota {name} is {limit}, and this request alone counts {weight}; {advice}"
                raise QuotaExceededError(message, limit=limit)
        if daily is not None and self._spent + tokens > daily:
            wait = DAY - time.time() % DAY
            raise QuotaExceededError(
                f"the quota tokens_per_day is {daily}; {self._spent} are used and this request counts {tokens}: "
                f"retry in {wait:.0f} s, at midnight UTC",
                limit=daily,
                retry_after=wait,
            )
        if daily is not None and self._spent + self._reserved + tokens > daily:
            raise _wait_for_room("tokens_per_day", daily, "open samples may use the rest")
        if queue is not None and self._queued + weight > queue:
            raise _wait_for_room("queued_tokens", queue, f"{self._queued} are queued and this request counts {weight}")

    def _count(self) -> None:
        usage.lock_tenant(self._via, self._tenant_id)
        [sums] = _TOKENS.run(self._via, tenant=self._tenant_id, midnight=last_midnight())
        self._spent, self._reserved, self._queued = TokenCount.of(sums)
        self._counted = True


def _wait_for_room(name: str, limit: int, because: str) -> RateLimitError:
    message = f"the quota {name} is {limit}; {because}: retry in {QUEUE_RETRY_SECONDS} s"
    return RateLimitError(message, limit=limit, retry_after=QUEUE_RETRY_SECONDS)
