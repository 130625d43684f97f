"""The default loop trains on the distribution that was sampled."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import tinsmith
from tests.support.adapters import gradient_error, load, save_peft_adapter, stored_tensors
from tests.support.draws import sampled_distribution
from tests.support.models import CONTEXT, EOS, byte_tokenizer, save_tiny_model
from tests.support.rest import ok, rest_client
from tests.support.services import Service, probe, train
from tinsmith.envs import Served, Trajectory
from tinsmith.envs.trajectory import Turn
from tinsmith.recipes.agents.train import batch
from tinsmith.v1.sampling_pb2 import SampleRequest
from tinsmith_service.core.sampling.outcomes import size_for
from tinsmith_service.core.validation.sampling import most_drawn_bytes
from tinsmith_store.tables import Model

PROMPT, LENGTH, SAMPLES = [1, 0, 2], 3, 1500
WARPED = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def four_tokens(tmp_path_factory):
    """Token 3 ends a sample."""
    ids = {"vocab_size": 4, "eos_token_id": 3, "bos_token_id": 0, "pad_token_id": None, "initializer_range": 0.08}
    model = save_tiny_model("qwen3", tmp_path_factory.mktemp("four"), tokenizer=False, **ids)
    with Service(model, tmp_path_factory.mktemp("home")) as service:
        yield service


def every_sequence(policy, options, end, allowed, drawn=()):
    """Each sample that can be drawn, with its logprob."""
    if len(drawn) == LENGTH or end in drawn:
        return {drawn: 0}
    logits = policy(input_ids=torch.tensor([[*PROMPT, *drawn]])).logits[0, -1]
    logprobs = sampled_distribution(logits, PROMPT, drawn, options, allowed(drawn))
    return {
        sequence: logprobs[token] + rest
        for token in np.flatnonzero(logprobs.isfinite()).tolist()
        for sequence, rest in every_sequence(policy, options, end, allowed, (*drawn, token)).items()
    }


def assert_unbiased(service, folder, options, loss, end, allowed=lambda drawn: None):
    """The expected gradient is each sequence's, weighted by its probability. Its reward is a random number."""
    policy = save_peft_adapter(load(service.model), folder, target_modules="all-linear")
    chances = {tokens: logprob.exp() for tokens, logprob in every_sequence(policy, options, end, allowed).items()}
    rewards = dict(zip(chances, np.random.default_rng(0).normal(size=len(chances)), strict=True))
    (-sum(chance * rewards[tokens] for tokens, chance in chances.items())).backward()

    with service.client() as client:
        path = client.create_rest_client().import_adapter(folder).result().path
        params = tinsmith.SamplingParams(max_tokens=LENGTH, seed=0, **options)
        samples = client.create_sampling_client(path).sample(PROMPT, SAMPLES, params).result().sequences
        counts = Counter(tuple(sample.tokens) for sample in samples)
        assert counts.keys() == chances.keys()
        expected = {tokens: SAMPLES * chance.item() for tokens, chance in chances.items()}
        assert sum((counts[tokens] - n) ** 2 / n for tokens, n in expected.items()) < 2 * len(counts) + 10
        distinct = {tuple(sample.tokens): sample for sample in samples}
        weights = [chances[tokens].item() * rewards[tokens] for tokens in distinct]

        def error(samples):
            trainer = client.create_training_client_from_state(path)
            trainer.forward_backward(tinsmith.datums_from_samples(PROMPT, samples, weights), loss).result()
            return gradient_error(stored_tensors(service, trainer.save_state("s").result().path, "gradient"), policy)

        assert error(list(distinct.values())) < 1e-4
        assert error([replace(sample, drawn=None) for sample in distinct.values()]) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"temperature": 1.6}, "importance_sampling"),
        ({"top_k": 3}, "ppo"),
        ({"top_p": 0.7}, "cispo"),
        ({"temperature": 0.7, "top_k": 3, "top_p": 0.8}, "importance_sampling"),
        ({"min_p": 0.4, "logit_bias": {3: -0.5}, "repetition_penalty": 1.5, "frequency_penalty": 0.3}, "gspo"),
    ],
    ids=str,
)
def test_the_expected_gradient_is_that_of_the_expected_reward(four_tokens, tmp_path, options, loss):
    assert_unbiased(four_tokens, tmp_path, options, loss, end=3)


