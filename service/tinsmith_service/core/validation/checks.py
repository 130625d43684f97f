"""Checks that several kinds of request share."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show, unpack_tensor
from tinsmith.v1.common_pb2 import Tensor
from tinsmith_store.tables import Model

MAX_NAME = 128
MAX_TEXT = 4096
MAX_METADATA_BYTES = 16 << 10
MAX_TTL_SECONDS = 10 * 365 * 24 * 3600


def in_range(field: str, value: float, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Require a finite value from `low` (or, with `above`, beyond it) up to `high`."""
    if not (math.isfinite(value) and low <= value <= high) or (above and value == low):
        bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
        raise BadRequestError(f"{field} is {value}; it must be {'' if math.isfinite(value) else 'finite, '}{bounds}")


def set_defaults(message: Message, **defaults: float) -> None:
    for field, value in defaults.items():
        if not message.HasField(field):
            setattr(message, field, value)


def check_name(field: str, name: str) -> None:
    if not re.fullmatch(rf"\w[\w.+=@-]{{0,{MAX_NAME - 1}}}", name, re.ASCII):
        raise BadRequestError(
            f"{field} is {show(name)}; it must be 1 to {MAX_NAME} ASCII letters, digits or _ . + = @ -, "
            "and start with a letter, a digit or _"
        )


def check_text(field: str, text: str) -> None:
    """For any text that reaches SQL."""
    if len(text) > MAX_TEXT:
        raise BadRequestError(f"{field} has {len(text)} characters; the limit is {MAX_TEXT}")
    if "\0" in text:
        raise BadRequestError(f"{field} is {show(text)}; it must not hold a NUL character")


def check_request(request: Message, deep: bool = True, texts: bool = True) -> None:
    """What every request must pass."""
    refuse_unknown_fields(request, deep)
    for field, value in request.ListFields():
        if texts and field.type == field.TYPE_STRING:
            for text in value if field.is_repeated else [value]:
                check_text(field.name, text)


def check_request_id(request_id: str) -> None:
    in_range("the length of request_id", len(request_id), 1, MAX_NAME)


def check_metadata(metadata: Mapping[str, str]) -> None:
    size = sum(len(key.encode()) + len(value.encode()) for key, value in metadata.items())
    in_range("the size of user_metadata in bytes", size, 0, MAX_METADATA_BYTES)


def first_position(field: str, where: np.ndarray) -> str:
    return f"{field}{np.argwhere(where)[0].tolist()}"


def check_token_ids(field: str, ids: np.ndarray, model: Model) -> None:
    if ids.dtype.kind != "i":
        raise BadRequestError(f"{field} is {ids.dtype.name}; token ids must be integers")
    if (outside := (ids < 0) | (ids >= model.vocab_size)).any():
        raise BadRequestError(
            f"{first_position(field, outside)} is {ids[outside][0]}, outside the vocabulary of "
            f"{model.vocab_size} tokens (ids 0 to {model.vocab_size - 1})"
        )


def sequence_length(field: str, tensor: Tensor, model: Model, limit: int | None = None) -> int:
    """The length of a model's input, which must be valid token ids that fit `limit`, or else its context."""
    if not tensor.data:
        raise BadRequestError(f"{field} is empty; it needs at least 1 token")
    ids = unpack_tensor(tensor, field)
    if ids.ndim != 1:
        raise BadRequestError(f"{field} has shape {list(ids.shape)}; it must have one dimension")
    if len(ids) > (limit := limit or model.context_length):
        raise BadRequestError(f"{field} has {len(ids)} tokens; the context length is {limit}")
    check_token_ids(field, ids, model)
    return len(ids)


def refuse_unknown_fields(message: Message, deep: bool = True) -> None:
    """Protobuf ignores unknown fields, so without this check a newer client's option would silently do nothing."""
    if deep:
        known = type(message)()
        known.CopyFrom(message)
        known.DiscardUnknownFields()
        # Far quicker than the walk below, which is only needed to locate an unknown field.
        if known.ByteSize() == message.ByteSize():
            return
    for part in _walk(message) if deep else [message]:
        if len(unknown := UnknownFieldSet(part)):
            raise BadRequestError(
                f"{part.DESCRIPTOR.full_name} has field number {unknown[0].field_number}, which this service "
                "does not know; the client may be newer than the service"
            )


def _walk(value: object) -> Iterator[Message]:
    if isinstance(value, Message):
        yield value
        for field, child in value.ListFields():
            if field.message_type is not None:
                children = child.values() if isinstance(child, Mapping) else child if field.is_repeated else [child]
                for each in children:
                    yield from _walk(each)
