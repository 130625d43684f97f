"""From the task that runs a sample to its outcome, and from that to its response."""

import asyncio

from tinsmith.errors import RequestCancelledError, from_proto
from tinsmith.v1 import sampling_pb2

from .errors import public_error


def ended(task: asyncio.Task[sampling_pb2.SampleOutcome]) -> sampling_pb2.SampleOutcome:
    if task.cancelled():
        return sampling_pb2.SampleOutcome(error=RequestCancelledError("it was cancelled").to_proto())
    if isinstance(error := task.exception(), Exception):
        return sampling_pb2.SampleOutcome(error=public_error(error).to_proto())
    return task.result()


def response_of(outcome: sampling_pb2.SampleOutcome) -> sampling_pb2.SampleResponse:
    if outcome.HasField("error"):
        raise from_proto(outcome.error)
    return outcome.response
