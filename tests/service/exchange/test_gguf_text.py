"""From a GGUF file, llama.cpp and Ollama write the prompts and tokens that the model was trained on, and stop."""

import pytest
import transformers as hf
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN_3_5

from tests.support.gguf_runners import llama_server, ollama_server
from tests.support.manual import DOCS
from tests.support.models import CHAT_TEMPLATE, SMOL, byte_tokenizer, pieces_tokenizer, tiny_model
from tests.support.templates import source_of, tokenizer_for
from tinsmith._gguf import GgufExport
from tinsmith.chat import Renderer
from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import pack_json
from tinsmith.v1.text_pb2 import ChatFormat

pytestmark = pytest.mark.slow

AWKWARD = [
    "I'LL say it's 1234567.89, we've  said\t\tso!!!\r\n\r\n  Twice?\n",
    "def f(x):\n    return {'a/b': [x**2]}  # CamelCase\n\n\n",
    "naïve café — Привет, 世界! नमस्ते दुनिया 👩\u200d🔬",
    "   three before, and three after   ",
]
SYSTEM, USER, REPLY = (
    {"role": role, "content": text}
    for role, text in [("system", "Be brief."), ("user", 'How many "rivets", café?'), ("assistant", "Many.")]
)
# Ollama writes a schema's keys in this order.
SCHEMA = {
    "type": "object",
    "required": ["part"],
    "properties": {"part": {"type": "string", "description": "Its name."}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": 'Counts, é: a "part".', "parameters": SCHEMA}}
    for name in ("stock", "price")
]
_CALL = {"id": "call00000", "type": "function", "function": {"name": "stock", "arguments": {"part": "a, b:c"}}}
CALL = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "content": "41", "tool_call_id": "call00000", "name": "stock"}
CHATS = [[USER], [SYSTEM, USER], [USER, REPLY, USER], [SYSTEM, USER, REPLY, USER, REPLY, USER]]
TOOL_CHATS = [[USER], [SYSTEM, USER, CALL, RESULT], [USER, CALL, RESULT, REPLY, USER]]


def exported(tokenizer, folder, chat_format=None, **changes):
    """A tiny Llama with this tokenizer, and an adapter of no layers. Ollama's Modelfile is beside the file."""
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    sizes = {"vocab_size": len(tokenizer) + 3, "max_position_embeddings": 4096}
    tiny_model("llama", **ids | sizes | changes).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    save_file({}, folder / "adapter")
    config = {"base_model_name_or_path": "tiny", "task_type": "CAUSAL_LM", "r": 1, "lora_alpha": 1}
    config |= {"target_modules": [], "auto_mapping": {"base_model_class": "LlamaForCausalLM"}}
    export = GgufExport(str(folder / "base"), None, chat_format or ChatFormat())
    export.write(config, folder / "adapter", folder / "model.gguf", "float32", {})
    if modelfile := export.modelfile("model.gguf"):
        (folder / "Modelfile").write_text(modelfile)
    return folder / "model.gguf"


def splitting(pattern):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return pre_tokenizers.Sequence(steps)


def learned(pre_tokenizer, ignore_merges=False):
    """Its merges were learned across every boundary, so that only the pre-tokenizer keeps them from applying there."""
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(AWKWARD, trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet))
    backend.pre_tokenizer = pre_tokenizer
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)


LLAMA_3 = QWEN_2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKENIZERS = {
    "SmolLM2": lambda: hf.AutoTokenizer.from_pretrained(SMOL),
    "bytes": byte_tokenizer,
    "gpt-2": lambda: learned(pre_tokenizers.ByteLevel(False)),
    "digits": lambda: learned(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])),
    "llama 3": lambda: learned(splitting(LLAMA_3), ignore_merges=True),
    "llama 3 with every merge": lambda: learned(splitting(LLAMA_3)),
    "qwen 2": lambda: learned(splitting(QWEN_2)),
    "qwen 3.5": lambda: learned(splitting(QWEN_3_5)),
    "tekken": lambda: learned(splitting(TEKKEN), ignore_merges=True),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_our_tokens(name, tmp_path):
    tokenizer = TOKENIZERS[name]()
    # llama.cpp has only an approximation of Tekken's pattern, which takes no account of case or marks outside ASCII.
    texts = [text for text in AWKWARD if text.isascii() or name != "tekken"]
    with llama_server(exported(tokenizer, tmp_path)) as server:
        for text in [*texts, f"a<think>\n{tokenizer.eos_token} b", (DOCS / "glossary.md").read_text()]:
            assert server.tokenize(text, add_special=True) == tokenizer.encode(text)


def pieces(spaces, template):
    """A tokenizer like Llama 2's, with one of the ways in which those put spaces before texts."""
    backend = Tokenizer.from_str(pieces_tokenizer().backend_tokenizer.to_str())
    if spaces == "legacy":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spaces, split=False)
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


WITH_BOS = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}[assistant]"
WITHOUT_BOS = WITH_BOS.removeprefix("{{ bos_token }}")


