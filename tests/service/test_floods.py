"""More samples than an API has room for, results of many megabytes, and uploads that stall."""

import asyncio
import json
import random
import socket
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest

import tinsmith
from tests.support.engines import tokens
from tests.support.rest import ok, rest_client
from tests.support.services import Service, batch, train, wait_for
from tinsmith.errors import APIConnectionError
from tinsmith.v1.sampling_pb2 import SampleOutcome
from tinsmith_service.api import read_slots
from tinsmith_service.api.decoding import PLAIN_BYTES
from tinsmith_service.api.grpc import SERVICE
from tinsmith_service.core.sampling.room import Party, Room
from tinsmith_store.messaging.messages import SampleEnded
from tinsmith_store.messaging.pieces import Assembly, cut_whole

ONE = tinsmith.SamplingParams(max_tokens=1, seed=0)
PATIENCE = read_slots.READ_SECONDS / 2


@pytest.fixture(scope="module")
def cramped(model, tmp_path_factory):
    with Service(model, tmp_path_factory.mktemp("cramped"), "--sample-mib=1") as service:
        yield service


def start(http, model, **more):
    return http.post("/samples?wait=0", json={"model": model, "prompt": [1] * 200, "params": {"max_tokens": 1}} | more)


def test_a_full_queue_refuses_its_tenant_and_takes_the_others(cramped, model):
    with rest_client(cramped, cramped.new_key("flood")) as flood, rest_client(cramped) as other:
        with cramped.worker_frozen():
            replies = [start(flood, model) for _ in range(60)]
            taken = [reply.json()["id"] for reply in replies if reply.status_code == 202]
            assert 10 < len(taken) < 60 and (replies[-1].status_code, replies[-1].headers["retry-after"]) == (429, "1")
            neighbour = ok(start(other, model), 202)["id"]
        assert all(ok(flood.get(f"/samples/{id_}"))["result"]["sequences"] for id_ in taken)
        assert ok(other.get(f"/samples/{neighbour}"))["result"]["sequences"]
        assert start(flood, model).status_code in (200, 202)


def test_the_sdk_waits_for_room_and_loses_nothing(cramped, model):
    with cramped.tenant("patient") as client:
        sampler = client.create_sampling_client(base_model=model)
        with cramped.worker_frozen():
            futures = [sampler.sample(tokens(200, seed), 1, ONE) for seed in range(80)]
            wait_for(lambda: "queue of samples is full" in futures[-1].waiting_for)
        assert all(len(future.result().sequences[0].tokens) == 1 for future in futures)
        assert client.create_admin_client().get_usage().result()[0].prefill_tokens == 80 * 200


@pytest.mark.parametrize("skip", [False, True])
def test_draws_take_room_unless_they_are_skipped(cramped, model, skip):
    params = {"max_tokens": 50, "top_p": 0.9, "skip_draws": skip}
    with rest_client(cramped, cramped.new_key(f"draws-{skip}".lower())) as api:
        with cramped.worker_frozen():
            ids = [start(api, model, params=params, num_samples=8).json()["id"] for _ in range(2)]
            assert ("be collected" in ok(api.get(f"/samples/{ids[1]}?wait=0.05"), 202)["waiting_for"]) != skip
        assert all(("drawn" in ok(api.get(f"/samples/{id_}"))["result"]["sequences"][0]) != skip for id_ in ids)


def test_results_that_nobody_collects_hold_up_only_their_tenants_samples(cramped, model):
    wide = {"params": {"max_tokens": 50, "ignore_eos": True}, "topk_sample_logprobs": 256, "num_samples": 3}
    with rest_client(cramped, cramped.new_key("hoarder")) as hoarder, rest_client(cramped) as other:
        first, second = (start(hoarder, model, **wide).json()["id"] for _ in range(2))
        assert ok(other.get(f"/samples/{start(other, model).json()['id']}"))["result"]
        assert "be collected" in ok(hoarder.get(f"/samples/{second}?wait=1"), 202)["waiting_for"]
        assert ok(hoarder.get(f"/samples/{first}"))["result"] and ok(hoarder.get(f"/samples/{second}"))["result"]


def test_a_large_result_is_the_same_by_every_way(each_service, model):
    """It is cut between the worker and the API, between replicas, and on its way to the client."""
    params = {"max_tokens": 100, "seed": 3, "ignore_eos": True}
    body = {"model": model, "prompt": [1, 2], "num_samples": 16, "topk_sample_logprobs": 256, "params": params}
    with rest_client(each_service) as first, rest_client(each_service, replica=-1) as last:
        id_ = first.post("/samples?wait=0", json=body | {"include_prompt_logprobs": True}).json()["id"]
        result = ok(reply := last.get(f"/samples/{id_}"))["result"]
    assert reply.headers["transfer-encoding"] == "chunked" and len(result["prompt_logprobs"]) == 1
    with each_service.client() as client:
        sampler = client.create_sampling_client(base_model=model)
        streamed = sampler.sample(
            [1, 2], 16, tinsmith.SamplingParams(max_tokens=100, seed=3, stop=[]), topk_sample_logprobs=256
        )
        for sequence, plain in zip(streamed.result().sequences, result["sequences"], strict=True):
            top = np.array(sequence.topk_logprobs)
            assert sequence.tokens == plain["tokens"] and top.shape == (100, 256, 2)
            assert np.allclose(top[..., 1], plain["topk_logprobs"]["logprobs"], atol=1e-4)


