"""Runs modules as `python -m` would, in forks of one process that has imported the cookbook's heavy packages.

Each line of standard input is `[log, module, *arguments]` as JSON, and is answered with the fork's process id. The fork
writes its exit code to `LOG.code`.
"""

import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

HEAVY = ("datasets", "tinker", "transformers.models.auto.tokenization_auto", "tinker_cookbook.rl.train")


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"the cookbook's tests may not reach {arguments[0]}")


def run(log, module, *arguments):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.argv, code = [module, *arguments], 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    Path(f"{log}.code").write_text(str(code))
    os._exit(0)


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    for name in HEAVY:
        __import__(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            run(*json.loads(line))
        print(pid, flush=True)
