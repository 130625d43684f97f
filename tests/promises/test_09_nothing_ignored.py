"""Bad input is refused by name, with the datum, field, value and limit; the run and the worker go on."""

import math

import grpc
import numpy as np
import pytest

import tinsmith
from tests.support.services import ADAM, batch, probe, train, wait_for
from tinsmith._transport import encode
from tinsmith.v1 import operations_pb2 as ops
from tinsmith.v1 import service_pb2 as pb

NAN = math.nan
SFT = {"target_tokens": [2, 3, 4], "weights": [1, 1, 1]}
RL = {"target_tokens": [2, 3, 4], "logprobs": [0, -1, -1], "advantages": [0, 1, 1]}


@pytest.fixture(scope="module")
def victim(service, model):
    """Takes every refusal in this module. Afterwards it and its worker must be as they were."""
    with service.client() as client:
        trainer, twin = (train(client.create_lora_training_client(model, 4, seed=0), [0]) for _ in range(2))
        worker = service.worker()
        yield trainer
        trainer.zero_grad()
        assert probe(train(trainer, [1])) == probe(train(twin, [1]))
        assert service.worker() == worker


def refused(future, words, error=tinsmith.BadRequestError):
    with pytest.raises(error) as refusal:
        future.result()
    for word in [words] if isinstance(words, str) else words:
        assert word in str(refusal.value)


@pytest.mark.parametrize(
    ("loss", "model_input", "inputs", "words"),
    [
        ("cross_entropy", [1, 259, 3], SFT, ["model_input[1] is 259", "vocabulary of 259"]),
        ("cross_entropy", [1, 2, -1], SFT, "model_input[2] is -1"),
        ("cross_entropy", [1, 2, 2**40], SFT, f"model_input[2] is {2**40}"),
        ("cross_entropy", [], SFT, "model_input is empty"),
        ("cross_entropy", [1] * 257, SFT, ["model_input has 257 tokens", "context length is 256"]),
        ("cross_entropy", [1, 2], SFT, ["target_tokens has length 3", "model_input has 2"]),
        ("cross_entropy", [1, 2, 3], SFT | {"target_tokens": [2, -100, 4]}, "target_tokens[1] is -100"),
        ("cross_entropy", [1, 2, 3], SFT | {"target_tokens": [2.5, 3, 4]}, ["target_tokens", "integers"]),
        ("cross_entropy", [1, 2, 3], SFT | {"weights": [1, 1]}, ["weights has shape [2]", "[3]"]),
        ("cross_entropy", [1, 2, 3], SFT | {"weights": [1, NAN, 1]}, "weights[1] is nan"),
        ("cross_entropy", [1, 2, 3], SFT | {"weights": [1e300, 1, 1]}, "weights[0] is inf"),
        ("cross_entropy", [1, 2, 3], SFT | {"weights": np.ones((3, 1, 1))}, "weights has 3 dimensions"),
        ("cross_entropy", [1, 2, 3], SFT | {"wieghts": [1, 1, 1]}, "unknown input 'wieghts'"),
        ("cross_entropy", [1, 2, 3], {"target_tokens": [2, 3, 4]}, "lacks weights"),
        ("ppo", [1, 2, 3], RL | {"advantages": [0, 1, math.inf]}, "advantages[2] is inf"),
        ("ppo", [1, 2, 3], RL | {"logprobs": [NAN, 0, 0]}, "logprobs[0] is nan"),
        ("ppo", [1, 2, 3], RL | {"mask": [0, 0.5, 1]}, ["mask[1] is 0.5", "0 or 1"]),
        ("ppo", [1, 2, 3], RL | {"sequence_ratio_mask": [1, 1, 1]}, "unknown input 'sequence_ratio_mask'"),
        ("ppo", [1, 2, 3], RL | {"target_tokens": [[2], [3], [4]]}, "only cross_entropy"),
    ],
)
def test_bad_datums(victim, loss, model_input, inputs, words):
    data = [tinsmith.Datum([1, 2, 3], RL if loss == "ppo" else SFT), tinsmith.Datum(model_input, inputs)]
    for call in (victim.forward, victim.forward_backward):
        refused(call(data, loss), ["datum 1: ", *([words] if isinstance(words, str) else words)])


