"""The official client's completions, against our SDK's seeded samples."""

import re
from collections import defaultdict

import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.manual import samples
from tests.support.models import EOS
from tests.support.services import close
from tinsmith import SamplingParams

PROMPT = "Tin is é"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is tin?"}]
ENDLESS = {"ignore_eos": True}
PENALTIES = {"frequency_penalty": -1.5, "presence_penalty": -2}


def draw(sampler, prompt, n=1, top=0, **params):
    return sampler.sample(prompt, n, SamplingParams(**params), topk_sample_logprobs=top).result().sequences


def text_of(tokenizer, sequence):
    return tokenizer.decode(sequence.tokens, skip_special_tokens=True)


def gather(chunks):
    """Streamed choices in the shape of unstreamed ones."""
    choices = defaultdict(lambda: {"text": "", "finish_reason": None, "logprobs": defaultdict(list)})
    for part in (part for chunk in chunks for part in chunk.choices):
        choice = choices[part.index]
        assert choice["finish_reason"] is None
        choice |= {"index": part.index, "text": choice["text"] + part.text, "finish_reason": part.finish_reason}
        for name, values in part.logprobs or ():
            choice["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


def complete_both_ways(api, **options):
    whole = api.completions.create(**options)
    *chunks, last = api.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    for streamed, choice in zip(gather(chunks), whole.choices, strict=True):
        assert (streamed["text"], streamed["finish_reason"]) == (choice.text, choice.finish_reason)
        if scores := choice.logprobs:
            assert streamed["logprobs"]["tokens"] == scores.tokens
            assert streamed["logprobs"]["text_offset"] == scores.text_offset
            assert streamed["logprobs"]["token_logprobs"] == pytest.approx(scores.token_logprobs, abs=1e-4)
            assert len(streamed["logprobs"]["top_logprobs"]) == len(scores.tokens)
    return whole


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"temperature": 0.7, "top_p": 0.8}, PENALTIES], ids=str)
def test_choices_are_the_sdks_samples(api, checkpoint, sampler, tokenizer, options):
    prompt = tokenizer.encode(PROMPT)
    expected = draw(sampler, prompt, 3, max_tokens=16, seed=5, **options)
    reply = complete_both_ways(api, model=checkpoint, prompt=PROMPT, n=3, seed=5, logprobs=0, **options)
    Completion.model_validate(reply.to_dict())
    assert (reply.model, reply.system_fingerprint) == (checkpoint, sampler.weight_version)
    for choice, sequence in zip(reply.choices, expected, strict=True):
        assert (choice.text, choice.finish_reason) == (text_of(tokenizer, sequence), sequence.stop_reason)
        assert close(choice.logprobs.token_logprobs, sequence.logprobs)
        assert choice.logprobs.text_offset[0] == len(PROMPT)
    drawn = sum(len(sequence.tokens) for sequence in expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), drawn)


def test_bias_and_the_extensions_that_steer_a_choice(api, checkpoint, sampler, tokenizer):
    for options in {"min_p": 0.5}, {"repetition_penalty": 0.2}, {"logit_bias": {tokenizer.encode("a")[0]: 5}}:
        plain, steered = (
            draw(sampler, tokenizer.encode(PROMPT), 1, max_tokens=16, seed=5, **each)[0] for each in ({}, options)
        )
        [choice] = complete_both_ways(api, model=checkpoint, prompt=PROMPT, seed=5, extra_body=options).choices
        assert choice.text == text_of(tokenizer, steered) != text_of(tokenizer, plain)


def test_every_way_to_give_prompts_and_name_a_model(api, model, checkpoint, tokenizer):
    def texts(prompt, model=checkpoint, **options):
        reply = api.completions.create(model=model, prompt=prompt, n=2, seed=1, **options)
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [choice.text for choice in reply.choices]

    first, second = texts("one"), texts("two")
    assert len({*first, *second, *texts("one", model)}) == 6
    assert texts(tokenizer.encode("one")) == texts("one", checkpoint.replace("tinsmith://", "tinker://")) == first
    assert texts(["one", "two"]) == texts([tokenizer.encode("one"), tokenizer.encode("two")]) == first + second
    greedy = texts("one", temperature=0)
    assert texts("one", top_p=0) == texts("one", extra_body={"top_k": 1}) == greedy != first
    assert texts("one", extra_body={"top_k": 0}) == first
    complete_both_ways(api, model=checkpoint, prompt=["one", "two", "three"], n=2, seed=1, echo=True)


def test_a_stop_string_is_cut_and_never_streamed(api, checkpoint, tokenizer):
    options = {"model": checkpoint, "prompt": PROMPT, "seed": 2, "max_tokens": 120, "extra_body": ENDLESS}
    text = api.completions.create(**options).choices[0].text
    stop = re.search("[ -~]{3}", text[10:])[0]
    near_miss = text[1:3].replace("\N{REPLACEMENT CHARACTER}", "?") + "never"
    for given in stop, [near_miss, stop]:
        reply = complete_both_ways(api, **options, stop=given, logprobs=1)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
        assert len(reply.choices[0].logprobs.tokens) == reply.usage.completion_tokens < 120


