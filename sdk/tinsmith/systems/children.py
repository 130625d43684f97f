"""Child processes that the terminal's Ctrl-C does not reach, and that do not outlive their parent."""

import ctypes
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

APART: dict[str, Any]
"""Arguments of `Popen` that keep Ctrl-C from the child, so that the parent can end its step and save."""

if sys.platform == "win32":
    APART = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    APART = {"start_new_session": True}

_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101


class _Limits(ctypes.Structure):
    """Windows' JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("others", ctypes.c_uint64 * 15))


@contextmanager
def job_object(pid: int) -> Iterator[None]:
    """Windows kills that process, and all that it starts from now on, when this block or our own process ends.

    Ask the child for its id. In a virtual environment `Popen.pid` is only that of a launcher.
    """
    if sys.platform != "win32":
        raise NotImplementedError
    kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p

    def checked(result: int | None) -> int:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    @contextmanager
    def handle(number: int | None) -> Iterator[ctypes.c_void_p]:
        opened = ctypes.c_void_p(checked(number))
        try:
            yield opened
        finally:
            kernel.CloseHandle(opened)

    with handle(kernel.CreateJobObjectW(None, None)) as job:
        limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
        checked(kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)))
        with handle(kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)) as process:
            checked(kernel.AssignProcessToJobObject(job, process))
        yield
