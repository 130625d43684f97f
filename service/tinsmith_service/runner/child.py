"""The process that runs a job's recipe, as an ordinary client of the service with the job's key.

A tenant's rows, template and answers are worked on only here. The process reads its order from stdin, and writes a line
of JSON to stdout for each save and for its ending. Whatever it prints becomes the job's log.
"""

import json
import os
import re
import resource
import sys
import zipfile
from pathlib import Path
from typing import IO

from google.protobuf.json_format import MessageToDict

import tinsmith
from tinsmith.recipes.jobs import packing
from tinsmith.recipes.parts import Outcome, folder, scope
from tinsmith.recipes.registry import RECIPES
from tinsmith.v1 import jobs_pb2 as pb

from .layout import DATA, FOLDER, REQUEST

_PATH = re.compile(r'"(tinsmith://[^"\\]+)"')
MESSAGE_CHARACTERS = 4000


def main(job_id: str) -> None:
    runner = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    order, ending = json.loads(sys.stdin.readline()), pb.Job()
    # Unlike the address space, this leaves out what threads' allocators reserve and never touch.
    resource.setrlimit(resource.RLIMIT_DATA, (order["memory_mib"] << 20,) * 2)
    try:
        with tinsmith.ServiceClient({"job": job_id}, base_url=order["url"], api_key=order["key"]) as service:
            outcome = _train(job_id, service, runner)
        result = {name: getattr(outcome, name) for name in ("steps", "metrics", "best_path", "stopped")}
        ending = pb.Job(checkpoint_path=outcome.path, result=pb.JobResult(**result))
    except (Exception, KeyboardInterrupt) as error:
        ending.error.CopyFrom(_public(error, order["memory_mib"]).to_proto())
    print(json.dumps({"ending": MessageToDict(ending)}), file=runner)
    os._exit(0)  # A normal exit would wait for rewards that are still being computed.


def _train(job_id: str, service: tinsmith.ServiceClient, runner: IO[str]) -> Outcome:
    request = pb.CreateJobRequest.FromString(Path(REQUEST).read_bytes())
    config = packing.unpack(request, Path(DATA), Path())
    if Path(FOLDER).exists():
        zipfile.ZipFile(FOLDER).extractall(config.out)
    folder.after_save.append(lambda saved: _store(config.out, saved, runner))
    with scope.within(name=request.name, sweep=request.sweep or None, series=job_id):
        return RECIPES[request.recipe][1](config, service)


def _store(out: Path, saved: folder.Folder, runner: IO[str]) -> None:
    """Have the runner store the whole of `out`, in which a pipeline has several folders, and wait until it has."""
    with zipfile.ZipFile(FOLDER, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(out.rglob("*")):
            if path.name != folder.LOCK:
                archive.write(path, path.relative_to(out))
    named = {path for state in out.rglob("state.json") for path in _PATH.findall(state.read_text())}
    latest = next(iter(saved.saved.get("checkpoints", {}).values()), "")
    print(json.dumps({"checkpoints": sorted(named), "latest": latest}), file=runner)
    if not sys.stdin.readline():
        os._exit(1)


def _public(error: BaseException, memory_mib: int) -> tinsmith.TinsmithError:
    if isinstance(error, KeyboardInterrupt):  # Unless the job was cancelled, it goes on as after an outage.
        return tinsmith.APIConnectionError("its process was told to stop")
    if isinstance(error, MemoryError):
        return tinsmith.RequestFailedError(f"the job needs more than the {memory_mib} MiB of memory that it may have")
    if not isinstance(error, tinsmith.TinsmithError):
        sys.excepthook(type(error), error, error.__traceback__)
        error = tinsmith.InternalServerError(f"its recipe raised {type(error).__name__}: {error}")
    error.message = error.message[:MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
    return error


if __name__ == "__main__":
    main(sys.argv[1])
