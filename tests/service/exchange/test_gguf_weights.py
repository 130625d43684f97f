"""The real llama.cpp and Ollama give our logprobs from a GGUF file, and what they would compute wrongly is refused."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import Converter, gap
from tests.support.engines import random_run
from tests.support.families import BODY, FAMILIES, QWEN_TOWER, SHARED_EXPERT, TIED, Family, rope, wrapped, yarn
from tests.support.gguf_runners import llama_server, ollama_server
from tests.support.models import VOCAB, save_tiny_model
from tests.support.services import PROBE
from tinsmith._gguf import GgufExport
from tinsmith.errors import BadRequestError
from tinsmith.v1.text_pb2 import ChatFormat
from tinsmith_service.core.exchange.to_peft import CONFIG, WEIGHTS

QWEN_2_5_VL = wrapped(BODY | TIED | rope(mrope_section=[4, 2, 2]), QWEN_TOWER | {"fullatt_block_indexes": [0]})
MODELS = FAMILIES | {
    "qwen2_moe": Family("Qwen2 MoE", "Qwen/Qwen1.5-MoE-A2.7B", "Qwen2MoeForCausalLM", BODY | SHARED_EXPERT),
    "qwen2_5_vl": Family(
        "Qwen2.5-VL", "Qwen/Qwen2.5-VL-3B-Instruct", "Qwen2_5_VLForConditionalGeneration", QWEN_2_5_VL
    ),
}
TEXT = "Tin is a soft, silvery metal that"
SQUARE = {"linear_key_head_dim": 16}
CASES = {
    "llama3": ("llama3", {}),
    "biases": ("llama3", {"attention_bias": True, "mlp_bias": True}),
    "wide heads": ("llama3", {"head_dim": 32}),
    "linear": ("llama3", rope("linear", factor=4.0)),
    "yarn": ("qwen2_5", yarn()),
    "padded vocabulary": ("qwen3", {"vocab_size": 320}),
    "mistral": ("mistral", {"sliding_window": 64}),
    **{name: (name, {}) for name in ("mixtral", "qwen2_moe", "qwen3_fp8", "qwen3_moe")},
    **{name: (name, {}) for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    **{name: (name, SQUARE) for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe")},
}


def write_gguf(base, adapter, file, dtype):
    config = json.loads((adapter / CONFIG).read_text())
    GgufExport(str(base), None, ChatFormat()).write(config, adapter / WEIGHTS, file, dtype, {})
    return file


def exported(base, folder, dtype="float32", **spec):
    """Our logprobs with and without a random adapter, and the file."""
    converter = Converter(base)
    lora_run = random_run(converter.engine, **spec)
    file = write_gguf(base, converter.export(lora_run, folder / "adapter"), folder / "model.gguf", dtype)
    return converter.logprobs(lora_run), converter.logprobs(random_run(converter.engine, size=0)), file


def their_logprobs(file, size=VOCAB):
    with llama_server(file) as server:
        return [server.next_logprobs(PROBE[:end], size)[PROBE[end]] for end in range(1, len(PROBE))]


def tensor_types(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_and_ollama_give_our_logprobs(case, tmp_path):
    name, changes = CASES[case]
    size = changes.get("vocab_size", VOCAB)
    ours, untrained, file = exported(MODELS[name].save(tmp_path / "base", **changes), tmp_path)
    assert gap(ours, untrained) > 0.05
    assert gap(their_logprobs(file, size), ours) < 1e-3

    # Ollama has its own code for several of these families, takes only text, and caches in float16.
    (tmp_path / "Modelfile").write_text(f"FROM ./{file.name}")
    with llama_server(file) as server:
        expected = np.sort(server.next_logprobs(server.tokenize(TEXT), size))[:-6:-1]
    with ollama_server(tmp_path / "ollama") as ollama:
        ollama.create("tiny", tmp_path / "Modelfile")
        assert gap(ollama.top_logprobs("tiny", TEXT, 5), expected) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("unembed", [False, True])
def test_a_tied_unembedding_is_written_only_if_it_was_trained(model, tmp_path, unembed):
    ours, _, file = exported(model, tmp_path, train_unembed=unembed)
    assert ("output.weight" in tensor_types(file)) == unembed
    assert gap(their_logprobs(file), ours) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "kind", "bound"), [("float16", "F16", 0.02), ("bfloat16", "BF16", 0.1), ("q8_0", "Q8_0", 0.2)]
)
def test_lower_precisions(tmp_path, dtype, kind, bound):
    ours, _, file = exported(FAMILIES["qwen3_moe"].save(tmp_path / "base", num_experts_per_tok=8), tmp_path, dtype)
    types = tensor_types(file)
    assert {types["token_embd.weight"], types["blk.0.ffn_up_exps.weight"]} == {kind}
    assert {types["blk.0.ffn_gate_inp.weight"], types["output_norm.weight"]} == {"F32"}
    assert types["blk.0.ffn_down_exps.weight"] == kind.replace("Q8_0", "F16"), "its rows are not whole blocks"
    assert gap(their_logprobs(file), ours) < bound


@pytest.mark.slow
def test_a_base_with_wrong_weights_is_refused(model, tmp_path):
    converter, base = Converter(model), tmp_path / "base"
    adapter = converter.export(random_run(converter.engine), tmp_path / "adapter")
    save_tiny_model("llama", base)
    tensors, norm, embedding = load_file(base / "model.safetensors"), "model.norm.weight", "model.embed_tokens.weight"
    for changed, complaint in [
        ({key: each for key, each in tensors.items() if key != norm}, f"lacks {norm}"),
        (tensors | {norm: torch.ones(3)}, r"has the shape \[3\]"),
        (tensors | {embedding: tensors[embedding] * 1e6}, "not finite as F16"),
    ]:
        save_file(changed, tmp_path / "changed")
        (tmp_path / "changed").replace(base / "model.safetensors")
        with pytest.raises(BadRequestError, match=complaint):
            write_gguf(base, adapter, tmp_path / "model.gguf", "float16")


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("gemma2", {}, "its family is gemma2, and Tinsmith converts only llama, mistral"),
        ("llama3", {"model_type": "unheard_of"}, "its family is unheard_of"),
        ("llama3", rope("dynamic", factor=2.0), "its rope scaling is dynamic"),
        ("llama3", {"hidden_act": "gelu"}, "its hidden_act is gelu"),
        ("llama3", {"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ("qwen3", yarn(beta_fast=16), "its beta_fast is 16"),
        ("qwen3", {"attention_bias": True}, "its attention_bias is True"),
        ("qwen3_moe", {"norm_topk_prob": False}, "its norm_topk_prob is False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "its mlp_only_layers is"),
        ("qwen3_next", {}, "its linear_value_head_dim is 16"),
        ("qwen3_next", {"layer_types": ["full_attention", "linear_attention", "linear_attention"]}, "its layer_types"),
        ("llama3", {}, "no tokenizer|cannot load the base model"),
    ],
)
def test_the_config_is_enough_to_refuse_a_model(tmp_path, name, changes, complaint):
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES[name].config().to_dict() | changes))
    with pytest.raises(BadRequestError, match=complaint):
        GgufExport(str(tmp_path), None, ChatFormat())


@pytest.mark.slow
def test_the_context_ends_where_a_sliding_window_would_begin(tmp_path):
    file = exported(FAMILIES["mistral"].save(tmp_path / "base"), tmp_path)[2]
    assert gguf.GGUFReader(file).fields["llama.context_length"].contents() == 5
