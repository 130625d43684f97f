"""Which layers take adapters, on the families' own architectures."""

import re

import peft
import pytest
import torch
import transformers as hf

from tests.support.engines import decode_state, encode_state
from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import Adapter, EngineError, LoraSpec, TrainState
from tinsmith_worker.engine.lora.adapter import Layout
from tinsmith_worker.engine.lora.sites import find_sites

QKVO = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
LATENT = "self_attn.q_a_proj self_attn.q_b_proj self_attn.kv_a_proj_with_mqa self_attn.kv_b_proj self_attn.o_proj"
DELTA_NET = " ".join(
    f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
)
TWO = {"num_hidden_layers": 2}
GEMMA_EXTRAS = "per_layer_input_gate per_layer_projection per_layer_model_projection"


def gated(block):
    return f"{block}.gate_proj {block}.up_proj {block}.down_proj"


def stacks(block):
    return f"{block}experts.gate_up_proj {block}experts.down_proj"


MODELS = {
    "deepseek_v3": (
        TWO | {"first_k_dense_replace": 1},
        LATENT,
        f"{gated('mlp')} {stacks('mlp.')} {gated('mlp.shared_experts')}",
    ),
    "falcon": (TWO, "self_attention.query_key_value self_attention.dense", "mlp.dense_h_to_4h mlp.dense_4h_to_h"),
    "falcon_h1": (TWO, f"{QKVO} mamba.in_proj", gated("feed_forward")),
    # With as many experts as the per-layer input is wide, so that widths alone do not show the router.
    "gemma4_text": (
        TWO | {"enable_moe_block": True, "num_experts": 256, "top_k_experts": 2, "moe_intermediate_size": 8},
        QKVO,
        f"{gated('mlp')} {stacks('')} {GEMMA_EXTRAS}",
    ),
    "glm4_moe": (TWO, QKVO, f"{gated('mlp')} {stacks('mlp.')} {gated('mlp.shared_experts')}"),
    "gpt2": (TWO, "attn.c_attn attn.c_proj", "mlp.c_fc mlp.c_proj"),
    "granitemoehybrid": (
        TWO,
        "mamba.in_proj mamba.out_proj",
        f"{stacks('block_sparse_moe.')} shared_mlp.input_linear shared_mlp.output_linear",
    ),
    "hunyuan_v1_moe": (TWO | {"head_dim": 64, "num_experts": 4}, QKVO, f"{stacks('mlp.')} {gated('mlp.shared_mlp')}"),
    "jamba": (
        {"num_hidden_layers": 5},
        f"{QKVO} mamba.in_proj mamba.x_proj mamba.out_proj",
        f"{gated('feed_forward')} {stacks('feed_forward.')}",
    ),
    "jetmoe": (TWO, "self_attention.kv_proj", ""),
    "lfm2_moe": (
        TWO | {"layer_types": ["conv", "conv"], "num_dense_layers": 1},
        "conv.in_proj conv.out_proj",
        f"feed_forward.w1 feed_forward.w2 feed_forward.w3 {stacks('feed_forward.')}",
    ),
    "llama4_text": (TWO, QKVO, f"{stacks('feed_forward.')} {gated('feed_forward.shared_expert')}"),
    "mamba2": (TWO, "mixer.in_proj", ""),
    "nemotron_h": (
        {"hybrid_override_pattern": "ME*-", "n_routed_experts": 8, "moe_latent_size": 8},
        "mixer.in_proj mixer.q_proj mixer.k_proj mixer.v_proj mixer.o_proj",
        "mixer.up_proj mixer.down_proj mixer.experts.up_proj mixer.experts.down_proj mixer.fc1_latent_proj "
        "mixer.fc2_latent_proj mixer.shared_experts.up_proj mixer.shared_experts.down_proj",
    ),
    "opt": (TWO, "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj", "fc1 fc2"),
    "phimoe": (TWO, QKVO, stacks("mlp.")),
    "qwen3_5_moe_text": (
        {"num_hidden_layers": 4, "num_experts": 512, "shared_expert_intermediate_size": 512},
        f"{QKVO} {DELTA_NET}",
        f"{stacks('mlp.')} {gated('mlp.shared_expert')}",
    ),
}
"""Each model type's settings, and the attention and MLP layers that a new run trains."""


def outline(model_type):
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type, **MODELS[model_type][0]))


@pytest.mark.parametrize("model_type", MODELS)
def test_a_new_run_trains_these_layers(model_type):
    found = {"attn": set(), "mlp": set(), "unembed": set()}
    for site in Layout(LoraSpec(8), find_sites(outline(model_type))).sites:
        found[site.part].add(re.sub(r"^.*\.\d+\.|^model\.", "", site.name))
    _, attn, mlp = MODELS[model_type]
    assert found == {"attn": set(attn.split()), "mlp": set(mlp.split()), "unembed": {"lm_head"}}


@pytest.mark.parametrize("model_type", ["falcon", "falcon_h1", "jamba", "mamba2", "nemotron_h"])
def test_peft_accepts_them(model_type):
    sites = Layout(LoraSpec(8, train_unembed=False), find_sites(model := outline(model_type))).sites
    targets = {"target_modules": [], "target_parameters": []}
    for site in sites:
        targets["target_parameters" if site.experts else "target_modules"].append(site.name)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**targets), low_cpu_mem_usage=True)
    assert sum("lora_A" in name for name, _ in adapted.named_parameters()) == len(sites)


def test_a_linear_layer_that_computes_something_else_is_reported(caplog):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(torch.nn.Linear):
        pass

    first, second = (layer := (model := outline("opt")).model.decoder.layers[0]).fc1, layer.fc2
    first.__class__, second.__class__ = Doubling, Renamed
    modules = [model.get_submodule(site.name) for site in find_sites(model)]
    assert first not in modules and second in modules
    assert "Doubling cannot take adapters" in caplog.text and "Renamed" not in caplog.text


SITES = [Site("q", "attn", 6, 5), Site("experts", "mlp", 6, 7, (3,)), Site("r", "router", 6, 3, in_new_runs=False)]


@pytest.mark.parametrize(
    ("spec", "ranks"),
    [
        (LoraSpec(32), (32, 4, 0)),
        (LoraSpec(4), (4, 1, 0)),
        (LoraSpec(4, expert_rank=3), (4, 3, 0)),
        (LoraSpec(4, expert_rank=0), (4, 0, 0)),
        (LoraSpec(4, train_attn=False), (0, 1, 0)),
    ],
)
def test_experts_have_their_own_rank(spec, ranks):
    assert Layout(spec, SITES).ranks == ranks


def test_a_state_keeps_its_own_sites_and_ranks():
    layout = Layout(LoraSpec(4), SITES, [0, 3, 2])
    stored = encode_state(TrainState(adapter := Adapter(layout, torch.randn(layout.size))), {})
    state, _ = decode_state(stored, SITES, adapter.flat.device)
    assert state.adapter.layout.ranks == (0, 3, 2) and torch.equal(state.adapter.flat, adapter.flat)
    for sites in (SITES[:1], SITES[:2]):
        with pytest.raises(EngineError, match="made for another model"):
            decode_state(stored, sites, adapter.flat.device)
