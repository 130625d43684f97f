"""With no option set, a bfloat16 mixture of experts trains on the experts that its samples were drawn with."""

from dataclasses import replace

import numpy as np
import openai
import pytest

import tinsmith
from tests.support.chats import assistant, user
from tests.support.engines import tokens
from tests.support.families import FAMILIES
from tests.support.services import Service
from tinsmith._transport import encode
from tinsmith.envs.policies import Served
from tinsmith.envs.trajectory import Trajectory
from tinsmith.protocol import experts
from tinsmith.protocol.draws import unpack_experts
from tinsmith.protocol.experts import ExpertRecord, applicable
from tinsmith.recipes.agents.train import _datum
from tinsmith.v1.sampling_pb2 import SampleRequest, SampleResponse
from tinsmith_service.core.episodes import records
from tinsmith_service.core.validation.sampling import most_drawn_bytes
from tinsmith_store.tables import Model
from tinsmith_worker import translate

PROMPT = tokens(40).tolist()
LAYERS, EXPERTS = 3, 32


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """MLA rounds very differently on the two sides, and many experts make near ties common."""
    sizes = {"n_routed_experts": EXPERTS, "num_hidden_layers": LAYERS + 1}
    model = FAMILIES["deepseek_v3"].save(tmp_path_factory.mktemp("mixture"), **sizes)
    with Service(model, tmp_path_factory.mktemp("home"), "--dtype=bfloat16") as service, service.client() as client:
        trainer = client.create_lora_training_client(model, seed=0)
        yield model, trainer, trainer.save_weights_and_get_sampling_client()


def sampled(sampler, count, **params):
    params = tinsmith.SamplingParams(max_tokens=24, seed=0, stop=[], **params)
    return sampler.sample(PROMPT, count, params).result().sequences


def with_draws(datum, words):
    inputs = {name: values for name, values in datum.loss_fn_inputs.items() if name != "draws"}
    return tinsmith.Datum(datum.model_input, inputs | ({"draws": words} if len(words) else {}))


def words_of(datum):
    return datum.loss_fn_inputs["draws"].to_numpy()


def metrics(trainer, data):
    return trainer.forward(data, "importance_sampling").result().metrics


def record(sequence, first, end, model="m"):
    """Each token's experts say where it stands."""
    return ExpertRecord.of(model, np.array(sequence), first, np.arange(first, end, dtype=np.uint8).reshape(-1, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, {"temperature": 0.8, "top_k": 100}])
def test_the_default_loop_has_none_of_the_gaps_that_other_experts_cause(mixture, params):
    _, trainer, sampler = mixture
    data = tinsmith.datums_from_samples(PROMPT, sampled(sampler, 16, **params), [1] * 16)
    replayed = metrics(trainer, data)
    free = metrics(trainer, [with_draws(datum, experts.split_off(words_of(datum))[1]) for datum in data])
    assert replayed["sampler_gap:mean"] < free["sampler_gap:mean"] / 2
    assert replayed["sampler_gap:max"] < free["sampler_gap:max"] / 4
    trainer.forward_backward(data, "importance_sampling").result()


@pytest.mark.slow
def test_a_prompts_experts_travel_once_in_each_direction(mixture, monkeypatch):
    model, _, sampler = mixture
    samples = sampled(sampler, 5)
    assert all(sample.drawn.prompt is samples[0].drawn.prompt for sample in samples)
    assert not sampled(sampler, 1, skip_draws=True)[0].drawn
    data = tinsmith.datums_from_samples(PROMPT, samples, [1] * 5)
    monkeypatch.setattr(encode, "CHUNK_DATUMS", 3)
    chunks = [operation.forward_backward for operation in encode.batch(data, "ppo", None)]
    own, shared = (experts.record_words(count, 2 * LAYERS) for count in (24, 39))
    sent = [[datum.loss_fn_inputs["draws"].shape[0] for datum in chunk.data] for chunk in chunks]
    assert sent == [[shared + own, own, own], [shared + own, own]]
    received = [datum for chunk in chunks for datum in translate.train_job(chunk, None, model).datums]
    assert [{first: len(own) for first, own in datum.experts.items()} for datum in received] == [{0: 39, 39: 24}] * 5


@pytest.mark.slow
@pytest.mark.parametrize("source", ["episode", "environment"])
def test_turns_record_each_token_once(mixture, source):
    model, trainer, sampler = mixture
    if source == "episode":
        with (
            sampler.open_episode(temperature=1, seed=0) as episode,
            openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key, max_retries=0) as api,
        ):
            chat = [user("Name a metal.")]
            for _ in range(3):
                reply = api.chat.completions.create(model="any", messages=chat, max_tokens=8)
                chat += [assistant(reply.choices[0].message.content), user("Another.")]
            [datum] = episode.finish().datums(1.0)
    else:
        policy, played = Served(sampler, 256), Trajectory({})
        policy.begin(played, "Be brief.", "Name a metal.")
        for _ in range(3):
            policy.act(played, tinsmith.SamplingParams(max_tokens=8, seed=0))
            policy.observe(played, [("env_output", "Another.")])
        [datum] = _datum(played, 1.0, 0.0)
    found, given = list(unpack_experts(words_of(datum))), np.array(datum.model_input.to_ints())
    assert len(found) == 6 and sum(len(own.tokens_T) for own in found) == len(given)
    assert sum(map(len, applicable(model, given, found).values())) == len(given)
    assert metrics(trainer, [datum])["sampler_gap:max"] < 0.2


