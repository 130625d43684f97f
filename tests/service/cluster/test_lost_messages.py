"""Redis drops messages or restarts. Of three workers, one is no lookout and so sweeps only every ten seconds."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import redis

from tests.support.clusters import Cluster, fresh_environment
from tests.support.services import train, wait_for
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.local.redis import Redis
from tinsmith_store.messaging import interests, messages, replies

pytestmark = pytest.mark.slow

HANG_SECONDS = 45
"""Less than a poll's timeout, at which it would find a result in any case."""


@pytest.fixture(scope="module")
def broker(cluster_programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("broker")
    server = Redis(folder / "redis", folder / "redis.log", "password")
    server.prepare()
    server.start().wait_until_ready()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def service(backing, broker, model, tmp_path_factory):
    """The leases are so long that no worker wakes to look at them."""
    places = fresh_environment(backing) | {"TINSMITH_REDIS_URL": broker.url}
    home = tmp_path_factory.mktemp("lost")
    with Cluster(backing, model, home, workers=3, places=places, lease_seconds=120, CC="false") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def trainers(service, model):
    with service.client() as client:
        trainers = [train(client.create_lora_training_client(model, rank=4), [0]) for _ in service.workers]
        assert set(map(service.holder, trainers)) == set(service.workers)
        yield trainers


def test_an_api_hears_only_of_the_runs_that_it_follows_and_is_told_when_it_may_have_missed_some(broker, monkeypatch):
    async def main():
        heard, followed, sender = asyncio.Queue(), interests.Interests(), replies.to_apis(broker.url)
        listening = asyncio.create_task(replies.listen(broker.url, "api", heard.put_nowait, lambda: None, followed))
        followed.add("ours")
        for linger_seconds in (3600, 0.1):
            assert await heard.get() == messages.Progress("ours")
            for run_id in ("theirs", "ours"):
                sender.send(interests.channel_of(run_id), messages.Progress(run_id, 7))
            assert await heard.get() == messages.Progress("ours", 7)
            monkeypatch.setattr(interests, "LINGER_SECONDS", linger_seconds)
            admin.client_kill_filter(_type="pubsub")
        assert await heard.get() == messages.Progress("ours")
        while admin.pubsub_channels(interests.channel_of("ours")):
            await asyncio.sleep(0.02)
        listening.cancel()
        await asyncio.wait([listening])

    with redis.Redis.from_url(broker.url) as admin:
        asyncio.run(asyncio.wait_for(main(), HANG_SECONDS))


def test_a_poll_ends_before_its_timeout_though_redis_drops_both_the_wake_up_and_the_progress(service, broker, trainers):
    """Workers still hear each other, so they cannot know that messages are being lost."""
    with redis.Redis.from_url(broker.url) as admin, service.raw() as call, ThreadPoolExecutor() as pool:
        admin.execute_command("ACL SETUSER default -lpush resetchannels &tinsmith.workers &tinsmith.weights")
        try:
            polls, operations = [], [{"sequence": 1, "zero_grad": {}}]
            for run_id in (trainer.model_id for trainer in trainers):
                epoch = call("AttachRun", pb.AttachRunRequest(run_id=run_id, request_id="raw")).epoch
                submission = pb.SubmitOperationsRequest(run_id=run_id, epoch=epoch, operations=operations)
                ids = [status.id for status in call("SubmitOperations", submission).statuses]
                polls.append(pb.WaitOperationsRequest(run_id=run_id, operation_ids=ids, timeout_seconds=60))
            replies = pool.map(partial(call, "WaitOperations"), polls, timeout=HANG_SECONDS)
            assert [reply.statuses[0].HasField("result") for reply in replies] == [True] * 3
            assert "lpush" in {entry["object"] for entry in admin.acl_log(100)}
        finally:
            admin.execute_command("ACL SETUSER default +lpush allchannels")


def test_every_worker_trains_while_redis_is_down_and_hears_again_after_its_restart(service, broker, client, trainers):
    attached = [client.attach_training_client(trainer.model_id) for trainer in trainers]
    broker.kill()
    try:
        for future in [trainer.zero_grad() for trainer in attached]:
            future.result(HANG_SECONDS)
    finally:
        broker.start().wait_until_ready()
    with redis.Redis.from_url(broker.url) as admin:
        wait_for(lambda: admin.pubsub_numsub("tinsmith.workers")[0][1] == 3)
    samples = [trainer.save_weights_and_get_sampling_client().compute_logprobs([1, 2, 3]) for trainer in attached]
    assert [len(sample.result(HANG_SECONDS)) for sample in samples] == [3] * 3
