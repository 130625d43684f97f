"""Replies from a model of the service or an endpoint, and commands that go on after a kill."""

import datetime
import subprocess
import sys
import threading
from collections import Counter

import pytest

from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.deployment import wait_for
from tests.support.endpoints import scripted_endpoint
from tinsmith.data import read_examples
from tinsmith.errors import BadRequestError
from tinsmith.models import open_model
from tinsmith.recipes.generate import GenerateConfig, generate
from tinsmith.recipes.parts.folder import saved_in


@pytest.fixture
def command(tmp_path):
    def command(model, rows, *flags, service=None, out="made.jsonl", fail=False):
        files = ["--data", write_rows(tmp_path / "in.jsonl", rows), "--out", tmp_path / out]
        said = tinsmith_command(service, "data", "generate", "--model", model, *files, *flags, "--json", fail=fail)
        return said if fail else (said, read_rows(tmp_path / out))

    return command


def test_the_best_of_n_is_kept_and_can_be_trained_on(command, service, primed, train, tmp_path):
    (tmp_path / "mine.py").write_text("def digits(completion, level): return level * completion.count('1')")
    rows = [{"prompt": f"a{letter}?", "level": 2, "answer": "12"} for letter in "abcdefgh"]
    flags = ["--no-chat-template", "--temperature=1", "--max-tokens=8", f"--reward={tmp_path}/mine.py:digits"]
    one, _ = command(primed, rows, *flags, service=service, out="one.jsonl")
    best, made = command(primed, rows, *flags, "--best-of=12", "--min-reward=2", service=service)
    assert one["mean_reward"] < 2 <= best["mean_reward"] and best["written"] == 8
    assert all(row["reward"] == 2 * row["completion"].count("1") and row["answer"] == "12" for row in made)
    assert [each.reply for each in read_examples(tmp_path / "made.jsonl")] == [row["completion"] for row in made]
    assert train("sft", "--steps=1", data=tmp_path / "made.jsonl")["metrics"]["tokens"] > 8


def test_a_reply_that_was_cut_off_is_not_written(command, service, model):
    counts, made = command(model, [{"prompt": "Hi"}], "--max-tokens=1", "--temperature=0", service=service)
    assert (counts, made) == ({"written": 0, "left out, since the reply reached max_tokens": 1}, [])


def test_an_endpoints_calls_and_reasoning_are_kept_but_not_its_hint_or_password(tmp_path):
    call, asked = {"id": "a", "type": "function", "function": {"name": "dial", "arguments": '{"number": 1}'}}, []
    reply = {"content": None, "reasoning_content": "Étain.", "tool_calls": [call]}
    row = {"prompt": "Help!", "tools": [{"name": "dial"}], "day": datetime.date(2020, 1, 2), "split": "test"}
    with scripted_endpoint(lambda body: asked.append(body) or reply) as endpoint:
        name = endpoint.name.replace("//", "//me:word@")
        generate(GenerateConfig(model=name, data=[row], out=tmp_path / "made.jsonl", hint="Psst"), None)
    [made], text = read_examples(tmp_path / "made.jsonl"), (tmp_path / "made.jsonl").read_text(encoding="utf-8")
    assert asked[0]["messages"][0] == {"role": "system", "content": "Psst"}
    assert made.replies[0]["tool_calls"][0]["function"] == {"name": "dial", "arguments": {"number": 1}}
    assert made.held_out and made.tools and made.columns["day"] == "2020-01-02"
    assert "Étain." in text and "Psst" not in text and "word" not in text


def test_bad_settings_are_refused(command):
    with scripted_endpoint(lambda body: "Hi") as endpoint:
        for flags, said in [
            (["--best-of=2"], "need a --reward"),
            (["--best-of=2", "--reward=length", "--temperature=0"], "all replies are alike"),
            (["--reward=answer"], "the row has no answer"),
            (["--reward=length"], "an endpoint gives no tokens"),
        ]:
            assert said in command(endpoint.name, [{"prompt": "Hi"}], *flags, fail=True)


