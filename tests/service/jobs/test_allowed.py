"""What a job may ask for, and that its files come back as they were read."""

import datetime
import decimal
import gzip
import json
from dataclasses import fields

import pyarrow
import pyarrow.parquet
import pytest

import tinsmith
from tests.support.commands import write_rows
from tests.support.jobs import job_request
from tinsmith.recipes.jobs import allowed, packing, submitting
from tinsmith.recipes.parts.rows import Files
from tinsmith.recipes.registry import RECIPES
from tinsmith.recipes.sft import SftConfig

URL = "http://127.0.0.1:9/v1#m"


def test_each_setting_is_allowed_or_a_file_or_known_to_be_refused():
    names = {each.name for method in allowed.METHODS for each in fields(RECIPES[method][0])}
    assert names >= allowed.SETTINGS
    assert names - {*allowed.SETTINGS, *allowed.ROWS, *allowed.TEXTS} == {"out", "tensorboard", "wandb", "mlflow"}


def test_every_model_that_a_request_names_is_found():
    models = {"reference": "b", "critic": "c", "probe_judge": "d", "evaluator": "judge:e"}
    rewards = ["length", "-1e-2:judge:f", "tinsmith://g/weights/x,tinker://h/weights/x"]
    found = allowed.check(job_request("a", recipe="ppo", reward=rewards, **models))
    assert found == {*"abcdef", "tinsmith://g/weights/x", "tinker://h/weights/x"}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"recipe": "agent"}, "cannot run as a job"),
        ({"data": "rows.jsonl"}, "cannot take --data"),
        ({"eval_data": "owner/name"}, "cannot take --eval-data"),
        ({"template": "chat.jinja"}, "cannot take --template"),
        ({"out": "elsewhere"}, "cannot take --out"),
        ({"mlflow": URL}, "cannot take --mlflow"),
        ({"recipe": "distill", "document": ["a.md"]}, "cannot take --document"),
        ({"recipe": "distill", "teacher": URL}, "calls no URL"),
        ({"recipe": "dpo", "reference": "tinsmith://\ud800/weights/x"}, "no model's name"),
        ({"beta": 1}, "sft has no setting 'beta'"),
        ({"recipe": "grpo", "reward": ["2:mine.py:score"]}, "runs none of your code"),
        ({"recipe": "grpo", "reward": ["1:2:judge:m"]}, "runs none of your code"),
        ({"recipe": "grpo", "reward": "mine.py:score"}, "reward cannot be"),
        ({"recipe": "grpo", "reward": [f"judge:{URL}"]}, "calls no URL"),
        ({"recipe": "grpo", "probe_judge": URL}, "calls no URL"),
        ({"recipe": "grpo", "evaluator": "raters:votes.jsonl"}, "reads none of your paths"),
        ({"recipe": "grpo", "evaluator": "1:length"}, "runs none of your code"),
        ({"steps": "5"}, "steps cannot be '5'"),
        ({"steps": 1.5}, "steps cannot be 1.5"),
        ({"steps": 10**400}, "steps cannot be"),
        ({"steps": 0}, "must be at least 1"),
        ({"rank": None}, "rank cannot be None"),
        ({"schedule": "steep"}, "must be one of"),
        ({"size": 0}, "no file with the setting data"),
        ({"size": 2**40}, "the limit is"),
        ({"files": [{"setting": "out"}]}, "takes no file for 'out'"),
        ({"files": [{"setting": "template"}] * 2}, "several files"),
        ({"files": [{"setting": "data", "sha256": "x"}]}, "hexadecimal"),
    ],
)
def test_refusals(changes, complaint):
    with pytest.raises(tinsmith.BadRequestError, match=complaint):
        allowed.check(job_request("m", **changes))


def test_a_briefing_that_names_indexes_is_refused_before_it_is_read(tmp_path):
    skill = json.dumps({"format": 2, "passages": {"index": "elsewhere", "model": "owner/name"}}).encode()
    (tmp_path / "data").write_bytes(b"\n" + skill)
    files = [{"setting": "skill", "name": "../best.JSON", "size_bytes": len(skill)}]
    with pytest.raises(tinsmith.BadRequestError, match="need files and a model of yours"):
        packing.unpack(job_request("m", recipe="distill", files=files), tmp_path / "data", tmp_path)


def test_a_text_keeps_enough_of_its_name_for_the_record_and_stays_in_the_folder(tmp_path):
    (tmp_path / "data").write_bytes(b"\nabcd")
    names = ["polite.md", "../../a b.md", "..\\\0.gz", "𐐀" * 100]
    files = [{"setting": "document", "name": name, "size_bytes": 1} for name in names]
    paths = packing.unpack(job_request("m", recipe="distill", files=files), tmp_path / "data", tmp_path).document
    assert [(path.parent, path.read_text()) for path in paths] == [(tmp_path, text) for text in "abcd"]
    assert paths[0].name == "document-1-polite"


def test_rows_come_back_with_their_places_and_their_fingerprint(tmp_path):
    rows = [{"Q": f"{n}\u2028é?", "meta": {"gold": n}} for n in range(5)]
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode("utf-16")))
    odd = {"day": datetime.date(2026, 1, 1), "answer": decimal.Decimal(1), "image": b"\xff", "score": float("nan")}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | odd for row in rows]), tmp_path / "b.parquet")
    write_rows(tmp_path / "c.jsonl", [{}, *rows, {"Q": "x", "meta": {"gold": 1}, "note": "\ud800"}])
    config = SftConfig(
        model="m",
        out="out",
        data=str(tmp_path / "*.*"),
        eval_data=rows,
        column=("prompt=Q", "completion=meta.gold"),
    )

    def read(config):
        files = Files(config, "replies", print)
        return files.digest, [
            (each.record.where, each.prompt, each.replies, each.answers, json.dumps(each.columns, default=str))
            for each in files.examples
        ]

    with submitting._packed("sft", config, None) as (request, data):
        assert read(packing.unpack(request, data, data.parent)) == read(config)
    assert len(read(config)[1]) == 21
