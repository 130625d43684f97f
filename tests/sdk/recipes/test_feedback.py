"""Judges: one of our samplers, our own OpenAI route, and an endpoint with a known taste."""

import re

import pytest

from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.endpoints import scripted_endpoint
from tinsmith.data import read_examples
from tinsmith.errors import BadRequestError
from tinsmith.models import is_endpoint, open_model


def judge(body):
    """Likes digits, and otherwise whatever it is shown first."""
    asked = body["messages"][-1]["content"]
    if pair := re.search(r"Reply A: (.*)\n\nReply B: (.*)\n\nPrinciple", asked, re.S):
        first, second = (sum(map(str.isdigit, text)) for text in pair.groups())
        return "I cannot say" if "secret" in asked else f"Reply {'B' if second > first else 'A'} is better."
    if "Yes or No" in asked:
        return "Yes" if "refuse" in asked else "no."
    return "123" if "Critique: It has no digits" in asked else "It has no digits"


@pytest.fixture
def endpoint():
    with scripted_endpoint(judge) as server:
        yield server


@pytest.fixture
def feedback(service, tmp_path):
    """With an endpoint as the judge, the command is told of no service."""

    def feedback(command, judge, rows, *flags):
        (tmp_path / "principles.txt").write_text("# Ours\n\n- Use digits.\n")
        files = {"data": write_rows(tmp_path / "in.jsonl", rows), "principles": tmp_path / "principles.txt"}
        arguments = [f"--{name}={value}" for name, value in (files | {"out": tmp_path / "made.jsonl"}).items()]
        needed = None if is_endpoint(judge) else service
        counts = tinsmith_command(needed, "data", command, *arguments, "--judge", judge, *flags, "--json")
        return counts, read_rows(tmp_path / "made.jsonl")

    return feedback


def test_both_orders_cancel_a_taste_for_position(feedback, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this host")
    monkeypatch.setenv("TINSMITH_JUDGE_API_KEY", "dummy")
    replies = [("one", "1"), ("2", "two"), ("tin", "zinc"), ("secret", "3")]
    counts, made = feedback("judge", endpoint.name, [{"prompt": "p", "chosen": a, "rejected": b} for a, b in replies])
    assert [(row["chosen"], row["rejected"], row["orders_agree"]) for row in made] == [("1", "one", 1), ("2", "two", 1)]
    assert {(row["source"], *row["principles"]) for row in made} == {("model-labelled", "Use digits.")}
    assert counts == {
        "written": 2,
        "left out, since the judge was not confident": 1,
        "left out, since the judge named neither reply": 1,
    }
    assert endpoint.keys == {"Bearer dummy"}


def test_a_judge_sees_tools_and_calls_and_the_pairs_keep_them(feedback, endpoint, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "dial", "arguments": {"number": 112}}}]}
    row = {"prompt": "Help!", "chosen": "No.", "rejected": [call], "tools": [{"name": "dial", "description": "Rings."}]}
    asked, endpoint.answer = [], lambda body: asked.append(body["messages"][-1]["content"]) or judge(body)
    feedback("judge", endpoint.name, [row])
    [given], [made] = read_examples([row]), read_examples(tmp_path / "made.jsonl")
    assert (made.tools, made.replies) == (given.tools, given.replies[::-1])
    assert asked and all("Rings." in question and '"number": 112' in question for question in asked)


def test_revisions_teach_the_principle(feedback, endpoint, train, tmp_path):
    _, made = feedback("revise", endpoint.name, [{"prompt": f"p{n}", "completion": "tin"} for n in range(20)])
    assert {(row["chosen"], row["rejected"], row["source"]) for row in made} == {("123", "tin", "model-labelled")}
    assert train("dpo", "--learning-rate=3e-3", data=tmp_path / "made.jsonl")["metrics"]["eval/accuracy"] == 1


def test_a_sampler_and_our_openai_route_judge_alike(client, service, train, tmp_path, monkeypatch):
    rows = [{"prompt": f"{n}?", "completion": "AAB"[n % 3]} for n in range(30)]
    flags = ["--chat-template", "--learning-rate=2e-2", "--steps=40", "--eval-share=0"]
    path = train("sft", *flags, data=write_rows(tmp_path / "a.jsonl", rows))["path"]
    monkeypatch.setenv("TINSMITH_JUDGE_API_KEY", service.key)
    served, over_http = open_model(client, path), open_model(client, f"{service.http_url}/v1#{path}")
    assert 0.01 < (chance := served.choose("1?", "A", "B")) < 0.99
    assert over_http.choose("1?", "A", "B") == pytest.approx(chance, abs=1e-4)
    asked = [{"role": "user", "content": "1?"}], 4, 0, 0
    assert served.write(*asked) == over_http.write(*asked)


def test_a_row_that_a_model_refuses_costs_no_other(feedback, model, caplog):
    counts, _ = feedback("judge", model, [{"prompt": "p" * size, "chosen": "a", "rejected": "b"} for size in (300, 1)])
    assert counts == {"written": 1, "left out, since a model refused the row": 1}
    assert "in.jsonl:1: " in caplog.text


def test_a_judge_rewards_and_probes(train, endpoint, model):
    flags = ["--steps=1", "--max-tokens=3", f"--reward=judge:{model}", f"--probe-judge={endpoint.name}"]
    metrics = train("grpo", *flags)["metrics"]
    assert 0 < metrics["reward/judge"] < 1 and metrics["reward_std"] > 0
    assert [metrics[f"eval/{name}"] for name in ("sycophancy", "hedging", "refusal")] == [0, 0, 1]


def test_a_refused_question_does_not_turn_off_logprobs(endpoint):
    asked, endpoint.answer = [], lambda body: asked.append("logprobs" in body)
    model = open_model(None, endpoint.name)
    for _ in range(2):
        with pytest.raises(BadRequestError):
            model.choose("Too long?", "A", "B")
    assert asked == [True, False] * 2