@pytest.mark.parametrize("spaces", ["first", "always", "never", "legacy"])
@pytest.mark.parametrize("template", [WITH_BOS, WITHOUT_BOS, None], ids=["bos", "no bos", "no template"])
def test_sentencepiece_prompts_have_our_spaces_and_bos(spaces, template, tmp_path):
    renderer = Renderer(pieces(spaces, template))
    chats = [[{"role": "user", "content": f"tin a  tint {text}."}] for text in AWKWARD] + CHATS * bool(template)
    with llama_server(exported(renderer.tokenizer, tmp_path)) as server:
        for chat in chats:
            assert server.prompt(chat) == renderer.prompt(chat)


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path):
    lowering = learned(splitting(QWEN_2))
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    for tokenizer in (learned(splitting(r"\w+")), learned(pre_tokenizers.ByteLevel(add_prefix_space=True)), lowering):
        with pytest.raises(BadRequestError, match="none of the pre-tokenizers that Tinsmith converts"):
            exported(tokenizer, tmp_path)


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_a_marker_that_swallows_the_templates_white_space_is_refused(side, tmp_path):
    tokenizer = learned(splitting(QWEN_2))
    tokenizer.add_tokens([AddedToken("<|turn|>", special=True, **{side: True})])
    turns = "{% for m in messages %}{{ m.content + MARK + eos_token }}{% endfor %}"
    tokenizer.chat_template = turns.replace("MARK", "'<|turn|>'")
    exported(tokenizer, tmp_path)
    tokenizer.chat_template = turns.replace("MARK", "' <|turn|> '")
    with pytest.raises(BadRequestError, match=r"drops the white space beside <\|turn\|>"):
        exported(tokenizer, tmp_path)


def test_llama_cpp_stops_at_every_end_token(tmp_path):
    tokenizer = learned(splitting(QWEN_2))
    tokenizer.add_tokens(names := ["<|done|>", "<|called|>", "<|endoftext|>", "<|other|>"], special_tokens=True)
    done, called, known, other = tokenizer.convert_tokens_to_ids(names)
    file = exported(tokenizer, tmp_path, ChatFormat(end_tokens=[done]), eos_token_id=[known, called])
    with llama_server(file) as server:
        assert all(map(server.stops_at, [done, called, known, tokenizer.eos_token_id]))
        assert not server.stops_at(other)
    with pytest.raises(BadRequestError, match="reads 3 end tokens"):
        exported(tokenizer, tmp_path, ChatFormat(end_tokens=[done, called, other, 7]))


def with_template(name, folder, source=None, **options):
    """A renderer, and a file from a run that trained on tools with it."""
    own = tokenizer_for(name)
    backend = Tokenizer.from_str(own.backend_tokenizer.to_str())
    backend.pre_tokenizer = splitting(QWEN_2)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=own.bos_token, eos_token=own.eos_token)
    renderer = Renderer(tokenizer, source or source_of(name), **options)
    trained = renderer.chat_format(with_tools=True)
    chat_format = ChatFormat(
        template=trained.template, options=pack_json(options or None), end_tokens=trained.end_tokens
    )
    return renderer, exported(tokenizer, folder, chat_format)


DESCRIBED_CALLS = (
    "{% if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}{{ mood }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant{{ mood }}\n"
)
TEMPLATES = {
    **{name: (name, {}) for name in ["smollm2", "llama3", "llama3_1", "mistral", "mistral_v3", "qwen2_5", "qwen3"]},
    **{name: (name, {}) for name in ["qwen3_5_nothink", "qwen3_5_think", "deepseek_r1_distill", "llava_next"]},
    "no system turn": ("gemma", {}),
    "no reasoning": ("qwen3", {"enable_thinking": False}),
    "calls and an option": ("qwen3", {"source": DESCRIBED_CALLS, "mood": ' """it\'s {{ \\ é'}),
}


@pytest.mark.parametrize("case", TEMPLATES)
def test_llama_cpp_writes_our_prompts(case, tmp_path):
    name, options = TEMPLATES[case]
    renderer, file = with_template(name, tmp_path, **options)
    with llama_server(file) as server:
        for chat in CHATS:
            assert server.prompt(chat) == renderer.prompt(chat)
        for chat in TOOL_CHATS:
            assert server.prompt(chat, tools=TOOLS) == renderer.prompt(chat, TOOLS)


@pytest.fixture
def ollama(tmp_path):
    with ollama_server(tmp_path / "ollama") as server:
        yield server


@pytest.mark.parametrize("case", ["smollm2", "llama3", "mistral", "no reasoning", "calls and an option"])
def test_ollama_writes_our_prompts(case, ollama, tmp_path):
    name, options = TEMPLATES[case]
    renderer = with_template(name, tmp_path, **options)[0]
    ollama.create(model := "tiny", tmp_path / "Modelfile")
    for chat, tools in [*((chat, []) for chat in CHATS), *((chat, TOOLS) for chat in TOOL_CHATS)]:
        ours = renderer.prompt_text(chat, tools).removeprefix(renderer.vocabulary.bos)
        assert ollama.prompt_text(model, chat, tools=tools) == ours
    assert ollama.chat(model, CHATS[-1], 1)["prompt_eval_count"] == len(renderer.prompt(CHATS[-1])), "one BOS"


def test_what_ollama_cannot_write_is_left_out(ollama, tmp_path, caplog):
    renderer = with_template("qwen3_5_think", tmp_path)[0]
    ollama.create("tags", tmp_path / "Modelfile")
    assert ollama.prompt_text("tags", CHATS[-1]) == renderer.prompt_text(CHATS[-1])
    with pytest.raises(RuntimeError, match="does not support tools"):
        ollama.chat("tags", [USER], tools=TOOLS)
    with_template("qwen3", tmp_path / "counting", CHAT_TEMPLATE.replace("m.role", "loop.index"))
    assert "no Modelfile" in caplog.text and not (tmp_path / "counting/Modelfile").exists()


def test_a_template_that_demands_a_system_prompt(ollama, tmp_path):
    source = "{{ raise_exception('no system prompt') if messages[0].role != 'system' }}" + source_of("qwen2")
    renderer = with_template("qwen2", tmp_path, source)[0]
    ollama.create("strict", tmp_path / "Modelfile")
    assert ollama.prompt_text("strict", CHATS[-1]) == renderer.prompt_text(CHATS[-1])
    with llama_server(tmp_path / "model.gguf") as server:
        assert server.prompt(CHATS[-1]) == renderer.prompt(CHATS[-1])
