"""What the other modules need to know of the base model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tinsmith.protocol.peft_names import renamed
from tinsmith_store.tables import Model

from ...engine import Engine
from .client import UnservedError


@dataclass(frozen=True)
class Base:
    name: str
    identity: dict[str, Any]
    vocab_size: int
    eos: frozenset[int]
    decode: Callable[[list[int]], str]
    rename: Callable[[str], str]
    """From the engine's name of a layer to that in the checkpoint's own class, which vLLM goes by."""
    swapped: bool
    conv1d: bool

    @classmethod
    def of(cls, engine: Engine, model: Model) -> "Base":
        """`model` is the row that this worker has published."""
        assert model.identity and model.anatomy
        if kind := model.identity.get("quantize"):
            raise UnservedError(f"it would sample from other weights than those that --quantize {kind} trains on")
        naming = model.anatomy["naming"]
        if unknown := naming.get("unknown"):
            raise UnservedError(f"the names that it gives the model's layers are unknown, since {unknown}")
        return cls(
            model.name,
            model.identity,
            engine.model.vocab_size,
            engine.eos,
            engine.decode,
            partial(renamed, modules=naming["in_own_class"]),
            naming.get("swapped", False),
            model.anatomy["conv1d"],
        )
