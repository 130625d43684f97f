"""A TrainingClient of the real Tinker SDK."""

import json

import numpy as np
import pytest
import tinker
import torch
from tinker.proto import tinker_public_pb2 as their_wire
from tinker.proto.request_conv import forward_backward_request_to_proto

import tinsmith
from tests.support import services as ours
from tests.support.engines import tokens
from tests.support.manual import samples
from tests.support.services import PROBE, close
from tests.support.tinker_client import (
    ADAM,
    batch,
    probe,
    probe_sampler,
    sft_datum,
    text,
    tinker_environment,
    tinker_wire,
    train,
)

PROMPT_ROWS = 5


def logprobs(result):
    return [output["logprobs"].to_numpy() for output in result.loss_fn_outputs]


def policy_inputs(sampler_logprobs):
    sampled = np.arange(len(PROBE) - 1) >= PROMPT_ROWS
    advantages = np.linspace(-1, 2, len(sampled), dtype=np.float32) * sampled
    stale = (np.float32(sampler_logprobs) + np.float32(0.3) * advantages) * sampled
    return {"target_tokens": np.asarray(PROBE[1:]), "logprobs": stale, "advantages": advantages}, sampled


def encoded(trainer, seq_id, data):
    batch = tinker.types.ForwardBackwardInput(data, "cross_entropy")
    return forward_backward_request_to_proto(tinker.types.ForwardBackwardRequest(batch, trainer.model_id, seq_id))


@pytest.mark.parametrize("parts", [{}, {"train_attn": False, "train_mlp": False}, {"train_unembed": False}])
def test_seeded_steps_give_the_logprobs_of_our_own_sdk(their_run, new_run, parts):
    trainer = their_run(**parts)
    before = probe(trainer)
    assert close(probe(train(trainer, range(2))), ours.probe(ours.train(new_run(**parts), range(2))))
    assert not close(probe(trainer), before)


def test_a_run_describes_itself_and_finds_its_tokenizer(their_run, theirs, model):
    trainer = their_run(rank=2)
    info = trainer.get_info()
    assert trainer.model_id.startswith(f"{theirs.holder.get_session_id()}:train:")
    assert (info.model_data.model_name, info.is_lora, info.lora_rank) == (model, True, 2)
    assert trainer.get_tokenizer().eos_token == "<|end|>"


@pytest.mark.parametrize(
    ("loss", "config"),
    [
        ("importance_sampling", None),
        ("ppo", {"clip_low_threshold": 0.9, "clip_high_threshold": 1.05}),
        ("cispo", None),
        ("dro", {"beta": 0.5}),
        ("gspo", None),
        ("stable_reinforce", {"kl_coeff": 0.5, "kl_estimator": "k3"}),
    ],
)
def test_policy_losses_give_the_metrics_of_our_own_sdk(their_run, new_run, loss, config):
    trainer = their_run()
    inputs, _ = policy_inputs(probe(trainer))
    backward = trainer.forward_backward([tinker.Datum(text(PROBE[:-1]), inputs)], loss, config)
    step, run = trainer.optim_step(ADAM), new_run()
    expected = run.forward_backward([tinsmith.Datum(PROBE[:-1], inputs)], loss, config)
    assert backward.result().metrics == pytest.approx(expected.result().metrics, abs=1e-4)
    assert step.result().metrics == pytest.approx(run.optim_step(ours.ADAM).result().metrics, rel=1e-4)


def test_stable_reinforce_takes_its_mask_from_the_sampled_spans(their_run):
    trainer = their_run()
    inputs, sampled = policy_inputs(probe(trainer))

    def with_spans(prompt_rows):
        spans = [
            tinker.PromptProvenanceSpan(sequence_id="s", length=prompt_rows),
            tinker.SampledProvenanceSpan(sequence_id="s", length=len(sampled) - prompt_rows),
        ]
        datum = tinker.Datum(text(PROBE[:-1]), inputs).with_provenance(spans, spans)
        return trainer.forward([datum], "stable_reinforce").result().metrics

    assert [with_spans(rows)["loss_tokens:sum"] for rows in (PROMPT_ROWS, 2)] == [sampled.sum(), len(sampled) - 2]
    with pytest.raises(tinker.RequestFailedError, match=r"advantages\[5\] is not 0, but lies in no sampled span"):
        with_spans(PROMPT_ROWS + 1)


