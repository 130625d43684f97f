"""Episodes, as the official client and the SDK see them."""

import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from sqlalchemy import func, select, update

import tinsmith
from tests.support.chats import TOOLS, assistant, user
from tests.support.manual import samples
from tests.support.models import CONTEXT
from tests.support.rest import ok, refusal, rest_client
from tests.support.services import Service, sft_datum, stored_bytes, train
from tests.support.templates import save_model_for
from tinsmith.envs import Trajectory
from tinsmith.programs.seats import _segments
from tinsmith.recipes.agents.train import batch
from tinsmith_service.core.episodes.records import MAX_BYTES
from tinsmith_service.core.housekeeping import Housekeeping
from tinsmith_store.process.settings import Retention
from tinsmith_store.tables import Episode, EpisodeCall

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


@pytest.fixture
def trainer(new_run):
    return train(new_run(), [0])


@pytest.fixture
def sampler(trainer):
    return trainer.save_weights_and_get_sampling_client()


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda episode, url=None: stack.enter_context(
            openai.OpenAI(base_url=url or episode.base_url, api_key=episode.api_key, max_retries=0)
        )


def say(api, messages, **options):
    reply = api.chat.completions.create(model="gpt-4o", messages=messages, **{"max_tokens": 6} | options)
    return assistant(reply.choices[0].message.content)


def sampler_gap(trainer, record):
    data = record.datums(1.0)
    outputs = trainer.forward(data, "importance_sampling").result().loss_fn_outputs
    rows = [(datum.loss_fn_inputs, output["logprobs"].to_numpy()) for datum, output in zip(data, outputs, strict=True)]
    return max(np.abs((own - given["logprobs"].to_numpy()) * given["mask"].to_numpy()).max() for given, own in rows)


def test_an_episode_on_inflight_weights_records_which_drew_each_turn(trainer, connect):
    sampler = trainer.save_weights_and_get_sampling_client(kind="inflight")
    with sampler.open_episode(seed=1) as episode:
        api, messages = connect(episode), [user("Tin?")]
        messages += [say(api, messages), user("More")]
        later = train(trainer, [1]).save_weights_and_get_sampling_client(kind="inflight").weight_version
        say(api, messages)
        first, second = episode.finish().calls
    assert first.token_versions == [sampler.weight_version] * len(first.tokens)
    assert second.token_versions == [later] * len(second.tokens)


def test_turns_on_any_replica_form_one_sequence_of_the_sampled_tokens(service, trainer, sampler, connect):
    with sampler.open_episode(seed=1) as episode:
        apis, messages = [connect(episode, f"{url}/v1") for url in service.http_urls] * 3, [user("Tin?")]
        for api in apis[:3]:
            messages += [say(api, messages), user("More")]
        record = episode.finish()
    [sequence], calls, tokenizer = record.sequences, record.calls, sampler.get_tokenizer()
    assert sequence.tokens[sequence.mask > 0].tolist() == [token for call in calls for token in call.tokens]
    assert calls[0].prompt == tinsmith.chat_prompt(tokenizer, messages[:1]).to_ints()
    # The replies hold broken characters, so their text has other tokens than were sampled.
    retokenized = tinsmith.chat_prompt(tokenizer, messages[:5]).to_ints()
    assert calls[2].prompt != retokenized and tokenizer.decode(calls[2].prompt) == tokenizer.decode(retokenized)
    assert {call.weight_version for call in calls} == {sampler.weight_version}
    assert sampler_gap(trainer, record) < 1e-4


def test_each_reply_trains_on_the_distribution_that_the_agent_asked_for(trainer, sampler, connect):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    with sampler.open_episode(seed=1) as episode:
        api, messages = connect(episode), [user("Tin?")]
        masked = {"response_format": schema, "extra_body": {"show_schema": False}}
        for options in {"temperature": 0.6, "top_p": 0.8}, {}, masked, {"temperature": 0}:
            messages += [say(api, messages, **options), user("More")]
        record = episode.finish()
    [sequence] = record.sequences
    assert sampler_gap(trainer, record) < 1e-4
    own = np.array(sampler.compute_logprobs(sequence.tokens).result()[1:])[sequence.mask[1:] > 0]
    np.testing.assert_allclose([logprob for call in record.calls for logprob in call.logprobs], own, atol=1e-4)
    side = Trajectory({}, segments=list(_segments(sequence, sampler.get_tokenizer())), reward=1)
    data = batch([[side, Trajectory({})]], echo=0)
    assert trainer.forward(data, "ppo").result().metrics["sampler_gap:max"] < 1e-4


