"""The checks that every call passes before it reaches the core, whatever its port and protocol."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from google.protobuf.message import Message

from ..core import Caller, Core
from ..core.validation.checks import check_request
from .meters import Meters
from .read_slots import ReadSlots
from .rpcs import RPCS, CallLimits

PAGES_PER_ROLE = 2


class Gate:
    def __init__(self, core: Core) -> None:
        self.core, self.meters = core, Meters()
        self._read_slots: dict[tuple[str, str], ReadSlots] = defaultdict(ReadSlots)
        self._pages: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, PAGES_PER_ROLE))

    async def admit(self, key: str | None, limits: CallLimits, for_episodes: bool = False) -> Caller:
        """Authenticates the caller and applies the rate limit. Call this before reading any of the body."""
        caller = await self.core.access.authenticate(key, for_episodes)
        if limits.counted:
            await self.core.access.count_call(caller)
        if limits.bulky:  # Checked before the core does, or a read-only key could take all the read slots.
            caller.require_member("import adapters" if limits.slow else "train, sample, tokenize or log")
        return caller

    def read_slots(self, caller: Caller, limits: CallLimits) -> ReadSlots:
        """Returns the tenant's slots for reading a request body of this kind.

        Each role has separate slots for small requests, so that a less privileged key cannot stall an admin's
        revocation.
        """
        return self._read_slots[caller.tenant_id, "slow" if limits.slow else "bulky" if limits.bulky else caller.role]

    @asynccontextmanager
    async def browsing(self, caller: Caller) -> AsyncIterator[AsyncExitStack]:
        """Limits a tenant's concurrent dashboard requests, so that its pages cannot take all the database's threads."""
        async with AsyncExitStack() as slot:
            await slot.enter_async_context(self._pages[caller.tenant_id, caller.role])
            yield slot

    async def call(self, method: str, caller: Caller, request: Message) -> Any:
        # The core checks each submitted operation itself, so that it can journal a refusal. It also applies its own
        # length limit to text for `Tokenize`.
        check_request(request, deep=method != "SubmitOperations", texts=method != "Tokenize")
        return await RPCS[method].method(self.core)(caller, request)


def bearer(authorization: str) -> str | None:
    scheme, _, key = authorization.partition(" ")
    return key if scheme.lower() == "bearer" else None
