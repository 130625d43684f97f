"""Reply grammars under every real template: they allow what the template writes, and only what reads back as valid."""

import datetime
import ipaddress
import json
import random
from functools import cache
from pathlib import Path

import jsonschema
import pydantic
import pytest

import tinsmith
from tests.support.chats import CALL, TOOLS, assistant, replies_in, tool, user
from tests.support.templates import tokenizer_for
from tinsmith.chat import Renderer, read_tools
from tinsmith.chat.constraints import Demand, reply_grammar
from tinsmith_worker.sampling.grammars.masks import Progress, Vocabulary

USUAL = ["smollm2", "qwen3_5_think", "gptoss"]
OTHERS = ["qwen3", "qwen3_coder_v2", "qwen3_5_nothink", "llama3_1", "mistral", "mistral_large_4", "glm4moe", "glm5"]
OTHERS += ["gemma4", "gemma4_v10", "deepseekv3", "deepseekv4_1_flash", "olmo3_instruct", "olmo3_think", "lfm2_2_5"]
OTHERS += ["lfm2_2_5_vl_v2", "cohere2", "laguna", "inkling", "muse_glimmer", "nemotron_3_nano"]
EVERY = [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
"""One template for each way of writing calls and reasoning."""
ASKED = [user("How many?")]


def strict(name, properties, required=None, **more):
    parameters = {"type": "object", "properties": properties, "required": required or [*properties], **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


SMALL = {"type": "integer", "minimum": 1, "maximum": 30}
BIN = {"type": "object", "properties": {"row": SMALL, "tag": {"enum": ["a b", "c"]}}, "additionalProperties": False}
ORDER = strict(
    "order",
    {
        "bins": {"type": "array", "items": {"$ref": "#/$defs/Bin"}, "minItems": 1, "maxItems": 2},
        "code": {"type": "string", "pattern": r"^[A-C]\d/x$"},
        "due": {"type": "string", "format": "date"},
        "kind": {"$ref": "#/$defs/Kind"},
        "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 12}, {"type": "null"}]},
        "rush": {"type": "boolean"},
        "size": SMALL,
    },
    ["bins", "note", "size"],
    **{"$defs": {"Bin": BIN, "Kind": {"type": "string", "enum": ["12", "true"]}}},
)
KIT = read_tools([ORDER, strict("order_all", {}), strict("say", {"text": {"type": "string"}})])
ANSWER = {"type": "object", "properties": {"name": {"enum": ["tin"]}, "n": SMALL}, "required": ["name", "n"]}
ANSWER["additionalProperties"] = False
FULL = {"bins": [{"row": 2, "tag": "a b"}], "code": "A1/x", "due": "2028-02-29", "kind": "12", "note": None}
FULL |= {"rush": True, "size": 30}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class Bench:
    """The worker's own masks, with chance in place of a model."""

    def __init__(self, name):
        self.tokenizer, self.renderer = tokenizer_for(name), Renderer(tokenizer_for(name))
        self.vocabulary = Vocabulary(self.tokenizer.backend_tokenizer.to_str(), len(self.tokenizer))
        self.favoured = {*self.tokenizer.added_tokens_decoder, *self.tokenizer.encode('"<', add_special_tokens=False)}

    def start(self, demand, chat):
        grammar = reply_grammar(self.renderer.reader(chat, demand.tools), demand)
        return Progress(self.vocabulary, self.vocabulary.compile("grammar", grammar), self.renderer.end_tokens)

    def takes(self, demand, tokens, chat=ASKED):
        progress, last = self.start(demand, chat), None
        for token in tokens:
            if not int.from_bytes(progress.mask_after(last), "little") >> token & 1:
                return False
            last = token
        return True

    def allows(self, demand, reply, chat=ASKED):
        *_, (_, tokens) = replies_in(tinsmith.datums_from_messages(self.tokenizer, [*chat, reply], tools=demand.tools))
        return self.takes(demand, tokens, chat)

    def draw(self, demand, seed):
        """Favours markers and whatever ends a text, so that it strays into markup and also comes to an end."""
        chance, progress, tokens = random.Random(seed), self.start(demand, ASKED), []
        pending = []
        while not tokens or tokens[-1] not in self.renderer.end_tokens:
            mask = int.from_bytes(progress.mask_after(tokens[-1] if tokens else None), "little")
            allowed = [token for token in range(len(self.tokenizer)) if mask >> token & 1]
            if len(allowed) > 100 and not pending and chance.random() < 0.3:
                pending = self.tokenizer.encode(chance.choice(CLOSERS), add_special_tokens=False)
            if pending and pending[0] in allowed:
                tokens.append(pending.pop(0))
                continue
            pending, favoured = [], [token for token in allowed if token in self.favoured]
            tokens.append(chance.choice(favoured if favoured and chance.random() < 0.3 else allowed))
            assert len(tokens) < 5000
        return self.renderer.read(tokens, ASKED, demand.tools)


CLOSERS = ["</think>", "\n</parameter>\n", "</arg_value>", "</atem:parameter>", "<tool_call>", "</tool_call>", "</"]
CLOSERS += ["<channel|>", "<function_calls>", '")', "}", "</｜DSML｜ parameter>"]  # noqa: RUF001
bench_for = cache(Bench)


def require_valid(calls):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in KIT}
    for each in calls:
        name, arguments = each["function"]["name"], each["function"]["arguments"]
        jsonschema.validate(arguments, schemas[name], format_checker=jsonschema.FormatChecker())
        assert arguments.keys() <= schemas[name]["properties"].keys()


@pytest.mark.parametrize("name", EVERY)
def test_whatever_is_drawn_reads_back_as_what_was_demanded(name):
    bench = bench_for(name)
    forced = bench.draw(Demand(KIT, must_call=True), 0)
    assert forced["tool_calls"] and not forced["content"]
    [single] = bench.draw(Demand(KIT[:1], must_call=True, one_call=True), 1)["tool_calls"]
    either, free = bench.draw(Demand(KIT, schema=ANSWER), 2), bench.draw(Demand(KIT), 3)
    require_valid([*forced["tool_calls"], single, *either.get("tool_calls", ()), *free.get("tool_calls", ())])
    for reply in either, bench.draw(Demand(schema=ANSWER), 4):
        if "tool_calls" not in reply:
            jsonschema.validate(json.loads(reply["content"]), ANSWER)


@pytest.mark.parametrize("name", EVERY)
def test_what_the_template_writes_is_allowed(name):
    bench, auto, either = bench_for(name), Demand(KIT), Demand(KIT, schema=ANSWER)
    # Strings that these write in Python's quotes are held to JSON's, which the reader also takes.
    quotes = name.startswith("lfm2") or name == "qwen3_coder_v2"
    arguments = {"bins": [{}], "note": None, "size": 1} if quotes else FULL
    ordered = assistant("", tool_calls=[call("order", **arguments)])
    answer = assistant('{"name": "tin", "n": 4}')
    reasons = bench.renderer.markup.reasons and not bench.renderer.reader(ASKED).closed
    for demand in auto, either, Demand(KIT, must_call=True):
        assert bench.allows(demand, ordered)
        assert not reasons or bench.allows(demand, ordered | {"reasoning_content": "a <b>"})
    assert bench.allows(either, answer) and bench.allows(auto, answer) and bench.allows(Demand(schema=ANSWER), answer)
    assert bench.allows(auto, assistant("3 < 4, {so} yes."), [*ASKED, ordered, tool("41")])
    assert not bench.allows(either, assistant("Tin.")) and not bench.allows(Demand(KIT, must_call=True), answer)
    assert not bench.allows(auto, assistant("", tool_calls=[call("order", **arguments | {"size": 31})]))
    if name not in ("gptoss", "llama3_1", "llama3_2"):
        twice = assistant("", tool_calls=[call("order_all"), *ordered["tool_calls"]])
        assert bench.allows(auto, twice) and not bench.allows(Demand(KIT, one_call=True), twice)
        assert "glimmer" in name or bench.allows(auto, ordered | {"content": "Let me look."})
    if not quotes:  # A tool that is not strict keeps its freedom, unless its call is forced.
        loose = assistant("", tool_calls=[call("stock", count="many", other=3)])
        assert bench.allows(Demand(TOOLS, one_call=True), loose)
        assert not bench.allows(Demand(TOOLS, must_call=True), loose)
        assert bench.allows(Demand(TOOLS, must_call=True), assistant("", tool_calls=[CALL]))


def test_gpt_oss_may_name_the_tool_after_the_channel():
    bench = bench_for("gptoss")
    text = '<|channel|>commentary to=functions.say <|constrain|>json<|message|>{"text":"Hi"}<|call|>'
    tokens = bench.tokenizer.encode(text, add_special_tokens=False)
    assert bench.takes(Demand(KIT), tokens)
    assert bench.renderer.read(tokens, ASKED, KIT)["tool_calls"] == [call("say", text="Hi")]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4", "smollm2"])
def test_reasoning_ends_within_its_budget(name):
    bench = bench_for(name)
    short, long = (assistant("Tin.", reasoning_content="hm" * count) for count in (3, 50))
    assert bench.allows(Demand(reasoning_tokens=20), short) and not bench.allows(Demand(reasoning_tokens=20), long)
    assert not bench.allows(Demand(reasoning_tokens=0), short)
    for seed in range(10):
        assert len(bench.draw(Demand(reasoning_tokens=3), seed).get("reasoning_content", "")) <= 12


def test_a_tree_in_gemmas_dialect():
    node = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    properties = {"counts": {"type": "object", "additionalProperties": SMALL}, "tree": {"$ref": "#/$defs/Node"}}
    demand = Demand(read_tools([strict("f", properties, **{"$defs": {"Node": node}})]))
    tree = {"kids": [{"kids": [{}]}]}
    assert bench_for("gemma4").allows(demand, assistant("", tool_calls=[call("f", counts={"a": 1, "b": 2}, tree=tree)]))
    assert not bench_for("gemma4").allows(demand, assistant("", tool_calls=[call("f", counts={"a": 0}, tree=tree)]))


UUID = "3fa85f64-5717-4562-b3fc-2c963f66afa6"


@pytest.mark.parametrize("name", ["smollm2", "qwen3_5_think", "gemma4"])
@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pydantic.UUID4, [UUID], [UUID.replace("-4", "-1"), UUID.replace("-b", "-c")]),
        (pydantic.HttpUrl, ["https://tin.example:8700/a/b?c=%20#d"], ["tin", "http://a b"]),
        (datetime.timedelta, ["P2DT3H", "PT90S"], ["P", "P1DT"]),
        (ipaddress.IPv4Address, ["192.0.2.255"], ["192.0.2.256"]),
        (bytes, ["any text"], []),
        (Path, ["a/b.txt"], []),
        (pydantic.SecretStr, ["any text"], []),
    ],
)
def test_pydantics_strings(name, kind, good, bad):
    demand = Demand(read_tools([strict("f", {"a": pydantic.TypeAdapter(kind).json_schema()})]))
    replies = {value: assistant("", tool_calls=[call("f", a=value)]) for value in good + bad}
    assert [value for value, reply in replies.items() if bench_for(name).allows(demand, reply)] == good


