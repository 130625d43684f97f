"""Constrained decoding in the engine, with real grammars in their processes."""

import asyncio
import datetime
import enum
import functools
import itertools
import json
import os
import re
import signal
import socket
import threading
import uuid
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Literal

import numpy as np
import psutil
import pydantic
import pytest
import torch
import transformers as hf
from openai.lib._pydantic import to_strict_json_schema
from tokenizers import Tokenizer, models

from tests.support.constraints import PATTERN, Late, assert_match, compiler_for, constrained, schema_of, texts
from tests.support.engines import random_run, run, sample_job, tiny_engine, tokens
from tests.support.families import FAMILIES
from tests.support.models import EOS, VOCAB, byte_tokenizer, pieces_tokenizer, save_tiny_model, tiny_model
from tests.support.ranks import gloo_ranks
from tests.support.templates import tokenizer_for
from tests.worker.engine.test_look_ahead import assert_nothing_is_held, assert_same
from tests.worker.engine.test_plain import build
from tinsmith_worker.engine import ConstraintError, Engine, EngineConfig
from tinsmith_worker.engine.sampling import draw
from tinsmith_worker.sampling.grammars import cache, masks
from tinsmith_worker.sampling.grammars.process import Compiler

START = 257
CONFIG = EngineConfig("cpu", kv_cache_tokens=2048)


@pytest.fixture(scope="module")
def engine():
    return tiny_engine()


@pytest.fixture(scope="module")
def compiler(engine):
    with compiler_for(engine) as compiler:
        yield compiler


@pytest.fixture(scope="module")
def regex(compiler):
    return compiler.compile("regex", PATTERN)


def ids(text):
    return byte_tokenizer().encode(text)


class Metal(enum.Enum):
    TIN = "tin"
    LEAD = "plomb <|end|> é"


class Cup(pydantic.BaseModel):
    kind: Literal["cup"]
    metal: Metal


class Tray(pydantic.BaseModel):
    kind: Literal["tray"]
    sides: int = pydantic.Field(ge=3, le=12)


class Order(pydantic.BaseModel, extra="forbid"):
    id: uuid.UUID
    at: datetime.time | None
    note: str = pydantic.Field(max_length=4, description="For the smith.")
    wares: list[Annotated[Cup | Tray, pydantic.Field(discriminator="kind")]] = pydantic.Field(max_length=2)


@pytest.mark.parametrize(
    "emit", [Order.model_json_schema, lambda: to_strict_json_schema(Order)], ids=["pydantic", "openai"]
)
def test_samples_of_a_random_model_fill_a_pydantic_model(engine, compiler, emit):
    # Whitespace, digits and further keys could each go on for long.
    bias = dict.fromkeys(ids(" \n\t"), -30) | dict.fromkeys(ids("}Z"), 8)
    result = run(engine, constrained(schema_of(compiler, emit()), count=6, max_tokens=250, logit_bias=bias))
    assert len({Order.model_validate_json(text).id for text in texts(engine, result)}) == 6


@pytest.mark.parametrize("kind", ["json_schema", "grammar"])
def test_a_model_that_loves_whitespace_still_ends_its_json(engine, compiler, kind):
    schema = json.dumps({"type": "array", "items": {"type": "null"}, "minItems": 1, "maxItems": 1}, indent=1)
    text = schema if kind == "json_schema" else f'# %json {{\nstart: "%json "? json\njson: %json {schema}'
    job = constrained(compiler.compile(kind, text), count=4, logit_bias=dict.fromkeys(ids(" \n\t\r"), 100))
    assert_match(engine, run(engine, job), r"(%json )?\[\s{1,21}null\s{1,21}\]")


@pytest.mark.slow
@pytest.mark.parametrize("spare", [0, 45, -2], ids=["exact", "padded", "cut"])
@pytest.mark.parametrize("make", [pieces_tokenizer, lambda: tokenizer_for("qwen3")], ids=["pieces", "bytes"])
def test_other_tokenizers_and_vocabularies(make, spare):
    tokenizer = make()
    size = len(tokenizer) + spare
    model = tiny_model("llama", vocab_size=size, eos_token_id=tokenizer.eos_token_id)
    engine, never = Engine(model, tokenizer, CONFIG), [*range(len(tokenizer), size), *tokenizer.added_tokens_decoder]
    stop = frozenset([next(iter(tokenizer.added_tokens_decoder))])
    bias = {token: 100 for token in never if token < size}
    with compiler_for(engine) as compiler:
        for pattern in (PATTERN, r"T.{6}😀"):
            job = constrained(compiler.compile("regex", pattern), count=12, logit_bias=bias, stop_tokens=stop)
            assert_match(engine, result := run(engine, job), pattern)
            assert not any(set(never) & set(own.tokens[:-1].tolist()) for own in result.completions)


