"""Runs vLLM for as long as the worker lives: `python keeper.py FOLDER COMMAND...`.

The worker holds the other end of this script's standard input, which therefore closes however the worker ends. The
script leads a process group, so that it can end vLLM's own children too. It imports nothing of Tinsmith.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 3


def main(folder: str, *command: str) -> None:
    try:
        server, over = subprocess.Popen(command, stdin=subprocess.DEVNULL), threading.Event()

        def wait_for_server() -> None:
            code = server.wait()
            with suppress(OSError):
                print(f"it ended with {f'signal {-code}' if code < 0 else f'exit code {code}'}", flush=True)
            over.set()

        def wait_for_worker() -> None:
            os.read(sys.stdin.fileno(), 1)
            over.set()

        for wait in (wait_for_server, wait_for_worker):
            threading.Thread(target=wait, daemon=True).start()
        over.wait()
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", flush=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
