"""The database schema. Every change here needs a migration. Times are seconds since the epoch."""

import enum
import time
from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, Integer, MetaData, UniqueConstraint, false, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

REVISION = "0018"
"""The migration that leads to these tables."""
ROW_BYTES, POINT_BYTES = 256, 128
"""Bytes charged to the storage quota for each operation, rollout or call beyond its content, and each metric point."""
_NO_TEXT = text("''")
_NO_BLOB = text("blob IS NULL")


def _index_where_set(column: str) -> Index:
    named = text(f"{column} IS NOT NULL")
    return Index(None, column, postgresql_where=named, sqlite_where=named)


class Base(DeclarativeBase):
    # Constraints need names, or a later migration could not alter them.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {int: BigInteger, float: Double, dict[str, Any]: JSON, list[Any]: JSON}


class Installation(Base):
    """One row. Its id is also kept beside the blobs, so that no other database's housekeeping deletes them."""

    __tablename__ = "installation"

    id: Mapped[str] = mapped_column(primary_key=True)
    link_secret_blob: Mapped[str | None]
    """The blob with the secret that signs download links. As a blob, the secret stays out of database dumps."""
    table_oid: Mapped[int | None]
    """This table's OID in PostgreSQL, which changes when a dump is restored."""


class Blob(Base):
    """A blob written through this database. A blob without a row is kept, since it may belong to a newer database."""

    __tablename__ = "blobs"

    key: Mapped[str] = mapped_column(primary_key=True)
    size_bytes: Mapped[int]
    unnamed_since: Mapped[float | None] = mapped_column(index=True)
    """By the database's clock."""
    dropped: Mapped[bool] = mapped_column(server_default=false())
    """A row once referred to the blob, so it is not a new blob whose writer has yet to commit."""


class Tenant(Base):
    __tablename__ = "tenants"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[float] = mapped_column(default=time.time)

    # Its quotas, as in `tinsmith.v1.Quotas`.
    tokens_per_day: Mapped[int | None]
    open_runs: Mapped[int | None]
    queued_tokens: Mapped[int | None]
    storage_bytes: Mapped[int | None]
    calls_per_second: Mapped[int | None]

    stored_bound: Mapped[int | None]
    """The stored bytes at the last count, plus what was added since. If this exceeds the quota, they are recounted."""


class Role(enum.StrEnum):
    READ_ONLY = "read_only"
    MEMBER = "member"
    ADMIN = "admin"


class ApiKey(Base):
    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"))
    sha256: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    name: Mapped[str] = mapped_column(default="", server_default=_NO_TEXT)
    created_at: Mapped[float] = mapped_column(default=time.time)
    expires_at: Mapped[float | None]
    revoked_at: Mapped[float | None]


class SignIn(Base):
    """A browser's session on the dashboard."""

    __tablename__ = "sign_ins"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    """The hash of the session's cookie."""
    key_sha256: Mapped[str]
    """The hash of the API key's secret. The key's id would not do, since a new secret can take over an id."""
    expires_at: Mapped[float]


class AuditEvent(Base):
    __tablename__ = "audit_events"

    # SQLite auto-increments a primary key only if its type is INTEGER.
    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    at: Mapped[float] = mapped_column(default=time.time)
    key_id: Mapped[str]
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"), index=True)
    action: Mapped[str]
    target: Mapped[str]
    details: Mapped[dict[str, Any]]


class Usage(Base):
    __tablename__ = "usage"

    tenant_id: Mapped[str] = mapped_column(primary_key=True)
    hour: Mapped[int] = mapped_column(primary_key=True)
    """The time at which the hour starts."""
    key_id: Mapped[str] = mapped_column(primary_key=True)
    base_model: Mapped[str] = mapped_column(primary_key=True)
    prefill_tokens: Mapped[int]
    sampled_tokens: Mapped[int]
    trained_tokens: Mapped[int]


class Throughput(Base):
    """The last hour of `usage`, in slices of a few seconds."""

    __tablename__ = "throughput"

    second: Mapped[int] = mapped_column(primary_key=True)
    """The time at which the slice starts."""
    tenant_id: Mapped[str] = mapped_column(primary_key=True)
    key_id: Mapped[str] = mapped_column(primary_key=True)
    base_model: Mapped[str] = mapped_column(primary_key=True)
    prefill_tokens: Mapped[int]
    sampled_tokens: Mapped[int]
    trained_tokens: Mapped[int]