@pytest.mark.slow
def test_the_expected_gradient_under_a_grammar(service, tmp_path):
    letters = byte_tokenizer().encode("abc")
    options = {"regex": "[abc]{1,2}", "temperature": 2, "top_p": 0.85}
    assert_unbiased(service, tmp_path, options, "ppo", EOS, lambda drawn: [letters, [*letters, EOS], [EOS]][len(drawn)])


@pytest.fixture
def trainer(new_run):
    return train(new_run(), [0])


def draw(trainer, count=3, **options):
    params = tinsmith.SamplingParams(max_tokens=6, seed=0, stop=[], **options)
    return trainer.save_weights_and_get_sampling_client().sample(PROMPT, count, params).result().sequences


def gap(trainer, data, **config):
    return trainer.forward(data, "ppo", config).result().metrics["sampler_gap:max"]


def test_a_samples_own_logprobs_stay_the_models_and_its_draws_can_be_skipped(trainer):
    samples, skipped = draw(trainer, **WARPED), draw(trainer, skip_draws=True, **WARPED)
    assert [replace(each, drawn=None, weight_version="", token_versions=[]) for each in samples] == [
        replace(each, weight_version="", token_versions=[]) for each in skipped
    ]
    assert gap(trainer, tinsmith.datums_from_samples(PROMPT, skipped, [1] * 3)) < 1e-4
    assert all(sum(each.drawn.logprobs) > sum(each.logprobs) for each in samples)
    assert not any(each.drawn for each in draw(trainer))


def test_a_datum_keeps_its_draws_when_it_is_rebuilt_with_a_reference_or_its_sample_is_cut(trainer):
    sampler, samples = trainer.save_weights_and_get_sampling_client(), draw(trainer, **WARPED)
    samples[0] = replace(samples[0], tokens=samples[0].tokens[:2], logprobs=samples[0].logprobs[:2])
    data = []
    for sample, datum in zip(samples, tinsmith.datums_from_samples(PROMPT, samples, [1] * 3), strict=True):
        reference = sampler.compute_logprobs(PROMPT + sample.tokens).result()[1:]
        data.append(tinsmith.Datum(datum.model_input, datum.loss_fn_inputs | {"ref_logprobs": reference}))
    metrics = trainer.forward(data, "ppo", {"ref_kl_coeff": 1}).result().metrics
    assert metrics["sampler_gap:max"] < 1e-4 and metrics["ref_kl:mean"] < 1e-8


def test_a_custom_loss_sees_the_distribution_that_was_sampled(new_run):
    def importance_sampling(data, logprobs):
        inputs = [{name: own.to_torch() for name, own in datum.loss_fn_inputs.items()} for datum in data]
        terms = [(lp - own["logprobs"]).exp() * own["advantages"] for lp, own in zip(logprobs, inputs, strict=True)]
        return -torch.cat(terms).sum(), {}

    custom, built_in = new_run(), new_run()
    data = tinsmith.datums_from_samples(PROMPT, draw(custom, **WARPED), [1, -2, 0.5])
    assert custom.forward_backward_custom(data, importance_sampling).result().metrics["loss:sum"] == pytest.approx(3)
    built_in.forward_backward(data, "importance_sampling")
    for each in custom, built_in:
        each.optim_step(tinsmith.AdamParams(learning_rate=1e-2, eps=1e-3)).result()
    np.testing.assert_allclose(probe(custom), probe(built_in), atol=1e-4)


