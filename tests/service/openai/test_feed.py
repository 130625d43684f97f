"""A feed gives each token once and in order, whatever becomes of the worker's progress messages."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.errors import APIConnectionError, RequestFailedError
from tinsmith.protocol.versions import pack_versions
from tinsmith.protocol.wire import pack_tensor, unpack_tensor
from tinsmith.v1 import sampling_pb2 as pb
from tinsmith_service.core.sampling.feed import Feed
from tinsmith_store.messaging.messages import SampleProgress

SAMPLES = [[1, 2, 3, 4, 5, 6], [7, 8, 9]]


def part(tokens, ends):
    ids = np.array(tokens, np.int32)
    top = np.stack([ids, ids + 1], 1)
    return pb.SampledSequence(
        tokens=pack_tensor(ids),
        logprobs=pack_tensor(-ids.astype(np.float32)),
        stop_reason=pb.STOP_REASON_STOP if ends else None,
        topk_logprobs=pb.TopK(tokens=pack_tensor(top), logprobs=pack_tensor(-top.astype(np.float32))),
        versions=pack_versions(f"run:v{token // 2}" for token in tokens),
    )


def progress(index, offset, tokens, ends=False):
    return SampleProgress(
        "ticket", [index], [offset], pb.SampleResponse(sequences=[part(tokens, ends)]).SerializeToString()
    )


def success(samples):
    return pb.SampleOutcome(response=pb.SampleResponse(sequences=[part(tokens, True) for tokens in samples]))


def follow(messages, outcome, seen, on_divergence=pytest.fail):
    """Appends to `seen` each part, and None at the moment of the outcome."""

    async def main():
        feed = Feed()
        feed.on_divergence = on_divergence

        async def work():
            for message in messages:
                feed.add(message)
                for _ in range(3):
                    await asyncio.sleep(0)
            seen.append(None)
            return outcome

        feed.follow(asyncio.create_task(work()))
        async for each in feed:
            seen.append(each)
        return feed

    return asyncio.run(main())


def tokens_in(seen):
    return [each and unpack_tensor(each[1].tokens).tolist() for each in seen]


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5), st.integers(1, 4)), max_size=12))
def test_progress_may_be_lost_repeated_and_overlapping(spans):
    spans = [(index, start % len(SAMPLES[index]), length) for index, start, length in spans]
    messages = [progress(i, at, SAMPLES[i][at : at + n], at + n >= len(SAMPLES[i])) for i, at, n in spans]
    feed = follow(messages, success(SAMPLES), seen := [])
    for index, tokens in enumerate(SAMPLES):
        parts = [each[1] for each in seen if each and each[0] == index]
        assert [token for each in parts for token in unpack_tensor(each.tokens)] == tokens
        assert parts == [part(unpack_tensor(each.tokens), each is parts[-1]) for each in parts]
    assert (feed.sampled_tokens, feed.response) == (9, success(SAMPLES).response)


def test_parts_come_before_the_outcome_which_fills_a_gap():
    follow([progress(0, 0, [1]), progress(0, 1, [2]), progress(0, 3, [4])], success(SAMPLES[:1]), seen := [])
    assert tokens_in(seen) == [[1], [2], None, [3, 4, 5, 6]]


@pytest.mark.parametrize(
    ("ended", "again", "final"),
    [
        (False, [progress(0, 0, [1, 9, 9, 9])], [1, 9, 9, 9]),
        (False, [], [1, 2, 9, 9]),
        (False, [], [1, 2]),
        (True, [], [1, 2, 3, 4]),
    ],
    ids=["in progress", "in the outcome", "shorter", "longer"],
)
def test_a_second_worker_that_draws_other_tokens_fails_the_feed(ended, again, final):
    told = []
    with pytest.raises(APIConnectionError, match="other tokens") as failure:
        follow([progress(0, 0, [1, 2, 3], ended), *again], success([final]), seen := [], told.append)
    assert told == [failure.value.to_proto()]
    assert tokens_in(filter(None, seen)) == [[1, 2, 3]]


def test_a_failure_follows_what_was_drawn():
    failure = pb.SampleOutcome(error=RequestFailedError("not finite").to_proto())
    with pytest.raises(RequestFailedError, match="not finite"):
        follow([progress(0, 0, [1])], failure, seen := [])
    assert tokens_in(seen) == [[1], None]
