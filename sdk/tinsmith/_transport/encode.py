"""Converts the SDK's types to protos. The service validates values; only what cannot be sent is refused here."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from ..errors import BadRequestError
from ..protocol import experts
from ..protocol.losses import LOSSES, UNKNOWN
from ..protocol.wire import MAX_MESSAGE_BYTES, pack_json, pack_tensor, show
from ..types import AdamParams, ChatFormat, Datum, ModelInput, SamplingParams
from ..types.inputs import ArrayLike, Tokens, to_array
from ..v1 import common_pb2, sampling_pb2, text_pb2
from ..v1 import operations_pb2 as ops

M = TypeVar("M", bound=Message)

CHUNK_DATUMS = 1024
CHUNK_BYTES = 4 << 20
MAX_ITEM_BYTES = MAX_MESSAGE_BYTES - (1 << 20)

_MODES = {"raw": sampling_pb2.LOGPROBS_MODE_RAW, "processed": sampling_pb2.LOGPROBS_MODE_PROCESSED}


def build(kind: type[M], /, **fields: Any) -> M:
    """Like the message's constructor, but a bad value raises a `BadRequestError` that names its field."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise BadRequestError(f"{name} cannot be {show(value)}: {error}") from None
    return message


def require_sendable(message: M, what: str) -> M:
    if (size := message.ByteSize()) > MAX_ITEM_BYTES:
        raise BadRequestError(f"{what} takes {size} bytes; the limit is {MAX_ITEM_BYTES}")
    return message


def tokens(values: Tokens) -> common_pb2.Tensor:
    return pack_tensor(np.array(ModelInput.from_ints(values).to_ints(), dtype=np.int64))


def tensor(values: ArrayLike, field: str) -> common_pb2.Tensor:
    array = to_array(values, field)
    if field == "draws" and array.dtype.kind == "i" and np.array_equal(array, words := array.astype(np.int32)):
        array = words  # They can be most of a batch.
    return pack_tensor(array)


def chat_format(given: ChatFormat | None) -> text_pb2.ChatFormat | None:
    if given is None:
        return None
    if not isinstance(given, ChatFormat) or not isinstance(given.options, Mapping):
        raise BadRequestError(f"chat_format is {show(given)}; it must be a tinsmith.ChatFormat with a dict of options")
    options = pack_json(dict(given.options) or None, "chat_format.options")
    return build(text_pb2.ChatFormat, template=given.template, options=options, end_tokens=given.end_tokens)


def batch(
    data: Iterable[Datum], loss_fn: str, loss_fn_config: Mapping[str, float | str] | None, **flags: bool
) -> list[ops.Operation]:
    """A batch of any size, cut into chunks that each fit a message."""
    words = {}
    if isinstance(loss_fn_config, Mapping):
        words = {name: value for name, value in loss_fn_config.items() if isinstance(value, str)}
        loss_fn_config = {name: value for name, value in loss_fn_config.items() if name not in words}
    settings = build(
        ops.ForwardBackward, loss_fn=loss_fn, loss_fn_config=loss_fn_config, loss_fn_choices=words, **flags
    )
    chunks, size = [ops.Operation(forward_backward=require_sendable(settings, "loss_fn_config"))], 0
    paired = LOSSES.get(settings.loss_fn, UNKNOWN).paired
    prompt = b""
    for index, datum in enumerate(datums(data)):
        message = _datum(datum, index)
        chunk = chunks[-1].forward_backward
        begins_unit = index % 2 == 0 or not paired
        if chunk.data and begins_unit and (len(chunk.data) >= CHUNK_DATUMS or size + message.ByteSize() > CHUNK_BYTES):
            chunk.more_chunks, size, prompt = True, 0, b""
            chunks.append(ops.Operation(forward_backward=settings))
            chunks[-1].forward_backward.first_datum = index
        prompt = _share_prompt(message, prompt)
        chunks[-1].forward_backward.data.append(message)
        size += message.ByteSize()
    return chunks


def datums(data: Iterable[Datum]) -> list[Datum]:
    if not isinstance(data, Iterable):
        raise BadRequestError(f"data must be a list of Datum, not {type(data).__name__}")
    data = list(data)
    for index, datum in enumerate(data):
        if not isinstance(datum, Datum):
            raise BadRequestError(f"datum {index} must be a Datum, not {type(datum).__name__}")
    return data


def _datum(datum: Datum, index: int) -> ops.Datum:
    try:
        inputs = {str(name): tensor(values, name) for name, values in datum.loss_fn_inputs.items()}
        return require_sendable(ops.Datum(model_input=tokens(datum.model_input), loss_fn_inputs=inputs), "it")
    except BadRequestError as error:
        raise BadRequestError(f"datum {index}: {error}") from None


def _share_prompt(message: ops.Datum, previous: bytes) -> bytes:
    """Leave out the experts of the datum's prompt if they are `previous`, those of the datum before. Returns them."""
    if (draws := message.loss_fn_inputs.get("draws")) is None or draws.dtype != common_pb2.DTYPE_INT32:
        return b""
    prompt, rest = experts.split_prompt(np.frombuffer(draws.data, np.int32))
    if previous and prompt.tobytes() == previous:
        draws.CopyFrom(pack_tensor(rest))
    return prompt.tobytes()


def optim_step(params: AdamParams | None) -> ops.Operation:
    if not isinstance(params, AdamParams):
        raise BadRequestError(f"optim_step needs AdamParams, not {type(params).__name__}")
    return ops.Operation(optim_step=build(ops.OptimStep, **vars(params)))


def sampling_params(params: SamplingParams) -> sampling_pb2.SamplingParams:
    if not isinstance(params, SamplingParams):
        raise BadRequestError(f"sampling_params must be SamplingParams, not {type(params).__name__}")
    if params.logprobs_mode not in _MODES:
        raise BadRequestError(f"logprobs_mode is {show(params.logprobs_mode)}; it must be 'raw' or 'processed'")
    stop: Any = params.stop
    stop = stop.tolist() if hasattr(stop, "tolist") else stop
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
    if stop is not None and not all(isinstance(each, str | numbers.Integral) for each in stops):
        raise BadRequestError(f"stop is {show(stop)}; it must be a string, or a list of strings or token ids")
    return build(
        sampling_pb2.SamplingParams,
        max_tokens=params.max_tokens,
        seed=params.seed,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        stop_strings=[each for each in stops if isinstance(each, str)],
        stop_tokens=[int(each) for each in stops if isinstance(each, numbers.Integral)],
        ignore_eos=not stops,
        logprobs_mode=_MODES[params.logprobs_mode],
        logit_bias=params.logit_bias,
        **_changed(params, "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "skip_draws"),
        **_constraint(params),
    )


def _changed(params: SamplingParams, *names: str) -> dict[str, Any]:
    """Defaults are not sent, since a service that is older than a field refuses it."""
    return {name: value for name in names if (value := getattr(params, name)) != getattr(SamplingParams, name)}


def _constraint(params: SamplingParams) -> dict[str, Any]:
    given = _changed(params, "json_schema", "regex", "grammar")
    if len(given) > 1:
        raise BadRequestError(f"a sample takes one constraint, but these are set: {', '.join(given)}")
    if isinstance(params.json_schema, Mapping) and (schema := pack_json(dict(params.json_schema), "json_schema")):
        return {"json_schema": schema.text}
    return given
