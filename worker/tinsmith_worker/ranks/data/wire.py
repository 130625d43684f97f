"""Turns the engine's jobs and results into JSON and raw buffers, and back. Nothing is pickled."""

import json
import traceback
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...engine import (
    Completion,
    ConstraintError,
    Datum,
    EngineError,
    LoraSpec,
    NonFiniteError,
    SampleResult,
    SamplingOptions,
    TokenEvent,
    TopK,
    TrainResult,
)
from ...engine.engine import KvUse
from ...engine.lora.optimizer import Factors
from ...engine.losses.compute import Totals
from ...engine.out_of_memory import is_out_of_memory
from ...engine.sampling.jobs import Drawn

_JOBS = Datum, LoraSpec, SamplingOptions, Factors
_RESULTS = TrainResult, Totals, SampleResult, Completion, TokenEvent, TopK, Drawn, KvUse
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (*_JOBS, *_RESULTS)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, frozenset)}
_ERRORS = {kind.__name__: kind for kind in (EngineError, ConstraintError, NonFiniteError, torch.OutOfMemoryError)}


def encode(value: Any) -> tuple[bytes, bytes, list[Tensor]]:
    """The text, the bytes of all arrays, and the tensors. Those are float32, and large enough not to be copied."""
    data, tensors = bytearray(), list[Tensor]()

    def walk(own: Any) -> Any:
        kind = type(own).__name__
        if isinstance(own, np.generic):
            return own.item()
        if own is None or isinstance(own, str | int | float):
            return own
        if isinstance(own, Tensor):
            tensors.append(own)
            return ["tensor", own.shape]
        if isinstance(own, bytes):
            return ["bytes", walk(np.frombuffer(own, np.uint8))]
        if isinstance(own, np.ndarray):
            data.extend(own.tobytes())
            return ["array", own.dtype.str, own.shape, len(data) - own.nbytes]
        if isinstance(own, dict):
            return ["dict", *(walk(each) for pair in own.items() for each in pair)]
        if isinstance(own, Exception):
            return ["error", *_describe(own)]
        if kind not in _RECORDS and kind not in _COLLECTIONS:
            raise TypeError(f"a {kind} cannot be sent to another rank")
        return [kind, *map(walk, [getattr(own, each.name) for each in fields(own)] if is_dataclass(own) else own)]

    return json.dumps(walk(value)).encode(), bytes(data), tensors


def decode(text: bytes, data: bytes) -> tuple[Any, list[Tensor]]:
    """The value, and its tensors, which the caller has yet to fill."""
    tensors: list[Tensor] = []

    def walk(own: Any) -> Any:
        match own:
            case ["tensor", shape]:
                tensors.append(torch.empty(shape, dtype=torch.float32))
                return tensors[-1]
            case ["bytes", array]:
                return walk(array).tobytes()
            case ["array", dtype, shape, offset]:
                return np.ndarray(shape, dtype, data, offset).copy()
            case ["dict", *flat]:
                items = list(map(walk, flat))
                return dict(zip(items[::2], items[1::2], strict=True))
            case ["error", kind, message, trace]:
                error = _ERRORS.get(kind, RuntimeError)(message)
                error.add_note(f"On another rank: {trace}")
                return error
            case [kind, *parts]:
                items = list(map(walk, parts))
                return _COLLECTIONS[kind](items) if kind in _COLLECTIONS else _RECORDS[kind](*items)
        return own

    return walk(json.loads(text)), tensors


def _describe(error: Exception) -> tuple[str, str, str]:
    """The worker tells errors apart only by these classes."""
    known = (kind.__name__ for kind in type(error).__mro__ if kind.__name__ in _ERRORS)
    kind = next(known, "OutOfMemoryError" if is_out_of_memory(error) else "RuntimeError")
    return kind, str(error), "".join(traceback.format_exception(error))
