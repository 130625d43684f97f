"""A head is saved, restored, exported and scored with its run, and the losses that need one say so."""

import numpy as np
import pytest
import torch

import tinsmith
from tests.support.adapters import load_classifier, with_adapter
from tests.support.engines import tokens
from tests.support.rest import ok, rest_client
from tests.support.services import ADAM, PROBE, batch, probe, train

PAIRS = [tinsmith.Datum(tokens(9, seed)) for seed in range(4)]


def step(trainer):
    trainer.forward_backward(PAIRS, "bradley_terry").result()
    trainer.optim_step(ADAM).result()
    return trainer


def values(trainer):
    datum = tinsmith.Datum(PROBE, {"target_tokens": PROBE, "weights": np.ones(len(PROBE))})
    return trainer.forward([datum], "cross_entropy", include_values=True).result().loss_fn_outputs[0]["values"].tolist()


def test_a_head_resumes_exactly_and_is_scored_frozen(each_service, model):
    with each_service.client() as client:
        trainer = step(client.create_lora_training_client(model, rank=4, scalar_head=True))
        path, before = trainer.save_state("s").result().path, values(trainer)
        resumed = client.create_training_client_from_state_with_optimizer(path)
        assert values(step(resumed)) == values(step(trainer)) != before
        assert client.create_sampling_client(path).score(PROBE).result() == pytest.approx(before[-1], abs=1e-4)


def test_a_head_can_be_added_to_a_checkpoint_or_left_out(client, new_run):
    plain = train(new_run(), [1])
    headed = client.create_training_client_from_state(plain.save_state("s").result().path, scalar_head=True)
    assert (probe(headed), set(values(headed))) == (probe(plain), {0})
    path = step(step(headed)).save_state("s").result().path
    bare = client.create_training_client_from_state(path, scalar_head=False)
    assert probe(bare) == probe(headed) != probe(plain)
    with pytest.raises(tinsmith.TinsmithError, match="scalar_head=True"):
        values(bare)


@pytest.mark.parametrize("unembed", [False, True])
def test_an_export_is_a_stock_classifier_and_comes_back(client, new_run, model, tmp_path, unembed):
    trainer, rest = step(step(new_run(scalar_head=True, train_unembed=unembed))), client.create_rest_client()
    path, ours = trainer.save_state("s").result().path, values(trainer)
    adapter = rest.export_checkpoint(path, tmp_path / "adapter").result()
    merged = rest.export_checkpoint(path, tmp_path / "merged", merge=True).result()
    for stock in (with_adapter(load_classifier(model), adapter), load_classifier(merged)):
        assert stock(input_ids=torch.tensor(PROBE[None])).logits.item() == pytest.approx(ours[-1], abs=1e-4)
    assert abs(ours[-1]) > 0.01
    assert values(client.create_training_client_from_state(rest.import_adapter(adapter).result().path)) == ours


def test_rest_trains_and_scores_text(service, model):
    pair = [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": r}]} for r in ("Yo", "No!")
    ]
    with rest_client(service) as api:
        run = ok(api.post("/runs", json={"base_model": model, "lora": {"rank": 2, "scalar_head": True}}))["run"]["id"]
        done = ok(api.post(f"/runs/{run}/forward_backward", json={"loss_fn": "bradley_terry", "data": pair}))
        assert done["result"]["metrics"]["loss:sum"] == pytest.approx(np.log(2))
        ok(api.post(f"/runs/{run}/optim_step", json={"learning_rate": 0.01}))
        path = ok(api.post(f"/runs/{run}/save_checkpoint", json={"kind": "sampler", "name": "s"}))["result"]["path"]
        asked = {"model": path, "include_score": True, "params": {"max_tokens": 0}}
        chosen, rejected = (ok(api.post("/samples", json=asked | each))["result"]["score"] for each in pair)
        sums = ok(api.post(f"/runs/{run}/forward", json={"loss_fn": "bradley_terry", "data": pair}))["result"][
            "metrics"
        ]
    assert chosen == pytest.approx(sums["chosen_reward:sum"], abs=1e-4)
    assert chosen > rejected


