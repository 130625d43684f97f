"""Model cards say what is known of a checkpoint, and nothing that should stay private."""

from itertools import pairwise

import pytest
from huggingface_hub import ModelCard as HubCard
from markdown_it import MarkdownIt

from tests.support.commands import tinsmith_command, write_rows
from tinsmith.clients._model_card import LEFT_OUT, ModelCard
from tinsmith.protocol.wire import pack_json
from tinsmith.v1.runs_pb2 import Checkpoint, LoraConfig, RunRecord

BASE = "Qwen/Qwen2.5-0.5B"


def card(base_names=(BASE,), settings=None, **record):
    record = RunRecord(settings=pack_json(settings), **record)
    checkpoint = Checkpoint(path="tinsmith://run/weights/last", lora=LoraConfig(rank=4, alpha=8), record=record)
    return ModelCard(checkpoint, base_names, "abc123", {})


def shown(text):
    """The cells of a card's tables as a reader sees them, by each row's first. Markup fails the test."""
    tokens, rows = MarkdownIt("commonmark").enable("table").parse(HubCard(text).text), []
    assert {token.tag for token in tokens} <= {"", "h1", "h2", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert "html_block" not in {token.type for token in tokens}
    for before, token in pairwise(tokens):
        assert {child.type for child in token.children or ()} <= {"text", "code_inline"}
        if token.type == "tr_open":
            rows.append([])
        elif before.type in ("td_open", "th_open"):
            rows[-1].append("".join(child.content for child in token.children))
    return {name: " at ".join(cells) for name, *cells in rows}


def test_the_hub_reads_the_front_matter():
    data = HubCard(card(["/srv/copy", BASE], recipe="dpo").markdown("peft", "float32")).data
    assert (data.base_model, data.library_name, data.tags) == (BASE, "peft", ["tinsmith", "lora", "dpo"])
    about = card(name="orders").gguf_metadata("q8_0")
    assert about["general.base_model.0.repo_url"] == f"https://huggingface.co/{BASE}"
    assert (about["general.finetune"], shown(about["general.description"])["Precision"]) == ("orders", "q8_0")
    local = card(["/home/grace/models/tiny"])
    assert HubCard(local.markdown("gguf", "float32")).data.base_model is None
    assert "grace" not in str(local.gguf_metadata("float32"))


@pytest.mark.parametrize(
    ("name", "value", "public"),
    [
        ("learning_rate", 1e-4, "0.0001"),
        ("max_tokens", 64, "64"),
        ("warmup_steps", 0, "0"),
        ("data", "trl-lib/Capybara", "trl-lib/Capybara"),
        ("data", "/home/ada l/secret plans/rows.jsonl", "rows.jsonl"),
        ("data", "client/rows.jsonl", "rows.jsonl"),
        ("data", "C:\\Users\\ada\\rows.csv", "rows.csv"),
        ("data", "s3://bucket/rows?signature=1", LEFT_OUT),
        ("reward", ["~/code/check.py:score", "exact"], "check.py:score, exact"),
        ("teacher", "tinsmith://run/weights/x", "(a checkpoint)"),
        ("judge", "https://ada:pw@llm.internal/v1#big", LEFT_OUT),
        ("judge", "llm.internal:8000", LEFT_OUT),
        ("service_host", "llm.internal", LEFT_OUT),
        ("api_key", "short", LEFT_OUT),
        ("system", "Be brief.", "Be brief."),
        ("system", "Read /etc/plans first.", LEFT_OUT),
        ("system", "Sign in with sk-abcd1234abcd.", LEFT_OUT),
        ("system", "Be long. " * 30, LEFT_OUT),
    ],
)
def test_settings_lose_what_is_private(name, value, public):
    assert shown(card(settings={name: value}).markdown("peft", "float32"))[name] == public


@pytest.mark.parametrize(
    "text", ["a | b", "`a` ``b``", "<img src=x> *a* [b](c) &amp;", "a\n\n---\nlicense: mit\n# b", '"é']
)
def test_a_users_text_stays_text(text):
    written = card(name=text, recipe=text, settings={text: text}).markdown("peft", "float32")
    flat = text.replace("\n", " ")
    assert shown(written)[flat] == shown(written)["Method"] == flat
    assert HubCard(written).data.to_dict() == HubCard(card().markdown("peft", "float32")).data.to_dict()


@pytest.mark.slow
def test_a_card_has_what_may_be_known(new_run, client, service, tenant, command, model, tmp_path):
    def facts(path, *flags, key=service.key):
        command("export", path, folder := tmp_path / str(len(list(tmp_path.iterdir()))), *flags, key=key)
        text = (folder / "README.md").read_text()
        assert model not in text
        return shown(text)

    trainer, rest = new_run(), client.create_rest_client()
    trainer.record(recipe="sft", settings={"model": model, "steps": 20}, data_fingerprint="f00d")
    for step, loss in [(0, 3.0), (10, 2.0), (20, 1.5)]:
        trainer.log_metrics(step, {"eval/loss": loss}).result()
    path, last = (trainer.save_state(name).result().path for name in ("step-15", "last"))
    expected = {"Method": "sft", "steps": "20", "LoRA rank": "4", "Data fingerprint": "f00d"}
    assert facts(last).items() >= (expected | {"loss": "1.5 at 20"}).items()
    assert facts(path, "--merge").items() >= (expected | {"loss": "2 at 10"}).items()

    command("publish", path)
    for unknown in facts(path, key=service.new_key(tenant)), facts(command("import", tmp_path / "0")):
        assert unknown.keys() & {*expected, "loss"} == {"LoRA rank"}
    rest.delete_training_run(trainer.model_id).result()
    assert facts(path).keys() & {*expected, "loss"} == expected.keys()


@pytest.mark.slow
def test_ppos_results_have_the_metrics_of_their_own_steps(service, command, model, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}?"} for n in range(20)])
    flags = ["--data", prompts, "--reward=length", "--steps=1", "--rank=2", "--max-tokens=2", "--out", tmp_path / "out"]
    outcome = tinsmith_command(service, "train", "ppo", "--model", model, *flags, "--json")
    for name, step in ("path", 1), ("best_path", 0):
        command("export", outcome[name], tmp_path / name)
        assert shown((tmp_path / name / "README.md").read_text())["length"] == f"2 at {step}"
