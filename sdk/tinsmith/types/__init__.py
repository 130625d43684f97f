"""The values that calls take and return. Their names are Tinker's wherever Tinker has the concept."""

from .catalog import (
    Checkpoint,
    CheckpointsListResponse,
    Cursor,
    GetInfoResponse,
    GetServerCapabilitiesResponse,
    ModelData,
    SupportedModel,
    TrainingRun,
    TrainingRunsResponse,
)
from .inputs import Datum, EncodedTextChunk, ModelInput, TensorData
from .sampling import SampledSequence, SampleResponse, SamplingParams
from .training import (
    AdamParams,
    ForwardBackwardOutput,
    LossFnType,
    OptimStepResponse,
    SaveWeightsForSamplerResponse,
    SaveWeightsResponse,
)

__all__ = [
    "AdamParams",
    "Checkpoint",
    "CheckpointsListResponse",
    "Cursor",
    "Datum",
    "EncodedTextChunk",
    "ForwardBackwardOutput",
    "GetInfoResponse",
    "GetServerCapabilitiesResponse",
    "LossFnType",
    "ModelData",
    "ModelInput",
    "OptimStepResponse",
    "SampleResponse",
    "SampledSequence",
    "SamplingParams",
    "SaveWeightsForSamplerResponse",
    "SaveWeightsResponse",
    "SupportedModel",
    "TensorData",
    "TrainingRun",
    "TrainingRunsResponse",
]
