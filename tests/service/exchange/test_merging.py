"""A merged model is its base model's own files, with the adapter added and nothing else changed."""

import json
import os
import stat

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from tests.support.adapters import Converter, gap, load, load_classifier, stock_logprobs, with_adapter
from tests.support.engines import random_run
from tests.support.families import FAMILIES
from tests.support.models import EOS, save_tiny_model
from tests.support.needs import slow
from tests.support.services import PROBE
from tinsmith.errors import BadRequestError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
IGNORED = {"mtp.fc.weight": torch.arange(6.0).view(2, 3).bfloat16(), "mtp.counts": torch.arange(3)}


def read(file):
    return json.loads(file.read_text())


def edit(file, **changes):
    file.write_text(json.dumps((read(file) if file.exists() else {}) | changes))


def tensors_in(folder):
    return {key: tensor for file in folder.glob("model*.safetensors") for key, tensor in load_file(file).items()}


def reshard(folder, tensors):
    """In turns, so that the tensors of one layer, and a weight and its scales, lie in different files."""
    (folder / SINGLE).unlink()
    files = {key: f"model-{number % 3}.safetensors" for number, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, folder / file, {"format": "pt"})
    edit(folder / INDEX, metadata={}, weight_map=files)


def merged_run(base, folder, spec=None, **options):
    """Our logprobs, and the merged model's folder."""
    converter = Converter(base)
    lora_run = random_run(converter.engine, **spec or {})
    adapter = converter.export(lora_run, folder / "adapter")
    return converter.logprobs(lora_run), converter.merge(adapter, folder / "merged", **options)


def load_own(family, folder):
    model, report = family.stock.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not (report["missing_keys"] or report["mismatched_keys"]), report
    return model


