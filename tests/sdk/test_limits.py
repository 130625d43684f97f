"""What a client makes of a quota: it waits out one that passes, and reports one that does not."""

import threading
from collections import Counter

import pytest

import tinsmith
from tests.support.services import ADAM, batch, close, probe, train, wait_for
from tinsmith import SamplingParams

LIMITED = "room under a quota"


def test_a_refusal_keeps_its_class_limit_and_time(tenant):
    tenant.limit(open_runs=1, tokens_per_day=50)
    trainer = train(tenant.new_run(), [0])
    with pytest.raises(tinsmith.QuotaExceededError) as whole_call:
        tenant.new_run()
    assert (type(whole_call.value), whole_call.value.limit) == (tinsmith.QuotaExceededError, 1)
    with pytest.raises(tinsmith.QuotaExceededError) as operation:
        train(trainer, [1])
    assert operation.value.limit == 50
    assert 0 < operation.value.retry_after <= 86400


def test_limited_calls_wait_without_patience_and_are_not_taken_for_lost(tenant, sent):
    tenant.limit(calls_per_second=4)
    with tenant.connect(retry_seconds=0) as client:
        rest, tries = client.create_rest_client(), sent(client, "DeleteRun")
        futures = [rest.delete_training_run(f"run-{number}") for number in range(9)]
        wait_for(lambda: any(LIMITED in (future.waiting_for or "") for future in futures))
        for future in futures:
            with pytest.raises(tinsmith.NotFoundError):
                future.result()
    assert len(futures) < len(tries) < 10 * len(futures)


def test_a_limited_bundle_goes_on_in_order_and_only_its_untaken_calls_say_so(service, tenant, new_run):
    tenant.limit(queued_tokens=100)  # Two batches and their steps.
    trainer, calls = tenant.new_run(), []
    with service.worker_frozen():
        with trainer._writer._lock:  # Holds the sender back, so that all calls leave in one bundle.
            for seed in range(3):
                calls += [trainer.forward_backward(batch(seed), "cross_entropy"), trainer.optim_step(ADAM)]
        wait_for(lambda: LIMITED in calls[-1].waiting_for)
        assert [LIMITED in call.waiting_for for call in calls] == [False] * 4 + [True] * 2
        assert "100" in calls[-1].waiting_for
    assert [step.result().metrics["step:max"] for step in calls[1::2]] == [1, 2, 3]
    assert close(probe(trainer), probe(train(new_run(), range(3))))


def test_only_limited_samples_are_sent_again_under_the_same_id(service, tenant, model, sent):
    tenant.limit(queued_tokens=400)  # Forty requests.
    sampler, bundles = tenant.client.create_sampling_client(base_model=model), sent(tenant.client, "SampleStream")

    def ask():
        return [sampler.sample([1] * 9, 1, SamplingParams(max_tokens=1)) for _ in range(40)]

    def tries():
        return Counter(request.request_id for bundle in list(bundles) for request in bundle.requests.values())

    with service.worker_frozen():
        taken = ask()
        wait_for(lambda: len(tries()) == 40)
        first, threads = set(tries()), threading.active_count()
        held = ask()
        wait_for(lambda: all(LIMITED in future.waiting_for for future in held))
        assert not any(LIMITED in future.waiting_for for future in taken)
        assert threading.active_count() < threads + len(held) / 2
    assert [len(future.result().sequences) for future in taken + held] == [1] * 80
    assert len(tries()) == 80
    assert {id_ for id_, count in tries().items() if count == 1} == first


def test_closing_ends_a_wait_for_room(service, tenant, model):
    tenant.limit(queued_tokens=10)
    sampler = tenant.client.create_sampling_client(base_model=model)
    with service.worker_frozen():
        futures = [sampler.sample([1] * 9, 1, SamplingParams(max_tokens=1)) for _ in range(2)]
        wait_for(lambda: LIMITED in futures[1].waiting_for)
        tenant.client.close()
        for future in futures:
            with pytest.raises(tinsmith.APIConnectionError, match="closed"):
                future.result(60)
