"""LoRA training and sampling for many adapters on one base model.

This is a plain library: it knows nothing of queues, SQL or HTTP, and starts no threads.
Tensor names end in their axes: T tokens of a pass, R rows picked from them, V vocabulary,
D features, H heads, B blocks, Q queries, K keys, N targets.
"""

from .config import EngineConfig
from .engine import Engine
from .errors import ConstraintError, EngineError, NonFiniteError
from .lora.adapter import Adapter, LoraSpec
from .lora.optimizer import AdamSettings, TrainState
from .sampling.jobs import Completion, Moving, SampleJob, SampleResult, SamplingOptions, TokenEvent, TopK, Weights
from .sharded.orders import Group
from .training.jobs import Datum, Run, TrainJob, TrainResult

__all__ = [
    "AdamSettings",
    "Adapter",
    "Completion",
    "ConstraintError",
    "Datum",
    "Engine",
    "EngineConfig",
    "EngineError",
    "Group",
    "LoraSpec",
    "Moving",
    "NonFiniteError",
    "Run",
    "SampleJob",
    "SampleResult",
    "SamplingOptions",
    "TokenEvent",
    "TopK",
    "TrainJob",
    "TrainResult",
    "TrainState",
    "Weights",
]