@pytest.mark.parametrize(
    "name", ["qwen3_5", *slow("qwen3_5_moe", "qwen3_vl_moe", "kimi_k2_5", "nemotron_h_moe", "llama4", "gemma3")]
)
def test_every_tensor_keeps_its_name_layout_and_file(name, tmp_path):
    family, base = FAMILIES[name], tmp_path / "base"
    family.save(base)
    before = tensors_in(base) | IGNORED
    if name == "qwen3_vl_moe":  # As published, which transformers reads but does not write.
        before |= {key: each.mT.contiguous() for key, each in before.items() if ".experts." in key}
    reshard(base, before)
    edit(base / "preprocessor_config.json", patch_size=4)
    edit(base / "trainer_state.json", step=1)

    ours, merged = merged_run(base, tmp_path, {"train_unembed": False})
    after = tensors_in(merged)
    assert gap(stock_logprobs(load_own(family, merged)), ours) < 1e-4
    assert {key: each.shape for key, each in after.items()} == {key: each.shape for key, each in before.items()}
    changed = [key for key in before if not torch.equal(after[key], before[key].to(after[key].dtype))]
    assert changed and not [key for key in changed if "vis" in key or "mtp" in key or "embed" in key]
    assert after["mtp.counts"].dtype == torch.int64
    assert read(merged / INDEX)["weight_map"] == read(base / INDEX)["weight_map"]

    assert {file.name for file in base.iterdir()} - {file.name for file in merged.iterdir()} == {"trainer_state.json"}
    for file in ("preprocessor_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (merged / file).read_bytes() == (base / file).read_bytes()
    assert read(merged / "config.json") == json.loads((base / "config.json").read_text().replace("bfloat16", "float32"))


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", *slow("deepseek_v3_fp8", "ministral3_fp8")])
def test_a_quantized_base_is_unpacked(name, tmp_path):
    family, base = FAMILIES[name], tmp_path / "base"
    family.save(base)
    ignored = {"mtp.fc.weight": torch.ones(2, 3).to(torch.float8_e4m3fn), "mtp.fc.weight_scale_inv": torch.tensor(0.5)}
    reshard(base, tensors_in(base) | ignored)
    ours, merged = merged_run(base, tmp_path)
    assert gap(stock_logprobs(load_own(family, merged)), ours) < 1e-4
    assert "quantization_config" not in (merged / "config.json").read_text()
    after = tensors_in(merged)
    assert {each.dtype for each in after.values()} == {torch.float32}
    assert not [key for key in after if key.endswith(("_scale_inv", "_scales", "_blocks", "activation_scale"))]
    assert torch.equal(after["mtp.fc.weight"], torch.full((2, 3), 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "head"), [("qwen3_5", "lm_head"), ("gemma3", "language_model.lm_head")])
def test_a_wrapper_is_untied(name, head, tmp_path):
    base = tmp_path / "base"
    ours, merged = merged_run(FAMILIES[name].save(base), tmp_path, {"train_unembed": True})
    assert tensors_in(merged).keys() - tensors_in(base).keys() == {f"{head}.weight"}
    for model in (load_own(FAMILIES[name], merged), load(merged)):
        assert not model.config.tie_word_embeddings
        assert gap(stock_logprobs(model), ours) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_scalar_head_on_a_wrapper(name, tmp_path):
    converter = Converter(FAMILIES[name].save(tmp_path / "base"))
    lora_run = random_run(converter.engine, scalar_head=True)
    adapter = converter.export(lora_run, tmp_path / "adapter")
    ids = torch.tensor(PROBE[None])
    language = with_adapter(FAMILIES[name].model(), converter.export(random_run(converter.engine), tmp_path / "lm"))
    expected = language(input_ids=ids, output_hidden_states=True).hidden_states[-1][0, -1] @ lora_run.state.adapter.head
    merged = converter.merge(adapter, tmp_path / "merged")
    assert read(merged / "config.json")["architectures"] == [type(load_classifier(merged)).__name__]
    for model in (with_adapter(load_classifier(converter.base).float(), adapter), load_classifier(merged)):
        assert model(input_ids=ids).logits.item() == pytest.approx(expected.item(), abs=1e-4)
    assert torch.equal(converter.imported(adapter).state.adapter.flat, lora_run.state.adapter.flat)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    converter = Converter(model)
    return converter, converter.export(random_run(converter.engine), tmp_path_factory.mktemp("export") / "adapter")


def test_the_template_and_end_tokens_reach_every_reader(exported, tmp_path):
    (converter, adapter), base = exported, tmp_path / "base"
    save_tiny_model("llama", base)
    (base / "generation_config.json").unlink()
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("old")
    for file in ("tokenizer_config.json", "chat_template.json"):
        edit(base / file, chat_template="old")
    merged = converter.merge(adapter, tmp_path / "merged", base, template="new", end_tokens=[EOS, 7])
    assert AutoTokenizer.from_pretrained(merged).chat_template == "new"
    assert {read(merged / file)["chat_template"] for file in ("tokenizer_config.json", "chat_template.json")} == {"new"}
    generation = GenerationConfig.from_pretrained(merged)
    assert (generation.eos_token_id, generation.bos_token_id) == ([EOS, 7], 256)
    kept = converter.merge(adapter, tmp_path / "kept", base)
    assert AutoTokenizer.from_pretrained(kept).chat_template["tool_use"] == "old"


def test_what_a_16_bit_base_keeps_in_float32_stays_so(exported, tmp_path):
    (converter, adapter), base = exported, tmp_path / "base"
    save_tiny_model("llama", base)
    save_file({key: t if "norm" in key else t.bfloat16() for key, t in tensors_in(base).items()}, base / SINGLE)
    after = tensors_in(converter.merge(adapter, tmp_path / "merged", base, dtype="float16"))
    assert all(each.dtype == (torch.float32 if "norm" in key else torch.float16) for key, each in after.items())


def test_a_base_that_cannot_be_merged_into_is_refused(exported, tmp_path):
    converter, adapter = exported
    changes = [({"num_hidden_layers": 1}, "no layer model.layers.1"), ({"intermediate_size": 40}, "does not fit")]
    for number, (change, complaint) in enumerate(changes):
        with pytest.raises(BadRequestError, match=complaint):
            converter.merge(adapter, tmp_path / "out", save_tiny_model("llama", tmp_path / str(number), **change))
    save_tiny_model("llama", base := tmp_path / "base")
    edit(base / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(BadRequestError, match="quantized with awq"):
        converter.merge(adapter, tmp_path / "out", base)
    (base / SINGLE).unlink()
    edit(base / INDEX, weight_map={"model.norm.weight": f"../0/{SINGLE}"})
    with pytest.raises(BadRequestError, match="is not in its folder"):
        converter.merge(adapter, tmp_path / "out", base)


@pytest.mark.parametrize("merge", [False, True])
def test_files_get_the_mode_of_the_umask(new_run, client, tmp_path, merge):
    path = new_run().save_state("s").result().path
    before = os.umask(0o027)
    try:
        folder = client.create_rest_client().export_checkpoint(path, tmp_path / "out", merge=merge).result()
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o640}