def test_over_rest_drawn_goes_into_the_loss_inputs_as_it_came(service, model):
    with rest_client(service) as api:
        run = ok(api.post("/runs", json={"base_model": model}))["run"]["id"]
        body = {"model": model, "prompt": PROMPT, "params": {"max_tokens": 6} | WARPED}
        [sample] = ok(api.post("/samples", json=body))["result"]["sequences"]
        datum = {
            "prompt": PROMPT,
            "completion": sample["tokens"],
            "loss_fn_inputs": sample["drawn"] | {"advantages": 2},
        }
        result = ok(api.post(f"/runs/{run}/forward", json={"loss_fn": "ppo", "data": [datum]}))["result"]
    assert result["metrics"]["sampler_gap:max"] < 1e-4


def test_an_environments_turns_train_on_what_was_sampled_and_its_output_on_the_models_own(trainer):
    """The last action has no loss, so the datum ends before it."""
    sampler, episode = trainer.save_weights_and_get_sampling_client(), Trajectory({})
    policy = Served(sampler, CONTEXT)
    policy.begin(episode, "", "Tin?")
    for _ in range(3):
        if episode.turns:
            policy.observe(episode, [("env_output", "Go on")])
        policy.act(episode, tinsmith.SamplingParams(max_tokens=4, seed=0, **WARPED))
        episode.turns.append(Turn({}, ""))
    metrics = trainer.forward(batch([[episode]], echo=1), "ppo").result().metrics
    own = np.array(sampler.compute_logprobs(episode.tokens).result()[1:])[episode.mask("env_output")[1:] > 0]
    assert metrics["sampler_gap:max"] < 1e-4 and metrics["cross_entropy:sum"] == pytest.approx(-own.mean(), abs=1e-4)
    assert "drawn" not in json.dumps(episode.as_row())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda own, other: own[:-1], "it is cut short"),
        (lambda own, other: own[:0], "it is empty"),
        (lambda own, other: own[1:], "it is not the draws of a sample"),
        (lambda own, other: own * 1.0, "it must be a flat list of whole numbers"),
        (lambda own, other: np.r_[own[:-1], 2**40], "it has a number beyond 32 bits"),
        (lambda own, other: np.r_[own[:-1], -5], "its sets of allowed tokens are damaged"),
        (lambda own, other: np.r_[own, own], "its sample at target 2 begins before the previous one ends"),
        (lambda own, other: np.r_[own[0], 8, own[2:]], "its sample at target 8 lies beyond the datum's 8 targets"),
        (lambda own, other: other, "it does not allow the token .* so it is another sample's"),
    ],
)
def test_draws_that_do_not_fit_are_refused_by_name(new_run, damage, cause):
    trainer = new_run()
    other, datum = tinsmith.datums_from_samples(PROMPT, draw(trainer, 2, top_k=3, temperature=9), [1, 1])
    words = damage(*(each.loss_fn_inputs["draws"].to_numpy() for each in (datum, other)))
    with pytest.raises(tinsmith.BadRequestError, match=f"datum 1: draws cannot be used: {cause}"):
        gap(trainer, [other, tinsmith.Datum(datum.model_input, datum.loss_fn_inputs | {"draws": words})])


def test_the_room_for_draws_is_reserved_only_when_they_are_sent_and_grows_slowly():
    def reserved(tokens, **params):
        request = SampleRequest(num_samples=8, params={"max_tokens": tokens, "temperature": 1, "top_p": 1} | params)
        return most_drawn_bytes(request, Model(vocab_size=151_936))

    assert reserved(1000) == reserved(1000, top_p=0.9, regex="a", skip_draws=True) == 0
    assert reserved(1000, temperature=0, regex="a") == reserved(1000, top_k=1) == 0
    assert 0 < reserved(1000, temperature=0.7) < size_for(8 * 1000, 8)
    assert reserved(32_000, top_p=0.9) < 5 * size_for(8 * 32_000, 8)
