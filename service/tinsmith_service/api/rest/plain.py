"""Messages as JSON that a person can write: tensors are lists, enums are words and 64-bit integers are numbers.

Protobuf's own mapping has base64 tensors and quoted integers, and takes "1" for 1.
"""

import base64
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from pydantic_core import to_json

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import pack_json, pack_tensor, show, unpack_json, unpack_tensor
from tinsmith.v1.common_pb2 import Json, Tensor
from tinsmith.v1.text_pb2 import ChatMessage

from ..decoding import MAX_FIELDS

M = TypeVar("M", bound=Message)
T = TypeVar("T")

PART_CELLS = 1 << 13
INTEGERS = {
    Field.CPPTYPE_INT32: range(-(2**31), 2**31),
    Field.CPPTYPE_INT64: range(-(2**63), 2**63),
    Field.CPPTYPE_UINT32: range(2**32),
    Field.CPPTYPE_UINT64: range(2**64),
}
_NOUNS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}


def expect(kind: type[T], value: object, where: str) -> T:
    if type(value) is not kind:
        raise BadRequestError(f"{where or 'the body'} is {show(value)}; it must be {_NOUNS[kind]}")
    assert isinstance(value, kind)
    return value


@cache
def words(enum: Any) -> dict[str, int]:
    """Maps an enum's lowercase names to their numbers. Value 0 is left out, since it means unspecified."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower(): value.number for value in enum.values[1:]}


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def to_array(value: object, where: str) -> np.ndarray:
    """int64 if every number is written as an integer, and otherwise float32."""
    rows = expect(list, value, where)
    nested = bool(rows) and all(type(row) is list for row in rows)
    if nested and len(set(map(len, rows))) > 1:
        raise BadRequestError(f"the rows of {where} differ in length")
    kinds = {type(cell) for row in rows for cell in row} if nested else set(map(type, rows))
    if not kinds <= {int, float}:
        raise BadRequestError(f"{where} is {show(value)}; it must be a list of numbers, or of lists of numbers")
    try:
        with np.errstate(over="ignore"):  # An overflow becomes infinity, which the core refuses with its position.
            return np.array(rows, np.float32 if float in kinds else np.int64)
    except OverflowError:
        raise BadRequestError(f"{where} holds a number that is too large") from None


class Reader:
    """Parses one request's JSON into a message, with the same limit on the number of fields as the gRPC port."""

    def __init__(self) -> None:
        self._fields = 0

    def fill(self, message: M, value: object, where: str = "") -> M:
        """Null stands for a field that is left out."""
        self._count()
        if isinstance(message, Tensor):
            Tensor.CopyFrom(message, pack_tensor(to_array(value, where)))
        elif isinstance(message, Json):
            Json.CopyFrom(message, pack_json(value, where) or Json())
        elif isinstance(message, Timestamp):
            try:
                message.FromJsonString(expect(str, value, where))
            except (ValueError, OverflowError):
                raise BadRequestError(f"{where} is {show(value)}; write a time as 2026-01-31T12:00:00Z") from None
        else:
            message.SetInParent()
            for name, item in expect(dict, value, where).items():
                path = f"{where}.{name}" if where else name
                if isinstance(message, ChatMessage) and name == "content" and isinstance(item, list):
                    name = "parts"
                if name == "json_schema" and isinstance(item, dict) and (schema := pack_json(item, path)):
                    item = schema.text
                if (field := message.DESCRIPTOR.fields_by_name.get(name)) is None or "\0" in name:
                    raise BadRequestError(f"unknown field {show(path)}")
                if item is not None:
                    self._set(message, field, item, path)
        return message

    def _set(self, message: Message, field: Any, value: object, where: str) -> None:
        if field.containing_oneof and (other := message.WhichOneof(field.containing_oneof.name)):
            raise BadRequestError(f"{where} cannot be given together with {other}")
        target = getattr(message, field.name)
        if is_map(field):
            inner = field.message_type.fields_by_name["value"]
            for name, item in expect(dict, value, where).items():
                key = self._key(field.message_type.fields_by_name["key"], name, where)
                if inner.message_type:
                    self.fill(target[key], item, f"{where}[{show(key)}]")
                else:
                    target[key] = self._scalar(inner, item, f"{where}[{show(key)}]")
        elif field.is_repeated:
            for index, item in enumerate(expect(list, value, where)):
                if field.message_type:
                    self.fill(target.add(), item, f"{where}[{index}]")
                else:
                    target.append(self._scalar(field, item, f"{where}[{index}]"))
        elif field.message_type:
            self.fill(target, value, where)
        else:
            setattr(message, field.name, self._scalar(field, value, where))

    def _key(self, field: Any, name: str, where: str) -> object:
        """JSON has only strings as keys, so an integer comes as its digits."""
        if field.cpp_type not in INTEGERS:
            return name
        return self._scalar(field, int(name) if re.fullmatch(r"-?[0-9]{1,20}", name) else name, f"a key of {where}")

    def _scalar(self, field: Any, value: object, where: str) -> object:
        self._count()
        if field.enum_type:
            if (number := words(field.enum_type).get(expect(str, value, where))) is None:
                raise BadRequestError(f"{where} is {show(value)}; it must be {' or '.join(words(field.enum_type))}")
            return number
        if allowed := INTEGERS.get(field.cpp_type):
            whole = int(value) if isinstance(value, float) and value.is_integer() else expect(int, value, where)
            if whole not in allowed:
                raise BadRequestError(f"{where} is {show(value)}, outside {allowed.start} to {allowed.stop - 1}")
            return whole
        if field.type == Field.TYPE_BYTES:
            try:
                return base64.b64decode(expect(str, value, where), validate=True)
            except ValueError:
                raise BadRequestError(f"{where} is {show(value)}; it must be a string in base64") from None
        if field.cpp_type != Field.CPPTYPE_DOUBLE:
            return expect(bool, value, where) if field.cpp_type == Field.CPPTYPE_BOOL else expect(str, value, where)
        if type(value) is not float and not (type(value) is int and abs(value) < 1e300):
            raise BadRequestError(f"{where} is {show(value)}; it must be a number")
        return value

    def _count(self) -> None:
        self._fields += 1
        if self._fields > MAX_FIELDS:
            raise BadRequestError(f"the body has more than {MAX_FIELDS} fields; send less at a time")


