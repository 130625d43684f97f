"""The playground reads samples in real chat templates without losing their reasoning or tool calls."""

import numpy as np
import pytest

from tests.support.chats import CALL, TOOLS, assistant, user
from tests.support.templates import tokenizer_for
from tinsmith.chat import Renderer
from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import pack_tensor
from tinsmith.v1 import sampling_pb2 as pb
from tinsmith.v1.text_pb2 import ChatFormat
from tinsmith_service.core.sampling.playground.replies import Reply, chat_prompt, plain_prompt
from tinsmith_service.core.text.tokenizer import Tokenizer
from tinsmith_store.tables import Model

ASKED = "Which metal?"


def served(name, folder, without=""):
    (tokenizer := tokenizer_for(name)).save_pretrained(folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != without}
    return Tokenizer(Model(name=name, vocab_size=len(tokenizer), context_length=4096), files)


def written(name, message, tools=()):
    """The tokens that a model is trained to answer with."""
    [rendered] = Renderer(tokenizer_for(name)).replies([user(ASKED), message], tools)
    return np.array(rendered.tokens[1:])[rendered.mask > 0]


def outcome(tokens, stop_reason=pb.STOP_REASON_STOP):
    sequence = pb.SampledSequence(tokens=pack_tensor(np.array(tokens, np.int32)), stop_reason=stop_reason)
    return pb.SampleOutcome(response=pb.SampleResponse(sequences=[sequence]))


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "deepseekv3"])
def test_reasoning_stands_apart_also_when_the_limit_cuts_it(name, tmp_path):
    prompt = chat_prompt(served(name, tmp_path), ChatFormat(), ASKED)
    tokens = written(name, message := assistant("Pewter.", reasoning_content="It is grey and soft to cut."))
    assert prompt.reply(outcome(tokens)) == Reply("<think>\nIt is grey and soft to cut.\n</think>\n\nPewter.", message)
    cut = prompt.reply(outcome(tokens[:24], pb.STOP_REASON_LENGTH))
    assert (cut.truncated, cut.message["content"], cut.message["reasoning_content"][:10]) == (True, "", "It is grey")


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "deepseekv3"])
def test_a_tool_call_is_read_though_the_prompt_offered_no_tool(name, tmp_path):
    prompt = chat_prompt(served(name, tmp_path), ChatFormat(), ASKED)
    reply = prompt.reply(outcome(written(name, assistant("", tool_calls=[CALL]), TOOLS)))
    assert reply.calls == [("stock", {"part": "rivet"})]
    assert reply.text == '<tool_call>\n{"name": "stock", "arguments": {"part": "rivet"}}\n</tool_call>'


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma3", "llama3_1"])
def test_an_ordinary_reply_keeps_its_spacing_and_its_json(name, tmp_path):
    text = 'Tin:\n\n    {"name": "tin", "parameters": {}}\n<b>Soft</b>'
    prompt = chat_prompt(served(name, tmp_path), ChatFormat(), ASKED)
    assert prompt.reply(outcome(written(name, assistant(text)))) == Reply(text)


def test_a_model_without_a_template_takes_plain_text_and_loses_only_its_end_token(tmp_path):
    tokenizer = served("gptoss", tmp_path, without="chat_template.jinja")
    with pytest.raises(BadRequestError, match="set “Format” to “Plain text”"):
        chat_prompt(tokenizer, ChatFormat(), ASKED)
    tokens = tokenizer.vocabulary.encode(" Tin<|channel|>final<|return|>")
    assert plain_prompt(tokenizer, ASKED).reply(outcome(tokens)) == Reply(" Tin<|channel|>final")