def test_dense_and_sparse_matrices_of_targets_agree_beside_a_plain_datum(their_run):
    targets, weights = torch.zeros(len(PROBE) - 1, 8, dtype=torch.int64), torch.zeros(len(PROBE) - 1, 8)
    targets[:, 3], weights[10:, 3] = torch.tensor(PROBE[1:]), -0.5
    sparse = tinker.Datum(text(PROBE[:-1]), {"target_tokens": targets, "weights": weights})
    dense = tinker.Datum(text(PROBE[:-1]), {"target_tokens": targets.numpy(), "weights": weights.numpy()})
    in_pieces = text(PROBE[:4]).append(tinker.EncodedTextChunk(tokens=list(map(int, PROBE[4:-1]))))
    whole_numbers = tinker.TensorData([1] * (len(PROBE) - 1), "int64")
    plain = tinker.Datum(in_pieces, {"target_tokens": np.asarray(PROBE[1:]), "weights": whole_numbers})
    assert all(tensor.sparse_crow_indices for tensor in sparse.loss_fn_inputs.values())

    result = their_run().forward_backward([sparse, plain, dense], "cross_entropy").result()
    first, middle, last = logprobs(result)
    assert first.shape == (len(PROBE) - 1, 8) and close(first, last) and close(first[:, 3], middle)
    assert result.metrics["loss:sum"] == pytest.approx(middle[10:].sum() - middle.sum(), rel=1e-4)


def test_custom_losses_take_the_step_of_the_built_in_one(their_run, theirs):
    def summed(data, logprobs):
        return -sum(each.sum() for each in logprobs), {"datums": len(data)}

    def weighted(logprobs, weights):
        return -(logprobs * weights).sum(), {}

    expected = probe(train(their_run(), [0]))
    for loss in (summed, theirs.create_custom_loss(weighted, {"logprobs": 1, "weights": 1}).result()):
        trainer = their_run()
        backward, step = trainer.forward_backward_custom(batch(0), loss), trainer.optim_step(ADAM)
        assert backward.result().metrics["loss:sum"] == pytest.approx(backward.result().metrics["surrogate_loss:sum"])
        assert step.result().metrics["step:max"] == 1 and close(probe(trainer), expected)


def test_a_batch_of_several_chunks_keeps_its_order_and_precedes_the_step(their_run, new_run):
    sequences, trainer, run = [tokens(3, seed=seed % 7) for seed in range(1030)], their_run(), new_run()
    backward, step = trainer.forward_backward([*map(sft_datum, sequences)], "cross_entropy"), trainer.optim_step(ADAM)
    expected = run.forward_backward([*map(ours.sft_datum, sequences)], "cross_entropy").result()
    assert close(logprobs(backward.result()), logprobs(expected))
    assert backward.result().metrics == pytest.approx(expected.metrics, rel=1e-4)
    assert step.result().metrics == pytest.approx(run.optim_step(ours.ADAM).result().metrics, rel=1e-3)


def test_resuming_with_the_optimizer_takes_the_same_next_step(their_run, theirs):
    trainer = train(their_run(), [0])
    path, saved = trainer.save_state("first").result().path, probe(trainer)
    resumed = theirs.create_training_client_from_state_with_optimizer(path).result()
    afresh = theirs.create_training_client_from_state(path).result()
    assert path == f"tinker://{trainer.model_id}/weights/first" and close(probe(afresh), saved)
    expected = probe(train(trainer, [1]))
    assert close(probe(train(resumed, [1])), expected) and not close(probe(train(afresh, [1])), expected)


def test_samplers_keep_the_weights_of_their_save(their_run, theirs):
    trainer = train(their_run(), [0])
    saved, path = probe(trainer), trainer.save_weights_for_sampler("first").result().path
    samplers = [trainer.save_weights_and_get_sampling_client(kind=kind).result() for kind in ("snapshot", "inflight")]
    samplers += [theirs.create_sampling_client(path).result(), trainer.create_sampling_client(path).result()]
    train(trainer, [1]).save_weights_for_sampler("first").result()
    assert all(close(probe_sampler(sampler), saved) for sampler in samplers)
    assert close(probe_sampler(theirs.create_sampling_client(path).result()), probe(trainer))


def test_inflight_samplers_share_the_weights_that_were_published_last(their_run):
    trainer = train(their_run(), [0])
    first, saved = trainer.save_weights_and_get_sampling_client(kind="inflight").result(), probe(trainer)
    frozen = trainer.save_weights_and_get_sampling_client().result()
    second = train(trainer, [1]).save_weights_and_get_sampling_client(kind="inflight").result()
    assert close(probe_sampler(first), probe(trainer)) and close(probe_sampler(second), probe(trainer))
    assert close(probe_sampler(frozen), saved) and not close(saved, probe(trainer))


def test_a_name_that_is_taken_fails_once_unless_overwritten(their_run):
    trainer = their_run()
    path = trainer.save_state("name").result().path
    with pytest.raises(tinker.RequestFailedError, match="exists; choose another name") as raised:
        trainer.save_state("name").result()
    assert raised.value.category == "user" and trainer.save_state("name", overwrite=True).result().path == path


