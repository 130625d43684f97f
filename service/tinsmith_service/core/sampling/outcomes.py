"""Converts a sample's finished task to an outcome, and an outcome to a response."""

import asyncio
import math
from collections.abc import Iterator

from tinsmith.errors import RequestCancelledError, from_proto
from tinsmith.v1 import sampling_pb2
from tinsmith_store.messaging.pieces import cut_whole

from ..errors import public_error

SEQUENCE_BYTES = 512


def ended(task: asyncio.Task[sampling_pb2.SampleOutcome]) -> sampling_pb2.SampleOutcome:
    if task.cancelled():
        return sampling_pb2.SampleOutcome(error=RequestCancelledError("it was cancelled").to_proto())
    if isinstance(error := task.exception(), Exception):
        return sampling_pb2.SampleOutcome(error=public_error(error).to_proto())
    return task.result()


def size_of(response: sampling_pb2.SampleResponse) -> int:
    """Estimate the response's size in memory. `ByteSize` is avoided because it would serialize the response."""
    sequences, tops = response.sequences, (response.topk_prompt_logprobs, response.prompt_alt_tokens)
    k = math.prod(sequences[0].topk_logprobs.tokens.shape[1:] or [0]) if sequences else 0
    tensors = response.prompt_logprobs, response.target_prompt_logprobs, *(top.tokens for top in tops)
    logprobs = (1 + k) * sum(sequence.tokens.shape[0] for sequence in sequences)
    drawn = sum(sum(each.drawn.logprobs.shape) + sum(each.drawn.draws.shape) for each in sequences)
    drawn += sum(response.prompt_draws.shape)
    return size_for(logprobs + sum(math.prod(tensor.shape) for tensor in tensors), len(sequences)) + 4 * drawn


def size_for(logprobs: int, sequences: int) -> int:
    """A response's size in bytes. Each logprob takes 4 bytes, and its token id another 4."""
    return 8 * logprobs + SEQUENCE_BYTES * sequences


def serialized_pieces(outcome: sampling_pb2.SampleOutcome) -> Iterator[bytes]:
    return (piece.body for piece in cut_whole(outcome))


def response_of(outcome: sampling_pb2.SampleOutcome) -> sampling_pb2.SampleResponse:
    if outcome.HasField("error"):
        raise from_proto(outcome.error)
    return outcome.response