@pytest.mark.parametrize(
    ("loss", "config", "words"),
    [
        ("reinforce", None, ["unknown loss_fn 'reinforce'", "cispo"]),
        ("x" * 100_000, None, "unknown loss_fn 'xxx"),
        (None, None, "unknown loss_fn"),
        ("ppo", {"clip": 0.2}, ["option 'clip'", "clip_low_threshold"]),
        ("cross_entropy", {"temperature": 1}, ["option 'temperature'", "no options"]),
        ("ppo", {"clip_high_threshold": 0.2}, ["clip_low_threshold is 0.8", "0.2"]),
        ("ppo", {"temperature": 0}, "temperature is 0.0"),
        ("dro", {"beta": NAN}, "beta is nan"),
        ("dro", {"beta": "high"}, ["loss_fn_config", "high"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_losses_and_options(victim, loss, config, words):
    refused(victim.forward_backward([tinsmith.Datum([1, 2, 3], RL)], loss, config), words)


def test_bad_batches(victim):
    refused(victim.forward_backward([], "cross_entropy"), "data is empty")
    refused(victim.forward_backward(batch(0)[0], "cross_entropy"), "a list of Datum")
    huge = tinsmith.Datum([1], {"target_tokens": np.ones((1, 9_000_000), dtype=int)})
    refused(victim.forward_backward([huge], "cross_entropy"), ["datum 0", "bytes; the limit is"])


@pytest.mark.parametrize(
    "setting",
    [{"learning_rate": -1.0}, {"beta1": 1.0}, {"beta2": NAN}, {"eps": 0.0}, {"grad_clip_norm": math.inf}, {"eps": "1"}],
    ids=str,
)
def test_bad_optimizer_settings(victim, setting):
    [(name, value)] = setting.items()
    refused(victim.optim_step(tinsmith.AdamParams(**setting)), [name, str(value)])


@pytest.mark.parametrize(
    ("arguments", "params", "words"),
    [
        ({"prompt": [1, 300]}, {}, ["prompt[1] is 300", "259"]),
        ({"prompt": []}, {}, "prompt is empty"),
        ({"prompt": "hello"}, {}, ["tokens must be", "hello"]),
        ({"prompt": [1] * 250}, {"max_tokens": 7}, ["250 tokens", "max_tokens 7", "256"]),
        ({"prompt": [1] * 256}, {}, ["256 tokens", "context length of 256"]),
        ({"num_samples": 0}, {}, "num_samples is 0"),
        ({"num_samples": 10**9}, {}, ["num_samples is 1000000000", "10000"]),
        ({"num_samples": 10_000, "topk_sample_logprobs": 200}, {}, "the limit is 33554432"),
        ({"topk_prompt_logprobs": -1}, {}, "topk_prompt_logprobs is -1"),
        ({"prompt_logprobs_last_n": 1}, {}, "needs include_prompt_logprobs"),
        ({}, {"max_tokens": 0}, "max_tokens is 0"),
        ({}, {"max_tokens": 2.5}, "max_tokens cannot be 2.5"),
        ({}, {"temperature": -1}, "temperature is -1"),
        ({}, {"temperature": NAN}, "temperature is nan"),
        ({}, {"top_p": 0}, "top_p is 0"),
        ({}, {"top_k": 0}, "top_k is 0"),
        ({}, {"seed": 2**70}, "seed cannot be"),
        ({}, {"stop": [1] * 4097}, "stop tokens is 4097"),
        ({}, {"stop": [999]}, "stop[0] is 999"),
        ({}, {"stop": ["fine", ""]}, "stop[1]"),
        ({}, {"stop": [1.5]}, "stop is [1.5]"),
        ({}, {"logprobs_mode": "cooked"}, "logprobs_mode is 'cooked'"),
    ],
)
def test_bad_sample_requests(victim, arguments, params, words):
    sampler = victim.save_weights_and_get_sampling_client()
    bad = sampler.sample(
        **{"prompt": [1], "num_samples": 1} | arguments, sampling_params=tinsmith.SamplingParams(**params)
    )
    beside = sampler.sample([1], 1, tinsmith.SamplingParams(max_tokens=1))
    refused(bad, words)
    assert len(beside.result().sequences) == 1


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".", "two words", "x" * 129, "line\n"])
def test_bad_checkpoint_names(victim, name):
    refused(victim.save_state(name), ["name is", "1 to 128"])
    refused(victim.save_weights_and_get_sampling_client(name).compute_logprobs([1]), "name is")


def test_bad_runs_and_samplers(service, client, model, victim):
    sampler_path = victim.save_weights_for_sampler("light").result().path
    create, load = client.create_lora_training_client, client.create_training_client_from_state
    resume = client.create_training_client_from_state_with_optimizer
    none_trained = {"train_mlp": False, "train_attn": False, "train_unembed": False}
    stranger = tinsmith.ServiceClient(base_url=service.url, api_key="tml-wrong")
    for call, error, words in [
        (lambda: create("no/model"), tinsmith.NotFoundError, f"'no/model'; this service has {model}"),
        (lambda: create(model, rank=0), tinsmith.BadRequestError, "rank is 0; .* at most 256"),
        (lambda: create(model, alpha=NAN), tinsmith.BadRequestError, "alpha is nan"),
        (lambda: create(model, **none_trained), tinsmith.BadRequestError, "all false"),
        (lambda: create(model, dropout=0.1), TypeError, "dropout"),
        (lambda: create(model, user_metadata={"a": 1}), tinsmith.BadRequestError, "user_metadata"),
        (lambda: resume(sampler_path), tinsmith.BadRequestError, "holds weights alone, with no optimizer"),
        (lambda: load(f"tinsmith://{victim.model_id}/weights/none"), tinsmith.NotFoundError, "no checkpoint"),
        (lambda: load("/tmp/file"), tinsmith.BadRequestError, "not a checkpoint path"),
        (lambda: client.create_sampling_client("", model), tinsmith.BadRequestError, "not a checkpoint path"),
        (client.create_rest_client().list_checkpoints(None).result, tinsmith.BadRequestError, "must be a run's id"),
        (lambda: load(""), tinsmith.BadRequestError, "not a checkpoint path"),
        (lambda: client.attach_training_client("run-0"), tinsmith.NotFoundError, "no run 'run-0'"),
        (lambda: client.create_sampling_client(), tinsmith.BadRequestError, "needs a checkpoint path or a base model"),
        (lambda: client.create_sampling_client(sampler_path, "other"), tinsmith.BadRequestError, "was trained on"),
        (lambda: client.create_sampling_client(base_model="no/model"), tinsmith.NotFoundError, "unknown base model"),
        (lambda: stranger.create_lora_training_client(model), tinsmith.AuthenticationError, "TINSMITH_API_KEY"),
        (lambda: tinsmith.SamplingParams(typical_p=0.1), TypeError, "typical_p"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_proto_fields_from_a_newer_client_and_broken_tensors(service, model, new_run):
    field_99 = b"\x98\x06\x01"
    create = pb.CreateRunRequest(request_id="newer", base_model=model)
    create.lora.MergeFromString(field_99)
    newer, torn = (encode.batch(batch(0), "cross_entropy", None)[0] for _ in range(2))
    newer.forward_backward.data[1].loss_fn_inputs["weights"].MergeFromString(field_99)
    torn.forward_backward.data[2].model_input.data = b"123"
    operations = [newer, torn, ops.Operation()]
    for sequence, operation in enumerate(operations, 1):
        operation.sequence = sequence
    with service.raw() as call:
        with pytest.raises(grpc.RpcError, match="LoraConfig has field number 99"):
            call("CreateRun", create)
        request = pb.SubmitOperationsRequest(run_id=new_run().model_id, epoch=1, operations=operations)
        messages = [status.error.message for status in call("SubmitOperations", request).statuses]
    assert "Tensor has field number 99" in messages[0]
    assert "datum 2: model_input has 3 bytes" in messages[1]
    assert "no kind" in messages[2]


def test_a_waiting_future_says_what_it_waits_for(service, client, model, new_run):
    trainer, sampler = new_run(), client.create_sampling_client(base_model=model)
    with service.worker_frozen():
        gradient, step = trainer.forward_backward(batch(0), "cross_entropy"), trainer.optim_step(ADAM)
        sample = sampler.sample([1], 1, tinsmith.SamplingParams(max_tokens=1))
        wait_for(lambda: f"forward_backward {trainer.model_id}:1:1" in step.waiting_for)
        wait_for(lambda: f"the worker for {model}" in sample.waiting_for)
        with pytest.raises(TimeoutError, match=f"waiting for the worker for {model}"):
            gradient.result(timeout=0.01)
    assert step.result().grad_norm > 0
    assert sample.result().sequences
    assert step.waiting_for is None


def test_a_failure_that_nobody_reads_is_logged(new_run, caplog):
    new_run().optim_step(ADAM)
    [warning] = wait_for(lambda: [message for message in caplog.messages if "no forward_backward" in message])
    assert "never read" in warning