@pytest.mark.slow
def test_damaged_records_are_refused_and_those_of_another_model_are_passed_over(mixture):
    model, trainer, sampler = mixture
    [datum] = tinsmith.datums_from_samples(PROMPT, sampled(sampler, 1), [1])
    words = words_of(datum)
    for damaged in words[:-1], words[:5], np.r_[words[:-2], words[-2] ^ 1, words[-1]]:
        with pytest.raises(tinsmith.BadRequestError, match=r"datum 0: draws .* experts is damaged or cut short"):
            metrics(trainer, [with_draws(datum, damaged)])

    def beyond(name):
        return with_draws(datum, ExpertRecord.of(name, np.array(PROMPT), 0, np.full((9, LAYERS, 2), 99, "u1")).pack())

    with pytest.raises(tinsmith.RequestFailedError, match=r"datum 0 .* it names an expert outside 0 to 31"):
        metrics(trainer, [beyond(model)])
    assert metrics(trainer, [beyond("a teacher")]) == metrics(trainer, [with_draws(datum, [])])


@pytest.mark.parametrize(
    ("datum", "ranges", "expected"),
    [
        (range(10), [(0, 4), (4, 10)], {0: 4, 4: 6}),
        (range(10), [(0, 4), (0, 3), (0, 7), (7, 10)], {0: 4, 4: 3, 7: 3}),  # A later turn repeats the prompt.
        (range(10), [(5, 10)], {5: 5}),  # Without the prompt's record.
        (range(7), [(0, 4), (4, 8), (8, 10)], {0: 4, 4: 3}),  # The datum is cut short.
        ([0, 1, 99, *range(3, 10)], [(0, 4), (4, 10)], {0: 2}),  # Another prompt.
        ([*range(6), 99, 7, 8, 9], [(0, 4), (4, 10)], {0: 4, 4: 2}),  # Another reply.
    ],
)
def test_records_apply_as_far_as_a_datum_has_their_tokens(datum, ranges, expected):
    words = np.concatenate([record(range(10), *own).pack() for own in ranges])
    found = applicable("m", np.array(datum), unpack_experts(words))
    assert {first: own.ravel().tolist() for first, own in found.items()} == {
        first: list(range(first, first + count)) for first, count in expected.items()
    }


def test_a_datum_takes_only_a_prompts_record_from_the_datum_before():
    """As over REST, where a client may leave `prompt_draws` out."""
    sequences = range(10), range(1, 11)
    data = [tinsmith.Datum(list(own), {"draws": record(own, 4, 10).pack()}) for own in (*sequences, sequences[1])]
    [chunk] = encode.batch(data, "ppo", None)
    assert [list(own.experts) for own in translate.train_job(chunk.forward_backward, None, "m").datums] == [[4]] * 3


def test_more_than_256_experts_take_two_bytes_each():
    wide = replace(record(range(3), 0, 3), experts_TLK=np.array([[[1]], [[300]], [[511]]], np.int16))
    assert next(unpack_experts(wide.pack())).experts_TLK.ravel().tolist() == [1, 300, 511]


def test_the_api_reserves_room_for_the_records_and_no_more_than_a_request_may_have():
    def reserved(samples, length, expert_bytes=384, **params):
        params |= {"max_tokens": length, "temperature": 1, "top_p": 1}
        request = SampleRequest(prompt=encode.tokens(PROMPT), num_samples=samples, params=params)
        return most_drawn_bytes(request, Model(vocab_size=1000, anatomy={"expert_bytes": expert_bytes}))

    assert reserved(8, 1000, 0) == reserved(8, 1000, skip_draws=True) == 0
    assert reserved(8, 1000) == pytest.approx(392 * 8040, rel=0.001)
    assert reserved(64, 32_000) < 140 << 20


def test_an_episode_that_has_no_room_for_a_calls_experts_keeps_its_other_draws():
    prompt, own, other = record(range(10), 0, 4).pack(), record(range(10), 4, 10).pack(), np.arange(3, dtype=np.int32)
    reply = SampleResponse().sequences.add(drawn={"draws": encode.pack_tensor(np.r_[own, other])})
    call, whole = records.Call(None, range(5), reply, "", [], prompt), np.r_[prompt, own, other]
    for room, kept in (whole.nbytes, whole), (whole.nbytes - 1, other):
        assert records.Drawn.FromString(records._drawn(call, None, room)).draws.data == kept.tobytes()
