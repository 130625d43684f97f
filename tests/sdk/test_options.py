"""Prompt targets and alternatives, options that are words, and external saves, through a running service."""

import logging

import numpy as np
import pyrage
import pytest
import torch

import tinsmith
from tests.support.engines import tokens
from tests.support.models import VOCAB, tiny_model
from tests.support.services import train
from tinsmith import BadRequestError, SamplingParams
from tinsmith._transport import encode
from tinsmith.protocol.wire import pack_tensor
from tinsmith.v1 import operations_pb2, runs_pb2, sampling_pb2
from tinsmith_service.core.validation import losses, sampling, training
from tinsmith_store.tables import Model

MODEL = Model(name="m", vocab_size=VOCAB, context_length=1 << 20)
RECIPIENT = str(pyrage.x25519.Identity.generate().to_public())
DATA = [
    tinsmith.Datum(
        tokens(4), {"target_tokens": tokens(4, 1), "logprobs": [0, -5.0, -6.0, -4.0], "advantages": [0.0] * 4}
    )
]


def test_targets_and_alternatives_match_stock_transformers(base):
    prompt, targets = tokens(6), torch.tensor([[-1, -1], [3, -1], [0, VOCAB - 1], [-1, -1], [7, 7]])
    response = base.sample(prompt, 1, SamplingParams(max_tokens=0), True, 0, 0, targets, 3, 2).result()
    with torch.no_grad():
        rows = tiny_model("llama")(torch.tensor(prompt[None, :-1])).logits[0].log_softmax(-1)
    expected = rows.gather(1, targets.clamp(min=0)) * (targets >= 0)
    torch.testing.assert_close(response.target_prompt_logprobs.to_torch(), expected, atol=1e-4, rtol=0)
    drawn = response.prompt_alt_tokens
    assert (drawn.tokens.shape, drawn.tokens.dtype) == ([5, 3], "int64")
    torch.testing.assert_close(drawn.logprobs.to_torch(), rows.gather(1, drawn.tokens.to_torch()), atol=1e-4, rtol=0)
    assert [value is None for value in response.prompt_logprobs] == [True] * 4 + [False] * 2


def test_a_prompt_of_one_token_has_no_rows_and_what_is_not_asked_for_is_none(base):
    params, none = SamplingParams(max_tokens=0), np.zeros((0, 2), int)
    response = base.sample([5], 1, params, target_prompt_logprobs=none, prompt_alt_tokens_k=3).result()
    assert (response.target_prompt_logprobs.shape, response.prompt_alt_tokens.tokens.shape) == ([0, 2], [0, 3])
    assert response.prompt_logprobs is None
    plain = base.sample([5, 6], 1, SamplingParams(max_tokens=1)).result()
    assert plain.target_prompt_logprobs is plain.prompt_alt_tokens is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target_prompt_logprobs": [1, 2]}, r"shape \[2\]; it must be \[2, k\]"),
        ({"target_prompt_logprobs": [[1], [2], [3]]}, r"shape \[3, 1\]"),
        ({"target_prompt_logprobs": np.zeros((2, 0), int)}, r"shape \[2, 0\]"),
        ({"target_prompt_logprobs": [[1], [-2]]}, r"target_prompt_logprobs\[1, 0\] is -2"),
        ({"target_prompt_logprobs": [[VOCAB], [1]]}, "outside the vocabulary"),
        ({"target_prompt_logprobs": [[1.5], [1]]}, "must be integers"),
        ({"target_prompt_logprobs": "ab"}, "target_prompt_logprobs must be"),
        ({"target_prompt_logprobs": [[1], [1]], "prompt_logprobs_last_n": 1}, "needs include_prompt_logprobs"),
        ({"prompt_alt_tokens_k": -1}, "prompt_alt_tokens_k is -1"),
        ({"prompt_alt_tokens_k": 257}, "at most 256"),
    ],
)
def test_bad_prompt_options_are_refused(base, options, words):
    with pytest.raises(BadRequestError, match=words):
        base.sample([1, 2, 3], 1, SamplingParams(max_tokens=1), **options).result()


def test_alternatives_count_towards_the_size_of_a_response():
    request = sampling_pb2.SampleRequest(prompt=pack_tensor(np.zeros(200_000, np.int32)), prompt_alt_tokens_k=256)
    with pytest.raises(BadRequestError, match="the response could hold"):
        sampling.complete_sample(request, MODEL, 0)


