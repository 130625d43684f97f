"""What the core needs from the way it is deployed."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from sqlalchemy.orm import Session

from tinsmith.v1.admin_pb2 import ModelState
from tinsmith.v1.sampling_pb2 import SampleOutcome
from tinsmith_store.messaging import messages
from tinsmith_store.tables import WorkerRole

OnProgress = Callable[[messages.SampleProgress], None]


@dataclass(frozen=True)
class SampleOrder:
    model: str
    tenant_id: str
    sampler_id: str
    run_id: str | None
    """The run whose adapter is sampled, or None for the base model."""
    worker_id: str | None
    """The worker that the run is placed on, which already has the run's weights."""
    prompt: np.ndarray
    most_tokens: int
    """The prompt's tokens plus the most that the request can generate. Quotas count this number."""
    body: bytes
    alone: bool = False
    on_progress: OnProgress | None = None
    inflight: bool = False

    def message(self, ticket: str) -> messages.StartSample:
        has_adapter, streamed = self.run_id is not None, self.on_progress is not None
        return messages.StartSample(ticket, self.tenant_id, has_adapter, self.alone, self.body, streamed, self.inflight)


class WorkerLostError(Exception):
    def __init__(self, worker_id: str, ticket: str) -> None:
        self.worker_id, self.ticket = worker_id, ticket


class Workers(Protocol):
    """The workers of every base model on offer."""

    @property
    def models(self) -> Sequence[str]: ...

    def obstacle(self, model: str, worker_id: str | None = None, role: WorkerRole | None = None) -> str | None:
        """What blocks the model's work, for the given role and worker if any. None if the work can proceed now."""

    def tell(self, model: str, worker_id: str | None, message: messages.ToWorker) -> None:
        """Send a message to a run's worker, or if `worker_id` is None to any worker that trains. It may be lost."""

    def announce(self, run_id: str) -> None:
        """Wake the calls that wait on a run, on every replica."""

    def follow(self, run_id: str) -> None:
        """Hear of the run's progress for as long as a call can wait. If that is new, its calls are woken once."""

    async def sample(self, order: SampleOrder) -> SampleOutcome:
        """Wait for a worker and return the sample's outcome, or raise `WorkerLostError`. Cancelling stops the work."""


Options = dict[str, Any]
"""The fields that are set in a `ModelOptions`."""
Record = Callable[[Session], None]
"""Adds to the transaction that stores a change."""


class ModelHost(Protocol):
    """Starts and stops the workers of an embedded service."""

    def has(self, name: str) -> bool:
        """Whether the model is on offer, or would be had it not failed at the start."""

    def states(self) -> list[ModelState]:
        """Every model that it knows. Those on offer have no `state`."""

    async def add(self, name: str, options: Options, record: Record) -> None:
        """Return once the model is on offer, or raise why it is not."""

    async def remove(self, name: str, record: Record) -> bool:
        """Return once its worker has ended. True if --model names it."""


class Polled(NamedTuple):
    outcome: SampleOutcome | str
    """The outcome, or for an unfinished sample a description of what it waits for."""
    note: bytes = b""
    """The data that the front end attached when it started the sample."""


Answerer = Callable[[messages.PollSample], Awaitable[Polled | None]]


class Peers(Protocol):
    """The other replicas of the API."""

    address: str

    def answer_with(self, answer: Answerer) -> None: ...

    async def ask(self, address: str, poll: messages.PollSample) -> Polled | None:
        """None if that replica does not answer, or does not know the sample."""


class CallCounter(Protocol):
    async def count(self, tenant_id: str, second: int) -> int:
        """Add a call, and return how many the tenant has made in that second."""
