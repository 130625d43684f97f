"""The service's tokenizer, chat template and running text, with transformers as the oracle."""

import functools
import json

import grpc
import numpy as np
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from tests.support.models import SMOL, byte_tokenizer, pieces_tokenizer
from tests.support.texts import ours_of
from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import pack_tensor
from tinsmith.v1 import sampling_pb2
from tinsmith.v1 import text_pb2 as pb
from tinsmith_service.api.openai.bodies import CompletionBody
from tinsmith_service.api.openai.forms import TextForm
from tinsmith_service.api.openai.order import completion_order
from tinsmith_service.api.openai.reply import ChoicesReply
from tinsmith_service.core.text import Stops, Transcript

KINDS = ["bytes", "smol", "pieces"]
TEXTS = ["Tin is soft.", " a  tin\n\n\tcan ", "naïve 錫 🥫 \N{REPLACEMENT CHARACTER}", "a<|end|><|im_end|></s> b"]
CHAT = [
    {"role": "user", "content": "Is tin soft?"},
    {"role": "assistant", "content": "Yes, 錫 is."},
    {"role": "user", "content": "And <b>iron</b>?"},
    {"role": "assistant", "content": "No"},
]


@functools.cache
def pair(kind):
    make = {"bytes": byte_tokenizer, "pieces": pieces_tokenizer, "smol": lambda: hf.AutoTokenizer.from_pretrained(SMOL)}
    return ours_of(oracle := make[kind]()), oracle


def marked_text(oracle, response):
    return oracle.decode([token for token, marked in zip(response.tokens, response.marked, strict=True) if marked])


def transcribe(ours, tokens, stops=(), continues=False, skip=False):
    transcript = Transcript(
        ours.spelling, Stops(stops), hidden=ours.spelling.special if skip else (), continues=continues
    )
    return [*map(transcript.add, tokens), transcript.finish()]


@pytest.mark.parametrize("kind", KINDS)
def test_plain_text(kind):
    ours, oracle = pair(kind)
    for text in TEXTS:
        tokens = oracle.encode(text)
        assert ours.tokenize(pb.TokenizeRequest(text=text)) == pb.TokenizeResponse(tokens=tokens)
        for skip in False, True:
            expected = oracle.decode(tokens, skip_special_tokens=skip)
            assert ours.decode(tokens, skip) == "".join(transcribe(ours, tokens, skip=skip)) == expected
    response = ours.tokenize(pb.TokenizeRequest(text="It is", completion=" tin 錫."))
    assert response.tokens == oracle.encode("It is tin 錫.")
    assert marked_text(oracle, response).strip() == "tin 錫."


@pytest.mark.parametrize(("kind", "end"), [("bytes", "<|end|>"), ("smol", "<|im_end|>"), ("pieces", "</s>")])
def test_chat_and_its_replies(kind, end):
    ours, oracle = pair(kind)
    expected = oracle.apply_chat_template(CHAT[:3], add_generation_prompt=True, return_dict=False)
    assert ours.tokenize(pb.TokenizeRequest(messages=CHAT[:3])) == pb.TokenizeResponse(tokens=expected)
    space = " " * (kind == "pieces")
    for replies, text in (pb.REPLIES_ALL, f"Yes, 錫 is.{end}{space}No{end}"), (pb.REPLIES_LAST, f"No{end}"):
        response = ours.tokenize(pb.TokenizeRequest(messages=CHAT, replies=replies))
        # Through the end token, and not the line break that follows it.
        assert response.tokens == oracle.encode(
            oracle.apply_chat_template(CHAT, tokenize=False).rstrip(), add_special_tokens=False
        )
        assert marked_text(oracle, response) == text


def test_marks_are_those_of_a_template_that_has_its_own():
    ours, oracle = pair("pieces")
    expected = oracle.apply_chat_template(CHAT, return_assistant_tokens_mask=True, return_dict=True)["assistant_masks"]
    assert ours.tokenize(pb.TokenizeRequest(messages=CHAT, replies=pb.REPLIES_ALL)).marked == expected


def test_offsets_that_leave_out_spaces():
    oracle = byte_tokenizer()
    oracle.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    ours = ours_of(oracle)
    assert ours.starts("a b ") == [0, 1, 2, 3]
    assert ours.tokenize(pb.TokenizeRequest(text="a ", completion=" b ")).marked == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        ("{% if %}", "chat template is broken"),
        ("{{ raise_exception('no tin') }}", "refuses the messages: no tin"),
        ("{{ messages[-1].content }}", "message 1: the chat template does not write it as a turn"),
    ],
)
def test_templates_that_cannot_serve(template, cause):
    oracle = byte_tokenizer()
    oracle.chat_template = template
    with pytest.raises(BadRequestError, match=cause):
        ours_of(oracle).tokenize(pb.TokenizeRequest(messages=CHAT, replies=pb.REPLIES_ALL))