def test_repeats_are_applied_once(service, their_run):
    trainer, adam = their_run(), ADAM.model_dump()
    body = encoded(trainer, 1, batch(0)).SerializeToString()
    with tinker_wire(service) as http:
        backwards = [http.post("forward_backward", content=body).json() for _ in range(2)]
        step = {"model_id": trainer.model_id, "seq_id": 2, "adam_params": adam}
        steps = [http.post("optim_step", json=step).json() for _ in range(2)]
        polls = [http.post("retrieve_future", json={"request_id": each["request_id"]}).json() for each in steps]
        other = http.post("optim_step", json=step | {"adam_params": adam | {"beta1": 0}})
    twin = their_run()
    twin.forward_backward(batch(0), "cross_entropy")
    assert backwards[0] == backwards[1] and polls[0] == polls[1]
    assert polls[0]["metrics"] == pytest.approx(twin.optim_step(ADAM).result().metrics)
    assert other.status_code == 400 and "sent before with other content" in other.text


def image_datum():
    return tinker.Datum(tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"x", format="png", expected_tokens=1)]))


def sparse_datum(shape, row_starts, columns):
    targets = tinker.TensorData([1] * len(columns), "int64", shape, row_starts, columns)
    return tinker.Datum(text([1]), {"target_tokens": targets})


@pytest.mark.parametrize(
    ("datum", "message"),
    [
        (image_datum, "datum 1: Tinsmith does not offer images"),
        (lambda: sft_datum([1, 100_000]), "datum 1: target_tokens.* outside the vocabulary"),
        (lambda: sparse_datum([1, 2**40], [0, 1], [0]), "take more than 67108864 bytes when dense"),
        (lambda: sparse_datum([1, 4], [0, 1], [4]), "outside its 4 columns"),
        (lambda: sparse_datum([2, 4], [0, 2, 1], [0]), "3 row indices rising from 0 to 1"),
    ],
)
def test_a_refused_chunk_fails_the_next_step(their_run, datum, message):
    trainer = their_run()
    trainer.forward_backward(batch(0), "cross_entropy")
    refused, step = trainer.forward_backward([batch(0)[0], datum()], "cross_entropy"), trainer.optim_step(ADAM)
    for future in (refused, step):
        with pytest.raises(tinker.RequestFailedError, match=message):
            future.result()


def test_a_chunk_that_never_arrives_fails_the_next_step_and_no_later_one(their_run):
    trainer = their_run()
    trainer.forward_backward(batch(0), "cross_entropy")
    with pytest.raises(OverflowError):
        trainer.forward_backward([tinker.Datum(text([2**40]))], "cross_entropy").result()
    with pytest.raises(tinker.RequestFailedError, match=r"applied nothing.*:1:2 failed: the service never accepted"):
        trainer.optim_step(ADAM).result()
    assert close(probe(train(trainer, [1])), probe(train(their_run(), [1])))


def test_other_refusals_keep_the_gradient(their_run):
    trainer = their_run()
    trainer.forward_backward(batch(0), "cross_entropy")
    for future, message in [
        (trainer.optim_step(tinker.types.DimuonParams(learning_rate=0.1)), "does not offer the optimizer.*dimuon"),
        (trainer.forward([image_datum()], "cross_entropy"), "does not offer images"),
        (trainer.forward([image_datum()], "bradley_terry"), "does not offer bradley_terry"),
        (trainer.save_state("no spaces"), "ASCII letters"),
    ]:
        with pytest.raises(tinker.RequestFailedError, match=message):
            future.result()
    trainer.optim_step(ADAM).result()
    assert close(probe(trainer), probe(train(their_run(), [0])))


def test_a_client_that_attaches_shuts_the_tinker_client_out(their_run, client):
    trainer = train(their_run(), [0])
    client.attach_training_client(trainer.model_id).result()
    with pytest.raises(tinker.BadRequestError, match="another client has attached"):
        trainer.optim_step(ADAM).result()


def test_a_field_that_the_service_does_not_know_is_refused(service, their_run):
    request = encoded(their_run(), 1, batch(0))
    request.head_losses["value"].CopyFrom(their_wire.HeadLoss(loss_fn="mse"))
    with tinker_wire(service) as http:
        request_id = http.post("forward_backward", content=request.SerializeToString()).json()["request_id"]
        assert "field number 8" in http.post("retrieve_future", json={"request_id": request_id}).json()["error"]
        assert http.post("forward_backward", content=b"\xff").status_code == 400


def test_the_manuals_example(service, monkeypatch, capsys):
    for name, value in tinker_environment(service).items():
        monkeypatch.setenv(name, value)
    exec(samples("tinker.md", "python", service), {})
    assert len(json.loads(capsys.readouterr().out.splitlines()[-1])) == 4
