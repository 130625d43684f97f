"""Distillation against autograd through the whole vocabulary, and between unlike models."""

import json
from functools import cache

import numpy as np
import pytest
import torch

import tinsmith
from tests.support.adapters import gradient_error, load, save_peft_adapter, stored_tensors
from tests.support.commands import read_rows, tinsmith_command, write_rows
from tests.support.engines import tokens
from tests.support.models import byte_tokenizer
from tests.support.services import ADAM, Service
from tests.support.templates import save_model_for, tokenizer_for
from tinsmith.chat import Rendered, Renderer
from tinsmith.data import read_examples
from tinsmith.recipes import distill
from tinsmith.recipes.parts.hints import Hints, HintSettings
from tinsmith.recipes.parts.teacher import Likeliest

REWARDS = "tests.sdk.recipes.rewards"
TOOLS = [{"type": "function", "function": {"name": "dial", "description": "Rings."}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "dial", "arguments": {"number": 1}}}]}


def turns(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


LATER = [CALL, {"role": "tool", "content": "ok"}, *turns("", "<think>\nHm.\n</think>\n\nA", "And?", "BBBB")[1:]]
CHATS = [{"messages": [*turns(f"{n}?"), *LATER], "tools": TOOLS} for n in range(4)]


@pytest.mark.parametrize("k", [1, 3, 6])
def test_the_reverse_estimate_is_unbiased_for_any_k(k):
    logits, teacher = (torch.randn(6, generator=torch.Generator().manual_seed(seed)).double() for seed in (0, 1))
    student, teacher = logits.requires_grad_().log_softmax(0), teacher.log_softmax(0)
    kl = (student.exp() * (student - teacher)).sum()
    surrogate = estimate = 0
    for sampled, chance in enumerate(student.detach().exp()):
        tokens = np.array([[*student.topk(k).indices, sampled]])
        choices = Likeliest(tokens, student.detach().numpy()[tokens])
        lesson = distill.reverse_kl(Rendered.of_reply([0], [sampled]), choices, teacher.numpy()[tokens])
        surrogate -= chance * (torch.tensor(lesson.weights_RK) * student[tokens]).sum()
        estimate += chance * lesson.kl
    assert estimate == pytest.approx(kl.item())
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, retain_graph=True)[0] for each in (surrogate, kl)))


@pytest.mark.parametrize(("replies", "k"), [("student", 256), ("teacher", 5), ("data", 5)])
def test_a_step_has_the_gradient_of_the_divergence(train, client, service, model, tmp_path, monkeypatch, replies, k):
    """On-policy, the estimate leaves the 3 least likely of 259 tokens to chance, which are under 1% of the whole."""
    student, teacher = (
        save_peft_adapter(load(model), tmp_path / f"{r}", r=r, target_modules="all-linear") for r in (4, 8)
    )
    paths = [client.create_rest_client().import_adapter(tmp_path / name).result().path for name in "48"]
    seen, datum = [], distill.Lesson.datum
    monkeypatch.setattr(distill.Lesson, "datum", lambda self, scale: seen.append(self.sequence) or datum(self, scale))
    rows = [{"prompt": "2+2?", "completion": "four", "clue": 4}, {"prompt": "Why?", "completion": "So.", "clue": "no"}]
    flags = [f"--teacher={paths[1]}", f"--replies={replies}", f"--top-k={k}", "--hint=Psst", "--hint-column=clue"]
    flags += [
        "--chat-template",
        "--steps=1",
        "--batch-size=2",
        "--eval-share=0",
        "--grad-clip-norm=0",
        "--max-tokens=6",
    ]
    outcome = train("distill", *flags, data=write_rows(tmp_path / "rows.jsonl", rows), start=paths[0])

    renderer, divergences = Renderer(byte_tokenizer()), []
    for sequence in seen:
        prompt, reply = np.split(sequence.tokens, [-sequence.loss_tokens])
        [row] = [row for row in rows if renderer.prompt(turns(row["prompt"])) == prompt.tolist()]
        told = renderer.prompt([{"role": "system", "content": f"Psst\n\n{row['clue']}"}, *turns(row["prompt"])])
        p, q = (
            own(torch.tensor([[*start, *reply[:-1]]])).logits[0, -len(reply) :].log_softmax(-1)
            for own, start in ((student, prompt), (teacher, told))
        )
        q = q.detach()
        if replies != "student":
            p, q = q.topk(k).values.log_softmax(-1), p.gather(1, q.topk(k).indices)
        divergences.append((p.exp() * (p - q)).sum(-1))
    (kl := torch.cat(divergences).mean()).backward()
    tolerance = 1e-2 if replies == "student" else 1e-4
    assert len(seen) == (2 if replies == "data" else 4)
    assert outcome["metrics"]["teacher_kl"] == pytest.approx(kl.item(), rel=tolerance)
    moments = stored_tensors(service, outcome["path"], "exp_avg")
    assert gradient_error({name: 10 * value for name, value in moments.items()}, student) < tolerance