def test_the_calls(service, model, tokenizer):
    with service.raw() as call:
        tokens = call("Tokenize", pb.TokenizeRequest(base_model=model, messages=CHAT[:1])).tokens
        assert tokens == tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=False)
        for skip in False, True:
            text = call("Detokenize", pb.DetokenizeRequest(base_model=model, tokens=tokens, skip_special_tokens=skip))
            assert text.text == tokenizer.decode(list(tokens), skip_special_tokens=skip)
        assert len(call("Tokenize", pb.TokenizeRequest(base_model=model, text="\0" * 5000)).tokens) == 5000
        for method, fields, cause in [
            ("Tokenize", {"text": "a", "messages": CHAT}, "not both"),
            ("Tokenize", {"text": "a", "replies": pb.REPLIES_ALL}, "replies needs messages"),
            ("Tokenize", {"messages": CHAT[:1], "replies": pb.REPLIES_LAST}, "no reply to train on"),
            ("Tokenize", {"messages": CHAT, "replies": 7}, "replies is 7"),
            ("Tokenize", {"text": "a" * 9000}, "characters is 9000"),
            ("Tokenize", {"base_model": "other"}, "unknown base model"),
            ("Detokenize", {"tokens": [1, -1]}, "is -1, outside the vocabulary"),
            ("Detokenize", {"tokens": [1] * 300}, "tokens is 300"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                call(method, getattr(pb, f"{method}Request")(**{"base_model": model} | fields))


@pytest.mark.parametrize("kind", KINDS)
@given(text=st.text(" atin.é錫🥫\n", max_size=12), cut=st.integers(0, 12))
def test_characters_come_whole_and_a_continuation_keeps_its_space(kind, text, cut):
    ours, oracle = pair(kind)
    tokens = oracle.encode(text, add_special_tokens=False)
    assert "".join(transcribe(ours, tokens)) == oracle.decode(tokens)
    if (prompt := oracle.decode(tokens[:cut])) and "\N{REPLACEMENT CHARACTER}" not in prompt:
        assert prompt + "".join(transcribe(ours, tokens[cut:], continues=True)) == oracle.decode(tokens)


@pytest.mark.parametrize("kind", ["bytes", "smol"])
@given(tokens=st.lists(st.integers(0, 258), max_size=12))
def test_broken_bytes_read_as_the_tokenizer_reads_them(kind, tokens):
    ours, oracle = pair(kind)
    assert "".join(transcribe(ours, tokens)) == oracle.decode(tokens)


def test_a_stray_byte_spoils_no_character_beside_it():
    ours, oracle = pair("pieces")
    tokens = oracle.convert_tokens_to_ids(["<0xC3>", "<0xA9>", "<0xFF>", "▁tin", "<0xC3>"])
    assert transcribe(ours, tokens) == ["", "é", "\ufffd", " tin", "", "\ufffd"]


@pytest.mark.parametrize("kind", KINDS)
@given(text=st.text(" tiné", max_size=14), stops=st.lists(st.text(" tiné", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_a_stop_and_only_its_possible_beginning_is_held(kind, text, stops):
    ours, oracle = pair(kind)
    tokens = oracle.encode(text, add_special_tokens=False)
    plain, pieces = transcribe(ours, tokens, continues=True), transcribe(ours, tokens, stops, continues=True)
    for count in range(1, len(tokens) + 1):
        seen, sent = "".join(plain[:count]), "".join(pieces[:count])
        if found := [seen.index(stop) for stop in stops if stop in seen]:
            assert sent == "".join(pieces) == seen[: min(found)]
            return
        assert seen == sent or any(stop.startswith(seen.removeprefix(sent)) for stop in stops)
    assert "".join(pieces) == "".join(plain)


def test_a_stop_may_begin_with_the_space_that_is_dropped():
    ours, oracle = pair("pieces")
    tokens = oracle.encode("tin a", add_special_tokens=False)
    assert ["".join(transcribe(ours, tokens, [stop])) for stop in (" tin a", " tin b", " a")] == ["", "tin a", "tin"]


def test_tokens_that_are_spelled_alike_keep_the_best_logprob_and_minus_infinity_is_a_number():
    ours, oracle = pair("pieces")
    letter, byte, beyond = *oracle.convert_tokens_to_ids(["a", "<0x61>"]), len(oracle)
    order = completion_order(CompletionBody(model="model", prompt="tin", logprobs=3), ours)
    sequence = sampling_pb2.SampledSequence(
        tokens=pack_tensor(np.int32([byte])),
        logprobs=pack_tensor(np.float32([-2])),
        stop_reason=sampling_pb2.STOP_REASON_LENGTH,
        topk_logprobs=sampling_pb2.TopK(
            tokens=pack_tensor(np.int32([[letter, byte, beyond]])),
            logprobs=pack_tensor(np.float32([[-1, -2, -np.inf]])),
        ),
    )
    [choice] = json.loads(ChoicesReply(TextForm(order), "").whole([sampling_pb2.SampleResponse(sequences=[sequence])]))[
        "choices"
    ]
    assert choice["logprobs"]["token_logprobs"] == [-2]
    assert choice["logprobs"]["top_logprobs"] == [{"a": -1, "": -9999}]
