"""Starts tests' workers as forks of a process that has imported torch, which is nine tenths of a worker's start.

The process that the service or the test started stays as a stand-in: it passes on SIGTERM and SIGINT, takes its worker
with it if it is killed, and ends as its worker does. `$FAULTS/PID.worker` names the worker. Tinsmith's own modules are
imported after the fork. tests/service/test_serve.py and the fault run start their workers cold.
"""

import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

VARIABLE = "WARM_START_SOCKET"


def stand_in():
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        inherited = [fd for fd in range(256) if fd != server.fileno() and Path(f"/proc/self/fd/{fd}").exists()]
        server.connect(os.environ[VARIABLE])
        request = {"argv": sys.orig_argv, "environment": dict(os.environ), "cwd": str(Path.cwd()), "fds": inherited}
        socket.send_fds(server, [json.dumps(request).encode()], inherited)
        for fd in inherited[3:]:
            os.close(fd)
        worker = int(server.recv(32))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: os.kill(worker, number))
        Path(os.environ["FAULTS"], f"{os.getpid()}.worker").write_text(str(worker))
        if (code := int(server.recv(32))) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(code)


def serve(listener):
    """Until its standard input closes."""
    from tinsmith_worker.host.process import importing_torch

    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Any other way of looking for a GPU spoils it for forks.
    with importing_torch(os.environ.get("TEST_DEVICE", "cpu")):
        for name in ("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"):
            __import__(name)
        for name in (
            "sqlalchemy.dialects.postgresql",
            "sqlalchemy.orm",
            "psycopg",
            "boto3",
            "celery.app",
            "redis.asyncio",
            "prometheus_client",
        ):
            __import__(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                watch(client)


def watch(client):
    message, fds, _, _ = socket.recv_fds(client, 1 << 20, 64)
    if not message:
        os._exit(0)
    if (worker := os.fork()) == 0:
        client.close()
        become_worker(json.loads(message), fds)
    for fd in fds:
        os.close(fd)
    with suppress(OSError):
        client.send(b"%d" % worker)
        select.select([client, os.pidfd_open(worker)], [], [])
    os.kill(worker, signal.SIGKILL)  # Of no effect if it has ended, since it is not yet reaped.
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with suppress(OSError):
        client.send(b"%d" % code)
    os._exit(0)


def become_worker(request, fds):
    import fcntl

    import torch

    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, 256) for fd in fds]  # Out of the way of the numbers that they are to have.
    for fd in fds:
        os.close(fd)
    for fd, number in zip(moved, request["fds"], strict=True):
        os.dup2(fd, number)
        os.close(fd)
    kept = {name: os.environ[name] for name in ("GLIBC_TUNABLES", "PYTORCH_CUDA_ALLOC_CONF") if name in os.environ}
    os.environ.clear()
    os.environ.update(request["environment"], **kept)
    os.chdir(request["cwd"])
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count())))
    runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))
    module, *arguments = request["argv"][request["argv"].index("-m") + 1 :]
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    sys.exit()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
