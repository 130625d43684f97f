"""What leaves the service gives its logprobs in stock PEFT and stock transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support.adapters import gap, load, stock_logprobs, with_adapter
from tests.support.commands import tinsmith_command
from tests.support.manual import commands, samples
from tests.support.models import save_tiny_model
from tests.support.services import batch, probe, probe_sampler, train
from tinsmith.errors import NotFoundError

FILES = ["adapter_config.json", "adapter_model.safetensors"]


@pytest.fixture(scope="module")
def saved(service, model):
    with service.client() as client:
        return train(client.create_lora_training_client(model, rank=4), [1]).save_state("saved").result().path


@pytest.mark.parametrize("unembed", [True, False])
def test_peft_and_a_merged_model_give_our_logprobs(new_run, command, model, tmp_path, unembed):
    trainer = train(new_run(train_unembed=unembed, alpha=12.5), [1, 2])
    trainer.forward_backward(batch(3), "cross_entropy")
    path, ours, base = trainer.save_state("s").result().path, probe(trainer), load(model)
    assert base.lm_head.weight is base.get_input_embeddings().weight
    assert gap(stock_logprobs(base), ours) > 0.1

    assert command("export", path, tmp_path / "adapter", "--json")["files"] == ["README.md", *FILES]
    assert gap(stock_logprobs(with_adapter(load(model), tmp_path / "adapter")), ours) < 1e-4
    names = load_file(tmp_path / "adapter" / FILES[1]).keys()
    assert len(names) == 2 * (14 + unembed), "the optimizer and the gradient stay behind"

    command("export", path, tmp_path / "merged", "--merge")
    merged = load(tmp_path / "merged")
    assert gap(stock_logprobs(merged), ours) < 1e-4
    assert torch.equal(merged.get_input_embeddings().weight, base.get_input_embeddings().weight)
    assert merged.config.tie_word_embeddings != unembed
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template
    assert not [file for file in (tmp_path / "merged").iterdir() if file.is_dir() or "adapter" in file.name]


def test_a_round_trip_changes_nothing(each_service, model, tmp_path):
    with each_service.client() as client:
        rest, trainer = client.create_rest_client(), train(client.create_lora_training_client(model, rank=4), [1])
        path = trainer.save_weights_for_sampler("s").result().path
        first = rest.export_checkpoint(path, tmp_path / "first").result()
        imported = rest.import_adapter(first, user_metadata={"from": "here"}).result()
        assert (imported.checkpoint_id, imported.user_metadata) == ("weights/imported", {"from": "here"})
        assert probe(client.create_training_client_from_state(imported.path)) == probe(trainer)
        assert gap(probe_sampler(client.create_sampling_client(imported.path)), probe(trainer)) < 1e-4
        second = rest.export_checkpoint(imported.path, tmp_path / "second").result()
    assert all((first / name).read_bytes() == (second / name).read_bytes() for name in FILES)


def test_the_base_model_may_be_elsewhere(command, saved, model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    command("export", saved, tmp_path / "adapter", "--base-model", moved)
    assert json.loads((tmp_path / "adapter" / FILES[0]).read_text())["base_model_name_or_path"] == str(moved)
    command("export", saved, tmp_path / "short", "--merge", "--base-model", moved, "--dtype=bfloat16")
    assert {each.dtype for each in load_file(tmp_path / "short/model.safetensors").values()} == {torch.bfloat16}


def test_a_failed_export_leaves_nothing(command, client, saved, tmp_path):
    other, out = save_tiny_model("gpt2", tmp_path / "gpt2", tokenizer=False), tmp_path / "new" / "out"
    assert "not the adapter's base model" in command("export", saved, out, "--merge", "--base-model", other, fail=True)
    assert "--base-model" in command("export", saved, out, "--merge", "--base-model", tmp_path, fail=True)
    assert "for a merged model" in command("export", saved, out, "--dtype=float16", fail=True)
    with pytest.raises(NotFoundError, match="no checkpoint"):
        client.create_rest_client().export_checkpoint(f"{saved}-not", out).result()
    assert not out.parent.exists()


def test_an_export_overwrites_nothing(command, saved, tmp_path):
    (mine := tmp_path / FILES[0]).write_text("mine")
    assert f"already holds '{FILES[0]}'" in command("export", saved, tmp_path, fail=True)
    assert "it is a file" in command("export", saved, mine, fail=True)
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "mine")


def test_merging_names_the_extra_it_needs(command, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("tinsmith.extras.find_spec", lambda name: None)
    assert "'.[recipes]'" in command("export", saved, tmp_path, "--merge", fail=True)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_the_manuals_examples(service, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = samples("checkpoints.md", "sh", service).replace("tinsmith://RUN/weights/NAME", saved)
    *_, imported = (tinsmith_command(service, *arguments) for arguments in commands(script))
    assert imported.endswith("/weights/imported")
    exec(samples("checkpoints.md", "python", service), names := {})
    assert gap(stock_logprobs(names["model"]), stock_logprobs(load("model"))) < 1e-4
