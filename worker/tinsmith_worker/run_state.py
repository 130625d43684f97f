"""A run's state between two operations, and its stored form."""

from dataclasses import dataclass

from tinsmith_store.store import Store

from .engine import Adapter, Engine, TrainState
from .engine.state_format import decode_state, encode_state


@dataclass(frozen=True)
class RunState:
    train: TrainState
    failure: str | None = None
    """Names the first forward_backward that failed since the last step. It makes the next step fail."""

    def encode(self) -> bytes:
        return encode_state(self.train, {"failure": self.failure} if self.failure else {})

    @classmethod
    def of_weights(cls, adapter: Adapter) -> "RunState":
        return cls(TrainState(adapter))

    @classmethod
    def read(cls, store: Store, blob: str, engine: Engine, weights_only: bool) -> "RunState":
        train, notes = decode_state(store.blobs.get(blob), engine.model.sites, engine.model.device, weights_only)
        return cls(train, notes.get("failure"))
