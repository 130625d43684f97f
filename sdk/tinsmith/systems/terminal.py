"""Makes the command behave on Windows as it does elsewhere."""

import errno
import io
import os
import signal
import socket
import sys
import threading
import time

GRACE_SECONDS = 3


def use_utf8() -> None:
    """Pipes and files would get the legacy code page, which lacks most characters, and a CR before each LF."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
    if isinstance(sys.stdin, io.TextIOWrapper):  # PowerShell may put a byte-order mark before what it pipes.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors=sys.stdin.errors)


def is_broken_pipe(error: OSError) -> bool:
    """Windows reports a closed pipe as EINVAL, which has other causes too. Only then does a flush fail again."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For Python's own flush at the exit.
            return True
    return error.errno == errno.EPIPE


def leave_on_second_interrupt(code: int) -> None:
    """End the process soon after a second Ctrl-C, even if the main thread is in a wait that Windows does not break."""
    if threading.current_thread() is not threading.main_thread():
        return
    heard, told = socket.socketpair()
    told.setblocking(False)
    signal.set_wakeup_fd(told.detach())

    def watch() -> None:
        for _ in range(2):
            heard.recv(1)
        time.sleep(GRACE_SECONDS)
        os._exit(code)

    threading.Thread(target=watch, name="interrupts", daemon=True).start()