class Reservation(Base):
    """The most tokens that an open sample can use.

    The API that serves the sample renews the reservation, so it expires if that API dies.
    """

    __tablename__ = "reservations"

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(index=True)
    tokens: Mapped[int]
    expires_at: Mapped[float]
    """By the database's clock."""


class CountedSample(Base):
    """A sample that is in `usage`, so that a repeat of its request adds nothing."""

    __tablename__ = "counted_samples"

    id: Mapped[str] = mapped_column(primary_key=True)
    created_at: Mapped[float]


class SampleFailure(Base):
    """Samples that failed alike on one API replica within a minute."""

    __tablename__ = "sample_failures"
    __table_args__ = (Index(None, "tenant_id", "error_code", "last_at"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str]
    base_model: Mapped[str]
    """Empty if the sampler is unknown."""
    run_id: Mapped[str | None] = mapped_column(index=True)
    """None for a base model, and for another tenant's public checkpoint."""
    error_code: Mapped[int]
    error_message: Mapped[str]
    samples: Mapped[int]
    last_at: Mapped[float] = mapped_column(index=True)


class SampleWait(Base):
    """A tenant's samples of one model on one API replica, of which the oldest has been open for several seconds."""

    __tablename__ = "sample_waits"

    replica: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(primary_key=True)
    base_model: Mapped[str] = mapped_column(primary_key=True)
    samples: Mapped[int]
    since: Mapped[float]
    expires_at: Mapped[float]
    """By the database's clock. The replica renews the row, so it expires if the replica dies."""


class Model(Base):
    """What a worker found when it loaded a base model, so that the service can validate without it."""

    __tablename__ = "models"

    name: Mapped[str] = mapped_column(primary_key=True)
    vocab_size: Mapped[int]
    context_length: Mapped[int]
    """The longest sample, with its prompt. A worker's KV cache can make it shorter than the model's own context."""
    training_length: Mapped[int | None]
    """The longest datum. None means the context length."""
    tokenizer_blob: Mapped[str | None]
    anatomy: Mapped[dict[str, Any] | None]
    """What PEFT import and export need to know of the model, such as which layers take an adapter."""
    end_tokens: Mapped[str | None]
    """The tokens that end a reply in the model's chat template, as a JSON list."""
    identity: Mapped[dict[str, Any] | None]
    """Identifies the weights and the tokenizer that the model's runs were trained on."""


class AddedModel(Base):
    """A model that an operator added to an embedded service, which serves it at every start until it is removed."""

    __tablename__ = "added_models"

    name: Mapped[str] = mapped_column(primary_key=True)
    options: Mapped[dict[str, Any]]
    """The settings in which its worker differs from the service's, as in `tinsmith.v1.ModelOptions`."""
    added_at: Mapped[float] = mapped_column(default=time.time)


class WorkerState(enum.StrEnum):
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    LEFT = "left"
    DEAD = "dead"


class WorkerRole(enum.StrEnum):
    TRAIN = "train"
    SAMPLE = "sample"
    BOTH = "both"


class Worker(Base):
    """A worker's lease, which covers every run that is placed on it."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    base_model: Mapped[str]
    state: Mapped[str]
    started_at: Mapped[float] = mapped_column(default=time.time)
    expires_at: Mapped[float]
    """By the database's clock."""
    alone: Mapped[str | None]
    """The operation, replay or sample that the worker runs with all else paused. If the worker dies, this is blamed."""
    drain_asked: Mapped[bool] = mapped_column(default=False, server_default=false())
    role: Mapped[str] = mapped_column(server_default=WorkerRole.BOTH.value)
    ranks: Mapped[int] = mapped_column(server_default=text("1"))
    load_error: Mapped[str | None]
    """Why the worker left without having loaded its model."""


class WorkerReport(Base):
    """A worker's latest report. It has its own table, so that writing a report never locks the worker's lease."""

    __tablename__ = "worker_reports"

    worker_id: Mapped[str] = mapped_column(primary_key=True)
    at: Mapped[float]
    """By the database's clock."""
    body: Mapped[dict[str, Any]]


class ClientSession(Base):
    """The life of one Tinker client."""

    __tablename__ = "sessions"

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"), index=True)
    display_name: Mapped[str | None]
    user_metadata: Mapped[dict[str, Any]]
    created_at: Mapped[float] = mapped_column(default=time.time)
    last_seen_at: Mapped[float] = mapped_column(default=time.time)
    finished_at: Mapped[float | None]


class SessionSampler(Base):
    """A session's own name for a sampler that it opened on a checkpoint or a base model."""

    __tablename__ = "session_samplers"

    id: Mapped[str] = mapped_column(primary_key=True)
    session_id: Mapped[str] = mapped_column(ForeignKey("sessions.id", ondelete="CASCADE"), index=True)
    sampler_id: Mapped[str]
    base_model: Mapped[str]
    checkpoint_path: Mapped[str]
    """Empty for a base model."""


class Run(Base):
    """A run's state is `state_blob`, then every operation after `state_position`."""

    __tablename__ = "runs"
    __table_args__ = (
        UniqueConstraint("tenant_id", "request_id"),
        Index(None, "tenant_id", "deleted_at", "created_at"),
        Index(None, "tenant_id", "released_at"),
        _index_where_set("state_blob"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"))
    key_id: Mapped[str] = mapped_column(default="", server_default=_NO_TEXT)
    session_id: Mapped[str | None] = mapped_column(index=True)
    """The session that created the run. The run outlives it."""
    job_id: Mapped[str | None] = mapped_column(index=True)
    """Likewise, the job."""
    request_id: Mapped[str]
    request_sha256: Mapped[str]
    base_model: Mapped[str]
    lora: Mapped[dict[str, Any]]
    seed: Mapped[int]
    chat_format: Mapped[bytes | None] = mapped_column(deferred=True)
    """A `tinsmith.v1.ChatFormat`, or None for the base model's template."""
    end_tokens: Mapped[str | None]
    """The chat format's end tokens, as a JSON list. Every sample needs them, and so can skip loading the template."""
    user_metadata: Mapped[dict[str, Any]]
    created_at: Mapped[float] = mapped_column(default=time.time)
    last_request_at: Mapped[float] = mapped_column(default=time.time)
    released_at: Mapped[float | None]
    cancelled_at: Mapped[float | None]
    rewound_at: Mapped[float | None]
    """Set if the run may have lost acknowledged operations. It then accepts no more until a writer attaches."""
    deleted_at: Mapped[float | None]

    name: Mapped[str | None]
    sweep: Mapped[str | None]
    series: Mapped[str | None]
    """None means the run's own id."""
    record: Mapped[bytes | None]
    """A `tinsmith.v1.RunRecord` without the three fields above."""
    recorded_at: Mapped[float | None]
    ending: Mapped[str | None]
    """As the run's client gave it: finished, interrupted or failed."""
    ending_reason: Mapped[str | None]
    ended_at: Mapped[float | None]
    held_out: Mapped[dict[str, Any] | None]
    """The latest step and value of each `eval/` metric."""

    epoch: Mapped[int] = mapped_column(default=1)
    """Only the writer of this epoch may append."""
    writer_id: Mapped[str]
    last_sequence: Mapped[int] = mapped_column(default=0)
    last_position: Mapped[int] = mapped_column(default=0)
    batch_open: Mapped[bool] = mapped_column(default=False)
    """The last operation was a chunk of a batch, and more chunks are expected."""

    worker_id: Mapped[str | None] = mapped_column(index=True)
    fence: Mapped[int] = mapped_column(default=0)
    """The fencing number. Only the worker that holds this number may record outcomes."""
    deaths: Mapped[int] = mapped_column(default=0, server_default="0")
    """How many workers died while they had work of this run, since its crash counts were last cleared."""
    replay_attempts: Mapped[int] = mapped_column(default=0, server_default="0")
    """How many workers died while they replayed it alone."""

    state_blob: Mapped[str | None]
    """The last snapshot, or the checkpoint that the run started from, or None for a new adapter."""
    state_bytes: Mapped[int] = mapped_column(default=0, server_default="0")
    state_position: Mapped[int] = mapped_column(default=0)
    state_weights_only: Mapped[bool] = mapped_column(default=False)

    journal_bytes: Mapped[int] = mapped_column(default=0, server_default="0")
    """The stored size of the operations up to `state_position`."""
    metric_points: Mapped[int] = mapped_column(default=0, server_default="0")
    """How many metric points the run's client has logged."""
    metric_rewrites: Mapped[int] = mapped_column(default=0, server_default="0")
    """How often the client has logged at or before a curve's last step, so that open charts know to read it again."""
    rollout_bytes: Mapped[int] = mapped_column(default=0, server_default="0")


class Recovery(Base):
    """A run's move from a worker that died or drained."""

    __tablename__ = "recoveries"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    fence: Mapped[int] = mapped_column(primary_key=True)
    """The fencing number that shut that worker out."""
    at: Mapped[float] = mapped_column(default=time.time)
    cause: Mapped[str]
    from_worker: Mapped[str]
    to_worker: Mapped[str | None]
    replayed_operations: Mapped[int | None]


class Kind(enum.StrEnum):
    FORWARD = "forward"
    FORWARD_BACKWARD = "forward_backward"
    OPTIM_STEP = "optim_step"
    ZERO_GRAD = "zero_grad"
    SAVE_CHECKPOINT = "save_checkpoint"
    FREEZE_WEIGHTS = "freeze_weights"
    UNKNOWN = "unknown"


class Status(enum.StrEnum):
    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"
    REFUSED = "refused"
    """Journalled, but refused or cancelled: it has no effect."""


class Operation(Base):
    """A row outlives its request and its result by days, so that a late retry is still known."""

    __tablename__ = "operations"
    __table_args__ = (
        UniqueConstraint("run_id", "position"),
        Index(None, "status", "run_id"),
        _index_where_set("request_blob"),
        _index_where_set("result_blob"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    """RUN:EPOCH:SEQUENCE, or RUN:op-HASH."""
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"))
    position: Mapped[int]
    kind: Mapped[str]
    sha256: Mapped[str]
    status: Mapped[str]
    attempts: Mapped[int] = mapped_column(default=0)
    """How many workers died while they ran it alone."""
    key_id: Mapped[str] = mapped_column(server_default=_NO_TEXT)
    tokens: Mapped[int] = mapped_column(server_default="0")
    request: Mapped[bytes | None]
    """A `tinsmith.v1.Operation` with its defaults filled in, unless that is in `request_blob`."""
    request_blob: Mapped[str | None]
    result: Mapped[bytes | None]
    """A `tinsmith.v1.OperationResult`, unless that is in `result_blob`."""
    result_blob: Mapped[str | None]
    error_code: Mapped[int | None]
    error_message: Mapped[str | None]
    """The error's text. While the operation is pending, it says what the worker is waiting for, if anything."""
    quota_limit: Mapped[int | None]
    retry_at: Mapped[float | None]
    created_at: Mapped[float] = mapped_column(default=time.time)
    finished_at: Mapped[float | None] = mapped_column(index=True)
    compute_seconds: Mapped[float | None]


class Checkpoint(Base):
    __tablename__ = "checkpoints"
    __table_args__ = (Index(None, "tenant_id", "created_at", "expires_at"),)

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    kind: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(server_default=_NO_TEXT)
    """Copied from the run, so that an index can list a tenant's newest checkpoints without sorting them all."""
    position: Mapped[int]
    """The journal position of the operation that saved the checkpoint."""
    blob: Mapped[str] = mapped_column(index=True)
    size_bytes: Mapped[int]
    key_id: Mapped[str] = mapped_column(server_default=_NO_TEXT)
    user_metadata: Mapped[dict[str, Any]]
    created_at: Mapped[float] = mapped_column(default=time.time)
    expires_at: Mapped[float | None]
    public: Mapped[bool] = mapped_column(default=False, server_default=false())
    age_recipients: Mapped[list[Any] | None]


class Sampler(Base):
    """The weights that a run had at one position of its journal."""

    __tablename__ = "samplers"
    # Every sweep looks for samplers without a blob. They are rare, so they have a partial index.
    __table_args__ = (
        Index("ix_samplers_unstored", "run_id", postgresql_where=_NO_BLOB, sqlite_where=_NO_BLOB),
        Index(None, "run_id", "position"),
        _index_where_set("open_since"),
        _index_where_set("blob"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"))
    position: Mapped[int]
    blob: Mapped[str | None]
    """None until the weights are stored. Until then a replay can rebuild them."""
    size_bytes: Mapped[int] = mapped_column(default=0, server_default="0")
    last_used_at: Mapped[float] = mapped_column(default=time.time)
    held_until: Mapped[float] = mapped_column(default=0, server_default="0")
    """A client has said that it still uses the sampler, which therefore does not expire before this time."""
    holds: Mapped[dict[str, Any] | None]
    """When each client's hold expires, by holder name.

    None while only the client that froze the weights has held it.
    """
    open_since: Mapped[float | None]
    """When the oldest open sample began, if it has been open for several seconds. Valid until `open_until`."""
    open_until: Mapped[float | None]
    inflight: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Its weights are published, and it samples from the newest that its run has published."""


class Episode(Base):
    """An agent's access to one sampler. Its calls are in `episode_calls`."""

    __tablename__ = "episodes"

    id: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    """The hash of the episode's key."""
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"), index=True)
    key_id: Mapped[str]
    key_sha256: Mapped[str]
    """The hash of the API key that opened the episode, whose end is also the end of the episode's key."""
    sampler_id: Mapped[str]
    request: Mapped[bytes]
    """A `tinsmith.v1.OpenEpisodeRequest`."""
    expires_at: Mapped[float]
    begun_calls: Mapped[int] = mapped_column(default=0)
    size_bytes: Mapped[int] = mapped_column(default=0)
    finished: Mapped[bool] = mapped_column(default=False)
    overflowed: Mapped[bool] = mapped_column(default=False)
    loss: Mapped[str | None]
    """Why the record cannot be trained on, if so."""


class EpisodeCall(Base):
    __tablename__ = "episode_calls"

    episode_id: Mapped[str] = mapped_column(ForeignKey("episodes.id", ondelete="CASCADE"), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    sequence: Mapped[int]
    histories: Mapped[list[Any]]
    """The length and hash of each text with which a prompt that extends this call may begin."""
    stop_reason: Mapped[int]
    weight_version: Mapped[str]
    context: Mapped[bytes]
    """The prompt's tokens after those of the sequence's earlier calls, as little-endian int32."""
    tokens: Mapped[bytes]
    logprobs: Mapped[bytes]
    """As little-endian float32."""
    drawn: Mapped[bytes | None]
    """A serialized `Drawn`, unless the reply was drawn from the model's own distribution."""
    versions: Mapped[list[Any] | None]
    """For an in-flight sampler, each weight version that drew a span of the reply, with that span's length."""


class JobState(enum.StrEnum):
    UPLOADING = "uploading"
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Job(Base):
    """A recipe that the service runs. Its state is its data, and the recipe's folder at its last save."""

    __tablename__ = "jobs"
    __table_args__ = (UniqueConstraint("tenant_id", "request_id"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"))
    key_id: Mapped[str]
    key_sha256: Mapped[str]
    """The hash of the API key that submitted the job, whose end is also the end of the job's key."""
    request_id: Mapped[str]
    request_sha256: Mapped[str]
    request: Mapped[bytes] = mapped_column(deferred=True)
    """A `tinsmith.v1.CreateJobRequest`."""
    recipe: Mapped[str]
    name: Mapped[str]
    base_models: Mapped[list[Any]] = mapped_column(default=list)
    """Those that it needs the service to keep."""
    state: Mapped[str] = mapped_column(index=True)
    created_at: Mapped[float] = mapped_column(default=time.time)
    started_at: Mapped[float | None]
    ended_at: Mapped[float | None]

    due_at: Mapped[float]
    """By the database's clock: when an upload expires, a queued job may start, or a running job's lease ends."""
    attempt: Mapped[int] = mapped_column(default=0)
    """The fencing number."""
    sha256: Mapped[str | None] = mapped_column(unique=True)
    """The hash of the key of the attempt under way."""
    cancel_asked: Mapped[bool] = mapped_column(default=False)
    crashes: Mapped[int] = mapped_column(default=0)
    refused_since: Mapped[float | None]
    """When a quota first stopped it. A new checkpoint clears this and `crashes`."""

    data_bytes: Mapped[int]
    received_bytes: Mapped[int] = mapped_column(default=0)
    folder_blob: Mapped[str | None] = mapped_column(index=True)
    folder_bytes: Mapped[int] = mapped_column(default=0)
    log_lines: Mapped[int] = mapped_column(default=0)
    size_bytes: Mapped[int]
    """All that the storage quota counts. The data counts from before it arrives."""
    checkpoints: Mapped[list[Any]] = mapped_column(default=list)
    """The paths that the folder names."""
    checkpoint_path: Mapped[str] = mapped_column(default="")
    result: Mapped[bytes | None]
    """A `tinsmith.v1.JobResult`."""
    error: Mapped[bytes | None]
    """The `tinsmith.v1.Error` that ended the last attempt."""


class JobPiece(Base):
    __tablename__ = "job_pieces"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    start: Mapped[int] = mapped_column(primary_key=True)
    blob: Mapped[str] = mapped_column(index=True)


class JobLine(Base):
    __tablename__ = "job_lines"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


SERVICE_METRICS = "service/"
"""The prefix of the names of the metrics that workers write."""
LARGEST_METRIC = 1e300
"""A bound on a metric's value, so that the sum of all of a run's points is still finite."""


class Metric(Base):
    __tablename__ = "metrics"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    value: Mapped[float]


class Rollout(Base):
    __tablename__ = "rollouts"
    __table_args__ = (Index(None, "run_id", "request_id"),)

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    end_byte: Mapped[int] = mapped_column(primary_key=True)
    """The bytes of rollouts that the run had logged, including this one. It orders rollouts and tells which to drop."""
    request_id: Mapped[str]
    step: Mapped[int]
    body: Mapped[bytes]
    """A `tinsmith.v1.Rollout`."""


class Comparison(Base):
    """Two models' replies to one prompt of the playground."""

    __tablename__ = "comparisons"
    # Every refresh of the page counts all of a tenant's comparisons. This index spares it reading their large rows.
    __table_args__ = (
        Index(
            "ix_comparisons_counted",
            *("tenant_id", "created_at", "id", "comparable", "texts_sha256"),
            *("model_a", "position_a", "model_b", "position_b"),
        ),
        Index(None, "key_id", "created_at"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"))
    created_at: Mapped[float] = mapped_column(default=time.time)
    body: Mapped[dict[str, Any]]
    """`prompt`, `settings`, and `replies` with their `details` in the order shown. As JSON, which can hold a NUL.

    A comparison from before revision 0017 has no `details` and no `settings`, and its `key_id` is empty.
    """
    key_id: Mapped[str] = mapped_column(server_default=_NO_TEXT)
    """The key that asked."""
    comparable: Mapped[bool] = mapped_column(server_default=false())
    """Whether the replies differ and neither is empty, so that one can be preferred."""
    texts_sha256: Mapped[str] = mapped_column(server_default=_NO_TEXT)
    """Of the prompt and the replies, in whichever order they were shown."""
    model_a: Mapped[str] = mapped_column(server_default=_NO_TEXT)
    position_a: Mapped[int] = mapped_column(server_default=text("0"))
    """The checkpoint's position, since a later save can take over its path. It is 0 for a base model, or if unknown."""
    model_b: Mapped[str] = mapped_column(server_default=_NO_TEXT)
    position_b: Mapped[int] = mapped_column(server_default=text("0"))


class Vote(Base):
    __tablename__ = "votes"

    comparison_id: Mapped[str] = mapped_column(ForeignKey("comparisons.id", ondelete="CASCADE"), primary_key=True)
    key_id: Mapped[str] = mapped_column(primary_key=True)
    rater: Mapped[str]
    """A name for people to read. Only the key tells raters apart."""
    choice: Mapped[str | None]
    """a, b or tie. None if the rater only asked which model wrote which."""
    at: Mapped[float] = mapped_column(default=time.time)


BLOB_COLUMNS = (
    Installation.link_secret_blob,
    Model.tokenizer_blob,
    Run.state_blob,
    Operation.request_blob,
    Operation.result_blob,
    Checkpoint.blob,
    Sampler.blob,
    Job.folder_blob,
    JobPiece.blob,
)
"""A blob is kept for as long as one of these columns refers to it."""