def test_the_token_that_ends_a_choice_is_not_text(api, checkpoint, sampler, tokenizer):
    samples = draw(sampler, tokenizer.encode(PROMPT), 12, max_tokens=60, seed=3, temperature=5, stop=[])
    assert any(EOS in sequence.tokens[:-1] for sequence in samples)
    stop_token = samples[0].tokens[4]

    def texts(**extras):
        extras |= {"skip_special_tokens": False}
        options = {"n": 12, "max_tokens": 60, "seed": 3, "temperature": 5, "extra_body": extras}
        return [choice.text for choice in complete_both_ways(api, model=checkpoint, prompt=PROMPT, **options).choices]

    def up_to(*stops):
        ends = (next((at for at, token in enumerate(s.tokens) if token in stops), None) for s in samples)
        return [tokenizer.decode(sequence.tokens[:end]) for sequence, end in zip(samples, ends, strict=True)]

    assert texts() == up_to(EOS)
    assert texts(stop_token_ids=[stop_token]) == up_to(EOS, stop_token)
    assert texts(ignore_eos=True) == up_to()


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("as_tokens", [False, True])
def test_echo_scores_the_prompt(api, checkpoint, sampler, tokenizer, max_tokens, as_tokens):
    text = "aé<|start|>b"
    tokens = tokenizer.encode(text)
    options = {"model": checkpoint, "prompt": tokens if as_tokens else text, "max_tokens": max_tokens, "seed": 0}
    reply = complete_both_ways(api, **options, echo=True, logprobs=2, n=2)
    expected = sampler.sample(tokens, 1, SamplingParams(max_tokens=0), True, 2).result()
    for choice, bare in zip(reply.choices, complete_both_ways(api, **options, n=2).choices, strict=True):
        scores = choice.logprobs
        assert choice.text == text + bare.text and len(scores.tokens) == len(tokens) + max_tokens
        assert scores.tokens[:5] == ["a", r"bytes:\xc3", r"bytes:\xa9", "<|start|>", "b"]
        assert scores.text_offset[:6] == [0, 1, 1, 2, 11, 12][: len(scores.tokens)]
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert close(scores.token_logprobs[1:5], expected.prompt_logprobs[1:])
        for at in range(1, 5):
            top = scores.top_logprobs[at]
            assert close(list(top.values())[:2], [logprob for _, logprob in expected.topk_prompt_logprobs[at]])
            assert top[scores.tokens[at]] == scores.token_logprobs[at]


def test_a_prompt_of_one_token_has_nothing_to_score(api, model):
    [choice] = complete_both_ways(api, model=model, prompt="a", max_tokens=0, echo=True, logprobs=1).choices
    assert (choice.text, choice.logprobs.token_logprobs, choice.finish_reason) == ("a", [None], "length")


def test_usage_tells_what_came_from_the_cache(service, connect, model, tenant_name):
    api = connect(service.new_key(tenant_name))
    usages = [api.completions.create(model=model, prompt="x" * 40, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 39]


def test_chat(api, checkpoint, sampler, tokenizer):
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    expected = draw(sampler, prompt, 2, top=3, max_tokens=40, seed=7)
    options = {"model": checkpoint, "n": 2, "seed": 7, "logprobs": True, "top_logprobs": 3}
    whole = api.chat.completions.create(messages=CHAT, max_completion_tokens=40, **options)
    ChatCompletion.model_validate(whole.to_dict())

    parts = [{"type": "text", "text": "What is "}, {"type": "text", "text": "tin?"}]
    same = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    options |= {"messages": same, "max_tokens": 40, "stream_options": {"include_usage": True}}
    with api.chat.completions.stream(**options) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        streamed = stream.current_completion_snapshot

    for reply in whole, streamed:
        assert reply.usage.prompt_tokens == len(prompt)
        for choice, sequence in zip(reply.choices, expected, strict=True):
            assert (choice.message.role, choice.finish_reason) == ("assistant", sequence.stop_reason)
            assert choice.message.content == text_of(tokenizer, sequence)
            entries = choice.logprobs.content
            assert close([entry.logprob for entry in entries], sequence.logprobs)
            spelled = bytes(byte for entry in entries for byte in entry.bytes)
            assert spelled.decode(errors="replace") == tokenizer.decode(sequence.tokens)
            tops = [[other.logprob for other in entry.top_logprobs] for entry in entries]
            assert close(tops, np.array(sequence.topk_logprobs)[..., 1])


def test_chat_runs_to_the_end_of_the_context_and_takes_its_own_reply_back(api, model):
    messages = [{"role": "user", "content": "x" * 200}]
    reply = api.chat.completions.create(model=model, messages=messages, extra_body=ENDLESS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")
    assert reply.choices[0].logprobs is None
    messages = [*CHAT, reply.choices[0].message.model_dump(), CHAT[1]]
    assert api.chat.completions.create(model=model, messages=messages, max_tokens=1).usage.completion_tokens == 1


def test_the_events_on_the_wire(api, model):
    create = api.chat.completions.with_streaming_response.create
    with create(model=model, messages=CHAT, max_tokens=3, stream=True) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, last, rest = response.read().decode().split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    assert all(event.startswith(("data: {", ": waiting")) and "usage" not in event for event in events)


def test_the_manuals_example(service, monkeypatch, capsys):
    monkeypatch.setenv("TINSMITH_API_KEY", service.key)
    code = samples("serving.md", "python", service)
    assert service.http_url in code
    exec(code.replace("stream=True", "stream=True, seed=0"), {})
    assert capsys.readouterr().out