def write(message: Message) -> Any:
    """Converts a message to plain values, but leaves its tensors for `dump` or `parts` to serialize.

    Unset optional fields are omitted, and so are unspecified enums, which have no word.
    """
    if isinstance(message, Tensor):
        return message
    if isinstance(message, Json):
        return unpack_json(message)
    if isinstance(message, Timestamp):
        return message.ToJsonString()
    fields = (field for field in message.DESCRIPTOR.fields if not field.has_presence or message.HasField(field.name))
    written = ((field, _write_field(field, getattr(message, field.name))) for field in fields)
    return {field.name: value for field, value in written if value is not None or not field.enum_type}


def dump(value: Any) -> bytes:
    """JSON has no infinity or NaN, so those become null."""
    return to_json(value, inf_nan_mode="null", fallback=lambda tensor: unpack_tensor(tensor).tolist())


def parts(value: Any) -> Iterator[bytes]:
    """Like `dump`, but yields the JSON in small parts, since a tensor takes ten times its size as a Python list."""
    if isinstance(value, Tensor):
        rows = unpack_tensor(value)
        step = max(PART_CELLS // math.prod(rows.shape[1:] or [1]), 1) if rows.size else max(len(rows), 1)
        blocks = ([dump(rows[at : at + step].tolist())[1:-1]] for at in range(0, len(rows), step))
        yield from _joined(b"[", blocks, b"]")
    elif isinstance(value, dict):
        yield from _joined(b"{", (chain([dump(name), b":"], parts(each)) for name, each in value.items()), b"}")
    elif isinstance(value, list):
        yield from _joined(b"[", map(parts, value), b"]")
    else:
        yield dump(value)


def _joined(opening: bytes, items: Iterable[Iterable[bytes]], closing: bytes) -> Iterator[bytes]:
    yield opening
    for index, item in enumerate(items):
        yield from chain([b","], item) if index else item
    yield closing


def _write_field(field: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _write_one(field.message_type.fields_by_name["value"], value[key]) for key in sorted(value)}
    return [_write_one(field, item) for item in value] if field.is_repeated else _write_one(field, value)


def _write_one(field: Any, value: Any) -> Any:
    if field.message_type:
        return write(value)
    if field.enum_type:
        return next((word for word, number in words(field.enum_type).items() if number == value), None)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value
