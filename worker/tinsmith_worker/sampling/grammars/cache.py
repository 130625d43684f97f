"""Shares each compiled grammar among a tenant's requests, and bounds the number of processes."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple

from ...engine import ConstraintError
from ...engine_thread import EngineThread
from ...runs.turns import Turns
from .process import Compiler, GrammarProcess

MOST_IN_USE, MOST_COMPILING = 64, 4
"""For each tenant, so that no tenant waits for another."""
MOST_IDLE = 32


class _Key(NamedTuple):
    tenant: str
    kind: str
    text: str


_Compiling = asyncio.Task[GrammarProcess | str]
"""Gives the process, or the refusal. Refusals are kept too, since they may have taken seconds."""


class Grammars:
    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread
        self._compiler = Compiler(thread.engine.tokenizer, thread.engine.model.vocab_size)
        self._turns: dict[str, Turns] = defaultdict(lambda: Turns(MOST_IN_USE))
        self._waiters: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(MOST_COMPILING))
        """A thread waits for its compiler even after the request is cancelled, so that still counts to the limit."""
        self._known: dict[_Key, _Compiling] = {}
        """The most recently used come last."""

    @asynccontextmanager
    async def compiled(self, tenant: str, kind: str, text: str) -> AsyncIterator[GrammarProcess]:
        key = _Key(tenant, kind, text)
        try:
            async with self._turns[tenant].take(key):
                task = self._known.pop(key, None)
                if task is None or _is_lost(task):
                    task = asyncio.create_task(self._compile(key))
                self._known[key] = task
                if isinstance(outcome := await asyncio.shield(task), str):
                    raise ConstraintError(outcome)
                yield outcome
        finally:
            self._evict()

    async def _compile(self, key: _Key) -> GrammarProcess | str:
        compiling = self._waiters[key.tenant].submit(self._compiler.compile, key.kind, key.text)
        try:
            return await asyncio.wrap_future(compiling)
        except ConstraintError as error:
            return str(error)

    def _evict(self) -> None:
        idle = [key for key in self._known if key not in self._turns[key.tenant]]
        for key in idle[:-MOST_IDLE]:
            task = self._known.pop(key)
            if not task.cancel() and not task.exception() and isinstance(process := task.result(), GrammarProcess):
                self._thread.call(process.close)


def _is_lost(task: _Compiling) -> bool:
    if not task.done():
        return False
    return bool(task.exception() or (isinstance(process := task.result(), GrammarProcess) and process.cause_of_end))
