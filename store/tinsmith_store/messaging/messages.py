"""The messages between the service and a worker, and between the service's replicas.

The journal is the source of truth, and messages are only notifications: any may be lost, repeated or late.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Wake:
    """To the worker: the run's journal has grown."""

    run_id: str


@dataclass(frozen=True)
class Fenced:
    """To the worker: operations were cancelled, so any work under a lower fencing number will be discarded."""

    run_id: str
    fence: int


@dataclass(frozen=True)
class Deleted:
    """To the worker."""

    run_id: str


@dataclass(frozen=True)
class Sweep:
    """To one worker or to all: the workers' rows have changed, or messages were missed."""


@dataclass(frozen=True)
class Deaf:
    """To a worker, from its own link: Redis cannot be read, so no other message may arrive for a while."""


@dataclass(frozen=True)
class StartSample:
    """To the worker. The body is a `SampleRequest` with its defaults and its seed filled in."""

    ticket: str
    """Identifies the request: the address of the API that sent it, a slash and a number."""
    tenant_id: str
    has_adapter: bool
    alone: bool
    body: bytes
    streamed: bool = False
    """Send `SampleProgress` as tokens are drawn."""
    inflight: bool = False
    """Follow the weights that the sampler's run publishes."""


@dataclass(frozen=True)
class CancelSample:
    """To the worker: no client is waiting for this sample any more."""

    ticket: str


@dataclass(frozen=True)
class KeepSamples:
    """To the worker, in a cluster: the API that requested these samples is still waiting for them."""

    tickets: list[str]


@dataclass(frozen=True)
class WeightsStored:
    """From a run's worker to all others: a sampler's weights can be fetched."""

    base_model: str
    version: str


@dataclass(frozen=True)
class Rewound:
    """From a run's worker to all others: the database lost steps, so weight versions may be reused for new weights."""

    run_id: str


@dataclass(frozen=True)
class Ready:
    """From the embedded worker: the model is loaded."""

    worker_id: str


@dataclass(frozen=True)
class Draining:
    """From the worker. In embedded mode, new samples then wait for its successor."""


@dataclass(frozen=True)
class Progress:
    """From the worker: the run's operation at `position` has ended. With no position, any of them may have ended."""

    run_id: str
    position: int | None = None


@dataclass(frozen=True)
class SampleProgress:
    """From the worker. The body is a `SampleResponse` whose sequences are new parts of samples.

    Only a sample's last part has a stop reason.
    """

    ticket: str
    indices: list[int]
    """Which sample each part belongs to."""
    offsets: list[int]
    """How many of that sample's tokens came before."""
    body: bytes


@dataclass(frozen=True)
class SampleEnded:
    """From the worker. The body is a piece of a `SampleOutcome`."""

    ticket: str
    body: bytes
    piece: int = 0
    more: bool = False


@dataclass(frozen=True)
class SampleUnknown:
    """From the worker, in answer to `KeepSamples`: the request or its outcome was lost."""

    ticket: str


@dataclass(frozen=True)
class LoadFailed:
    """From the embedded worker, which then exits."""

    reason: str


@dataclass(frozen=True)
class PollSample:
    """From one API to another: asks for a sample that the receiving API holds until its client collects it."""

    ticket: str
    tenant_id: str
    sample_id: str
    seconds: float
    cancel: bool


@dataclass(frozen=True)
class SamplePolled:
    """The answer to `PollSample`. The body is a piece of a `SampleOutcome`, unless the sample is pending or unknown."""

    ticket: str
    known: bool
    waiting_for: str = ""
    body: bytes = b""
    piece: int = 0
    more: bool = False
    note: str = ""
    """Opaque data that the front end stored with the sample, in base64."""


ToWorker = Wake | Fenced | Deleted | Sweep | StartSample | CancelSample | KeepSamples | WeightsStored | Rewound
FromWorker = Ready | Draining | LoadFailed | Progress | SampleProgress | SampleEnded | SampleUnknown
Message = ToWorker | Deaf | FromWorker | PollSample | SamplePolled
