"""Tokens on their way from the engine to the service's feed, as they are drawn."""

import asyncio

import numpy as np

from tests.support.engines import run, sample_job, tiny_engine, tokens
from tinsmith.protocol.wire import unpack_tensor
from tinsmith.v1 import sampling_pb2 as pb
from tinsmith_service.core.sampling.feed import Feed
from tinsmith_store.messaging import frames, messages
from tinsmith_worker import translate
from tinsmith_worker.cluster import QueueLink
from tinsmith_worker.sampling.open_samples import ProgressRelay


def test_each_token_is_reported_once_through_chunked_prefill_and_preemption():
    engine = tiny_engine(kv_cache_tokens=64, pass_tokens=7)
    options = {"max_tokens": 20, "scored_prompt_tokens": 9, "stop_tokens": frozenset(range(8))}
    job, calls = sample_job(tokens(20), 6, **options), []
    job.on_tokens = lambda parts: calls.append((job.future.done(), parts))
    engine.submit(job)
    while engine.busy:
        before = len(calls)
        engine.step()
        assert len(calls) <= before + 1
    assert not any(ended for ended, _ in calls)
    completions = job.future.result().completions
    assert {completion.stopped for completion in completions} == {True, False}
    unstreamed = run(engine, sample_job(tokens(20), 6, **options)).completions
    for index, completion in enumerate(completions):
        own = [part for _, parts in calls for part in parts if part.sample == index]
        assert [part.token for part in own] == completion.tokens.tolist() == unstreamed[index].tokens.tolist()
        assert [part.offset for part in own] == list(range(len(own)))
        assert [part.logprob for part in own] == completion.logprobs.tolist()
        assert [part.stopped for part in own] == [None] * (len(own) - 1) + [completion.stopped]


def test_a_lagging_loop_sends_one_message_and_the_feed_gets_the_whole_sample():
    engine, sent = tiny_engine(), []
    job = sample_job(tokens(5), 2, max_tokens=6, top_sample_logprobs=3)

    async def stream():
        job.on_tokens = ProgressRelay("api/1", sent.append).add
        engine.submit(job)
        for passes in (1, 3, 2):
            for _ in range(passes):
                engine.step()
            await asyncio.sleep(0)
        completions = job.future.result(0).completions
        response = pb.SampleResponse(sequences=(translate.sampled_sequence(job, "m", own) for own in completions))
        feed = Feed()
        for message in frames.decode(b"".join(map(frames.encode, sent))):
            feed.add(message)
        feed.follow(asyncio.create_task(asyncio.sleep(0, pb.SampleOutcome(response=response))))
        return response, [item async for item in feed]

    response, fed = asyncio.run(stream())
    assert [(message.indices, message.offsets) for message in sent] == [([0, 1], [n, n]) for n in (0, 1, 4)]
    for index, whole in enumerate(response.sequences):
        parts = [part for own, part in fed if own == index]
        assert [part.stop_reason for part in parts] == [0, 0, pb.STOP_REASON_LENGTH]
        for read in (
            lambda s: s.tokens,
            lambda s: s.logprobs,
            lambda s: s.topk_logprobs.tokens,
            lambda s: s.topk_logprobs.logprobs,
        ):
            joined = np.concatenate([unpack_tensor(read(part)) for part in parts])
            np.testing.assert_array_equal(joined, unpack_tensor(read(whole)), strict=True)


def test_in_a_cluster_tokens_go_only_to_the_replica_that_asked():
    class Addresses(list):
        def send(self, address, message):
            self.append(address)

    link = QueueLink.__new__(QueueLink)
    link._apis = Addresses()
    link.send(messages.SampleProgress("replica-2/17", [0], [0], b""))
    assert link._apis == ["replica-2"]