def test_a_cut_reply_with_a_hidden_token_is_extended_by_the_next_call(sampler, connect):
    with sampler.open_episode(seed=1) as episode:
        api, pad = connect(episode), sampler.get_tokenizer().pad_token_id
        reply = say(
            api, [user("Tin?")], temperature=0, logit_bias={pad: 100, 64: 100}, frequency_penalty=2, max_tokens=16
        )
        say(api, [user("Tin?"), reply, user("More")])
        record = episode.finish()
    assert {*record.calls[0].tokens} == {pad, 64} and len(record.sequences) == 1


def test_an_episode_for_evaluation_records_no_draws(sampler, connect):
    with sampler.open_episode(skip_draws=True) as episode:
        say(connect(episode), [user("Tin?")], top_p=0.5)
        assert episode.finish().sequences[0].drawn is None


def test_rewrites_branches_and_parallel_calls_are_further_sequences_that_train_each_token_once(
    trainer, sampler, connect
):
    with sampler.open_episode(seed=1) as episode, ThreadPoolExecutor(4) as threads:
        api, asked = connect(episode), [user("Tin?")]
        history = [*asked, say(api, asked)]
        list(threads.map(lambda word: say(api, [*history, user(word)]), "aabc"))
        say(api, [*asked, assistant("A summary."), user("More")], n=2)
        record = episode.finish()
    first, *branches, _, _ = record.calls
    assert len(record.sequences) == 6 and len({tuple(call.tokens) for call in branches}) == 4
    assert all(call.prompt[: len(start := first.prompt + first.tokens)] == start for call in branches)
    assert sum(each.mask.sum() for each in record.sequences) == sum(len(call.tokens) for call in record.calls)
    assert sampler_gap(trainer, record) < 1e-4


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_streams_and_completions_are_recorded_and_continued_too(sampler, connect):
    with sampler.open_episode(seed=1, max_tokens=5) as episode:
        api, text = connect(episode), "Tin"
        for _ in range(2):
            chunks = api.completions.create(model="any", prompt=text, max_tokens=99, stream=True)
            text += "".join(chunk.choices[0].text for chunk in chunks) + "."
        record = episode.finish()
    [sequence] = record.sequences
    assert [len(call.tokens) for call in record.calls] == [5, 5]
    assert sampler.get_tokenizer().decode(sequence.tokens) + "." == text


def test_an_episodes_settings_overrule_an_agent_that_would_always_say_the_same(sampler, connect):
    def tokens(**settings):
        with sampler.open_episode(**settings) as episode:
            say(connect(episode), [user("Tin?")], temperature=0, top_p=0.001, seed=7)
            return episode.finish().calls[0].tokens

    assert tokens() == tokens() != tokens(temperature=1) != tokens(temperature=1)
    assert tokens(temperature=1, seed=1) == tokens(temperature=1, seed=1) != tokens(temperature=1, seed=2)


def test_the_key_does_nothing_else_and_ends_with_its_episode_or_its_maker(service, model, sampler, connect):
    with sampler.open_episode() as episode, rest_client(service, episode.api_key) as rest:
        paths = ok(rest.get(f"{service.http_url}/openapi.json"))["paths"]
        lines = [(verb, path) for path, verbs in paths.items() for verb in verbs if "/downloads/" not in path]
        reached = {path for verb, path in lines if rest.request(verb, service.http_url + path).status_code != 401}
        assert all(re.search("completions|responses|messages|healthz|readyz", path) for path in reached)
        episode.finish()
        with pytest.raises(openai.AuthenticationError, match="episode is over"):
            say(connect(episode), [user("Tin?")])

    with service.client() as operator:
        made = (admin := operator.create_admin_client()).create_api_key(tenant="episodic").result()
        with service.client(made.key) as client:
            api = connect(client.create_sampling_client(base_model=model).open_episode())
            say(api, [user("Tin?")])
            admin.revoke_api_key(made.key_id).result()
            with pytest.raises(openai.AuthenticationError, match="revoked"):
                say(api, [user("Tin?")])


def test_an_agents_own_mistakes_lose_nothing_and_an_overflow_is_told(sampler, connect):
    with sampler.open_episode() as episode:
        say(api := connect(episode), [user("Tin?")])
        for mistake in {"top_p": 7}, {"max_tokens": CONTEXT}:
            with pytest.raises(openai.BadRequestError):
                say(api, [user("Tin?")], **mistake)
        record = episode.finish()
    assert record.overflowed and len(record.calls) == 1


def test_an_episodes_cap_refuses_no_call_that_would_fit_without_it(sampler, connect):
    with sampler.open_episode(max_tokens=CONTEXT, seed=1) as episode:
        say(connect(episode), [user("Tin?")], max_tokens=None)
        record = episode.finish()
    assert not record.overflowed and len(record.calls) == 1


