"""A rollout's segments say what each text is, in every family's markup, and lose nothing."""

import json

import numpy as np
import pytest

import tinsmith
from tests.support.chats import CALL, TOOLS, assistant, tool, user
from tests.support.templates import sampled, tokenizer_for
from tinsmith.chat import Renderer
from tinsmith.chat.segments import of_sample, with_results
from tinsmith.envs import Trajectory
from tinsmith.programs.seats import _from_record
from tinsmith.recipes.agents.record import rollout
from tinsmith.types import EpisodeRecord, RecordedCall, RecordedSequence

FAMILIES = ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "gemma4", "llama3_1", "deepseekv3", "lfm2_2_5"]
ASKED = [user("How many are left?")]
CALLED = ("tool_call", '{"name": "stock", "arguments": {"part": "rivet"}}')


@pytest.fixture(scope="module", params=FAMILIES)
def renderer(request):
    return Renderer(tokenizer_for(request.param))


def read(renderer, tokens):
    return of_sample(renderer.reader(ASKED, TOOLS), tokens)


def test_reasoning_is_apart_from_the_answer(renderer):
    tokens = sampled(renderer, ASKED, assistant("Few.", reasoning_content="I recall."), TOOLS)
    assert read(renderer, tokens) == [("reasoning", "I recall."), ("action", "Few.")]


def test_a_call_is_parsed_and_also_kept_as_it_was_written(renderer):
    reasoning = "I must look. " * 20 + "Now."
    tokens = sampled(renderer, ASKED, assistant("", reasoning_content=reasoning, tool_calls=[CALL]), TOOLS)
    written = renderer.vocabulary.decode(tokens).replace(reasoning, "[the reasoning above]")
    assert read(renderer, tokens) == [("reasoning", reasoning), CALLED, ("verbatim", written)]


def test_a_call_that_is_cut_off_stays_as_text(renderer):
    whole = renderer.vocabulary.decode(sampled(renderer, ASKED, assistant("", tool_calls=[CALL]), TOOLS))
    segments = dict(read(renderer, renderer.vocabulary.encode(whole[: whole.index("rivet") + 3])))
    assert "tool_call" not in segments and "stock" in segments["action"] and segments["action"].endswith("riv")


def test_a_stray_marker_is_not_lost():
    renderer, written = Renderer(tokenizer_for("qwen3")), "Few.<|im_start|>user\nThanks!<|im_end|>"
    assert read(renderer, renderer.vocabulary.encode(written))[-1] == ("verbatim", written)


@pytest.mark.parametrize("result", ['Bin "7":\n41 pièces', "user"])
def test_an_agents_record_shows_its_calls_and_their_results(renderer, result):
    """The service records only tokens. Each call is a sequence here, so each prompt repeats the earlier results."""
    call = assistant("", tool_calls=[CALL])
    chat = [*ASKED, call, tool(result), call, tool("4"), assistant("Few.", reasoning_content="Enough.")]
    calls, sequences = [], []
    for at in (1, 3, 5):
        prompt, reply = renderer.prompt(chat[:at], TOOLS), sampled(renderer, chat[:at], chat[at], TOOLS)
        mask = np.repeat([0, 1], [len(prompt), len(reply)])
        calls.append(RecordedCall(prompt, reply, [], "stop", "", []))
        sequences.append(RecordedSequence(np.array(prompt + reply), mask, np.zeros(len(mask))))
    exchanges = [({"messages": chat[:at], "tools": TOOLS}, b"") for at in (1, 3, 5)]
    _from_record(side := Trajectory({}), EpisodeRecord(calls, sequences, False), renderer, exchanges)
    assert [each for each in rollout(side, "").segments if each[0] not in ("context", "verbatim")] == [
        *(CALLED, ("tool_result", result), CALLED, ("tool_result", "4")),
        *(("reasoning", "Enough."), ("action", "Few.")),
    ]
    assert "parts" not in json.dumps(side.as_row()["segments"][-1])


@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
@pytest.mark.parametrize("results", [["14", "4"], ["41", ""], ["", ""]])
def test_each_of_several_calls_has_its_own_result(family, results):
    renderer = Renderer(tokenizer_for(family))
    prompt = renderer.prompt([*ASKED, assistant("", tool_calls=[CALL, CALL]), *map(tool, results)], TOOLS)
    segments = with_results(renderer.markup, text := renderer.vocabulary.decode(prompt), results, 2)
    assert [own for role, own in segments if role == "tool_result"] == results
    assert "".join(own for _, own in segments) == text and "tool_response" in segments[2][1]


def test_a_loop_of_ones_own_marks_the_prompts_calls_as_context():
    call = assistant(None, tool_calls=[{"name": "stock", "arguments": '{"part": "rivet"}'}])
    turns = [assistant("Hm.", reasoning="Again."), user("Well?"), call, tool("")]
    assert tinsmith.segments_from_messages([*ASKED, call, tool("41"), assistant("41.")], turns) == [
        *(("context", "User: How many are left?\n"), ("context/tool_call", CALLED[1]), ("context/tool_result", "41")),
        *(("context", "Assistant: 41.\n"), ("reasoning", "Again."), ("action", "Hm."), ("context", "User: Well?\n")),
        *(CALLED, ("tool_result", "")),
    ]
    with pytest.raises(tinsmith.BadRequestError, match="turns must be a list"):
        tinsmith.segments_from_messages(ASKED, "Few.")