def test_a_briefing_is_told_as_optimize_measured_it(tmp_path):
    found = {"format": 1, "system_prompt": "Be brief.", "documents": {"a": "Doc."}, "skill": "Skill."}
    (path := tmp_path / "best.json").write_text(
        json.dumps(found | {"tool_descriptions": {"dial": "New.", "ls": "Ls."}})
    )
    (mine := tmp_path / "mine.txt").write_bytes("Mine {é}.\r\n".encode("utf-16"))
    [row] = read_examples([{"system": "Be brief.\n\nAct.", "prompt": "Hi", "tools": TOOLS}])
    told = Hints(HintSettings(skill=path, document=mine, hint="Hint.")).told(row)
    assert told.prompt[0]["content"].split("\n\n") == [
        "Be brief.",
        "Act.",
        "ls: Ls.",
        "Doc.",
        "Mine {é}.",
        "Skill.",
        "Hint.",
    ]
    assert told.prompt[1:] == row.prompt[1:]
    assert [each.tools[0]["function"]["description"] for each in (told, row)] == ["New.", "Rings."]


def test_what_cannot_be_distilled_is_refused_before_training(train, tmp_path):
    assert "the teacher is the student" in train("distill", "--max-tokens=4", fail=True)
    assert "data generate" in train("distill", "--max-tokens=4", "--teacher=http://127.0.0.1:9/v1#m", fail=True)
    assert "the hint clue is missing" in train("distill", "--max-tokens=4", "--hint-column=clue", fail=True)
    assert "of the teacher's context, which has 256" in train(
        "distill", "--max-tokens=4", "--hint", "x" * 250, fail=True
    )
    assert not (tmp_path / "out/state.json").exists()


