"""Descriptions of models, runs and checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

RunState = Literal["running", "stuck", "idle", "released", "cancelled"]
RunEnding = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True)
class SupportedModel:
    model_name: str
    max_context_length: int | None
    """None, like `vocab_size`, until the model has been loaded once."""
    vocab_size: int | None
    ready: bool


@dataclass(frozen=True)
class GetServerCapabilitiesResponse:
    supported_models: list[SupportedModel]


@dataclass(frozen=True)
class ModelData:
    model_name: str


@dataclass(frozen=True)
class GetInfoResponse:
    model_id: str
    model_data: ModelData
    lora_rank: int
    is_lora: bool = True


@dataclass(frozen=True)
class ChatFormat:
    """How a run's chats become tokens. Its checkpoints remember it."""

    template: str | None = None
    """Jinja source. Default: that of the checkpoint that the run starts from, or else the base model's."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Template options, such as `enable_thinking`. Without `template`, they add to the starting checkpoint's."""
    end_tokens: Sequence[int] = ()
    """Tokens that end the run's samples, besides the base model's own. Default: those that end a template's reply."""


@dataclass(frozen=True)
class RunRecord:
    """What a run is for, as given to `TrainingClient.record`. A text that was not given is empty."""

    name: str = ""
    recipe: str = ""
    role: str = ""
    sweep: str = ""
    series: str = ""
    """The same for runs that are one piece of work, such as a recipe's runs before and after it was resumed."""
    settings: dict[str, Any] = field(default_factory=dict)
    data_fingerprint: str = ""
    held_out_fingerprint: str = ""
    planned_steps: int | None = None
    start_step: int = 0


@dataclass(frozen=True)
class Checkpoint:
    path: str
    checkpoint_id: str
    """KIND/NAME."""
    checkpoint_type: Literal["training", "sampler", "external"]
    base_model: str
    time: datetime
    size_bytes: int
    user_metadata: dict[str, str]
    expires_at: datetime | None
    public: bool = False
    """Whether every tenant that knows the path may use it."""
    record: RunRecord | None = None
    """The record of its run. Only `get_checkpoint` gives it, and only to the checkpoint's own tenant."""

    @property
    def tinker_path(self) -> str:
        """Tinker's name for `path`."""
        return self.path


@dataclass(frozen=True)
class WeightsInfoResponse:
    """The shape of a checkpoint's adapter."""

    base_model: str
    lora_rank: int
    lora_alpha: float
    train_attn: bool
    train_mlp: bool
    train_unembed: bool
    is_lora: bool = True
    scalar_head: bool = False
    expert_rank: int = 0
    """The rank of each routed expert, if the model has any."""


@dataclass(frozen=True)
class TrainingRun:
    training_run_id: str
    base_model: str
    model_owner: str
    lora_rank: int
    last_request_time: datetime
    last_checkpoint: Checkpoint | None
    last_sampler_checkpoint: Checkpoint | None
    user_metadata: dict[str, str]
    is_lora: bool = True
    released_at: datetime | None = None
    """When the run stopped counting as open, because its client left or went idle. Its next use reopens it."""
    state: RunState = "idle"
    pending_operations: int = 0
    waiting_for: str | None = None
    """What the first pending operation waits for."""
    steps: int = 0
    loss: float | None = None
    """The latest loss that the run's client logged, or else the `loss:sum` of the run's latest update."""
    reward: float | None = None
    """The latest that the client logged. Like `loss`, it is of one training batch, so judge a run by `held_out`."""
    created_at: datetime | None = None
    record: RunRecord = field(default_factory=RunRecord)
    held_out: dict[str, float] = field(default_factory=dict)
    """The latest value of each `eval/` metric."""
    held_out_steps: dict[str, int] = field(default_factory=dict)
    """The step of each of those values."""
    ending: RunEnding | None = None
    """None while its work goes on, or if its client keeps no record."""
    ending_reason: str | None = None
    """The error, or why it stopped early."""
    ended_at: datetime | None = None
    seconds_per_step: float | None = None
    seconds_left: float | None = None
    updates: int = 0
    """Its optimizer's count. One of its loop's `steps` can be several updates, or none."""
    job_id: str | None = None
    """The job that created it."""


@dataclass(frozen=True)
class Cursor:
    offset: int
    limit: int
    total_count: int


@dataclass(frozen=True)
class TrainingRunsResponse:
    training_runs: list[TrainingRun]
    cursor: Cursor


@dataclass(frozen=True)
class CheckpointsListResponse:
    checkpoints: list[Checkpoint]
    cursor: Cursor


@dataclass(frozen=True)
class OperationRecord:
    operation_id: str
    kind: str
    state: str
    """`pending`, `done`, `failed`, or `refused` if it was never run or was cancelled."""
    tokens: int
    created_at: datetime
    wait_seconds: float
    compute_seconds: float
    error: str | None


@dataclass(frozen=True)
class Recovery:
    """A run's move from a worker that `died` or `drained`."""

    time: datetime
    cause: str
    from_worker: str
    to_worker: str | None
    replayed_operations: int


@dataclass(frozen=True)
class OperationsListResponse:
    operations: list[OperationRecord]
    recoveries: list[Recovery]
    cursor: Cursor
