"""One life of a vLLM server, from its check until it is lost."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from tinsmith_store.process.settings import VllmSettings

from ...engine import SampleJob, SampleResult
from ...engine_thread import EngineThread
from ...runs.turns import Turns
from .adapters import Adapters
from .asking import Limits
from .base import Base
from .check import Check, find_base
from .client import Client, LostError, SpoiltError, VllmError
from .completions import Completions
from .drawing import Drawing
from .probes import Probes
from .reach import Reached

logger = logging.getLogger(__name__)

T = TypeVar("T")

WATCH_SECONDS = 1
RESERVED_SHARE = 8
"""One place in this many is kept for tenants that have none, since vLLM takes no sample back to make room."""


class Server:
    limits: Limits
    _witness: str | None = None
    """An adapter that stays loaded. A server without it has restarted, and may have another model by now."""

    def __init__(self, client: Client, base: Base, context_length: int, adapters: Adapters, places: int) -> None:
        self._client, self._base, self._context_length, self.adapters = client, base, context_length, adapters
        self._turns, self._secret = Turns(places, places // RESERVED_SHARE), secrets.token_bytes()
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gives the cause."""

    @classmethod
    @asynccontextmanager
    async def checked(
        cls, reached: Reached, thread: EngineThread, base: Base, probes: Probes, settings: VllmSettings
    ) -> AsyncIterator["Server"]:
        client, engine = reached.client, thread.engine
        adapters = Adapters(client, reached.folder, thread, base, probes.blank.adapter)
        context_length = (await find_base(cards := await client.cards(), base)).context_length or 0
        server = cls(client, base, context_length, adapters, settings.vllm_samples)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(adapters.close)
            stack.callback(server._lose, "it is closed")
            stack.callback(asyncio.create_task(server._watch()).cancel)
            await adapters.clear_abandoned(cards)
            server._witness = await server._unless_lost(stack.enter_async_context(adapters.named(None)))
            verdict = await server._unless_lost(Check(probes, server._completions(""), adapters).run(engine.sites))
            needs_experts = bool(engine.model.routing.recorded) and settings.vllm_routing == "replay"
            server.limits = Limits(context_length, verdict.unserved_sites, verdict.scores_prompts, needs_experts)
            for reason in dict.fromkeys(verdict.unserved_sites.values()):
                logger.info("vLLM will not serve every adapter: %s", reason)
            if not verdict.scores_prompts:
                logger.warning("vLLM will score no prompts, since lm_head is among its --lora-target-modules")
            logger.info("vLLM has passed its check, with logprobs %.1e from the engine's", verdict.gap)
            yield server

    async def sample(self, job: SampleJob) -> SampleResult:
        self.limits.require_served(job)
        return await self._unless_lost(Drawing(job, self._completions(job.tenant), self.adapters, self._turns).run())

    async def look(self) -> None:
        witness = self._witness  # One that is loaded meanwhile may not be listed yet.
        try:
            if not self.lost.done() and witness not in {None, *(card.name for card in await self._client.cards())}:
                raise LostError("it has restarted")
        except VllmError as error:
            self._lose(str(error))

    async def _watch(self) -> None:
        try:
            while not self.lost.done():
                await self.adapters.trim()
                await asyncio.sleep(WATCH_SECONDS)
                await self.look()
        except Exception as error:
            self._lose(str(error))

    async def _unless_lost(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self.lost]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise LostError(self.lost.result())
            return task.result()
        except SpoiltError as error:
            self._lose(str(error))
            raise
        finally:
            task.cancel()

    def _lose(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)

    def _completions(self, tenant: str) -> Completions:
        return Completions(
            self._client, self._base, self._context_length, hmac.digest(self._secret, tenant.encode(), "sha256").hex()
        )
