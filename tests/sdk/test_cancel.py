"""Cancelling a call, wherever it has got to."""

import threading
from contextlib import contextmanager

import pytest

import tinsmith
from tests.support.services import ADAM, batch, close, probe, sft_datum, train, wait_for
from tinsmith import SamplingParams

TWO_CHUNKS = [sft_datum([1, 2])] * 1025


def assert_cancelled(*futures):
    for future in futures:
        with pytest.raises(tinsmith.RequestCancelledError):
            future.result(60)


def assert_applied_nothing(step):
    with pytest.raises(tinsmith.RequestFailedError, match=r"applied nothing.*cancelled"):
        step.result(60)


def acknowledged(trainer):
    trainer._writer.flush()


@contextmanager
def sender_held(trainer):
    """Calls made meanwhile stay unsent, behind a custom loss of no gradient that has yet to return."""
    entered, go = threading.Event(), threading.Event()

    def loss(data, logprobs):
        entered.set()
        go.wait()
        return 0 * logprobs[0].sum(), {}

    future = trainer.forward_backward_custom(batch(7, size=1), loss)
    assert entered.wait(60)
    try:
        yield future
    finally:
        go.set()


def test_a_sent_batch_is_cancelled_in_one_call_and_stops_the_step(service, tenant, new_run, sent):
    trainer, cancels = tenant.new_run(), sent(tenant.client, "CancelOperations")
    with service.worker_frozen():
        kept = trainer.forward_backward(batch(8), "cross_entropy")
        doomed = trainer.forward_backward(TWO_CHUNKS, "cross_entropy")
        step = trainer.optim_step(ADAM)
        acknowledged(trainer)
        assert doomed.cancel()
        assert_cancelled(doomed)
    assert [len(request.operation_ids) for request in cancels] == [2]
    assert_applied_nothing(step)
    assert not kept.cancel()
    assert kept.result().metrics["loss:sum"] > 0
    assert close(probe(train(trainer, [0])), probe(train(new_run(), [0])))


def test_a_call_in_flight_is_cancelled_once_it_is_acknowledged(service, tenant, sent):
    trainer, go = tenant.new_run(), threading.Event()
    bundles = sent(tenant.client, "SubmitOperations", before=lambda _: go.wait())
    with service.worker_frozen():
        doomed = trainer.forward_backward(batch(0), "cross_entropy")
        wait_for(lambda: bundles)
        doomed.cancel()
        go.set()
        assert_cancelled(doomed)
    assert_applied_nothing(trainer.optim_step(ADAM))


def test_a_call_that_ends_before_the_cancel_arrives_keeps_its_result(service, tenant, sent):
    trainer = tenant.new_run()
    cancels = sent(tenant.client, "CancelOperations", before=lambda _: late.result())
    with service.worker_frozen():
        late = trainer.forward_backward(batch(0), "cross_entropy")
        acknowledged(trainer)
        assert late.cancel()
        wait_for(lambda: cancels)
    acknowledged(trainer)
    assert late.result().metrics["loss:sum"] > 0
    assert trainer.optim_step(ADAM).result().metrics["step:max"] == 1


def test_unsent_calls_never_arrive_but_a_missing_batch_stops_its_step(tenant, new_run):
    trainer = tenant.new_run()
    with sender_held(trainer):
        trainer.forward_backward(batch(8), "cross_entropy")
        missing = trainer.forward_backward(batch(9), "cross_entropy")
        partial_step = trainer.optim_step(ADAM)
        trainer.forward_backward(batch(0), "cross_entropy")
        harmless = [
            trainer.forward(batch(1), "cross_entropy"),
            trainer.zero_grad(),
            trainer.optim_step(tinsmith.AdamParams(learning_rate=1)),
            trainer.save_state("unwanted"),
        ]
        whole_step = trainer.optim_step(ADAM)
        assert all(future.cancel() for future in [missing, *harmless])
        assert_cancelled(missing, *harmless)
    assert_applied_nothing(partial_step)
    assert whole_step.result().metrics["step:max"] == 1
    assert close(probe(trainer), probe(train(new_run(), [0])))
    assert tenant.rest.list_checkpoints(trainer.model_id).result().checkpoints == []