@pytest.mark.parametrize("cause", ["this one is full", "storage_bytes", "tokens_per_day", "ttl_seconds"])
def test_a_record_that_is_not_whole_is_lost_with_its_cause(service, client, model, connect, cause):
    tenant = f"t-{uuid.uuid4().hex[:12]}"
    with service.client(service.new_key(tenant)) as member:
        episode = member.create_sampling_client(base_model=model).open_episode()
        say(api := connect(episode), [user("Tin?")])
        changes = {"this one is full": {"size_bytes": MAX_BYTES}, "ttl_seconds": {"expires_at": time.time()}}
        if cause in changes:
            with service.store.db.write() as session:
                session.execute(update(Episode).filter_by(id=episode._id).values(changes[cause]))
        else:
            client.create_admin_client().set_quotas(tenant, **{cause: 1}).result()
        with pytest.raises(openai.APIStatusError):
            say(api, [user("Lead?")])
        with pytest.raises(tinsmith.EpisodeLostError, match=cause):
            episode.finish()


def test_over_rest_the_record_is_datums_and_is_stored_until_it_expires(service, model):
    key = service.new_key(f"t-{uuid.uuid4().hex[:12]}", "admin")
    with rest_client(service, key) as rest, service.client(key) as client:
        assert "ttl_seconds is 0" in refusal(rest.post("/episodes", json={"sampler_id": "x", "ttl_seconds": 0}))
        opened = ok(rest.post("/episodes", json={"sampler_id": f"base:{model}", "max_tokens": 4}))
        body = {"model": "any", "messages": [user("Tin?")]}
        ok(rest.post(f"{opened['base_url']}/chat/completions", json=body, headers=bearer(opened["key"])))
        record = ok(rest.post(finish := f"/episodes/{opened['episode_id']}/finish"))
        assert record == ok(rest.post(finish)) and stored_bytes(client) > 0
        [datum], [call] = record["data"], record["calls"]
        assert datum["loss_fn_inputs"]["mask"] == [0] * (call["prompt_length"] - 1) + [1] * call["reply_length"]

        with service.store.db.write() as session:
            session.execute(update(Episode).filter_by(id=opened["episode_id"]).values(expires_at=0))
        Housekeeping(service.store, Retention()).sweep()
        with service.store.db.read() as session:
            assert not session.scalar(select(func.count()).where(EpisodeCall.episode_id == opened["episode_id"]))
        assert stored_bytes(client) == 0


def test_the_manuals_loop_trains(service, monkeypatch):
    monkeypatch.setenv("TINSMITH_URL", service.urls[0])
    monkeypatch.setenv("TINSMITH_API_KEY", service.key)
    exec(samples("episodes.md", "python", service), made := {})
    assert len(made["data"]) == 4 and all(len(record.calls) == 2 for record in made["records"])


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_a_tool_round_trip_keeps_the_models_own_spelling_of_its_call_through_a_restart(tmp_path, connect):
    model = save_model_for("qwen2_5", "qwen3", tmp_path / "model", max_position_embeddings=2048, hidden_size=64)
    messages, spelled = [user("How many?")], '<tool_call>\n{"name":"stock","arguments":{"part":"x"}}\n</tool_call>'
    with Service(model, tmp_path / "home") as service, service.client() as client:
        trainer = client.create_lora_training_client(model, seed=0)
        tokenizer = trainer.get_tokenizer()
        prompt = tinsmith.chat_prompt(tokenizer, messages, tools=TOOLS).to_ints()
        reply = tokenizer.encode(f"{spelled}<|im_end|>")
        datum = sft_datum(prompt + reply)
        datum.loss_fn_inputs["weights"] = tinsmith.TensorData([0.0] * (len(prompt) - 1) + [1.0] * len(reply))
        for _ in range(60):
            trainer.forward_backward([datum], "cross_entropy")
            trainer.optim_step(tinsmith.AdamParams(learning_rate=1e-2))
        with trainer.save_weights_and_get_sampling_client().open_episode(temperature=0, max_tokens=80) as episode:
            called = connect(episode).chat.completions.create(model="any", messages=messages, tools=TOOLS)
            [call] = (message := called.choices[0].message).tool_calls
            service.kill_everything()
            service.start()
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "41"}]
            say(connect(episode), messages, tools=TOOLS)
            record = episode.finish()
        assert len(record.sequences) == 1 and sampler_gap(trainer, record) < 1e-4
    after = "\n<|im_start|>user\n<tool_response>\n41\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert record.calls[1].prompt == prompt + reply + tokenizer.encode(after)
