"""One attempt at a job: a child process runs the recipe, and this stores its log, its saves and its ending."""

import asyncio
import json
import logging
import math
import os
import signal
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict

from tinsmith.errors import InternalServerError, RequestFailedError, TinsmithError, from_proto
from tinsmith.protocol.wire import printable
from tinsmith.v1 import jobs_pb2 as pb
from tinsmith_store.blobs import Blobs
from tinsmith_store.database.outage import STORAGE_ERRORS, retry_on_outage

from ..api.gate import Gate
from ..api.grpc import GrpcServer
from ..core import Core
from ..core.errors import public_error
from ..core.jobs import Claim, LostJobError, Queue
from ..core.jobs.queue import KEPT_LINES
from ..local import tether
from .layout import DATA, FOLDER, REQUEST
from .scratch import scratch_folder

logger = logging.getLogger(__name__)

RENEW_SECONDS = 0.5
CANCEL_SECONDS = 30
"""How long a cancelled job has to end its step and save."""
HAND_BACK_SECONDS = 5
LINE_BYTES = 1000
MAX_FOLDER_BYTES = 60 << 20

Ending = pb.Job | TinsmithError | None


class Attempt:
    def __init__(self, core: Core, blobs: Blobs, queue: Queue, claim: Claim, memory_mib: int) -> None:
        self._core, self._blobs, self._queue, self._claim, self._memory_mib = core, blobs, queue, claim, memory_mib
        self._child: asyncio.subprocess.Process | None = None
        self._lines: list[str] = []
        """Those that are not stored yet."""
        self._stored_lines, self._outage = claim.log_lines, ""

    async def run(self) -> None:
        claim = self._claim
        logger.info("%s starts attempt %d", claim.job_id, claim.attempt)
        try:
            ending = await self._watch()
            if isinstance(ending, TinsmithError) and not self._core.models.offered.issuperset(claim.base_models):
                ending = None  # It goes on once an operator adds the model again.
            await retry_on_outage(lambda: self._end(ending))
        except LostJobError:
            logger.warning("%s is no longer this runner's", claim.job_id)
        except asyncio.CancelledError:  # The runner is stopping, and another need not wait for the lease to end.
            with suppress(LostJobError, *STORAGE_ERRORS):
                await asyncio.wait_for(self._end(None), HAND_BACK_SECONDS)
            raise

    async def _watch(self) -> Ending:
        """Do the work while renewing the lease, and stop it if the job is cancelled or lost."""
        work, deadline = asyncio.create_task(self._work()), math.inf
        try:
            while not work.done() and time.monotonic() < deadline:
                with suppress(*STORAGE_ERRORS):
                    if await self._renew() and deadline == math.inf:
                        deadline = time.monotonic() + (CANCEL_SECONDS if self._child else 0)
                        self._signal(signal.SIGTERM)
                await asyncio.wait([work], timeout=RENEW_SECONDS)
        finally:
            work.cancel()
            await asyncio.wait([work])
        if work.cancelled():
            return None
        if isinstance(error := work.exception(), Exception) and not isinstance(error, LostJobError):
            return public_error(error)
        return work.result()

    async def _renew(self) -> bool:
        lines = list(self._lines)
        cancel_asked = await self._queue.renew(self._claim, self._stored_lines, lines)
        del self._lines[: len(lines)]
        self._stored_lines += len(lines)
        return cancel_asked

    async def _end(self, ending: Ending) -> None:
        if isinstance(ending, InternalServerError):
            logger.warning("%s crashed: %s", self._claim.job_id, ending)
        await self._renew()
        await self._queue.shut_out(self._claim)
        await self._clear(only_earlier=False)
        await self._queue.end(self._claim, ending)

    async def _clear(self, only_earlier: bool = True) -> None:
        claim = self._claim
        await self._core.leftovers.clear(claim.job_id, claim.attempt, claim.earlier_runs, only_earlier)

    async def _work(self) -> Ending:
        if self._claim.attempt > 1:
            self._lines.append(f"attempt {self._claim.attempt} goes on from the last save")
        await retry_on_outage(self._clear)
        with scratch_folder() as scratch:
            await retry_on_outage(lambda: asyncio.to_thread(self._fetch, scratch), self._tell_of_outage)
            async with _private_port(self._core) as port:
                return await self._run_child(scratch, port)

    async def _tell_of_outage(self, cause: str) -> None:
        """The job counts as running meanwhile, and a full TMPDIR or a lost blob does not mend itself."""
        if cause != self._outage:
            self._outage = cause
            self._lines.append(printable(f"waiting for the runner to fetch the job's data: {cause}"))

    def _fetch(self, scratch: Path) -> None:
        claim = self._claim
        (scratch / REQUEST).write_bytes(claim.request)
        if claim.folder_blob:
            (scratch / FOLDER).write_bytes(self._blobs.get(claim.folder_blob))
        with (scratch / DATA).open("wb") as data:
            data.writelines(map(self._blobs.get, claim.pieces))

    async def _run_child(self, scratch: Path, port: int) -> Ending:
        command = [sys.executable, "-P", tether.__file__, str(os.getpid()), ""]
        command += [sys.executable, "-P", "-m", f"{__package__}.child", self._claim.job_id]
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        self._child = child = await asyncio.create_subprocess_exec(
            *command, cwd=scratch, env=_environment(scratch), start_new_session=True, limit=16 << 20, **pipes
        )
        assert child.stdin and child.stdout and child.stderr
        order = {"url": f"grpc://127.0.0.1:{port}", "key": self._claim.key, "memory_mib": self._memory_mib}
        child.stdin.write(json.dumps(order).encode() + b"\n")
        reading, ending = asyncio.create_task(self._read_log(child.stderr)), None
        try:
            while (line := await child.stdout.readline()).endswith(b"\n"):
                if "ending" in (message := json.loads(line)):
                    ending = ParseDict(message["ending"], pb.Job())
                else:
                    await self._save(scratch / FOLDER, message["checkpoints"], message["latest"])
                    child.stdin.write(b"\n")
            await child.wait()
        finally:
            self._signal(signal.SIGKILL)
            await child.wait()
            await reading
        if ending is None and child.returncode == -signal.SIGTERM:  # A supervisor may signal all of a service.
            return None
        if ending is None:
            return InternalServerError(f"its process ended with status {child.returncode}; see its log")
        return from_proto(ending.error) if ending.HasField("error") else ending

    async def _save(self, archive: Path, checkpoints: list[str], latest: str) -> None:
        """The recipe waits for this, and only then deletes the checkpoints that the older folder named."""
        if (size := archive.stat().st_size) > MAX_FOLDER_BYTES:
            raise RequestFailedError(f"the recipe's folder takes {size} bytes; the limit is {MAX_FOLDER_BYTES}")
        blob = await retry_on_outage(lambda: asyncio.to_thread(lambda: self._blobs.put("job", archive.read_bytes())))
        await retry_on_outage(lambda: self._queue.save(self._claim, blob, size, checkpoints, latest))
        if self._claim.earlier_runs:
            await retry_on_outage(self._clear)

    async def _read_log(self, stream: asyncio.StreamReader) -> None:
        rest = b""
        while piece := await stream.read(1 << 16):
            *lines, rest = (each[:LINE_BYTES] for each in (rest + piece).split(b"\n"))
            if len(self._lines) < KEPT_LINES:  # There are more only during an outage.
                self._lines += [printable(line.decode(errors="replace")) for line in lines if line.strip()]

    def _signal(self, number: int) -> None:
        if self._child and self._child.returncode is None:
            with suppress(ProcessLookupError):
                self._child.send_signal(number)


@asynccontextmanager
async def _private_port(core: Core) -> AsyncIterator[int]:
    """The gRPC API on loopback, so that the child needs neither the service's address nor trust in its certificate."""
    server = GrpcServer(Gate(core), "127.0.0.1:0", None)
    await server.start()
    try:
        yield server.port
    finally:
        await server.stop()


def _environment(scratch: Path) -> dict[str, str]:
    """It has none of the service's secrets."""
    kept = {name: value for name, value in os.environ.items() if name in ("TZ", "LD_LIBRARY_PATH")}
    return kept | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "PYTHONUTF8": "1",
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "OMP_NUM_THREADS": "1",
        "RAYON_NUM_THREADS": "1",
    }
