"""What becomes of a file's rows in a recipe, and what of them a reward is given."""

from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import tinsmith
from tests.support.commands import write_rows
from tests.support.models import byte_tokenizer
from tests.support.templates import tokenizer_for
from tinsmith.data import DataError, Rendered, Renderer
from tinsmith.recipes import grpo, sft
from tinsmith.recipes.parts import reference
from tinsmith.recipes.parts.rows import Files
from tinsmith.recipes.rl import Rewards, RlConfig
from tinsmith.recipes.rl.replies import read

TOOL = {"name": "depth", "description": "Sounds the water.", "parameters": {"type": "object", "properties": {}}}


def files_of(data, use, say=lambda note: None, **settings):
    return Files(RlConfig(model="", data=data, out="", **{"eval_share": 0} | settings), use, say)


def scores(row, written, *sources, template="qwen3"):
    """Of a sample of the row's prompt."""
    renderer, files = Renderer(tokenizer_for(template)), files_of([row], "prompts")
    tokens = renderer.vocabulary.encode(written)
    response = tinsmith.SampleResponse([tinsmith.SampledSequence(tokens, [0.0] * len(tokens), "stop", "")], "")
    [reply] = read(files.rows(renderer, 9999).at(0), response, renderer)
    Rewards(RlConfig(model="", data="", out="", reward=sources), None, files.examples).score([reply])
    return reply.scores


@pytest.mark.parametrize(
    ("use", "held_out", "order"),
    [
        ("pairs", [2, 3, 4, 14, 15, 16], [7, 6, 1, 9, 8, 11, 20, 17, 18, 10, 13, 19]),
        ("labels", [2, 2, 3, 3, 4, 4, 14, 14, 15, 15, 16, 16], [13, 6, 9, 9, 20, 5, 20, 7, 12, 18, 5, 17]),
        ("prompts", [14, 15, 16], [20, 9, 18, 10, 19, 12, 11, 13, 17, 17, 19, 10]),
    ],
)
def test_the_digest_and_order_that_saved_folders_depend_on(tmp_path, use, held_out, order):
    pairs = [{"prompt": f"Buoy {n % 12}?", "chosen": "Grün" * (1 + n % 5), "rejected": "Red"} for n in range(20)]
    files = files_of(write_rows(tmp_path / "a.jsonl", pairs), use, eval_share=0.25)
    rows = files.rows(Renderer(byte_tokenizer()), 999)
    lines = [int(row.example.record.where.rpartition(":")[2]) for row in [*rows.held_out, *map(rows.at, range(12))]]
    assert (files.digest[:12], lines) == ("ade0b7aa413d", held_out + order)


def test_sft_trains_on_every_sequence_with_its_weight():
    turns = [("user", "Port?", 0), ("assistant", "Left.", 3), ("user", "Starboard?", 0), ("assistant", "Right.", 1)]
    chat = [{"role": role, "content": text, "weight": weight} for role, text, weight in turns]
    first, second = sft.datums(
        files_of([{"messages": chat}], "replies").rows(Renderer(tokenizer_for("qwen3")), 99).train
    )
    weights = [datum.loss_fn_inputs["weights"].to_numpy() for datum in (first, second)]
    tokens = sum(map(np.count_nonzero, weights))
    assert [own.max() * tokens for own in weights] == pytest.approx([3, 1])


def test_a_recipe_says_what_the_model_is_not_shown():
    chat, notes = [{"role": "user", "content": "a", "mood": "calm"}, {"role": "assistant", "content": "b"}], []
    files_of([{"messages": chat, "id": 1}], "replies", notes.append).rows(Renderer(tokenizer_for("gemma3")), 99)
    assert [note.rpartition(": ")[2] for note in notes if "not shown" in note] == ["id", "mood"]


