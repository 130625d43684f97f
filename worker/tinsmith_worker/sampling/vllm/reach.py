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
TOLD_ERRORS, RECENT_SECONDS = 3, 10
ERROR = re.compile(r"\b(\w*Error|error): .{0,400}")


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
async def started(launch: Launch, folder: Path | None) -> AsyncIterator[Reached]:
    """Only this user can enter the folder of its socket. However the block is left, none of its processes stays."""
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
    try:
        await _wait_for(client, lambda: process.returncode is not None)
        yield Reached(client, folder or private)
    except LostError:
        await asyncio.wait([reading], timeout=1)
        raise LostError(f"{output} (--log-level debug shows its whole log)") from None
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
        self._last, self._errors = "", dict[str, float]()

    async def read(self, stream: asyncio.StreamReader) -> None:
        while not stream.at_eof():
            with suppress(ValueError):  # The line was too long, and has been dropped.
                if line := (await stream.readline()).decode(errors="replace").rstrip():
                    logger.debug("vLLM: %s", line)
                    self._last = line
                    if "WARNING" not in line and (found := ERROR.search(line)):
                        self._errors = self._recent() | {found[0]: time.monotonic()}

    def __str__(self) -> str:
        return "; ".join([*list(self._recent())[:TOLD_ERRORS], self._last])

    def _recent(self) -> dict[str, float]:
        return {error: at for error, at in self._errors.items() if time.monotonic() - at < RECENT_SECONDS}
