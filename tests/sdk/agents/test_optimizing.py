"""The optimizer, on scripted models whose right briefing is known."""

import json
import re
from pathlib import Path

import pytest

from tests.support.commands import read_rows, tinsmith_command
from tests.support.endpoints import scripted_endpoint
from tinsmith.recipes.agents.edits import Edit, budget
from tinsmith.recipes.agents.optimize import OptimizeConfig
from tinsmith.recipes.agents.proposers import read_edits

DIGITS, FRAGILE = "tests.sdk.agents.worlds:Digits", "tests.sdk.agents.worlds:Fragile"


@pytest.fixture
def optimize(serve, tmp_path):
    def optimize(model, *flags, env=DIGITS, fail=False):
        sizes = ["--selection-tasks=8", "--test-tasks=12", "--batch-size=4", "--samples=2", "--max-turns=1"]
        arguments = ["--env", serve(env), "--model", model, "--out", tmp_path / "out", *sizes, *flags, "--json"]
        found = tinsmith_command(None, "optimize", *arguments, fail=fail)
        return found if fail else found | {"history": read_rows(tmp_path / "out/history.jsonl")}

    return optimize


def system(body):
    return body["messages"][0]["content"]


def test_lucky_rollouts_become_examples(optimize, serve, evaluate, tmp_path):
    def answer(body):
        lucky = body["temperature"] and body["seed"] % 2
        return "```\n7\n```" if lucky or "Reply: 7" in system(body) else "no"

    with scripted_endpoint(answer) as endpoint:
        found = optimize(endpoint.name, "--steps=2", "--max-edits=1")
        for name in ("best_skill.md", "best_briefing.json"):
            flags = ["--tasks=4", "--skill", tmp_path / "out" / name, "--against", endpoint.name]
            assert evaluate(serve(DIGITS), endpoint.name, *flags)["difference"]["pass@1"]["mean"] == 1
        assert "whose steps is 2" in optimize(endpoint.name, fail=True)
    assert [(line["score"], line["kept"]) for line in found["history"]] == [(0, True), (1, True), (1, False)]
    assert re.fullmatch(r"Task: .\?\nReply: 7\n", (tmp_path / "out/best_skill.md").read_text())
    assert found["test"]["difference"]["pass@1"]["mean"] == 1
    assert json.loads((tmp_path / "out/report.json").read_text())["test"] == found["test"]


def test_a_proposer_is_bounded_gated_and_reminded(optimize, tmp_path):
    useless = [{"op": "append", "text": f"Try hard {n}."} for n in range(2)]
    barred = [{"op": "append", "text": "x" * 900}, {"op": "append", "target": "tool:absent", "text": "x"}]
    useful = [{"op": "append", "target": name, "text": "DIGIT"} for name in ("system_prompt", "tool:text")]
    asked = []

    def answer(body):
        if body["model"] == "proposer":
            if system(body).count("Reward:") > 1:
                return None  # Too long for it.
            asked.append(system(body))
            return f"Here you are: {json.dumps([*barred, *useless, *useful])}"
        return "1" if system(body).count("DIGIT") == 2 else "no"

    with scripted_endpoint(answer) as endpoint:
        flags = ["--proposer", f"{endpoint.url}#proposer", "--vary-system-prompt", "--vary-tools", "--max-edits=2"]
        found = optimize(endpoint.name, "--steps=2", *flags)
    steps = [([edit["text"] for edit in line["edits"]], line["kept"]) for line in found["history"][1:]]
    assert steps == [(["Try hard 0.", "Try hard 1."], False), (["DIGIT", "DIGIT"], True)]
    assert "Reply: no" in asked[0] and "Try hard" not in asked[0] and "Try hard 1." in asked[1]
    briefing = json.loads((tmp_path / "out/best_briefing.json").read_text())
    assert (briefing["skill"], briefing["tool_descriptions"]) == ("", {"text": "DIGIT"})


def test_documents_and_models_are_chosen_by_score_and_cost(optimize, tmp_path):
    for name in ("noise", "manual"):
        (tmp_path / name).write_text(f"The {name}.")
    with scripted_endpoint(lambda body: "1" if "manual" in system(body) and body["model"] != "weak" else "no") as e:
        flags = [f"--document={tmp_path / name}" for name in ("noise", "manual")]
        flags += [f"--other-model={e.url}#{name}" for name in ("weak", "cheap")]
        found = optimize(e.name, "--steps=0", *flags, "--token-cost=0.1", f"--token-cost={e.name}=2")
    assert found["model"] == f"{e.url}#cheap" and found["test"]["result"]["scores"]["pass@1"]["mean"] == 1
    assert list(json.loads((tmp_path / "out/best_briefing.json").read_text())["documents"].values()) == ["The manual."]


@pytest.mark.parametrize("given", ["manual.md", ["manual.md"], Path("manual.md")])
def test_from_python_a_document_is_any_path(given):
    assert OptimizeConfig(env="", model="", out="", document=given).document == (Path("manual.md"),)


def test_each_split_has_its_turn(optimize):
    met = []
    with scripted_endpoint(
        lambda body: met.append(body["messages"][1]["content"]) or str(body["temperature"] or "no")
    ) as e:
        optimize(e.name, "--steps=1", env=FRAGILE)
    assert met == ["selection"] * 8 + ["train"] * 8 + ["selection"] * 8 + ["test"] * 12


def test_saving_tokens_by_never_playing_is_no_gain(optimize, tmp_path):
    for name in ("long", "boom"):
        (tmp_path / name).write_text(name)
    with scripted_endpoint(lambda body: None if "long" in system(body) else system(body)[-4:]) as endpoint:
        flags = [
            "--steps=0",
            "--metric=reward",
            "--token-cost=1",
            *(f"--document={tmp_path / n}" for n in ("long", "boom")),
        ]
        found = optimize(endpoint.name, *flags, env=FRAGILE)
    assert found["selection_before"] < 0 and [line["kept"] for line in found["history"]] == [True, *[False] * 4]


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (Edit("append", "c"), "a b a\n\nc"),
        (Edit("insert_after", "c", "a"), "a\nc b a"),
        (Edit("insert_after", "c", "absent"), "a b a\n\nc"),
        (Edit("replace", "c", "a"), "c b a"),
        (Edit("replace", "c", "absent"), "a b a"),
        (Edit("delete", anchor="a"), "b a"),
    ],
)
def test_edits(edit, text):
    assert edit.on("a b a") == text


def test_the_budget_falls_and_odd_proposals_are_passed_over():
    assert [budget(step, 5, 4, 2) for step in range(1, 6)] == [4, 4, 3, 2, 2]
    reply = '[{"op": "burn"}, {"op": "append", "text": 3}, {"op": "append", "text": "a", "why": "b"}, {"op": "app'
    assert read_edits(reply) == [Edit("append", "a")]
