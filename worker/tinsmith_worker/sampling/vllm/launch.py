"""The command line and the environment of a vLLM that the worker starts."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from tinsmith_store.process.settings import VllmSettings
from tinsmith_store.workers.identities import pinned_revision

from ...engine import Engine
from ...engine.model.loading import weight_files
from .base import Base
from .client import UnservedError

ENVIRONMENT = {
    # By default it reports usage to an outside host, and opens a socket towards a public address to learn its own.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
FLAGS: dict[str, list[str]] = {
    "--enable-lora": [],
    "--logprobs-mode": ["processed_logprobs"],
    "--generation-config": ["vllm"],
    "--enable-prompt-tokens-details": [],
    "--disable-uvicorn-access-log": [],
    "--max-loras": ["8"],
    "--max-lora-rank": ["64"],
    "--max-logprobs": ["256"],
}
SECRETS = "TINSMITH_", "AWS_", "HF_TOKEN"
TUNING = "PYTHONPATH", "PYTORCH_ALLOC_", "PYTORCH_CUDA_ALLOC_", "GLIBC_TUNABLES"
TORCHRUN = "TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
WORKERS_OWN = (*SECRETS, *TUNING, *TORCHRUN)
"""The beginnings of the variables that vLLM does not inherit."""
GPU_MARGIN = 0.05
"""Of a shared GPU, for what CUDA takes in each process beside torch's tensors."""


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]

    @classmethod
    def of(cls, settings: VllmSettings, engine: Engine, base: Base, ranks: int) -> "Launch":
        # The very files that the engine has loaded, so that vLLM needs no hub.
        folder = weight_files(base.name, pinned_revision(base.identity))[0].parent.absolute()
        # Without lm_head, since vLLM scores prompts wrongly once that can take adapters.
        sites = [site for site in engine.sites if site.part != "unembed"]
        flags = FLAGS | {
            "--served-model-name": [base.name],
            "--dtype": [str(engine.model.dtype).removeprefix("torch.")],
            "--max-model-len": [str(engine.context_length)],
            "--max-num-seqs": [str(settings.vllm_samples)],
            "--lora-target-modules": sorted(
                {"experts" if site.experts else site.name.split(".")[-1] for site in sites}
            ),
        }
        flags |= {"--skip-tokenizer-init": []} if engine.tokenizer is None else {}
        flags |= {"--enable-mixed-moe-lora-format": []} if any(site.experts for site in sites) else {}
        environment = {name: value for name, value in os.environ.items() if not name.startswith(WORKERS_OWN)}
        words = shlex.split(settings.vllm_command or "")
        if (device := engine.model.device).type == "cuda" and not settings.names_vllm_gpus:
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
            share = torch.cuda.get_per_process_memory_fraction(device.index)
            environment["CUDA_VISIBLE_DEVICES"], left = place(gpus, device.index or 0, ranks, share)
            flags |= {"--gpu-memory-utilization": [f"{left:.2f}"]} if left else {}
        return cls(command_line(words, folder, flags), environment | ENVIRONMENT)

    def at(self, socket: Path, key: str) -> tuple[list[str], Mapping[str, str]]:
        """vLLM asks for its key on some routes only, and others can load adapters too. So it gets no port at all."""
        return [*self.command, "--host=127.0.0.1", f"--uds={socket}"], self.environment | {"VLLM_API_KEY": key}


def command_line(words: list[str], model: Path, flags: Mapping[str, list[str]]) -> list[str]:
    """The operator's words, with the model and those of the flags that they do not set."""
    given = {word.partition("=")[0].replace("_", "-").replace("--no-", "--") for word in words}
    added = [word for flag, values in flags.items() if flag not in given for word in (flag, *values)]
    if "serve" not in words:
        return [*words, f"--model={model}", *added]
    after = words.index("serve") + 1
    return [*words[:after], str(model), *words[after:], *added]


def place(visible: str, first: int, ranks: int, share: float) -> tuple[str, float | None]:
    """vLLM's GPUs, and its share of their memory if the engine is on them too. `share` is the engine's own limit.

    An engine without a limit grows into all of its GPUs, and would take the memory of a vLLM that restarts. This
    assumes that no other worker uses the visible GPUs, so a service with several asks `VllmSettings.vllm_clash` first.
    """
    gpus = visible.split(",")
    if share < 1 - 2 * GPU_MARGIN:
        return ",".join(gpus[first : first + ranks]), 1 - share - GPU_MARGIN
    if spare := gpus[first + ranks :]:
        return ",".join(spare), None
    raise UnservedError(
        "the worker's own engine leaves it no GPU. Give the worker --device cpu, or limit its share of the GPU with "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True,per_process_memory_fraction:0.45"
    )
