"""Settings, in the groups that commands take. A field `some_name` is the flag `--some-name`."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from tinsmith.protocol.local import DEFAULT_GRPC_PORT, default_home

from ..log_lines import FORMATS, LEVELS
from .kinds import (
    BASE_WEIGHTS,
    COUNT,
    DTYPE,
    FILE,
    FOLDER,
    PARALLEL,
    PORT,
    QUANTIZE,
    RANKS,
    ROLE,
    SECONDS,
    Number,
    Url,
    setting,
)


@dataclass(frozen=True)
class ModelSettings:
    model: tuple[str, ...] = setting(
        click.STRING,
        (),
        "A base model, from the Hugging Face hub or a folder.",
        multiple=True,
        metavar="NAME_OR_FOLDER",
    )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.model))

    def require_some(self) -> tuple[str, ...]:
        if not self.model:
            raise click.UsageError("name a base model with --model, TINSMITH_MODEL, or `model` in the --config file")
        return self.names


@dataclass(frozen=True)
class LogSettings:
    """Every server command takes these."""

    log_format: str = setting(click.Choice(FORMATS), "text", "With json, each line is one object.")
    log_level: str = setting(click.Choice(LEVELS), "info", "With debug, every operation gets a line.")


@dataclass(frozen=True)
class HomeSettings:
    home: Path = setting(FOLDER, default_home, "Where all data and the admin key are kept.", show_default="~/.tinsmith")


@dataclass(frozen=True)
class HostSettings:
    host: str = setting(click.STRING, "127.0.0.1", "The address to listen on.")


@dataclass(frozen=True)
class ListenSettings(HostSettings):
    http_port: int = setting(PORT, 8700, "0 picks a free port.")
    grpc_port: int = setting(PORT, DEFAULT_GRPC_PORT, "0 picks a free port.")
    tls_cert: Path | None = setting(FILE, None, "A PEM certificate chain. With it, both ports speak only TLS.")
    tls_key: Path | None = setting(FILE, None, "Its PEM private key, without a passphrase.")
    public_url: str | None = setting(
        Url("https://tinsmith.example.com", "http", "https"),
        None,
        "Where agents reach the HTTP port, if a proxy gives it another host or port.",
    )
    sample_mib: int = setting(COUNT, 512, "Memory for samples at work and their results. Half as much may queue.")

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise click.UsageError("TLS needs both --tls-cert and --tls-key")


@dataclass(frozen=True)
class IdleSettings:
    sampler_idle_seconds: float = setting(SECONDS, 3600.0, "When an unused, unnamed sampler closes.")
    run_idle_seconds: float = setting(SECONDS, 600.0, "When a run whose client is silent stops counting as open.")

    @property
    def sweep_seconds(self) -> float:
        return min(60, self.sampler_idle_seconds / 2, self.run_idle_seconds / 2)


@dataclass(frozen=True)
class Retention(IdleSettings):
    result_seconds: float = setting(SECONDS, 24 * 3600.0, "How long an operation's result can be fetched.")
    journal_seconds: float = setting(SECONDS, 7 * 24 * 3600.0, "How long a finished operation stays known.")
    # The minimum exceeds the longest lease, so a frozen worker is fenced off before the blobs it wrote are deleted.
    blob_grace_seconds: float | None = setting(
        Number(300), None, "How long a stored file outlives its last use.", show_default="by its kind, up to 600"
    )
    stray_seconds: float | None = setting(
        Number(300), None, "When a stored file that this database never wrote is deleted.", show_default="never"
    )


@dataclass(frozen=True)
class JobSettings:
    job_slots: int = setting(COUNT, 8, "Jobs that this process runs at once. The others wait.")
    tenant_jobs: int = setting(COUNT, 4, "Jobs of one tenant that run at once, on the whole service.")
    job_mib: int = setting(click.IntRange(512, 2**40), 4096, "The most memory for the process of a job's recipe.")
    job_lease_seconds: float = setting(Number(2, 600), 30.0, "A runner that is silent this long loses its jobs.")


@dataclass(frozen=True)
class VllmSettings:
    """They name a program to run and an address to call, so no request may set them. The key is in VLLM_API_KEY."""

    vllm_command: str | None = setting(
        click.STRING, None, "Sample on a vLLM that this starts, such as 'vllm serve'.", metavar="COMMAND"
    )
    vllm_url: str | None = setting(
        Url("http://127.0.0.1:8000", "http", "https"), None, "Sample on the vLLM that runs here."
    )
    vllm_folder: str | None = setting(
        click.Path(exists=True, file_okay=False, writable=True),
        None,
        "Where adapters are written for vLLM, which must see it at the same path.",
        show_default="a temporary one, with --vllm-command",
    )
    vllm_fallback: str = setting(
        click.Choice(["engine", "none"]), "engine", "What samples where vLLM cannot. With none, that is refused."
    )
    vllm_routing: str = setting(
        click.Choice(["replay", "free"]), "replay", "With free, vLLM serves draws without their record of experts."
    )
    vllm_samples: int = setting(COUNT, 256, "Samples that the worker has on vLLM at once.")
    vllm_tolerance: float | None = setting(
        Number(0, 1, min_open=True),
        None,
        "The most that vLLM's logprobs may differ from the engine's, on average, in the check.",
        show_default="0.001 in float32, else 0.15",
    )
    vllm_wait_seconds: float = setting(
        SECONDS, 900.0, "How long the worker and its samples wait for a vLLM that is missing, or whose start hangs."
    )

    @property
    def uses_vllm(self) -> bool:
        return bool(self.vllm_command or self.vllm_url)

    @property
    def names_vllm_gpus(self) -> bool:
        return "CUDA-VISIBLE-DEVICES" in self._vllm_flags()

    def vllm_clash(self, workers: int, samplers: int) -> str | None:
        """Why so many workers, of which `samplers` sample, cannot share these settings on one machine.

        A worker chooses its vLLM's GPUs as if it were alone, so among several the operator must choose.
        """
        if not self.vllm_command or workers < 2:
            return None
        missing = [] if self.names_vllm_gpus else ["begin it with `env CUDA_VISIBLE_DEVICES=...` to name vLLM's GPUs"]
        if samplers > 1 and "--gpu-memory-utilization" not in self._vllm_flags():
            missing.append(f"add --gpu-memory-utilization with the share of each of the {samplers} vLLMs")
        if not missing:
            return None
        return (
            f"with {workers} workers on this machine, --vllm-command could take GPU memory that another worker needs; "
            f"{', and '.join(missing)}. Or run each `tinsmith worker` of a cluster with its own CUDA_VISIBLE_DEVICES"
        )

    def _vllm_flags(self) -> set[str]:
        return {word.partition("=")[0].replace("_", "-") for word in shlex.split(self.vllm_command or "")}

    def __post_init__(self) -> None:
        if self.vllm_command and self.vllm_url:
            raise click.UsageError("give either --vllm-command or --vllm-url")
        if self.vllm_fallback == "none" and not self.uses_vllm:
            raise click.UsageError("--vllm-fallback none needs --vllm-command or --vllm-url")
        if self.vllm_url and not self.vllm_folder:
            raise click.UsageError("--vllm-url needs --vllm-folder, a folder that the worker writes and vLLM reads")
        if self.vllm_url and "@" in urlsplit(self.vllm_url).netloc:
            raise click.UsageError("--vllm-url would show its password in logs; put vLLM's key in VLLM_API_KEY")
        try:
            flags = self._vllm_flags()
        except ValueError as error:
            raise click.UsageError(f"--vllm-command is not a command line: {error}") from None
        if self.vllm_command and not flags:
            raise click.UsageError("--vllm-command names no program")
        if taken := sorted(flags & {"--api-key", "--grpc-port", "--host", "--model", "--port", "--uds"}):
            raise click.UsageError(
                f"--vllm-command cannot have {taken[0]}: the worker chooses the model and the socket"
            )


@dataclass(frozen=True)
class WorkerSettings(VllmSettings):
    snapshot_seconds: float | None = setting(
        SECONDS, None, "A run's compute time between snapshots.", show_default="2 to 30, by the state's size"
    )
    resident_runs: int = setting(COUNT, 16, "Runs whose state is on the device.")
    offload_mib: float | None = setting(
        Number(0, 2**40),
        None,
        "Host memory for the state of further runs. The rest is in storage.",
        show_default="0 on a CPU, else a quarter of host memory",
    )


@dataclass(frozen=True)
class EngineSettings:
    """None lets the engine choose."""

    device: str | None = setting(
        click.STRING, None, "A torch device, such as cuda:1.", show_default="cuda if present, else cpu"
    )
    dtype: str | None = setting(DTYPE, None, "Of the base model.", show_default="by device")
    quantize: str | None = setting(
        QUANTIZE, None, "Keep the base model's linear layers and experts in 8 or 4 bits.", show_default="no"
    )
    ranks: int | None = setting(
        RANKS,
        None,
        "Processes that share the model, each with a device of its own.",
        show_default="1, or as many as torchrun started",
    )
    parallel: str | None = setting(
        PARALLEL,
        None,
        "With tensor, the ranks compute each pass together. With data, each has its own.",
        show_default="tensor",
    )
    tensor_ranks: int | None = setting(
        RANKS, None, "With --parallel data, how many ranks compute each pass together.", show_default="1"
    )
    base_weights: str | None = setting(
        BASE_WEIGHTS,
        None,
        "With --parallel data, whether each rank has a copy of the base model, or a shard.",
        show_default="replicated if that fits",
    )
    pass_tokens: int | None = setting(COUNT, None, "New tokens in one pass.", show_default="by device")
    kv_cache_tokens: int | None = setting(
        click.IntRange(2), None, "A fixed size for the KV cache.", show_default="by memory, and on a GPU by demand"
    )
    activation_mib: int | None = setting(
        click.IntRange(1, 2**40),
        None,
        "What a training pass may keep. One that needs more recomputes layers.",
        show_default="by memory",
    )
    revision: tuple[str, ...] = setting(
        click.STRING,
        (),
        "A branch, tag or commit of a model from the hub.",
        multiple=True,
        metavar="[MODEL@]REVISION",
        show_default="the commit that the service first loaded",
    )
    accept_base: tuple[str, ...] = setting(
        click.STRING,
        (),
        "Go on with a base model that has changed. The refusal to load it gives the value.",
        multiple=True,
        metavar="OLD:NEW",
    )

    def __post_init__(self) -> None:
        for change in self.accept_base:
            if not re.fullmatch(r"[0-9a-f]+:[0-9a-f]+", change):
                raise click.UsageError(f"--accept-base is {change!r}; it takes OLD:NEW, as a worker's refusal gives it")

    def revision_of(self, model: str) -> str | None:
        given = dict(each.rpartition("@")[::2] for each in self.revision)
        return given.get(model) or given.get("")


@dataclass(frozen=True)
class PoolSettings:
    database_pool: int = setting(COUNT, 10, "The most connections that a process opens. A worker's lease adds one.")


@dataclass(frozen=True)
class StoreSettings(PoolSettings):
    database_url: str = setting(
        Url("postgresql://USER:PASSWORD@HOST/DATABASE", "postgresql", "postgres", needs_host=False),
        "",
        "PostgreSQL, as postgresql://USER:PASSWORD@HOST/DATABASE.",
        required=True,
    )
    s3_url: str = setting(Url("s3://BUCKET/PREFIX", "s3"), "", "For files, as s3://BUCKET/PREFIX.", required=True)
    s3_endpoint_url: str | None = setting(Url("https://HOST:PORT", "http", "https"), None, "Unless it is AWS.")


@dataclass(frozen=True)
class RedisSettings:
    redis_url: str = setting(
        Url("redis://:PASSWORD@HOST:6379/0", "redis", "rediss"), "", "As redis://:PASSWORD@HOST:6379/0.", required=True
    )


def _optional(group: Any, name: str) -> Any:
    metadata = group.__dataclass_fields__[name].metadata
    return field(default=None, metadata={**metadata, "click": metadata["click"] | {"required": False}})


@dataclass(frozen=True)
class DoctorSettings:
    device: str | None = _optional(EngineSettings, "device")
    dtype: str | None = _optional(EngineSettings, "dtype")
    quantize: str | None = _optional(EngineSettings, "quantize")
    database_url: str | None = _optional(StoreSettings, "database_url")
    redis_url: str | None = _optional(RedisSettings, "redis_url")
    s3_url: str | None = _optional(StoreSettings, "s3_url")
    s3_endpoint_url: str | None = _optional(StoreSettings, "s3_endpoint_url")


@dataclass(frozen=True)
class LeaseSettings:
    lease_seconds: float = setting(Number(1, 120), 8.0, "A worker that is silent this long loses its runs.")
    drain_seconds: float = setting(SECONDS, 60.0, "After SIGTERM, the most time to hand runs over and end samples.")


@dataclass(frozen=True)
class RoleSettings:
    role: str = setting(ROLE, "both", "Which work it takes.")


@dataclass(frozen=True)
class ProbeSettings(HostSettings):
    health_port: int | None = setting(PORT, None, "Serve /healthz, /readyz and /metrics here.", show_default="off")


@dataclass(frozen=True)
class LocalClusterSettings(PoolSettings):
    workers: int = setting(COUNT, 1, "Workers for each model.")
    samplers: int = setting(click.IntRange(0), 0, "Further workers for each model, which take over all sampling.")
