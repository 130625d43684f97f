"""What makes a model another one, and who may take its name."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import byte_tokenizer, pieces_tokenizer, save_tiny_model
from tinsmith_worker.engine import EngineError
from tinsmith_worker.engine.model.loading import load_tokenizer
from tinsmith_worker.identity import parts, weights
from tinsmith_worker.identity.parts import Files, differences, identify


def identity_of(folder, recorded=None, quantize=None):
    files = Files.read(str(folder), None)
    return identify(files, files.digest(recorded), load_tokenizer(str(folder)), None, quantize)


@pytest.fixture
def folder(model, tmp_path):
    return Path(shutil.copytree(model, tmp_path / "model"))


def edit(file, drop=(), **changes):
    content = {name: value for name, value in json.loads(file.read_text()).items() if name not in drop}
    file.write_text(json.dumps(content | changes))


def resave(folder, dtype=torch.float32, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, **options)


def as_transformers_4_wrote_it(folder):
    older = {"rope_theta": 10000, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.44.0"}
    edit(folder / "config.json", drop=["rope_parameters", "dtype", "mlp_bias"], _name_or_path="elsewhere", **older)


def nudge_one_value(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][201, 17] *= 1.02
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def swap_two_tensors(folder):
    tensors, (first, second) = (
        load_file(folder / "model.safetensors"),
        (f"model.layers.{n}.mlp.up_proj.weight" for n in "01"),
    )
    tensors[first], tensors[second] = tensors[second], tensors[first]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def swap_two_tokens(folder):
    rules = json.loads((folder / "tokenizer.json").read_text())["model"]
    rules["vocab"] |= {"a": rules["vocab"]["b"], "b": rules["vocab"]["a"]}
    edit(folder / "tokenizer.json", model=rules)


SAME = {
    "readme": lambda folder: (folder / "README.md").write_text("A model."),
    "shards": lambda folder: resave(folder, max_shard_size="20KB"),
    "bfloat16": lambda folder: resave(folder, torch.bfloat16),
    "older config": as_transformers_4_wrote_it,
    "settings without effect": lambda folder: edit(folder / "config.json", use_cache=False, attention_dropout=0.1),
    "tokenizer saved again": lambda folder: AutoTokenizer.from_pretrained(folder).save_pretrained(folder),
    "tokenizer's padding": lambda folder: edit(folder / "tokenizer_config.json", padding_side="left"),
}
OTHER = {
    "one value": (nudge_one_value, "its weights"),
    "two tensors": (swap_two_tensors, "its weights"),
    "rope": (
        lambda folder: edit(folder / "config.json", drop=["rope_parameters"], rope_theta=5e5),
        "its config (rope_parameters.rope_theta is 500000, not 10000)",
    ),
    "untied": (
        lambda folder: edit(folder / "config.json", tie_word_embeddings=False),
        "its config (tie_word_embeddings is false, not true)",
    ),
    "two tokens": (swap_two_tokens, "its tokenizer"),
    "end token": (lambda folder: edit(folder / "tokenizer_config.json", eos_token="<|start|>"), "its tokenizer"),
    "template": (lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"), "its chat template"),
    "no tokenizer": (
        lambda folder: [file.unlink() for file in folder.glob("tokenizer*")],
        "its tokenizer (none can be loaded)",
    ),
}


@pytest.mark.parametrize("change", SAME)
def test_the_same_model_in_other_files(folder, change):
    recorded = identity_of(folder)
    SAME[change](folder)
    assert differences(recorded, identity_of(folder, recorded)) == []


@pytest.mark.parametrize("change", OTHER)
def test_another_model_is_told_by_the_part_that_differs(folder, change):
    recorded, (make, named) = identity_of(folder), OTHER[change]
    make(folder)
    assert differences(recorded, found := identity_of(folder, recorded)) == [named]
    assert found["id"] != recorded["id"]


def test_the_same_files_are_the_same_however_transformers_reads_them(folder):
    files = Files.read(str(folder), None)
    first, second = (identify(files, "w", read_as(), None) for read_as in (byte_tokenizer, pieces_tokenizer))
    assert first["tokenizer"] != second["tokenizer"]
    assert (differences(first, second), first["id"]) == ([], second["id"])


def test_a_model_may_gain_a_tokenizer(model, tmp_path):
    assert differences(identity_of(save_tiny_model("llama", tmp_path, tokenizer=False)), identity_of(model)) == []


def test_weights_are_read_again_only_if_their_files_have_changed(folder, monkeypatch):
    recorded, file = identity_of(folder), folder / "model.safetensors"
    monkeypatch.setattr(parts, "digest_weights", lambda _: "read again")
    assert identity_of(folder, recorded) == recorded
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-2, os.SEEK_END)
        stream.write(b"\1\1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `rsync --inplace --times` leaves it.
    assert identity_of(folder, recorded)["weights"] == "read again"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_values_are_rounded_as_torch_does_in_every_piece(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(weights, "PIECE_VALUES", 1000)
    monkeypatch.setattr(weights, "READ_VALUES", 300)

    def digest(tensor):
        save_file({"w": tensor, "count": torch.arange(3)}, tmp_path / "file")
        return weights.digest_weights([tmp_path / "file"])

    values = torch.randn(4321, generator=torch.Generator().manual_seed(0)).to(dtype)
    values[:2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # Ties, which go down and up.
    digests = {digest(values), digest(values.bfloat16())}
    assert len(digests) == 1
    digests |= {digest(values.index_fill(0, torch.tensor(at), 9)) for at in (0, 999, 1000, 4320)}
    assert len(digests) == 5


def test_the_digest_of_given_weights_never_changes(tmp_path):
    """Every service would refuse its own models."""
    save_file({"w": (torch.arange(2**24 + 5) % 251).bfloat16(), "b": torch.eye(2)}, tmp_path / "file")
    assert weights.digest_weights([tmp_path / "file"])[:16] == "f056c2c48900f006"


def test_a_damaged_file_is_named(folder):
    os.truncate(folder / "model.safetensors", 10_000)
    with pytest.raises(EngineError, match=r"cannot read .*model\.safetensors"):
        identity_of(folder)


def test_quantization_is_part_of_the_identity(folder):
    plain, small = identity_of(folder), identity_of(folder, quantize="int4")
    assert differences(plain, small) == ["its quantization (--quantize is int4, not unset)"]
    assert plain["id"] != small["id"]
    assert not differences({name: value for name, value in plain.items() if name != "quantize"}, plain)
