"""The database schema. Every change here needs a migration. Times are seconds since the epoch."""

import enum
import time
from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, MetaData, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

REVISION = "0001"
"""The migration that leads to these tables."""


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
    type_annotation_map: ClassVar = {int: BigInteger, float: Double, dict[str, Any]: JSON}


class Tenant(Base):
    __tablename__ = "tenants"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[float] = mapped_column(default=time.time)


class ApiKey(Base):
    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"))
    sha256: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    created_at: Mapped[float] = mapped_column(default=time.time)


class Model(Base):
    """What a worker found when it loaded a base model, so that the service can validate without it."""

    __tablename__ = "models"

    name: Mapped[str] = mapped_column(primary_key=True)
    vocab_size: Mapped[int]
    context_length: Mapped[int]
    tokenizer_blob: Mapped[str | None]


class Run(Base):
    """A run's state is `state_blob`, then every operation after `state_position`."""

    __tablename__ = "runs"
    __table_args__ = (UniqueConstraint("tenant_id", "request_id"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant_id: Mapped[str] = mapped_column(ForeignKey("tenants.id"))
    request_id: Mapped[str]
    request_sha256: Mapped[str]
    base_model: Mapped[str]
    lora: Mapped[dict[str, Any]]
    seed: Mapped[int]
    user_metadata: Mapped[dict[str, Any]]
    created_at: Mapped[float] = mapped_column(default=time.time)
    last_request_at: Mapped[float] = mapped_column(default=time.time)
    deleted_at: Mapped[float | None]

    epoch: Mapped[int] = mapped_column(default=1)
    """Only the writer of this epoch may append."""
    writer_id: Mapped[str]
    last_sequence: Mapped[int] = mapped_column(default=0)
    last_position: Mapped[int] = mapped_column(default=0)
    batch_open: Mapped[bool] = mapped_column(default=False)
    """The last operation was a chunk that promised more."""

    fence: Mapped[int] = mapped_column(default=0)
    """Only the worker that holds this number may record."""
    state_blob: Mapped[str | None]
    """The last snapshot, or the checkpoint that the run started from, or None for a new adapter."""
    state_position: Mapped[int] = mapped_column(default=0)
    state_weights_only: Mapped[bool] = mapped_column(default=False)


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
    """Journalled but never run."""


class Operation(Base):
    """A row outlives its request and its result, so that a late retry is still known."""

    __tablename__ = "operations"
    __table_args__ = (UniqueConstraint("run_id", "position"), Index(None, "status", "run_id"))

    id: Mapped[str] = mapped_column(primary_key=True)
    """RUN:EPOCH:SEQUENCE."""
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"))
    position: Mapped[int]
    kind: Mapped[str]
    sha256: Mapped[str]
    status: Mapped[str]
    attempts: Mapped[int] = mapped_column(default=0)
    """How often it was started alone, after a worker had died."""
    request: Mapped[bytes | None]
    """A `tinsmith.v1.Operation` with its defaults filled in, unless that is in `request_blob`."""
    request_blob: Mapped[str | None]
    result: Mapped[bytes | None]
    """A `tinsmith.v1.OperationResult`, unless that is in `result_blob`."""
    result_blob: Mapped[str | None]
    error_code: Mapped[int | None]
    error_message: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(default=time.time)
    finished_at: Mapped[float | None]


class Checkpoint(Base):
    __tablename__ = "checkpoints"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    kind: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    position: Mapped[int]
    """Of the operation that saved it."""
    blob: Mapped[str]
    size_bytes: Mapped[int]
    user_metadata: Mapped[dict[str, Any]]
    created_at: Mapped[float] = mapped_column(default=time.time)
    expires_at: Mapped[float | None]


class Sampler(Base):
    """The weights that a run had at one position of its journal."""

    __tablename__ = "samplers"

    id: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), index=True)
    position: Mapped[int]
    blob: Mapped[str | None]
    """None until the weights are stored. Until then a replay can rebuild them."""
    last_used_at: Mapped[float] = mapped_column(default=time.time)


BLOB_COLUMNS = (
    Model.tokenizer_blob,
    Run.state_blob,
    Operation.request_blob,
    Operation.result_blob,
    Checkpoint.blob,
    Sampler.blob,
)
"""A blob counts for as long as one of these names it."""


def operation_id(run_id: str, epoch: int, sequence: int) -> str:
    return f"{run_id}:{epoch}:{sequence}"


def weight_version(run_id: str, position: int) -> str:
    return f"{run_id}:v{position}"


def parse_weight_version(version: str) -> tuple[str, int]:
    run_id, _, position = version.rpartition(":v")
    return run_id, int(position)
