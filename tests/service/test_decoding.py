import asyncio
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.services import batch
from tinsmith._transport import encode
from tinsmith.errors import BadRequestError
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.api import decoding

SUBMIT = pb.SubmitOperationsRequest


def decode(kind, data):
    with mock.patch.multiple(decoding, PLAIN_BYTES=0, MAX_FIELDS=1000):
        return asyncio.run(decoding.decode(kind, data, 1 << 20))


def test_a_real_request_comes_through():
    request = SUBMIT(run_id="r", epoch=300, operations=encode.batch(batch(0, 20, 200), "ppo", {"temperature": 2}))
    request.operations.add(sequence=2**62, optim_step={"eps": 0.5})
    assert decode(SUBMIT, request.SerializeToString()) == request


@pytest.mark.parametrize(
    "request_",
    [
        SUBMIT(operations=[{}] * 1001),
        SUBMIT(operations=[{"forward_backward": {"data": [{}] * 1001}}]),
        SUBMIT(operations=[{"forward_backward": {"data": [{"loss_fn_inputs": {str(n): {} for n in range(1001)}}]}}]),
        pb.SampleStreamRequest(requests={0: {"params": {"stop_tokens": [1] * 1001}}}),
        pb.SampleStreamRequest(requests={0: {"params": {"stop_strings": [""] * 1001}}}),
    ],
    ids=["operations", "datums", "inputs", "stop tokens", "stop strings"],
)
def test_too_many_fields_at_any_depth_are_refused_undecoded(request_):
    kind = mock.Mock(DESCRIPTOR=request_.DESCRIPTOR)
    with pytest.raises(BadRequestError, match="more than 1000 fields"):
        decode(kind, request_.SerializeToString())
    kind.FromString.assert_not_called()


@given(st.binary(max_size=40))
def test_any_bytes_decode_as_protobuf_does_or_are_a_bad_request(data):
    with suppress(BadRequestError):
        assert decode(SUBMIT, data) == SUBMIT.FromString(data)
