"""Which prompts count as extending an earlier call, under real chat templates."""

import pytest

from tests.support.chats import CALL, TOOLS, assistant, tool, user
from tests.support.templates import tokenizer_for
from tinsmith.chat import Renderer
from tinsmith_service.core.episodes.histories import History, as_sent_back, longest_extended

ASKED = [user("How many are left?")]


def sampled(renderer, reply, tools=()):
    [draft] = renderer.drafts([*ASKED, reply], tools)
    return "".join(span.text for span in draft.exchanges[0].reply)


def extends(renderer, text, following, tools=()):
    """Whether the reply, parsed and sent back with one more message, is recognized."""
    tokens = renderer.vocabulary.encode(text)
    histories = [(History.of(each), None) for each in as_sent_back(renderer, ASKED, tools, tokens)]
    prompt = renderer.prompt_text([*ASKED, renderer.read(tokens, ASKED, tools), following], tools)
    return longest_extended(prompt, histories) is not None


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss", "gemma3"])
def test_a_call_with_the_models_own_spacing_is_recognized_when_it_comes_back(name):
    renderer = Renderer(tokenizer_for(name))
    written = sampled(renderer, assistant("", tool_calls=[CALL]), TOOLS)
    assert (own := written.replace('"part": ', '"part":   ')) != written
    assert extends(renderer, own, tool("Forty-one"), TOOLS)


def test_reasoning_stays_after_a_tool_and_is_a_rewrite_where_the_template_drops_it():
    renderer = Renderer(tokenizer_for("qwen3"))
    calling = sampled(renderer, assistant("", reasoning_content="Look it up.", tool_calls=[CALL]), TOOLS)
    assert extends(renderer, calling, tool("Forty-one"), TOOLS)
    assert not extends(renderer, sampled(renderer, assistant("Few.", reasoning_content="Hm.")), user("Sure?"))


def test_a_reply_without_its_end_token_is_not_taken_for_the_closed_one():
    renderer = Renderer(tokenizer_for("qwen2_5"))
    assert extends(renderer, "Few.<|im_end|>", user("Sure?"))
    [history] = as_sent_back(renderer, ASKED, (), renderer.vocabulary.encode("Few."))
    assert history == renderer.prompt_text(ASKED) + "Few."


def test_a_reply_that_was_cut_off_is_recognized_without_the_special_tokens_that_the_agent_never_saw():
    renderer = Renderer(tokenizer_for("qwen2_5"))
    assert extends(renderer, "Few<|im_start|> or", user("Sure?"))
    assert not extends(renderer, "<|im_start|>", user("Sure?"))


def test_the_longest_history_that_the_prompt_begins_with_wins():
    histories = [(History.of(text), text) for text in ("tïn and", "tïn", "tin and lead", "tïn and lead and more")]
    assert longest_extended("tïn and lead", histories) == (7, "tïn and")
    assert longest_extended("tï", histories) is None