def test_a_tokenizer_whose_bytes_are_unknown_is_refused():
    words = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"tin": 0}, "tin")))
    for tokenizer, cause in [(words, "do not work with this model's tokenizer"), (None, "this model has none")]:
        with pytest.raises(ConstraintError, match=cause):
            Compiler(tokenizer, 8).compile("regex", "a")


def test_it_ends_with_the_requests_stop_tokens_and_only_once_it_matches(engine, regex):
    [letter] = ids("a")
    for stop in (START, letter):
        options = {"stop_tokens": frozenset([stop]), "stop_at_eos": False, "logit_bias": {stop: 100, EOS: 100}}
        assert_match(engine, result := run(engine, constrained(regex, count=4, **options)), r"[a-c]+\D*=\d")
        assert {completion.tokens[-1] for completion in result.completions} == {stop}


def test_a_grammar_may_name_special_tokens_and_end_with_a_stop_token(engine, compiler):
    grammar = compiler.compile("grammar", 'start: /[xy]{3}/ (<|pad|> | <|end|>) %json {"const": 1} <[257]>')
    job = constrained(grammar, count=3, stop_tokens=frozenset([START]), logit_bias={EOS: 100})
    assert_match(engine, result := run(engine, job), r"[xy]{3}<\|pad\|>\s*1\s*")
    assert {completion.tokens[-1] for completion in result.completions} == {START}


def test_a_sample_that_could_not_end_with_a_match_is_refused(engine, regex):
    with pytest.raises(ConstraintError, match="needs a stop token"):
        engine.submit(constrained(regex, stop_at_eos=False))


def test_raw_logprobs_are_the_models_and_processed_ones_are_the_masks(engine, compiler):
    letters, allowed = compiler.compile("regex", "[a-e]"), ids("abcde")
    one = {"max_tokens": 1, "top_sample_logprobs": VOCAB}
    jobs = [constrained(None, **one), constrained(letters, **one), constrained(letters, **one, temperature=0)]
    free, raw, greedy, processed = (
        own.completions[0] for own in run(engine, *jobs, constrained(letters, **one, processed_logprobs=True))
    )
    model = free.top.logprobs[0][np.argsort(free.top.tokens[0])]
    np.testing.assert_allclose(raw.top.logprobs, free.top.logprobs, atol=1e-5)
    np.testing.assert_allclose(raw.logprobs, model[raw.tokens], atol=1e-5)
    np.testing.assert_allclose(processed.logprobs, model[raw.tokens] - np.logaddexp.reduce(model[allowed]), atol=1e-5)
    assert set(processed.top.tokens[np.isfinite(processed.top.logprobs)].tolist()) == set(allowed)
    assert greedy.tokens[0] == allowed[model[allowed].argmax()] != model.argmax()


def crowd(engine, regex, late=False):
    lora_run = random_run(engine)
    options = [
        {},
        {"scored_prompt_tokens": 5},
        {"lora_run": lora_run, "version": "w"},
        {"frequency_penalty": 1, "tenant": "b"},
    ]
    jobs = []
    for seed, own in enumerate(options):
        jobs.append(
            constrained(Late(regex, seed) if late else regex, tokens(8, seed % 2), 3, seed=seed, max_tokens=16, **own)
        )
        jobs.append(sample_job(tokens(8, seed), 2, seed=seed, stop_tokens=frozenset(range(0, VOCAB, 9)), **own))
    return jobs


@functools.cache
def engine_for(family):
    return Engine(build(family) if family == "bloom" else FAMILIES[family].model(), byte_tokenizer(), CONFIG)


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True], ids=["prompt", "late"])
@pytest.mark.parametrize(
    ("family", "ahead"), [("qwen3", False), ("qwen3", True), ("gemma2", True), ("qwen3_next", True), ("bloom", False)]
)
def test_a_crowded_cache_late_masks_and_looking_ahead_change_no_sample(regex, family, ahead, late):
    engine = engine_for(family)
    engine._sampler.looks_ahead = False
    engine._sampler.resize(engine.budgets)
    expected = [run(engine, job) for job in crowd(engine, regex)]
    engine._sampler.looks_ahead = ahead
    engine._sampler.resize(replace(engine.budgets, kv_cache_tokens=56, pass_tokens=5, logit_rows=3, max_sequences=6))
    jobs, events = crowd(engine, regex, late), []
    jobs[0].on_tokens = events.extend
    for ours, theirs in zip(results := run(engine, *jobs), expected, strict=True):
        assert_same(ours, theirs)
    for result in results[::2]:
        assert_match(engine, result)
    assert [event.token for event in events if event.sample == 1] == results[0].completions[1].tokens.tolist()
    assert_nothing_is_held(engine)


