"""What the SDK, the service and the worker agree on beside the protos: tensors, paths and sizes."""

import json
import math
import re
import reprlib
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..errors import BadRequestError
from ..v1 import common_pb2 as pb
from ..v1 import runs_pb2

MAX_MESSAGE_BYTES = 64 << 20
BASE_SAMPLER_PREFIX = "base:"
"""A bare base model's sampler needs no database row: its id is this prefix plus the model's name."""
MAX_SAMPLER_IDS = 1000
SAMPLER_HOLD_SECONDS = 300
ERROR_TRAILER = "tinsmith-error-bin"
KEY_PATTERN = re.compile(r"tml-[!-~]{1,250}")
RUN_STATES: dict[int, str] = {
    code: name.removeprefix("RUN_STATE_").lower() for name, code in runs_pb2.RunState.items() if code
}
RUN_ENDINGS: dict[runs_pb2.RunEnding.ValueType, str] = {
    code: name.removeprefix("RUN_ENDING_").lower() for name, code in runs_pb2.RunEnding.items() if code
}
MAX_REASON = 2000
"""The most characters that say why a run ended."""
HELD_OUT = "eval/"
"""The prefix of the names of held-out metrics."""

_DTYPES: dict[pb.Dtype.ValueType, np.dtype] = {
    pb.DTYPE_FLOAT32: np.dtype("<f4"),
    pb.DTYPE_INT32: np.dtype("<i4"),
    pb.DTYPE_INT64: np.dtype("<i8"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def show(value: object) -> str:
    """A user's value for an error message: quoted, escaped, and short enough for a gRPC status."""
    return _SHORT.repr(value)


def printable(text: str, keep: str = "") -> str:
    """Text for a terminal, with its control characters escaped, apart from those in `keep`."""
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode() for char in text
    )


def pack_tensor(array: np.ndarray) -> pb.Tensor:
    return pb.Tensor(dtype=_CODES[array.dtype], shape=array.shape, data=array.tobytes())


def unpack_tensor(tensor: pb.Tensor, field: str = "tensor") -> np.ndarray:
    """A read-only view of the tensor's bytes."""
    if tensor.dtype not in _DTYPES:
        raise BadRequestError(f"{field} needs a dtype of float32, int32 or int64")
    dtype, data = _DTYPES[tensor.dtype], tensor.data
    shape = tuple(tensor.shape) or (len(data) // dtype.itemsize,)
    if len(shape) > 2:
        raise BadRequestError(f"{field} has {len(shape)} dimensions; the limit is 2")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise BadRequestError(f"{field} has {len(data)} bytes, which is not {dtype.name} of shape {list(shape)}")
    return np.frombuffer(data, dtype).reshape(shape)


def pack_json(value: object, field: str = "the value") -> pb.Json | None:
    try:
        return None if value is None else pb.Json(text=json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequestError(f"{field} is {show(value)}, which is not JSON ({error})") from None


def unpack_json(message: pb.Json, field: str = "the value") -> Any:
    """Parse a JSON message, or return None if it is absent."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"it has {word}")

    try:
        return json.loads(message.text, parse_constant=refuse) if message.text else None
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"{field} is {show(message.text)}, which is not JSON ({error})") from None


CHECKPOINT_KINDS = {
    runs_pb2.CHECKPOINT_KIND_TRAINING: "weights",
    runs_pb2.CHECKPOINT_KIND_SAMPLER: "sampler_weights",
    runs_pb2.CHECKPOINT_KIND_EXTERNAL: "external_weights",
}


def is_checkpoint(model: str) -> bool:
    """Whether a field that names a model holds a checkpoint's path rather than a base model."""
    return "://" in model


class CheckpointPath(NamedTuple):
    run_id: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"tinsmith://{self.run_id}/{self.kind}/{self.name}"

    @classmethod
    def parse(cls, path: str) -> "CheckpointPath":
        match = re.fullmatch(r"(?:tinsmith|tinker)://([^/]+)/([^/]+)/([^/]+)", str(path))
        if match is None or match[2] not in CHECKPOINT_KINDS.values():
            raise BadRequestError(
                f"{show(path)} is not a checkpoint path; "
                "expected tinsmith://RUN/weights/NAME or tinsmith://RUN/sampler_weights/NAME"
            )
        return cls(*match.groups())
