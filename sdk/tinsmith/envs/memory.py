"""A bound on the memory of all of a sandbox's processes together.

A cgroup would need root or systemd's help, so this reads /proc, many times a second.
"""

import ctypes
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .syscalls import number_of

POLL_SECONDS = 0.01
# Estimated kernel memory for each socket and each file, which no process's figures include.
SOCKET_KIB, FILE_KIB = 1024, 1
_KCMP_VM = 1


class _Process(NamedTuple):
    thread: int
    """The id of a live thread, since the main thread may exit before the others."""
    parent_thread: int
    tables_kib: int
    pages_kib: int


@contextmanager
def bounded(process: "subprocess.Popen[bytes]", limit_mib: int, folders: Sequence[str]) -> Iterator[threading.Event]:
    """Kills bubblewrap once its descendants use more than `limit_mib`, and sets the event that it yields."""
    done, exceeded = threading.Event(), threading.Event()

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            # Measure twice, since pages that move between processes during a reading are counted double.
            if all(_holds_more(process.pid, limit_mib << 10, folders) for _ in range(2)):
                exceeded.set()
                process.kill()
                return

    (watcher := threading.Thread(target=watch, name="sandbox-memory", daemon=True)).start()
    try:
        yield exceeded
    finally:
        done.set()
        watcher.join()


def can_count() -> bool:
    return Path("/proc/thread-self/children").exists()


def _holds_more(root: int, limit_kib: int, folders: Sequence[str]) -> bool:
    # The first two processes are bubblewrap's own, and see the host's folders while they set up.
    if len(family := _family(root)) < 3:
        return False
    limit_kib -= _kernel_kib(family[2].thread, folders)
    if sum(each.tables_kib + each.pages_kib for each in family) <= limit_kib:
        return False
    return sum(map(_own_kib, family)) > limit_kib


def _family(root: int) -> list[_Process]:
    """`root` and its descendants, parents first. Orphans are included, since the sandbox's own init adopts them."""
    family, waiting = [], [(root, 0)]
    for pid, parent_thread in waiting:
        living = None
        with suppress(OSError):
            for thread in (int(each.name) for each in Path(f"/proc/{pid}/task").iterdir()):
                waiting += [(int(child), thread) for child in _read(f"{pid}/task/{thread}/children").split()]
                if not living and (tables := _kib(status := _read(f"{thread}/status"), b"VmPTE")):
                    living = _Process(thread, parent_thread, tables, _kib(status, b"RssAnon|VmSwap"))
        if living:
            family.append(living)
    return family


def _own_kib(process: _Process) -> int:
    """A process's memory, without double-counting what `fork` and `vfork` share. Reading it takes milliseconds."""
    arguments = number_of("kcmp"), process.thread, process.parent_thread, _KCMP_VM, 0, 0
    if ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) == 0:
        return 0
    shares = _kib(_read(f"{process.thread}/smaps_rollup"), b"Pss_Anon|SwapPss")
    return process.tables_kib + (shares or _kib(_read(f"{process.thread}/status"), b"RssAnon|VmSwap"))


def _kernel_kib(thread: int, folders: Sequence[str]) -> int:
    if sys.platform != "linux":
        raise NotImplementedError
    sockets, files = re.match(rb"sockets: used (\d+)", _read(f"{thread}/net/sockstat")), 0
    with suppress(OSError):
        files = sum(disk.f_files - disk.f_ffree for disk in (os.statvfs(f"/proc/{thread}/root{f}") for f in folders))
    return (int(sockets[1]) if sockets else 0) * SOCKET_KIB + files * FILE_KIB


def _kib(text: bytes, names: bytes) -> int:
    return sum(map(int, re.findall(rb"\n(?:%s):\s+(\d+) kB" % names, text)))


def _read(path: str) -> bytes:
    """Empty if the process has ended."""
    try:
        return Path("/proc", path).read_bytes()
    except OSError:
        return b""
