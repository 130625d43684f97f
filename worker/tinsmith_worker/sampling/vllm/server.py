"""One life of a vLLM server, from its check until it is lost."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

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

WATCH_SECONDS = 1
RESERVED_SHARE = 8
"""One place in this many is kept for tenants that have none, since vLLM takes no sample back to make room."""


class Server:
    limits: Limits
    _witness: str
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
        try:
            await adapters.clear_abandoned(cards)
            async with adapters.named(None) as server._witness:
                verdict = await Check(probes, server._completions(""), adapters).run(engine.sites)
                needs_experts = bool(engine.model.routing.recorded) and settings.vllm_routing == "replay"
                server.limits = Limits(context_length, verdict.unserved_sites, verdict.scores_prompts, needs_experts)
                for reason in dict.fromkeys(verdict.unserved_sites.values()):
                    logger.info("vLLM will not serve every adapter: %s", reason)
                if not verdict.scores_prompts:
                    logger.warning("vLLM will score no prompts, since lm_head is among its --lora-target-modules")
                logger.info("vLLM has passed its check, with logprobs %.1e from the engine's", verdict.gap)
                yield server
        finally:
            server._lose("it is closed")
            await adapters.close()

    async def sample(self, job: SampleJob) -> SampleResult:
        self.limits.require_served(job)
        drawing = asyncio.create_task(Drawing(job, self._completions(job.tenant), self.adapters, self._turns).run())
        try:
            either: list[asyncio.Future[Any]] = [drawing, self.lost]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not drawing.done():
                raise LostError(self.lost.result())
            return drawing.result()
        except SpoiltError as error:
            self._lose(str(error))
            raise
        finally:
            drawing.cancel()

    async def watch(self) -> None:
        """Runs until the server is lost, and then raises."""
        while not self.lost.done():
            await asyncio.wait([self.lost], timeout=WATCH_SECONDS)
            await self.look()
        raise LostError(self.lost.result())

    async def look(self) -> None:
        try:
            if not self.lost.done():
                if self._witness not in {card.name for card in await self._client.cards()}:
                    raise LostError("it has restarted")
                await self.adapters.trim()
        except VllmError as error:
            self._lose(str(error))

    def _lose(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)

    def _completions(self, tenant: str) -> Completions:
        return Completions(
            self._client, self._base, self._context_length, hmac.digest(self._secret, tenant.encode(), "sha256").hex()
        )
