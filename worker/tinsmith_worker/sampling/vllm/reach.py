"""The two ways to a vLLM server: starting one, and waiting for one that runs elsewhere."""

import asyncio
import logging
import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from . import keeper
from .client import Client, LostError
from .launch import Launch

logger = logging.getLogger(__name__)

LOOK_SECONDS = 0.25
LEAST_QUIET_SECONDS = 600
"""Compiling is silent for minutes. A short wait that is meant for samples must not keep vLLM from ever starting."""
TOLD_ERRORS, RECENT_SECONDS = 3, 10
ERROR = re.compile(r"\b(\w*Error|error): .{0,400}")
COUNTER = re.compile(r"\d+(?![\d%])")
"""A vLLM that hangs may repeat a line with other times and counts. Only a new percentage shows that it gets on."""


class Reached(NamedTuple):
    client: Client
    folder: Path
    """Where the server can read adapters."""


@asynccontextmanager
async def pointed_at(url: str, folder: Path, seconds: float) -> AsyncIterator[Reached]:
    client, deadline = Client(url, os.environ.get("VLLM_API_KEY")), time.monotonic() + seconds
    try:
        logger.info("waiting for vLLM at %s", url)
        await _wait_for(client, lambda: time.monotonic() > deadline)
        yield Reached(client, folder)
    finally:
        await client.close()


@asynccontextmanager
async def started(launch: Launch, folder: Path | None, seconds: float) -> AsyncIterator[Reached]:
    """Only this user can enter the folder of its socket. However the block is left, none of its processes stays.

    A large model's start has no known length, so it is given up only once its log has had no news for `seconds`.
    """
    seconds = max(seconds, LEAST_QUIET_SECONDS)
    private, key = Path(tempfile.mkdtemp(prefix="tinsmith-vllm-")), secrets.token_urlsafe()
    command, environment = launch.at(socket := private / "socket", key)
    logger.info("starting vLLM: %s", " ".join(command))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", keeper.__file__, str(private), *command),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=environment,
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    client, output = Client("http://localhost", key, socket), _Output()
    reading = asyncio.create_task(output.read(process.stdout))

    def hopeless() -> bool:
        if time.monotonic() - output.news_at > seconds:
            raise LostError(f"its start has logged nothing new for {seconds:g} s, which --vllm-wait-seconds can extend")
        return process.returncode is not None

    try:
        await _wait_for(client, hopeless)
        output.starting = False
        yield Reached(client, folder or private)
    except LostError as error:
        await asyncio.wait([reading], timeout=1)
        # The log says why it has ended, but not why the worker gives up one that still runs.
        cause = output if reading.done() else f"{error}; its log ends with: {output}"
        raise LostError(f"{cause} (--log-level debug shows its whole log)") from None
    finally:
        process.stdin.close()
        try:
            await client.close()
            await asyncio.wait([reading], timeout=keeper.GRACE_SECONDS + 1)
        finally:  # In case the keeper itself was killed.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            shutil.rmtree(private, ignore_errors=True)
            reading.cancel()


async def _wait_for(client: Client, hopeless: Callable[[], bool]) -> None:
    while True:
        try:
            await client.cards()
            return
        except LostError:
            if hopeless():
                raise
        await asyncio.sleep(LOOK_SECONDS)


class _Output:
    """vLLM's own log. Most of it is noise, and after a crash the cause is soon buried under its consequences."""

    def __init__(self) -> None:
        self.starting, self.news_at = True, time.monotonic()
        """While it starts, a line that it has logged before is no news."""
        self._last, self._errors, self._seen = "(nothing)", dict[str, float](), set[str]()

    async def read(self, stream: asyncio.StreamReader) -> None:
        while not stream.at_eof():
            with suppress(ValueError):  # The line was too long, and has been dropped.
                if line := (await stream.readline()).decode(errors="replace").rstrip():
                    self._note(line)

    def __str__(self) -> str:
        return "; ".join([*list(self._recent())[:TOLD_ERRORS], self._last])

    def _note(self, line: str) -> None:
        logger.debug("vLLM: %s", line)
        self._last = line
        if not self.starting:
            self.news_at = time.monotonic()
        elif (words := COUNTER.sub("", line)) not in self._seen:
            self._seen.add(words)
            self.news_at = time.monotonic()
        if "WARNING" not in line and (found := ERROR.search(line)):
            self._errors = self._recent() | {found[0]: time.monotonic()}

    def _recent(self) -> dict[str, float]:
        """Counted from the last news, since the error that a hang begins with is old by the time that it is told."""
        return {error: at for error, at in self._errors.items() if self.news_at - at < RECENT_SECONDS}
