"""A service whose worker starts vLLM. That is the stand-in, unless TEST_VLLM names a real `vllm` command."""

import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.deployment import wait_for
from tests.support.services import Service

REAL = os.environ.get("TEST_VLLM")
ON_A_CPU = ["env", "VLLM_CPU_KVCACHE_SPACE=1", "VLLM_CPU_OMP_THREADS_BIND=nobind"]
PROGRAM = [*ON_A_CPU, REAL] if REAL else [sys.executable, str(Path(__file__).with_name("vllm_stand_in.py"))]
MAX_RANK = 16


class VllmService(Service):
    """vLLM is its only sampler, so every sample that a test gets has come from there."""

    def __init__(self, model, home, *options, flags=(), max_rank=MAX_RANK):
        command = shlex.join([*PROGRAM, "serve", "--enforce-eager", f"--max-lora-rank={max_rank}", *flags])
        super().__init__(model, home, f"--vllm-command={command}", "--vllm-fallback=none", *options)

    def vllm_processes(self):
        """The keeper, the server, and the server's children."""

        def found():
            with suppress(psutil.NoSuchProcess):
                for child in self.worker().children():
                    if any(word.endswith("keeper.py") for word in child.cmdline()) and child.children():
                        return [child, *child.children(recursive=True)]
            return None

        return wait_for(found)

    def socket(self):
        return Path(self.vllm_processes()[0].cmdline()[-1].removeprefix("--uds="))

    def ask_vllm(self, path):
        """Without the key."""
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(self.socket()))) as client:
            return client.get(f"http://localhost{path}")

    def vllm_metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.ask_vllm("/metrics").text, re.M)))


def have_ended(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))