@pytest.mark.slow
def test_a_resume_needs_the_same_skill_and_changes_nothing(train, tmp_path):
    (skill := tmp_path / "skill.md").write_text("Use digits.")
    flags = [f"--skill={skill}", "--max-tokens=4", "--schedule=constant", "--batch-size=2"]
    train("distill", *flags, "--steps=2")
    resumed, whole = train("distill", *flags, "--steps=4"), train("distill", *flags, "--steps=4", out="whole")
    assert resumed["metrics"]["eval/teacher_kl"] == whole["metrics"]["eval/teacher_kl"]
    skill.write_text("Use letters.")
    assert "skill's SHA-256" in train("distill", *flags, "--steps=5", fail=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The teacher is a mixture of experts with a padded vocabulary. Qwen3's template rewrites earlier turns."""
    size, new = len(tokenizer_for("qwen3")), tmp_path_factory.mktemp
    long = {"max_position_embeddings": 2048}
    return {
        "student": save_model_for("qwen3", "qwen3", new("student"), **long),
        "teacher": save_model_for("qwen3", "qwen3_moe", new("teacher"), vocab_size=size + 8, **long),
        "stranger": save_model_for("llama3", "llama", new("stranger")),
    }


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    others = [f"--model={models[name]}" for name in ("teacher", "stranger")]
    with Service(models["student"], tmp_path_factory.mktemp("home"), *others) as service:

        def run(rows, *flags, model="student", teacher="teacher", fail=False):
            data = write_rows((folder := tmp_path_factory.mktemp("run")) / "rows.jsonl", rows)
            names = ["--model", models[model], "--teacher", models.get(teacher, teacher), "--data", data]
            flags = [*names, "--out", folder / "out", "--max-tokens=4", "--learning-rate=1e-2", *flags, "--json"]
            outcome = tinsmith_command(service, "train", "distill", *flags, fail=fail)
            return outcome if fail else read_rows(folder / "out/metrics.jsonl")

        run.service = service
        yield run


@pytest.fixture(scope="module")
def tuned(run, models):
    """One random model's distribution is noise to another, so the teacher first learns to like one token anywhere."""

    @cache
    def tuned(name):
        with run.service.client() as client:
            trainer = client.create_lora_training_client(models[name], seed=0, train_unembed=True)
            for seed in range(10):
                anything = tinsmith.Datum(tokens(64, seed), {"target_tokens": [7] * 64, "weights": [1.0] * 64})
                trainer.forward_backward([anything], "cross_entropy")
                trainer.optim_step(ADAM)
            return trainer.save_state("tuned").result().path

    return tuned


@pytest.mark.parametrize("replies", ["student", "teacher", "data"])
@pytest.mark.parametrize("pair", [("student", "teacher"), ("teacher", "student")], ids="-".join)
@pytest.mark.slow
def test_the_held_out_divergence_falls(run, tuned, replies, pair):
    """A random student is so unsure that it takes 200 tokens to cover what 20 do in a real one."""
    flags = [f"--replies={replies}", "--steps=6", "--batch-size=2", "--hint=Psst", "--eval-share=0.5", "--top-k=200"]
    rows = CHATS if replies == "data" else [{"prompt": f"{n}?"} for n in range(60)]
    first, *_, last = run(rows, *flags, model=pair[0], teacher=tuned(pair[1]))
    assert 0 < last["eval/teacher_kl"] < 0.9 * first["eval/teacher_kl"]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "flag"), [("distill", "--hint=Psst"), ("grpo", f"--reward={REWARDS}:first_token")])
def test_logged_rollouts_mark_calls_and_reasoning(run, models, tmp_path, method, flag):
    """The prefill opens the reasoning, so that a random model writes some."""
    prompt = [*turns("Ring."), *LATER[:2], {"role": "assistant", "content": "<think>\nSo", "prefix": True}]
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "tools": TOOLS}])
    flags = ["--model", models["student"], "--data", data, "--out", tmp_path / "out", "--eval-share=0", flag, "--json"]
    sizes = ["--steps=1", "--batch-size=2", "--group-size=2", "--max-tokens=4", "--logged-rollouts=1"]
    outcome = tinsmith_command(run.service, "train", method, *flags, *sizes)
    with run.service.client() as client:
        first, _ = client.create_rest_client().list_rollouts(outcome["run_id"]).result()
    roles = [role for role, _ in first.segments]
    assert roles[:4] == ["context", "context", "context/tool_call", "context/tool_result"] and "reasoning" in roles


@pytest.mark.slow
def test_truncated_chats_are_matched_with_the_teachers(run):
    rows = [{"messages": turns(f"{n}?", "A" * 9, "And?", "B" * 99)} for n in range(4)]
    flags = [
        "--replies=data",
        "--hint=Psst",
        "--steps=1",
        "--eval-share=0",
        "--overlong=truncate",
        "--max-length=90",
    ]
    assert run(rows, *flags)[-1]["teacher_kl"] > 0


@pytest.mark.slow
def test_other_tokens_or_another_ending_are_refused(run, models):
    rows = [{"prompt": "Hi"}]
    assert "tinsmith data generate" in run(rows, teacher="stranger", fail=True)
    with run.service.client() as client:
        own = Renderer(tokenizer_for("qwen3"), tokenizer_for("qwen3").chat_template.replace("im_end", "im_start"))
        trainer = client.create_lora_training_client(models["teacher"], chat_format=own.chat_format())
        assert "unlearn how to stop" in run(rows, teacher=trainer.save_state("own").result().path, fail=True)
