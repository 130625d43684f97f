"""Puts faults into a service's own processes. Python loads this at start-up wherever its folder is on PYTHONPATH.

Files in the folder `$FAULTS` say what to do:

| `full-disk`  | Every blob write fails half way with ENOSPC |
| `PID.POINT`  | That process kills itself when it next gets to the point, and removes the file |
| `slow-join`  | A starting worker does not join the service |
| `slow-load`  | A starting worker does not get its engine ready |
| `deadly`     | A worker kills itself on any training or sampling job that starts with the token in the file |
| `fastest`    | A starting worker chooses a kernel, of which this one is faster, and adds it to `chosen` |
"""

import errno
import functools
import inspect
import os
import signal
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = Path(os.environ.get("FAULTS", os.devnull))  # Jobs and sandboxes inherit only the import path.


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def reach(point):
    if (path := FOLDER / f"{os.getpid()}.{point}").exists():
        path.unlink()
        die()


def wrap(owner, name, before=None, after=None):
    """`before` and `after` get the call's arguments."""
    method = getattr(owner, name)
    before, after = (hook or (lambda *_: None) for hook in (before, after))

    def plain(*args, **kwargs):
        before(*args)
        result = method(*args, **kwargs)
        after(*args)
        return result

    async def awaited(*args, **kwargs):
        before(*args)
        result = await method(*args, **kwargs)
        after(*args)
        return result

    setattr(owner, name, functools.wraps(method)(awaited if inspect.iscoroutinefunction(method) else plain))


def linger(fault):
    while (FOLDER / fault).exists():
        time.sleep(0.02)


def in_blobs(module):
    put = module.Blobs.put

    def faulty(self, label, data):
        def pieces():
            for piece in [data] if isinstance(data, bytes) else data:
                yield piece
                if (FOLDER / "full-disk").exists():
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                reach(f"writing-{label}")

        key = put(self, label, pieces())
        reach(f"written-{label}")
        return key

    module.Blobs.put = faulty


def in_lease(module):
    def at_update(point):
        return lambda lease, operation, *_: operation.kind == "optim_step" and reach(point)

    wrap(module.RunLease, "finish", at_update("updated"), at_update("recorded"))


def in_engine(module):
    def check(engine, job):
        tokens = job.prompt if hasattr(job, "prompt") else job.datums[0].tokens
        if (path := FOLDER / "deadly").exists() and str(tokens[0]) == path.read_text():
            die()

    wrap(module.Engine, "submit", check)
    wrap(module.Engine, "__init__", lambda *_: linger("slow-load"))


def in_membership(module):
    wrap(module.Membership, "join", lambda *_: linger("slow-join"))


def in_registry(module):
    def choose(kernels, *_):
        if (path := FOLDER / "fastest").exists():
            kernels.choices._timed = True  # As on a GPU.
            names = {name: name for name in ("ours", "theirs")}
            chosen = kernels.choices.choose("kernel", names, str, lambda name: 1 + (name != path.read_text()))
            with (FOLDER / "chosen").open("a") as file:
                print(chosen, file=file)

    wrap(module.Kernels, "__init__", after=choose)


def in_trainer(module):
    wrap(module, "run_pass", after=lambda *_: reach("training"))  # The gradient is computed, and nobody knows.


def in_sampler(module):
    wrap(module.Sampler, "step", after=lambda *_: reach("sampling"))


def in_operations(module):
    wrap(module.Operations, "submit", after=lambda *_: reach("journalled"))


def in_ledger(module):
    wrap(module.Ledger, "count", after=lambda *_: reach("counted"))


PATCHES = {
    "tinsmith_store.blobs.base": in_blobs,
    "tinsmith_store.runs.lease": in_lease,
    "tinsmith_worker.engine.engine": in_engine,
    "tinsmith_worker.recovery.membership": in_membership,
    "tinsmith_worker.engine.kernels.registry": in_registry,
    "tinsmith_worker.engine.training.trainer": in_trainer,
    "tinsmith_worker.engine.sampling.sampler": in_sampler,
    "tinsmith_service.core.training.operations": in_operations,
    "tinsmith_service.core.sampling.ledger": in_ledger,
}


class Finder:
    """Waits for the process's own imports, so that its start-up keeps its order."""

    def find_spec(self, name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        wrap(spec.loader, "exec_module", after=PATCHES[name])
        return spec


is_worker = sys.orig_argv[3:4] in (["tinsmith_worker"], ["tinsmith_worker.ranks"])
is_worker |= sys.orig_argv[2:5] == ["-m", "tinsmith", "worker"]
if is_worker and "WARM_START_SOCKET" in os.environ:
    import warm_start

    warm_start.stand_in()
sys.meta_path.insert(0, Finder())
