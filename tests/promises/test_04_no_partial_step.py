"""If any part of a batch fails, the next step applies nothing, clears the gradient and says why."""

import sys

import numpy as np
import pytest

import tinsmith
from tests.support.engines import tokens
from tests.support.services import ADAM, batch, probe, probe_sampler, sft_datum, train, wait_for
from tinsmith._transport import encode
from tinsmith.v1 import service_pb2 as pb


def last_chunk_refused(trainer):
    data = [sft_datum(tokens(3, seed)) for seed in range(1100)] + [sft_datum([1, 2, 9999])]
    return trainer.forward_backward(data, "cross_entropy"), tinsmith.BadRequestError, "datum 1100: target_tokens"


def ratio_overflows(trainer):
    datum = tinsmith.Datum([1, 2], {"target_tokens": [2, 3], "logprobs": [0, -1e4], "advantages": [0, 1]})
    return trainer.forward_backward([datum], "importance_sampling"), tinsmith.RequestFailedError, "datum 0.* target 1"


def gradient_overflows(trainer):
    data = [*batch(1, size=40), sft_datum(tokens(200), 1e37)]
    return trainer.forward_backward(data, "cross_entropy"), tinsmith.RequestFailedError, "not finite"


def cannot_be_encoded(trainer):
    return trainer.forward_backward([*batch(1), "text"], "cross_entropy"), tinsmith.BadRequestError, "datum 3"


def custom_loss_raises(trainer):
    return trainer.forward_backward_custom(batch(1), lambda data, logprobs: 1 / 0), ZeroDivisionError, "by zero"


def custom_loss_exits(trainer):
    future = trainer.forward_backward_custom(batch(1), lambda data, logprobs: sys.exit("diverged"))
    return future, tinsmith.RequestFailedError, "SystemExit"


FAULTS = [
    custom_loss_exits,
    last_chunk_refused,
    ratio_overflows,
    gradient_overflows,
    cannot_be_encoded,
    custom_loss_raises,
]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_step_after_a_failed_batch_applies_nothing(new_run, fault):
    trainer = train(new_run(), [0])
    trainer.forward_backward(batch(8), "cross_entropy")
    failed, error_type, words = fault(trainer)
    later = trainer.forward_backward(batch(9), "cross_entropy")
    step = trainer.optim_step(ADAM)

    with pytest.raises(error_type, match=words) as cause:
        failed.result()
    with pytest.raises(tinsmith.RequestFailedError, match=f"applied nothing.*{words}") as refusal:
        step.result()
    assert (getattr(cause.value, "request_id", None) or f"{trainer.model_id}:1:") in str(refusal.value)
    assert later.result().metrics["loss:sum"] > 0
    assert probe(train(trainer, [1])) == probe(train(new_run(), [0, 1]))


def test_zero_grad_clears_the_mark(new_run):
    trainer = new_run()
    trainer.forward_backward(batch(8), "cross_entropy")
    with pytest.raises(tinsmith.BadRequestError):
        trainer.forward_backward([sft_datum([1, 2], np.nan)], "cross_entropy").result()
    trainer.zero_grad()
    assert probe(train(trainer, [0])) == probe(train(new_run(), [0]))


def test_a_step_without_a_batch_fails(new_run):
    trainer = new_run()
    for seeds in ([0], [1]):
        with pytest.raises(tinsmith.RequestFailedError, match="no forward_backward"):
            trainer.optim_step(ADAM).result()
        train(trainer, seeds)
    assert probe(trainer) == probe(train(new_run(), [0, 1]))


def test_a_refused_forward_or_step_costs_no_gradient(new_run):
    trainer = new_run()
    trainer.forward_backward(batch(0), "cross_entropy")
    for refused in (trainer.forward([], "cross_entropy"), trainer.optim_step(tinsmith.AdamParams(np.nan))):
        with pytest.raises(tinsmith.BadRequestError):
            refused.result()
    trainer.optim_step(ADAM)
    assert probe(trainer) == probe(train(new_run(), [0]))


def test_a_step_that_would_overflow_the_weights_applies_nothing(new_run):
    trainer = new_run()
    trainer.forward_backward(batch(8), "cross_entropy")
    with pytest.raises(tinsmith.RequestFailedError, match="overflows"):
        trainer.optim_step(tinsmith.AdamParams(learning_rate=1e300)).result()
    assert probe(train(trainer, [0])) == probe(train(new_run(), [0]))


def test_half_a_batch_from_a_client_that_died_is_not_applied(service, client, new_run):
    run_id = new_run().model_id
    first_chunk, _ = encode.batch([sft_datum([1, 2])] * 1025, "cross_entropy", None)
    first_chunk.sequence = 1
    with service.raw() as call:
        call("SubmitOperations", pb.SubmitOperationsRequest(run_id=run_id, epoch=1, operations=[first_chunk]))
    with pytest.raises(tinsmith.RequestFailedError, match="only part of the batch"):
        client.attach_training_client(run_id).optim_step(ADAM).result()


def test_a_batch_that_the_client_gave_up_sending_stops_the_step(service, model):
    with tinsmith.ServiceClient(base_url=service.url, api_key=service.key, retry_seconds=0.2) as client:
        trainer = client.create_lora_training_client(model, rank=4)
        trainer.forward_backward(batch(0), "cross_entropy").result()
        with service.fault("full-disk"), pytest.raises(tinsmith.APIConnectionError, match="storage"):
            trainer.forward_backward(batch(1, size=400), "cross_entropy").result()
        with pytest.raises(tinsmith.RequestFailedError, match=r"applied nothing.*gave up"):
            trainer.optim_step(ADAM).result()


def test_a_batch_that_is_cancelled_after_its_gradient_was_computed_leaves_no_trace(service, new_run):
    trainer = train(new_run(), [0])
    sampler, large = trainer.save_weights_and_get_sampling_client().result(), batch(1, size=100, length=200)
    with service.worker_frozen():
        doomed = trainer.forward_backward(large, "cross_entropy")
        wait_for(lambda: "the worker" in doomed.waiting_for)
        (service.faults / "full-disk").touch()  # The worker will add the gradient, and be unable to store the result.
    with service.fault("full-disk"):
        wait_for(lambda: "No space left" in doomed.waiting_for)
        doomed.cancel()
        with pytest.raises(tinsmith.RequestCancelledError):
            doomed.result()
    with pytest.raises(tinsmith.RequestFailedError, match=r"applied nothing.*cancelled"):
        trainer.optim_step(ADAM).result()
    assert probe_sampler(sampler) == probe_sampler(trainer.save_weights_and_get_sampling_client())
    assert probe(train(trainer, [1])) == probe(train(new_run(), [0, 1]))