@pytest.mark.parametrize("late", [False, True], ids=["prompt", "late"])
def test_a_pass_that_ran_out_of_memory_is_retried_to_the_same_samples(regex, late, monkeypatch):
    engine = tiny_engine()
    expected, calls, steer = run(engine, *crowd(engine, regex)), [], draw._shaped_group

    def flaky(*args):
        calls.append(1)
        if len(calls) in (3, 9):
            raise torch.OutOfMemoryError("out of memory")
        return steer(*args)

    monkeypatch.setattr(draw, "_shaped_group", flaky)
    for ours, theirs in zip(run(engine, *crowd(engine, regex, late)), expected, strict=True):
        assert_same(ours, theirs)
    assert len(calls) > 9


@pytest.mark.slow
def test_two_ranks_match_one(engine, regex, tmp_path):
    with gloo_ranks(2) as load, load(save_tiny_model("llama", tmp_path)) as sharded:
        for ours, theirs in zip(
            run(sharded, *crowd(sharded, regex, True)), run(engine, *crowd(engine, regex)), strict=True
        ):
            assert_same(ours, theirs)


def start_process(compiler, kind, text):
    forker = psutil.Process(compiler._started[0].pid)
    before = set(forker.children())
    constraint = compiler.compile(kind, text)
    [process] = set(forker.children()) - before
    return constraint, process


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_a_grammar_that_hangs_or_dies_holds_up_and_fails_no_other(engine, compiler, regex, ending):
    stuck, process = start_process(compiler, "regex", "[a-c]{40}")
    engine.submit(job := constrained(stuck, count=2))
    for _ in range(5):
        engine.step()
    os.kill(process.pid, signal.SIGSTOP)
    for neighbour in (neighbours := [constrained(regex), sample_job([1, 2], max_tokens=50)]):
        engine.submit(neighbour)
    while not all(neighbour.future.done() for neighbour in neighbours):
        engine.step()
    assert_match(engine, neighbours[0].future.result())
    assert not job.future.done()
    os.kill(process.pid, ending)
    engine.drain()
    if ending == signal.SIGCONT:
        assert_match(engine, job.future.result(), "[a-c]{40}")
    else:
        assert re.search("regex failed: its process", str(job.future.exception()))
    assert_nothing_is_held(engine)


def test_a_dead_end_fails_only_the_request_that_reaches_it(engine, regex):
    jobs = [constrained(regex, count=2, stop_tokens=frozenset(ids("="))), constrained(regex, count=2)]
    for job in jobs:
        engine.submit(job)
    engine.drain()
    with pytest.raises(ConstraintError, match="can go on only with a stop token"):
        jobs[0].future.result()
    assert_match(engine, jobs[1].future.result())


@functools.cache
def vocabulary():
    return masks.Vocabulary(byte_tokenizer().backend_tokenizer.to_str(), VOCAB)


def allowed_among(schema, values):
    start = vocabulary().compile("json_schema", json.dumps(schema))

    def allows(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(vocabulary().tokenizer.tokenize_str(text)) and matcher.is_accepting()

    return [value for value in values if allows(json.dumps(value))]


@pytest.mark.parametrize("lower", ["minimum", "exclusiveMinimum"])
@pytest.mark.parametrize("upper", ["maximum", "exclusiveMaximum"])
def test_a_range_of_numbers_is_exact_at_its_ends(lower, upper):
    ends = [-(2**63), -1.5, -1, -0.25, 0, 0.1, 1, 1.25, 2**63 - 1]
    values = [*ends[1:-1], *(round(end + step, 3) for end in ends[1:-1] for step in (-0.001, 0.001)), 2**63]
    for low, high in itertools.combinations(ends, 2):
        inside = [
            v for v in values if low < v < high or (v, lower) == (low, "minimum") or (v, upper) == (high, "maximum")
        ]
        assert allowed_among({"type": "number", lower: low, upper: high}, values) == inside


def test_keywords_that_restrict_nothing_are_accepted():
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}
    assert allowed_among(record, [{"a": None}, {"a": 1}]) == [{"a": None}]
    assert allowed_among({"type": "array", "uniqueItems": False}, [[1, 1], 1]) == [[1, 1]]


