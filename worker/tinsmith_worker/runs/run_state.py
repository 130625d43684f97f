"""A run's state between two operations, and its stored form."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tinsmith_store.store import Store

from ..engine import Adapter, Engine, TrainState
from ..engine.lora.state_format import read_state, stream_state
from .step_curves import Tally


@dataclass(frozen=True)
class RunState:
    train: TrainState
    failure: str | None = None
    """Names the first forward_backward that failed since the last step. It makes the next step fail."""
    tally: Tally = field(default_factory=dict)
    """Metric sums since the last optimizer step.

    They are not stored, so after a restore in the middle of a step, that step's metrics cover only the later batches.
    """

    @property
    def size_bytes(self) -> int:
        """On all ranks together."""
        train = self.train
        tensors = (train.adapter.flat, train.gradient, train.exp_avg, train.exp_avg_sq)
        spread = 2 * train.adapter.flat.nbytes if train.spread else 0
        return spread + sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def copy_to(self, device: torch.device) -> "RunState":
        """A copy that shares nothing with this state. Moments that are spread over ranks come to host memory."""
        return replace(self, train=self._copy(device).train.gathered())

    def _copy(self, device: torch.device) -> "RunState":
        def copy(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(device, copy=True)

        old = self.train
        adapter = Adapter(old.adapter.layout, old.adapter.flat.to(device, copy=True))
        new = replace(
            old,
            adapter=adapter,
            gradient=copy(old.gradient),
            exp_avg=copy(old.exp_avg),
            exp_avg_sq=copy(old.exp_avg_sq),
        )
        return replace(self, train=new)

    def placed(self, engine: Engine) -> "RunState":
        """The state on the engine's device. Call this on the engine's thread, since the KV cache may have to shrink."""
        state = replace(self, train=engine.spread(self.train))
        if state.train.adapter.flat.device == engine.model.device:
            return state
        own_bytes = RunState(replace(state.train, spread=None)).size_bytes
        return engine.place(lambda: state._copy(engine.model.device), own_bytes)

    def stream(self) -> Iterator[bytes | memoryview]:
        return stream_state(self.train, {"failure": self.failure} if self.failure else {})

    @classmethod
    def of_weights(cls, adapter: Adapter) -> "RunState":
        return cls(TrainState(adapter))

    @classmethod
    def read(cls, store: Store, blob: str, engine: Engine, weights_only: bool) -> "RunState":
        """Read it into host memory."""
        with store.blobs.open(blob) as file:
            train, notes = read_state(file, engine.sites, torch.device("cpu"), weights_only)
        return cls(train, notes.get("failure"))