def test_a_resume_refuses_other_settings_and_lost_rows(command, tmp_path):
    (tmp_path / "mine.py").write_text("def fails(prompt): return 1 / (3 - int(prompt))")
    rows, flags = [{"prompt": n} for n in range(4)], [f"--reward={tmp_path}/mine.py:fails", "--concurrency=1"]
    with scripted_endpoint(lambda body: "Hi") as endpoint:
        assert "ZeroDivisionError" in command(endpoint.name, rows, *flags, fail=True)
        assert len(read_rows(tmp_path / "made.jsonl.partial")) == 3
        assert "seed is 0, and now it is 1" in command(endpoint.name, rows, *flags, "--seed=1", fail=True)
        assert "data's SHA-256" in command(endpoint.name, rows[1:], *flags, fail=True)
        (tmp_path / "made.jsonl.partial").unlink()
        assert "has lost rows" in command(endpoint.name, rows, *flags, fail=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generate", "judge", "revise"])
def test_after_a_kill_only_unfinished_rows_are_asked_for_again(name, tmp_path):
    asked, released = Counter(), threading.Event()

    def answer(body):
        text = body["messages"][-1]["content"]
        asked[row := int(text.partition("row")[2][:2])] += 1
        if row == 5:
            released.wait()
        return "" if row % 7 == 0 else "AB"["Reply B: z" in text] if "Reply B" in text else f"{body['seed']}"

    (principles := tmp_path / "principles.txt").write_text("One.\nTwo.")
    data = write_rows(
        tmp_path / "in.jsonl", [{"prompt": f"row{n:02}", "chosen": "z", "rejected": "0"} for n in range(20)]
    )
    with scripted_endpoint(answer) as endpoint:
        who = (
            ["--model", endpoint.name] if name == "generate" else ["--judge", endpoint.name, "--principles", principles]
        )
        flags = ["data", name, *who, "--data", data, "--json", "--out"]
        with subprocess.Popen([sys.executable, "-m", "tinsmith", *flags, tmp_path / "made.jsonl"]) as child:
            try:
                wait_for(lambda: saved_in(tmp_path / "made.jsonl.progress").get("step") == 19)
            finally:
                child.kill()
        with (tmp_path / "made.jsonl.partial").open("a") as torn:
            torn.write('{"prompt": [')
        released.set()
        asked.clear()
        counts = tinsmith_command(None, *flags, tmp_path / "made.jsonl")
        assert set(asked) == {5}
        assert counts == tinsmith_command(None, *flags, tmp_path / "whole.jsonl")
    assert 10 < counts["written"] < 20
    assert (tmp_path / "made.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert not list(tmp_path.glob("made.jsonl.*"))


def test_an_endpoints_error_does_not_show_its_password():
    with scripted_endpoint(lambda body: None) as endpoint, pytest.raises(BadRequestError) as raised:
        open_model(None, endpoint.name.replace("//", "//me:hunter2@")).choose("Which?", "A", "B")
    assert endpoint.url in str(raised.value) and "hunter2" not in str(raised.value)


def test_a_model_that_refuses_everything_costs_no_row(command, service, model):
    assert "max_tokens 1024 exceed" in command(model, [{"prompt": "Why?"}], service=service, fail=True)
    rows, credit = [{"prompt": n} for n in range(4)], ["Yes.", "Yes."]
    with scripted_endpoint(lambda body: credit.pop() if credit else {"error": {"message": "no credit"}}) as endpoint:
        assert "no credit" in command(endpoint.name, rows, "--concurrency=1", fail=True)
        endpoint.answer = lambda body: "No."
        assert [row["completion"] for row in command(endpoint.name, rows)[1]] == ["Yes.", "Yes.", "No.", "No."]


def test_an_endpoints_new_turn_is_not_joined_to_a_prefill(command, caplog):
    asked, begun = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Since"}
    with scripted_endpoint(lambda body: "Nobody knows.") as endpoint:
        _, made = command(endpoint.name, [{"prompt": [asked, begun]}, {"prompt": [asked]}])
    assert [row["prompt"] for row in made] == [[asked]] and "prefilled reply" in caplog.text