def test_kwargs_get_the_columns():
    given = {}

    def reward(completion, prompt, reply, tools, **kwargs):
        given.update(locals())
        return 0

    prompt = [{"role": "user", "content": "How deep?"}, {"role": "assistant", "content": "About"}]
    row = {"prompt": prompt, "Max Depth": 9, "reward_model": {"ground_truth": [4, 5]}, "functions": [TOOL]}
    scores(row, " five.<|im_end|>", reward)
    assert (given["prompt"], given["completion"], given["reply"]["content"]) == ("How deep?", " five.", " five.")
    assert given["tools"] == [{"type": "function", "function": TOOL}]
    assert given["kwargs"] == {"max_depth": 9, "answer": [4, 5]} | {
        key: row[key] for key in ("reward_model", "functions")
    }
    assert scores({"prompt": "a", "reply": 7}, "b", lambda reply: reply) == {"<lambda>": 7}


CALL = '<tool_call>\n{"name": "depth", "arguments": {}}\n</tool_call>'
CALLED = {
    "prompt": "How deep?",
    "completion": [{"role": "assistant", "tool_calls": [{"name": "depth"}]}],
    "tools": [TOOL],
}


@pytest.mark.parametrize(
    ("template", "row", "written", "score"),
    [
        ("qwen3", {"answer": 12}, "<think>\nPerhaps 7.\n</think>\n\n12<|im_end|>", 1),
        ("qwen3_5_think", {"answer": 12}, "It may be 12", 0),
        ("gptoss", {"answer": 12}, "<|channel|>analysis<|message|>It is 12", 0),
        ("gptoss", {"answer": 12}, "<|channel|>final<|message|>12<|return|>", 1),
        ("qwen3", {"answer": ["tin", "Sn"]}, "Sn<|im_end|>", 1),
        ("qwen3", CALLED, CALL + "<|im_end|>", 1),
        ("qwen3", CALLED, CALL.replace("{}", '{"at": 1}') + "<|im_end|>", 0),
    ],
)
def test_the_answer_is_the_content_of_a_reply(template, row, written, score):
    assert scores({"prompt": "Well?"} | row, written, template=template) == {"answer": score}


def test_a_row_that_a_reward_cannot_score_is_named(tmp_path):
    first = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "answer": 1, "depth": 2}])
    examples = files_of(first, "prompts", eval_data=write_rows(tmp_path / "b.jsonl", [{"prompt": "b"}])).examples
    for source, message in [("answer", "the row has no answer"), (lambda depth, **_: 0, "<lambda> takes depth")]:
        with pytest.raises(DataError, match=rf"^\S+b.jsonl:1: {message}"):
            Rewards(RlConfig(model="", data="", out="", reward=source), None, examples)


def test_a_reference_remembers_only_so_much(monkeypatch):
    def compute_logprobs(tokens, scored):
        asked.append(tokens[0])
        return SimpleNamespace(result=lambda: [None, -tokens[0]])

    monkeypatch.setattr(reference, "REMEMBERED_BYTES", 1)
    asked, frozen = [], reference.Frozen(SimpleNamespace(compute_logprobs=compute_logprobs), remember=True)
    for _ in range(2):
        assert np.ravel(frozen.logprobs([Rendered.of_reply([n], [0]) for n in (1, 2, 2)])).tolist() == [-1, -2, -2]
    assert asked == [1, 2, 2]


def test_every_file_is_trained_on(train, tmp_path):
    first, second = (write_rows(tmp_path / f"{n}.jsonl", [{"prompt": "a", "completion": "b" * n}]) for n in (1, 5))
    assert train("sft", f"--data={second}", data=first)["metrics"]["tokens"] == 4 * 2 + 4 * 6


def test_grpo_on_verl_rows_from_a_file_and_from_python(train, primed, client, tmp_path):
    asked = [[{"role": "user", "content": f"a{letter}?"}] for letter in "adg"]
    rows = [{"prompt": prompt, "reward_model": {"style": "rule", "ground_truth": "12"}} for prompt in asked]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "verl.parquet")
    reward = train("grpo", "--steps=1", "--max-tokens=3", data=path, start=primed)["metrics"]["reward"]
    config = grpo.GrpoConfig(model=primed, data=rows, out=tmp_path / "b", steps=1, max_tokens=3, chat_template=False)
    assert 0 < reward == grpo.train(config, client).metrics["reward"] < 1