@pytest.mark.parametrize("name", ["smollm2", "qwen3_5_think"])
def test_a_pattern_that_looks_ahead_is_skipped_unless_the_tool_is_strict(name):
    ahead, plain = ({"type": "string", "pattern": each} for each in (r"^(?!\.)[a-z.]+$", r"^\\b\(?!$"))
    bench, given = bench_for(name), strict("f", {"a": ahead, "b": plain})
    with pytest.raises(ValueError, match="look-around"):
        bench.start(Demand(read_tools([given])), ASKED)
    demand = Demand(read_tools([given["function"] | {"strict": False}]), must_call=True)
    assert bench.allows(demand, assistant("", tool_calls=[call("f", a="tin", b="\\b!")]))
    assert not bench.allows(demand, assistant("", tool_calls=[call("f", a="tin", b="tin")]))


FAN = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 200} for level in range(3)}
FAN["d3"] = {"type": "string", "enum": []}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (strict("f", {"a": {"type": "string", "format": "ipv6"}}), "the tool 'f': the format 'ipv6' cannot be"),
        (strict("f", {"a": {"type": "string", "not": {"const": "x"}}}), "not cannot be enforced"),
        (strict("f", {"a<b": SMALL}), "cannot write the key 'a<b'"),
        (strict("f", {"a": {"type": "array", "items": {"$ref": "#"}}}), "outside \\$defs"),
        (strict("f", {"a": {"$ref": "#/$defs/Lost"}}), "leads nowhere"),
        (strict("f", {"a": {"type": "string", "maxLength": "x"}}), "no JSON schema"),
        (strict("f", {}, anyOf=[{"properties": {"a": SMALL}}]), "properties both inside and beside"),
        ({"name": "f", "parameters": {"anyOf": [BIN]}, "strict": True}, "in place of properties"),
        (strict("f(", {}), "needs a name of letters"),
        (strict("f", {"a": {"$ref": "#/$defs/d0"}}, **{"$defs": FAN}), "too large"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(given, cause):
    reader = bench_for("qwen3_5_think").renderer.reader(ASKED, KIT)
    with pytest.raises(tinsmith.BadRequestError, match=cause):
        reply_grammar(reader, Demand(read_tools([given])))


def test_a_prefill_goes_with_free_text_only():
    bench, begun = bench_for("qwen3"), [*ASKED, assistant("I see")]
    assert bench.takes(Demand(KIT), bench.tokenizer.encode(" four.<|im_end|>"), begun)
    with pytest.raises(tinsmith.BadRequestError, match="prefilled reply cannot be held"):
        bench.start(Demand(schema=ANSWER), begun)


DESCRIBING = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Answer with TAG and JSON.<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""Like Granite 3's and SmolLM3's, it lists tools and shows results, but leaves calls to the content."""


@pytest.mark.parametrize(
    ("tag", "written"),
    [
        ("<|tool_call|>", "<|tool_call|>[CALL, CALL]"),
        ("<tool_call>", "\n".join(["<tool_call>\nCALL\n</tool_call>"] * 2)),
    ],
)
def test_calls_that_a_template_only_describes(tag, written):
    bench, twice = Bench("qwen2_5"), assistant("", tool_calls=[CALL, CALL])
    bench.renderer = renderer = Renderer(bench.tokenizer, DESCRIBING.replace("TAG", tag))
    prompt, written = (
        renderer.prompt_text([*ASKED, twice, tool("41")], TOOLS),
        written.replace("CALL", json.dumps(CALL["function"])),
    )
    assert f"{tag} and JSON" in prompt and f"assistant\n{written}<|im_end|><|im_start|>tool\n41" in prompt
    tokens = bench.tokenizer.encode(f"{written}<|im_end|>")
    assert renderer.read(tokens, ASKED, TOOLS) == twice and bench.takes(Demand(TOOLS, must_call=True), tokens)
    require_valid(bench.draw(Demand(KIT, must_call=True), 0)["tool_calls"])


def test_a_long_limit_on_text_before_a_spelled_tag():
    """Written in the plain way, it would exhaust llguidance's lexer."""
    demand = Demand(read_tools([strict("f", {"a": {"type": "string", "maxLength": 4000}})]), reasoning_tokens=4000)
    reply = assistant("", reasoning_content="1 < 2", tool_calls=[call("f", a="1 <b> 2")])
    assert bench_for("qwen3_5_think").allows(demand, reply) and bench_for("smollm2").allows(demand, reply)
