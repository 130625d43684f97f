"""Constraints, bias and penalties, from the SDK and REST to the worker."""

import json
import math
import re

import pytest

import tinsmith
from tests.support.constraints import PATTERN
from tests.support.deployment import wait_for
from tests.support.models import EOS, byte_tokenizer, save_tiny_model
from tests.support.rest import ok, refusal, rest_client
from tests.support.services import Service
from tests.support.vllm import have_ended
from tinsmith import SamplingParams
from tinsmith_worker.sampling.grammars.cache import MOST_IDLE

SCHEMA = {
    "type": "object",
    "properties": {"tin": {"type": "boolean"}},
    "required": ["tin"],
    "additionalProperties": False,
}
DEEP = "start: A0\n" + "".join(f'A{n}: A{n + 1} "a"\n' for n in range(30_000))


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


@pytest.fixture
def sampler(client, model):
    return client.create_sampling_client(base_model=model)


def texts(future):
    sequences = future.result().sequences
    assert {(sequence.stop_reason, sequence.tokens[-1]) for sequence in sequences} == {("stop", EOS)}
    return [byte_tokenizer().decode(sequence.tokens[:-1]) for sequence in sequences]


def test_samples_match_beside_a_grammar_that_crashes_its_compiler(service, sampler):
    worker = service.worker()
    constraints = [{"grammar": DEEP}, {"json_schema": SCHEMA}, {"regex": PATTERN}, {"grammar": 'start: "a" | "b"'}]
    deep, schema, regex, grammar = (sampler.sample([1, 2], 3, SamplingParams(**own)) for own in constraints)
    with pytest.raises(tinsmith.BadRequestError, match="grammar is refused: it is nested too deeply"):
        deep.result()
    assert all(json.loads(text) in ({"tin": True}, {"tin": False}) for text in texts(schema))
    assert all(re.fullmatch(PATTERN, text) for text in texts(regex))
    assert set(texts(grammar)) <= {"a", "b"} and service.worker() == worker


def test_a_stop_string_ends_a_grammars_free_text(sampler):
    params = SamplingParams(grammar="start: /[ab]{200}/", stop="ab")
    [sequence] = sampler.sample([1], 1, params).result().sequences
    assert re.fullmatch("b*a+b", byte_tokenizer().decode(sequence.tokens))


def test_each_option_reaches_the_engine(sampler):
    def drawn(**options):
        return (
            sampler.sample([1, 2], 1, SamplingParams(max_tokens=30, seed=0, stop=[], **options))
            .result()
            .sequences[0]
            .tokens
        )

    assert drawn(logit_bias={7: 100}) == [7] * 30
    assert drawn(min_p=1) == drawn(temperature=0)
    penalties = [{}, {"frequency_penalty": -2}, {"presence_penalty": -2}, {"repetition_penalty": 0.2}]
    assert len({tuple(drawn(**own)) for own in penalties}) == 4


def test_rest_takes_them(service, model):
    body = {"model": model, "messages": [{"role": "user", "content": "Tin?"}]}
    [letter] = byte_tokenizer().encode("f")
    with rest_client(service) as api:
        params = {"json_schema": SCHEMA, "logit_bias": {str(letter): 100}}
        [sequence] = ok(api.post("/samples", json=body | {"params": params}))["result"]["sequences"]
        assert json.loads(sequence["text"]) == {"tin": False}
        for bad, words in [({"regex": "a"}, "together with json_schema"), ({"logit_bias": {"f": 1}}, "a whole number")]:
            assert words in refusal(api.post("/samples", json=body | {"params": params | bad}), 400)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"min_p": 1.5}, "min_p is 1.5"),
        ({"frequency_penalty": math.nan}, "frequency_penalty is nan"),
        ({"presence_penalty": -3}, "presence_penalty is -3"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"logit_bias": {259: 1}}, "logit_bias is 259"),
        ({"logit_bias": {3: -math.inf}}, "logit_bias[3] is -inf"),
        ({"logit_bias": {"tin": 1}}, "logit_bias cannot be"),
        ({"regex": ""}, "size of regex in bytes is 0"),
        ({"json_schema": {"enum": list(range(300_000))}}, "at most 1048576"),
        ({"json_schema": {"enum": {1}}}, "not JSON"),
        ({"json_schema": int}, "json_schema cannot be"),
        ({"regex": "a", "grammar": "b"}, "regex, grammar"),
        ({"regex": "a", "stop": "b"}, "stop strings"),
        ({"regex": "a", "stop": []}, "needs a stop token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused_by_name(sampler, params, words):
    with pytest.raises(tinsmith.BadRequestError, match=re.escape(words)):
        sampler.sample([1], 1, SamplingParams(**params)).result()


def grammar_processes(service):
    found = [each for each in service.worker().children() if "grammars" in " ".join(each.cmdline())]
    return {*found, *(child for forker in found for child in forker.children())}


@pytest.mark.slow
def test_processes_are_shared_and_bounded_and_end_with_the_worker(model, tmp_path):
    with Service(model, tmp_path) as service, service.client() as client:
        sampler = client.create_sampling_client(base_model=model)

        def draw(patterns):
            futures = [sampler.sample([1], 2, SamplingParams(regex=pattern)) for pattern in patterns]
            assert list(map(texts, futures)) == [[pattern] * 2 for pattern in patterns]

        draw(["tin"] * 5)
        assert len(first := grammar_processes(service)) == 2
        draw(["tin"])
        assert grammar_processes(service) == first
        draw([str(number) for number in range(100)])
        wait_for(lambda: len(grammar_processes(service)) == 1 + MOST_IDLE)
        processes = grammar_processes(service)
        service.worker().kill()
        wait_for(lambda: have_ended(processes))


@pytest.mark.slow
def test_a_model_without_a_tokenizer_takes_a_bias_but_no_constraint(tmp_path):
    model = save_tiny_model("llama", tmp_path / "model", tokenizer=False)
    with Service(model, tmp_path / "home") as service, service.client() as client:
        sampler = client.create_sampling_client(base_model=model)
        assert sampler.sample([1], 1, SamplingParams(logit_bias={EOS: 100})).result().sequences[0].tokens == [EOS]
        with pytest.raises(tinsmith.BadRequestError, match="has no tokenizer"):
            sampler.sample([1], 1, SamplingParams(regex="a")).result()