def test_a_batch_that_a_rate_limit_has_cut_in_two(service, tenant, new_run):
    tenant.limit(queued_tokens=1024)
    trainer = tenant.new_run()
    with service.worker_frozen():
        doomed, step = trainer.forward_backward(TWO_CHUNKS, "cross_entropy"), trainer.optim_step(ADAM)
        wait_for(lambda: "quota" in step.waiting_for)
        doomed.cancel()
        assert_cancelled(doomed)
    assert_applied_nothing(step)
    assert close(probe(train(trainer, [0])), probe(train(new_run(), [0])))


def test_a_custom_loss_in_its_forward_pass(service, tenant):
    trainer, calls = tenant.new_run(), []
    with service.worker_frozen():
        doomed = trainer.forward_backward_custom(batch(0), lambda *arguments: calls.append(arguments))
        step = trainer.optim_step(ADAM)
        wait_for(lambda: "worker" in doomed.waiting_for)
        doomed.cancel()
        assert_cancelled(doomed)
        wait_for(lambda: "to be sent" not in step.waiting_for)
    assert_applied_nothing(step)
    assert not calls


def test_a_custom_loss_in_its_function(tenant):
    trainer = tenant.new_run()
    with sender_held(trainer) as doomed:
        step = trainer.optim_step(ADAM)
        doomed.cancel()
        assert_cancelled(doomed)
    assert_applied_nothing(step)


def test_a_custom_loss_in_its_backward_pass(service, tenant):
    trainer = tenant.new_run()
    hold = sender_held(trainer)
    doomed, step = hold.__enter__(), trainer.optim_step(ADAM)
    with service.worker_frozen():
        hold.__exit__(None, None, None)
        acknowledged(trainer)
        doomed.cancel()
        assert_cancelled(doomed)
    assert_applied_nothing(step)


def test_a_whole_run_and_only_an_unexpected_cancellation_is_logged(service, tenant, caplog):
    trainer = tenant.new_run()
    with service.worker_frozen():
        futures = [trainer.forward_backward(batch(seed), "cross_entropy") for seed in range(3)]
        acknowledged(trainer)
        futures[0].cancel()
        acknowledged(trainer)
        cancelling = tenant.rest.cancel_training_run(trainer.model_id)
        assert not cancelling.cancel()
        assert cancelling.result() == 2
        wait_for(lambda: all(future.done() for future in futures))
    caplog.clear()
    futures.clear()
    assert caplog.text.count("never read: it was cancelled") == 2
    assert_applied_nothing(trainer.optim_step(ADAM))


def test_a_cancelled_sample_ends_at_once_and_frees_its_room(service, tenant, model):
    tenant.limit(queued_tokens=20)  # Two requests.
    sampler = tenant.client.create_sampling_client(base_model=model)
    with service.worker_frozen():
        kept, running, held, last = (sampler.sample([1] * 9, 1, SamplingParams(max_tokens=1)) for _ in range(4))
        wait_for(lambda: "quota" in last.waiting_for)
        for future in (held, running):
            assert future.cancel()
            assert future.done()
        wait_for(lambda: "quota" not in last.waiting_for)
    assert_cancelled(running, held)
    assert [len(future.result().sequences) for future in (kept, last)] == [1, 1]
    assert wait_for(lambda: sum(key.sampled_tokens for key in tenant.admin.get_usage().result())) <= 2


def test_a_sample_that_waits_for_its_sampler_is_never_sent(tenant, sent):
    trainer, bundles = tenant.new_run(), sent(tenant.client, "SampleStream")
    with sender_held(trainer):
        sampler = trainer.save_weights_and_get_sampling_client()
        doomed, kept = sampler.compute_logprobs([1, 2]), sampler.compute_logprobs([1, 2, 3])
        assert doomed.cancel()
        assert_cancelled(doomed)
    assert len(kept.result()) == 3
    assert sum(len(bundle.requests) for bundle in bundles) == 1


def test_the_stream_ends_with_its_last_request_and_starts_again(service, tenant, model):
    tenant.limit(queued_tokens=10)
    with tenant.connect() as other, service.worker_frozen():
        first, second = (c.create_sampling_client(base_model=model) for c in (other, tenant.client))
        running = first.compute_logprobs([1] * 9)
        wait_for(lambda: "worker" in running.waiting_for)
        held = second.compute_logprobs([1] * 9)
        wait_for(lambda: "quota" in held.waiting_for)
        for future, client in ((held, tenant.client), (running, other)):
            future.cancel()
            wait_for(lambda client=client: client._session.samples._outbox is None)
    assert len(second.compute_logprobs([1] * 9).result()) == 9
