"""Losses are sums, gradients add up until the step, and how a batch is cut changes only rounding."""

import numpy as np
import pytest
import safetensors.torch
import torch

import tinsmith
from tests.support.adapters import load
from tests.support.engines import grouped_examples, tokens
from tests.support.oracle import CONFIGS, Oracle, relative_error
from tests.support.services import ADAM, batch, close, probe, sft_datum, train
from tinsmith_store.tables import Checkpoint


def stored(service, trainer, name, group):
    trainer.save_state(name).result()
    with service.store.db.read() as session:
        blob = session.get(Checkpoint, (trainer.model_id, "weights", name)).blob
    tensors = safetensors.torch.load(service.store.blobs.get(blob))
    return {key.partition("/")[2]: tensors[key] for key in sorted(tensors) if key.startswith(f"{group}/")}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


DEFAULTS = CONFIGS | {
    "cispo": {"clip_low_threshold": 0, "clip_high_threshold": 4},
    "gspo": {"clip_low_threshold": 1 - 3e-4, "clip_high_threshold": 1 + 4e-4},
}


@pytest.mark.parametrize("loss", CONFIGS)
@pytest.mark.parametrize("explicit", [True, False])
def test_a_step_through_the_whole_stack_equals_peft_and_torch(service, model, new_run, loss, explicit):
    trainer = train(new_run(alpha=8), range(2))
    trainer = service.client().create_training_client_from_state(trainer.save_state("warm").result().path)
    oracle = Oracle(load(model), stored(service, trainer, "before", "weights"), rank=4, alpha=8)
    start = oracle.flat()
    examples = grouped_examples(loss, oracle)
    data = [tinsmith.Datum(example.tokens, example.inputs) for example in examples]

    outputs = [
        trainer.forward_backward(half, loss, CONFIGS[loss] if explicit else None) for half in (data[:3], data[3:])
    ]
    expected_loss, _ = oracle.backward(examples, loss, (CONFIGS if explicit else DEFAULTS)[loss])
    assert sum(output.result().metrics["loss:sum"] for output in outputs) == pytest.approx(expected_loss, abs=1e-3)
    gradient = stored(service, trainer, "pending", "gradient")
    assert relative_error(flat(gradient), oracle.flat("grad")) < 1e-4
    # Adam magnifies the rounding of an element near zero: PEFT's step in float32 can be 1e-4 from its step in float64.
    oracle.set_gradient(gradient)

    step = trainer.optim_step(tinsmith.AdamParams(1e-3, 0.8, 0.9, eps=1e-5, weight_decay=0.5, grad_clip_norm=2))
    norm = torch.nn.utils.clip_grad_norm_(oracle.parameters.values(), 2)
    torch.optim.AdamW(oracle.parameters.values(), 1e-3, (0.8, 0.9), eps=1e-5, weight_decay=0.5).step()
    assert step.result().grad_norm == pytest.approx(norm.item(), rel=1e-4)
    assert relative_error(flat(stored(service, trainer, "after", "weights")) - start, oracle.flat() - start) < 1e-4


def test_cutting_a_batch_into_calls_or_chunks_changes_only_rounding(new_run):
    data = [sft_datum(tokens(4, seed)) for seed in range(2500)]
    whole, pieces = new_run(), new_run()
    output = whole.forward_backward(data, "cross_entropy").result()
    parts = [pieces.forward_backward(data[start : start + 100], "cross_entropy") for start in range(0, 2500, 100)]
    assert output.metrics["loss_tokens:sum"] == 7500
    assert output.metrics["loss:sum"] == pytest.approx(sum(part.result().metrics["loss:sum"] for part in parts))
    separately = [row["logprobs"].tolist() for part in parts for row in part.result().loss_fn_outputs]
    assert [row["logprobs"].tolist() for row in output.loss_fn_outputs] == separately
    assert whole.optim_step(ADAM).result().grad_norm == pytest.approx(pieces.optim_step(ADAM).result().grad_norm, 1e-5)
    assert close(probe(whole), probe(pieces))


def test_weights_scale_the_gradient_and_may_be_negative_or_zero(new_run):
    def norm(*weights):
        trainer = new_run()
        for weight in weights:
            output = trainer.forward_backward([sft_datum(tokens(12), weight)], "cross_entropy").result()
            assert np.all(output.loss_fn_outputs[0]["logprobs"].to_numpy() < 0)
        return trainer.optim_step(ADAM).result().grad_norm

    assert norm(1, 1) == pytest.approx(2 * norm(1))
    assert norm(-3) == pytest.approx(3 * norm(1))
    assert norm(1, -1) == norm(0) == 0


def test_forward_leaves_the_gradient_alone_and_zero_grad_clears_it(new_run):
    trainer = new_run()
    trainer.forward_backward(batch(5), "cross_entropy")
    trainer.zero_grad()
    trainer.forward(batch(6), "cross_entropy")
    assert probe(train(trainer, [0])) == probe(train(new_run(), [0]))