def test_cancelled_requests_do_not_raise_the_number_of_a_tenants_compilers(engine, monkeypatch):
    started, free = [], threading.Event()

    def compile_slowly(_, kind, text):
        started.append(text)
        if text != "neighbour":
            free.wait(60)
        raise ConstraintError("too slow")

    async def main():
        grammars = cache.Grammars(SimpleNamespace(engine=engine))

        async def use(tenant, text):
            async with grammars.compiled(tenant, "regex", text):
                pass

        for number in range(2 * cache.MOST_IDLE):
            request = asyncio.create_task(use("a", str(number)))
            await asyncio.sleep(0.001)
            request.cancel()
        with pytest.raises(ConstraintError):
            await use("b", "neighbour")
        count = len(started)
        free.set()
        return count

    monkeypatch.setattr(Compiler, "compile", compile_slowly)
    assert asyncio.run(main()) <= cache.MOST_COMPILING + 1


def test_dates_and_times_exist():
    real = ["2024-02-29", "2000-02-29", "2023-02-28", "2023-12-29", "1999-01-31"]
    days = [*real, "2023-02-29", "1900-02-29", "0000-01-01", "2023-04-31"]
    assert allowed_among({"type": "string", "format": "date"}, days) == real
    moments = [f"{day}T23:58:{second}Z" for day in days for second in (59, 60)]
    assert allowed_among({"format": "date-time"}, moments) == moments[: 2 * len(real) : 2]
    assert allowed_among({"format": "time"}, ["10:00:59Z", "10:00:60Z", None]) == ["10:00:59Z", None]


@pytest.mark.slow
def test_a_schema_that_takes_too_long_is_refused(compiler):
    with pytest.raises(ConstraintError, match="takes over 2 seconds"):
        schema_of(compiler, {"allOf": [{"type": "string", "pattern": f"{n}.{{9}}"} for n in range(3000)]})


def test_a_sample_whose_masks_use_up_its_time_fails(monkeypatch):
    progress = masks.Progress(vocabulary(), vocabulary().compile("regex", "a*"), [EOS])
    monkeypatch.setattr(masks, "time", type("Clock", (), {"process_time": iter(np.arange(0, 9, 0.4)).__next__}))
    progress.mask_after(None)
    progress.mask_after(*ids("a"))
    with pytest.raises(ValueError, match="over 20 ms for each token"):
        progress.mask_after(*ids("a"))


CHAIN = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(20_000)} | {"a20000": {}}
CHOICES = [{"anyOf": [{"properties": {f"a{n}": {"const": value}}} for value in (0, 1)]} for n in range(40)]
REFUSALS = [
    ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
    ("json_schema", {"properties": {"const": {"not": {}}}}, '"not"'),
    (
        "json_schema",
        {"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {}},
        "dependentRequired",
    ),
    ("json_schema", {"type": "string", "format": "regex"}, "format: regex"),
    ("json_schema", {"enum": [2**60 + 1]}, "would be rounded"),
    ("json_schema", {"minimum": 2**60 + 1}, "minimum has"),
    ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ("json_schema", {"$ref": "#"}, "no text matches"),
    ("json_schema", {"$ref": "#/$defs/a0", "$defs": CHAIN}, "nested too deeply"),
    ("json_schema", {"allOf": CHOICES}, "too large"),
    ("json_schema", '{"items":' * 50_000 + "{}" + "}" * 50_000, "nested too deeply"),
    ("json_schema", "{'type': 'object'}", "line 1 column 2"),
    ("json_schema", "[]", "must be an object"),
    ("regex", "(?=a)b", "look-around"),
    ("regex", "(" * 9000 + ")" * 9000, "nested"),
    ("grammar", 'start: %json {\n"type": "null"\n} a\na: (', "4("),
    ("grammar", "start: <|nothing|>", "<|nothing|>"),
    ("grammar", 'start: a\na[temperature=2]: "stop="', "temperature="),
    ("grammar", "start: A0\n" + "".join(f'A{n}: A{n + 1} "a"\n' for n in range(30_000)), "nested too deeply"),
]


@pytest.mark.parametrize(("kind", "text", "cause"), REFUSALS, ids=[cause for *_, cause in REFUSALS])
def test_what_cannot_be_enforced_is_refused_with_its_cause(compiler, kind, text, cause):
    with pytest.raises(ConstraintError, match=f"(?s)^{kind} is refused: .*{re.escape(cause)}") as refusal:
        compiler.compile(kind, text if isinstance(text, str) else json.dumps(text))
    assert len(str(refusal.value)) < 600


def test_a_reference_to_another_document_is_not_followed(compiler, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for uri in (file.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(ConstraintError, match=re.escape(uri)):
                schema_of(compiler, {"$ref": uri})
        with pytest.raises(BlockingIOError):
            server.accept()
