"""Turns the engine's jobs and results into JSON and raw buffers, and back. Nothing is pickled."""

import json
import sys
import traceback
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...engine import Completion, Datum, LoraSpec, SampleResult, SamplingOptions, TokenEvent, TopK, TrainResult
from ...engine.engine import KvUse
from ...engine.lora.optimizer import Factors
from ...engine.losses.compute import Totals
from ...engine.sampling.jobs import Drawn

_JOBS = Datum, LoraSpec, SamplingOptions, Factors
_RESULTS = TrainResult, Totals, SampleResult, Completion, TokenEvent, TopK, Drawn, KvUse
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (*_JOBS, *_RESULTS)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, frozenset)}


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
            case ["error", kinds, arguments, message, trace]:
                error = _rebuild(kinds, arguments, message)
                error.add_note(f"On another rank: {trace}")
                return error
            case [kind, *parts]:
                items = list(map(walk, parts))
                return _COLLECTIONS[kind](items) if kind in _COLLECTIONS else _RECORDS[kind](*items)
        return own

    return walk(json.loads(text)), tensors


def _describe(error: Exception) -> tuple[list[tuple[str, str]], tuple[Any, ...], str, str]:
    kinds = [(kind.__module__, kind.__name__) for kind in type(error).__mro__]
    plain = all(isinstance(each, str | int | float) for each in error.args)
    return kinds, error.args if plain else (), str(error), "".join(traceback.format_exception(error))


def _rebuild(kinds: list[list[str]], arguments: list[Any], message: str) -> Exception:
    """An error of the same class, or else of the nearest base class that gives the same message. It imports nothing."""
    for module, name in kinds:
        if isinstance(kind := getattr(sys.modules.get(module), name, None), type) and issubclass(kind, Exception):
            for given in (arguments, [message]):
                with suppress(Exception):  # Its constructor may want other arguments.
                    if str(error := kind(*given)) == message:
                        return error
    return Exception(message)