def test_the_kl_estimator_is_chosen_by_a_word(new_run):
    run = new_run()
    k1 = run.forward(DATA, "stable_reinforce").result()
    k3 = run.forward_backward(DATA, "stable_reinforce", {"kl_estimator": "k3", "kl_coeff": 2}).result()
    log_ratio = (k1.loss_fn_outputs[0]["logprobs"].to_numpy() - DATA[0].loss_fn_inputs["logprobs"].to_numpy())[1:]
    assert k1.metrics["loss:sum"] == pytest.approx(-0.01 * log_ratio.sum(), rel=1e-4)
    assert k3.metrics["loss:sum"] == pytest.approx(2 * (np.exp(log_ratio) - 1 - log_ratio).sum(), rel=1e-4)


def test_bad_words_are_refused_by_name(new_run):
    run = new_run()
    for loss, config, words in [
        ("stable_reinforce", {"kl_estimator": "k2"}, "kl_estimator is 'k2'; it must be k1 or k3"),
        ("stable_reinforce", {"kl_estimator": 3}, "kl_estimator is 3.0; it must be k1 or k3"),
        ("stable_reinforce", {"kl_coeff": "0.1"}, "kl_coeff is '0.1'; it must be a number"),
        (
            "stable_reinforce",
            {"style": "bold"},
            "'style'; stable_reinforce takes temperature, kl_coeff, .*kl_estimator",
        ),
        ("ppo", {"kl_estimator": "k1"}, "unknown loss_fn_config option 'kl_estimator'"),
        ("cross_entropy", {"kl_estimator": "k1"}, "cross_entropy takes no options"),
    ]:
        with pytest.raises(BadRequestError, match=words):
            run.forward(DATA, loss, config).result()


def test_the_log_says_once_that_stable_reinforce_is_an_approximation(caplog):
    losses._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        for loss, warnings in [("ppo", 0), ("stable_reinforce", 1), ("stable_reinforce", 1)]:
            training.complete_operation(encode.batch(DATA, loss, None)[0], MODEL)
            assert sum("approximation" in message for message in caplog.messages) == warnings


def test_kinds_of_sampler_that_make_no_sense_are_refused(new_run):
    run = new_run()
    assert run.save_weights_and_get_sampling_client(kind="snapshot").weight_version.startswith(run.model_id)
    with pytest.raises(BadRequestError, match="kind is 'latest'; it must be 'snapshot' or 'inflight'"):
        run.save_weights_and_get_sampling_client(kind="latest")
    with pytest.raises(BadRequestError, match="kind is 'inflight', which takes no name"):
        run.save_weights_and_get_sampling_client("named", kind="inflight")


def test_an_external_save_holds_the_adapter_alone(new_run, client):
    run = train(new_run(), [0])
    saves = [run.save_state("a"), run.save_weights_for_sampler("a"), run.save_weights_external("a", 3600, [RECIPIENT])]
    paths = [save.result().path for save in saves]
    assert paths[2] == f"tinsmith://{run.model_id}/external_weights/a"
    listed = {c.path: c for c in client.create_rest_client().list_checkpoints(run.model_id).result().checkpoints}
    state, sampler, external = (listed[path] for path in paths)
    assert external.size_bytes == sampler.size_bytes < state.size_bytes / 2
    assert external.expires_at is not None
    assert external.checkpoint_type == "external"


def test_bad_recipients_are_refused_and_a_secret_key_is_not_echoed(new_run):
    run, secret = new_run(), str(pyrage.x25519.Identity.generate())
    with pytest.raises(BadRequestError, match=r"age_recipients\[1\] is not an X25519 public key") as refusal:
        run.save_weights_external("a", age_encryption_recipients=[RECIPIENT, secret]).result()
    assert secret not in str(refusal.value)
    with pytest.raises(BadRequestError, match="age_recipients is 33"):
        run.save_weights_external("a", age_encryption_recipients=[RECIPIENT] * 33).result()
    save = operations_pb2.SaveCheckpoint(kind=runs_pb2.CHECKPOINT_KIND_SAMPLER, name="a", age_recipients=[RECIPIENT])
    with pytest.raises(BadRequestError, match="only for checkpoints of the external kind"):
        training.complete_operation(operations_pb2.Operation(save_checkpoint=save), MODEL)
