"""Descriptions of tenants, keys, usage, models and workers. Times are in UTC."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

Role = Literal["admin", "member", "read-only"]


@dataclass(frozen=True)
class Quotas:
    """A tenant's limits. One that is None does not apply."""

    tokens_per_day: int | None = None
    """Prefill, sampled and trained tokens together, from midnight UTC."""
    open_runs: int | None = None
    """Runs that are neither deleted nor released."""
    queued_tokens: int | None = None
    """The tokens of unfinished operations and samples."""
    storage_bytes: int | None = None
    """The total size of checkpoints, samplers, snapshots, journals and logs."""
    calls_per_second: int | None = None


@dataclass(frozen=True)
class Tenant:
    name: str
    quotas: Quotas
    created_at: datetime


@dataclass(frozen=True)
class ApiKey:
    """A key, without its secret."""

    key_id: str
    tenant: str
    role: Role
    name: str
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    operator: bool = field(default=False, kw_only=True)
    """Whether it is an admin key of the tenant `admin`, and so manages every tenant."""


@dataclass(frozen=True)
class NewApiKey(ApiKey):
    key: str = field(repr=False)
    """The secret. It is shown this once: the service keeps only its hash."""


@dataclass(frozen=True)
class KeyUsage:
    """What one key has used. Only work that succeeded counts."""

    tenant: str
    key_id: str
    key_name: str
    prefill_tokens: int
    sampled_tokens: int
    trained_tokens: int
    stored_bytes: int
    """The size of the checkpoints that this key saved and that still exist, regardless of the period."""


@dataclass(frozen=True)
class AuditEvent:
    time: datetime
    key_id: str | None
    """None if the service itself acted."""
    tenant: str
    action: str
    """OBJECT.VERB, such as `key.revoke`."""
    target: str
    details: dict[str, str]
    key_name: str = ""
    """The acting key's label. Only operators see that of an operator's key."""
    by_operator: bool = False
    target_name: str = ""
    """The label of a target that is a key."""


@dataclass(frozen=True)
class ModelState:
    """A base model, and how it stands."""

    name: str
    state: str
    """`ready`, `waiting`, `adding`, `removing`, or `failed` if it was added earlier and did not load at this start."""
    reason: str | None
    """What it waits for, or why it failed."""
    context_length: int | None
    """None until it has been loaded once."""
    added: bool
    """Whether `add_model` brought it, so that it is served at every start until it is removed."""
    named_at_start: bool
    """Whether the service was started with `--model` for it."""
    options: dict[str, str | int | float]
    """Those that it was added with. Only operators see them."""


@dataclass(frozen=True)
class WorkerLoad:
    """A worker's latest readings."""

    device: str
    memory_bytes: int
    """On a CPU, its resident memory."""
    memory_limit_bytes: int
    kv_active_tokens: int
    kv_cached_tokens: int
    """Tokens of cached prefixes, which can be evicted."""
    kv_limit_tokens: int
    resident_runs: int
    resident_runs_limit: int
    resident_samplers: int
    busy_ratio: float
    pass_seconds: float
    """How long the pass that is running has taken so far."""
    open_samples: int
    age_seconds: float


@dataclass(frozen=True)
class WorkerEngine:
    """How a worker computes its model, as the checks at load decided."""

    dtype: str
    fallback_reason: str | None
    """Why the model runs on the plain path, or None on the fast path."""
    kernels_on: list[str]
    kernels_off: dict[str, str]
    """The device's other kernels, each with the reason that it is off."""


@dataclass(frozen=True)
class Worker:
    worker_id: str
    base_model: str
    state: str
    """`loading`, `ready` or `draining`; `silent` if it seems frozen or dead, or `hung` after ten minutes in a pass."""
    runs: int
    started_at: datetime
    load: WorkerLoad | None = None
    """None until it has loaded its model."""
    role: str = "both"
    """`train`, `sample` or `both`."""
    ranks: int = 1
    """How many processes share the worker's model. `load` describes the first of them."""
    engine: WorkerEngine | None = None
    """None until it has loaded its model."""