def test_an_outcome_that_lost_a_piece_is_taken_only_when_it_comes_again():
    outcome = SampleOutcome(response={"weight_version": "v", "score": 0})
    for byte in b"abc":
        outcome.response.sequences.add(tokens={"data": bytes([byte]) * (1 << 20)})
    sent, assembly = [SampleEnded("t", *piece) for piece in cut_whole(outcome)], Assembly()
    assert [*map(assembly.add, [sent[0], sent[2], *sent])] == [None] * 4 + [outcome]


@pytest.mark.parametrize("seed", range(5))
def test_a_room_is_never_overfilled_and_grants_all_in_order(seed):
    chance, room, claims = random.Random(seed), Room(1000), []
    for _ in range(500):
        if claims and chance.random() < 0.45:
            claims.pop(chance.randrange(len(claims))).release()
        else:
            claims.append(room.request(Party(chance.choice("abc"), "m"), chance.choice([1, 20, 500])))
        assert sum(claim.size for claim in claims if claim.granted.is_set()) < 1000
        assert room.fits(Party("newcomer", "m"), 1)
        for tenant in "abc":
            granted = [claim.granted.is_set() for claim in claims if claim.party.tenant_id == tenant]
            assert granted == sorted(granted, reverse=True)
    while claims:
        (claim := next(claim for claim in claims if claim.granted.is_set())).release()
        claims.remove(claim)
    assert room.fits(Party("a", "m"), 10**6)


def test_a_large_claim_gets_its_turn_beside_parties_that_never_run_out_of_work():
    room = Room(512)
    small = [room.request(Party(tenant, "m"), 1) for _ in range(400) for tenant in "ab"]
    large = room.request(Party("c", "m"), 251)
    for claim in small[:100]:
        claim.release()
    assert large.granted.is_set()


def stall_over_http(service, key, path, sent):
    address = urlsplit(service.http_url)
    connection = socket.create_connection((address.hostname, address.port))
    head = f"POST /v1{path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\nContent-Length: {2 * sent}\r\n\r\n"
    connection.sendall(head.encode() + b" " * sent)
    return connection


def test_stalled_uploads_do_not_block_their_tenant(service, model):
    def never():
        done.wait()
        yield from ()

    key, done = service.new_key("stalling"), threading.Event()
    with ExitStack() as stack:
        stack.callback(done.set)
        channel = stack.enter_context(grpc.insecure_channel(service.url.removeprefix("grpc://")))
        metadata, calls = [("authorization", f"Bearer {key}")], []
        for _ in range(8):
            stack.enter_context(stall_over_http(service, key, "/runs", 10))
            stack.enter_context(stall_over_http(service, key, "/samples", PLAIN_BYTES + 1))
            calls.append(channel.stream_unary(f"/{SERVICE}/CreateRun").future(never(), metadata=metadata))
        http, client = stack.enter_context(rest_client(service, key)), stack.enter_context(service.client(key))
        assert ok(http.get("/runs", timeout=PATIENCE))["runs"] == []
        padded = json.dumps({"model": model, "prompt": [1], "params": {"max_tokens": 1}}) + " " * 2 * PLAIN_BYTES
        assert ok(http.post("/samples", content=padded, timeout=PATIENCE))["result"]
        assert client.create_rest_client().list_training_runs().result(PATIENCE).training_runs == []
        train(client.create_lora_training_client(model, rank=2), [0]).forward(batch(0), "cross_entropy").result(
            PATIENCE
        )
        assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.UNAVAILABLE}


def test_slow_uploads_are_cut_only_for_another_and_never_all(monkeypatch):
    async def upload(shared):
        async with shared, shared.reading():
            await asyncio.sleep(0.5)

    async def ends(count):
        shared = read_slots.ReadSlots()
        return await asyncio.gather(*(upload(shared) for _ in range(count)), return_exceptions=True)

    monkeypatch.setattr(read_slots, "STALL_SECONDS", 0.01)
    assert asyncio.run(ends(6)) == [None] * 6
    crowded = asyncio.run(ends(12))
    assert crowded[:3] == [None] * 3 and all(isinstance(each, APIConnectionError) for each in crowded[3:6])