def reply(**changes):
    inputs = {"target_tokens": [2, 3], "mask": [0, 1], "ref_logprobs": [0, -1.0]} | changes
    return tinsmith.Datum([1, 2], {name: value for name, value in inputs.items() if value is not None})


POLICY = {"logprobs": [0, -1.0], "advantages": [0, 1.0]}
REFUSED = [
    (PAIRS, "bradley_terry", {}, "scalar_head=True"),
    ([reply()] * 3, "dpo", {}, "3 datums, but dpo takes pairs"),
    ([reply(), reply(mask=[0, 0])], "dpo", {}, "datum 1: mask is all 0"),
    ([reply(), reply(ref_logprobs=None)], "ipo", {}, "datum 1: loss_fn_inputs lacks ref_logprobs"),
    ([reply()] * 2, "ipo", {"beta": 0}, "beta is 0"),
    ([reply(label=[2])], "kto", {}, "must be 0 or 1"),
    ([reply(**POLICY, ref_logprobs=None)], "cispo", {"ref_kl_coeff": 0.1}, "ref_kl_coeff needs on every datum"),
    ([reply(**POLICY, old_logprobs=[0, -1.0])], "ppo", {}, "no effect without loss_fn_config importance_cap"),
    (
        [reply(**POLICY, old_logprobs=[0, -1.0]), reply(**POLICY)],
        "ppo",
        {"importance_cap": 2},
        "1: .* lacks old_logprobs",
    ),
    ([reply(**POLICY, returns=[0, 1.0])], "ppo", {}, "lacks values"),
    ([reply(**POLICY, returns=[0, 1.0], values=[0, 0])], "ppo", {}, "scalar_head=True"),
]


@pytest.mark.parametrize(("data", "loss", "options", "message"), REFUSED, ids=[case[3] for case in REFUSED])
def test_a_bad_batch_is_refused(new_run, data, loss, options, message):
    trainer = new_run()
    with pytest.raises(tinsmith.TinsmithError, match=message):
        trainer.forward(data, loss, options).result()
    assert trainer.forward(batch(0), "cross_entropy").result().metrics["loss:sum"] > 0


def test_a_score_needs_a_head(client, model):
    with pytest.raises(tinsmith.TinsmithError, match="scalar head"):
        client.create_sampling_client(base_model=model).score(PROBE).result()


@pytest.mark.parametrize("loss", ["importance_sampling", "ppo", "cispo", "dro", "gspo", "stable_reinforce"])
def test_every_policy_loss_takes_a_kl_term(new_run, loss):
    trainer, data = new_run(), [reply(logprobs=[0, -6.0], advantages=[0, 0.0])]
    without, penalised = (trainer.forward(data, loss, {"ref_kl_coeff": coeff}).result() for coeff in (0, 0.5))
    gap = -1 - without.loss_fn_outputs[0]["logprobs"].tolist()[1]
    assert penalised.metrics["loss:sum"] - without.metrics["loss:sum"] == pytest.approx(
        (np.expm1(gap) - gap) / 2, rel=1e-4
    )
    trainer.forward_backward(data, loss, {"ref_kl_coeff": 0.5})
    assert trainer.optim_step(ADAM).result().grad_norm > 1


def test_a_batch_in_several_requests_keeps_its_pairs(new_run, monkeypatch):
    trainer, data = step(new_run(scalar_head=True)), [tinsmith.Datum(tokens(5, seed)) for seed in range(10)]
    whole = trainer.forward(data, "bradley_terry").result().metrics
    monkeypatch.setattr("tinsmith._transport.encode.CHUNK_DATUMS", 3)
    assert trainer.forward(data, "bradley_terry").result().metrics == pytest.approx(whole, abs=1e-4)
