"""Current model families as tiny random models, saved the way their real checkpoints are.

`FAMILIES[name].save(folder)` writes a checkpoint, and `.model()` gives the same model in float32. Each has the class,
the tensor names, the tied embeddings and the storage format of the checkpoint in its `like`.
"""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.models import CONTEXT, EOS, VOCAB, byte_tokenizer

FP8_BLOCK = 16
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Family:
    title: str
    like: str
    """A real checkpoint."""
    architecture: str
    settings: dict
    storage: str = "bfloat16"
    stacked: bool = False
    """Whether the checkpoint stacks experts that transformers would write one by one."""
    frozen: tuple[str, ...] = ()
    """The matrices of its token mixers that take no adapter."""
    path: str = "fast"
    ranks: bool = True
    """Whether it runs on several ranks."""

    @property
    def available(self):
        """Older releases of transformers lack some."""
        return hasattr(hf, self.architecture)

    @property
    def stock(self):
        return getattr(hf, self.architecture)

    def config(self, **changes):
        """`changes` are made to the text model's settings."""
        settings = copy.deepcopy(self.settings)
        settings.get("text_config", settings).update(changes)
        return self.stock.config_class(**settings)

    def model(self, **changes):
        """The same weights on every call, which are exactly those that a saved checkpoint stands for."""
        model = self._unquantized(changes)
        for name, weight in model.named_parameters():
            if self._is_packed(name, weight):
                weight.data.copy_(PACKERS[self.storage](name, weight.data)[1])
        return model

    def save(self, folder, **changes):
        folder, model = Path(folder), self._unquantized(changes)
        model.save_pretrained(folder, save_original_format=not self.stacked)
        byte_tokenizer().save_pretrained(folder)
        tensors = {}
        for name, weight in load_file(folder / "model.safetensors").items():
            # transformers writes Kimi's text layers under the name of its tower's.
            name = name.replace("language_model.model.blocks.", "language_model.model.layers.")
            packed = self._is_packed(name, weight)
            tensors |= PACKERS[self.storage](name, weight)[0] if packed else {name: weight.bfloat16()}
        if self.architecture.startswith(("Qwen3_5", "Qwen3Next")):  # A head for speculative decoding, never loaded.
            tensors["mtp.fc.weight"] = torch.ones(64, 128, dtype=torch.bfloat16)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text().replace('"dtype": "float32"', '"dtype": "bfloat16"'))
        if self.storage in PACKERS:
            config["quantization_config"] = QUANTIZATION[self.storage]
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        return str(folder)

    def _unquantized(self, changes):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = self.stock._from_config(self.config(**changes), attn_implementation="eager").eval()
            for name, tensor in model.state_dict().items():
                if tensor.is_floating_point() and tensor.isfinite().all():
                    tensor.copy_(_telling(name, tensor).bfloat16())
        return model

    def _is_packed(self, name, weight):
        return self.storage in PACKERS and weight.dim() > 1 and re.search(PACKED[self.storage], name)


def _telling(name, tensor):
    """Values under which a mistake shows. A new model's norms are all 1, its biases 0 and its attention flat."""
    noise = torch.randn(tensor.shape)
    if name.endswith("A_log"):  # From heads that remember a whole prompt to heads that forget in a few tokens.
        return torch.linspace(-3, 0.5, tensor.numel()).view_as(tensor) + 0.1 * noise
    if name.endswith(("dt_bias", "dt_proj.bias")):
        return 0.5 * noise - 1
    if name.endswith("sinks"):
        return noise
    if "conv" in name and tensor.dim() == 3:
        return 0.5 * noise
    if tensor.dim() < 2 or "bias" in name:
        return tensor + 0.15 * noise
    return 0.12 * noise


def _fp8_blocks(name, weight):
    """Each packer gives the tensors to store and the weight that they stand for. The last blocks may be ragged."""
    rows, columns = weight.shape[-2:]
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
    scales = peaks / 448
    spread = scales.repeat_interleave(FP8_BLOCK, -2).repeat_interleave(FP8_BLOCK, -1)[..., :rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


def _fp8_tensor(name, weight):
    scale = (weight.abs().max() / 440).bfloat16()
    codes = (weight / scale.float()).to(torch.float8_e4m3fn)
    activations = {name.removesuffix("weight") + "activation_scale": torch.tensor(0.02).bfloat16()}
    return {name: codes, f"{name}_scale_inv": scale, **activations}, codes.float() * scale.float()


def _mxfp4(name, weight):
    groups = weight.mT.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((groups / exponents.exp2())[..., None] - E2M1).abs().argmin(-1)
    stored = {
        f"{name}_blocks": (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).contiguous(),
        f"{name}_scales": (exponents[..., 0] + 127).to(torch.uint8).contiguous(),
    }
    return stored, (E2M1[codes] * exponents.exp2()).flatten(-2).mT


PACKERS = {"FP8 in blocks": _fp8_blocks, "FP8 by tensor": _fp8_tensor, "MXFP4": _mxfp4}
PACKED = {
    "FP8 in blocks": r"layers\..*(_proj(_with_mqa|_qkv|_z)?|\.w[123])(\.weight)?$",
    "FP8 by tensor": r"language_model.*_proj\.weight$",
    "MXFP4": r"experts\.\w+_proj$",
}
QUANTIZATION = {
    "FP8 in blocks": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
    },
    "FP8 by tensor": {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    },
    "MXFP4": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}

TOKENS = {"vocab_size": VOCAB, "eos_token_id": EOS, "bos_token_id": 256, "pad_token_id": 256}
BODY = TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
WIDE_HEADS = BODY | {"head_dim": 32}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
QWEN_EXPERTS = EXPERTS | {"num_experts": 8}
GROUPED_EXPERTS = EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
SHORT_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50000.0, **settings}}


def yarn(**settings):
    return rope("yarn", factor=16.0, original_max_position_embeddings=CONTEXT // 16, **settings)


def wrapped(text, vision, **settings):
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    return {"text_config": text, "vision_config": vision} | tied | settings


TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
}
QWEN_VL_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0]}
GEMMA_4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 8}

LLAMA_3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
LLAMA_4 = {
    "intermediate_size": 48,
    "intermediate_size_mlp": 96,
    "num_hidden_layers": 3,
    "num_local_experts": 4,
    "moe_layers": [0, 2],
    "no_rope_layers": [1, 0, 1],
    "attention_chunk_size": 12,
    "floor_scale": 8,
}
LLAMA_4_TOWER = PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
QWEN_3 = WIDE_HEADS | rope()
QWEN_3_MOE = QWEN_3 | QWEN_EXPERTS | {"norm_topk_prob": True}
QWEN_VL = rope(mrope_section=[6, 5, 5], mrope_interleaved=True)
QWEN_3_5 = WIDE_HEADS | DELTA_NET | rope(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}
QWEN_3_5_MOE = wrapped(QWEN_3_5 | SHARED_EXPERT | UNTIED, QWEN_TOWER)
GEMMA = WIDE_HEADS | SLIDING | TIED
SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": SLIDING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 16,
}
GEMMA_4 = GEMMA | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0}
GEMMA_4_LARGE = GEMMA_4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 48}
MINISTRAL_3 = wrapped(
    WIDE_HEADS | TIED | {"model_type": "ministral3"} | yarn(llama_4_scaling_beta=0.1, mscale=1.0, mscale_all_dim=1.0),
    PATCHES | {"model_type": "pixtral", "head_dim": 8},
)
GPT_OSS = WIDE_HEADS | SLIDING | LOCAL_EXPERTS | yarn(truncate=False) | {"swiglu_limit": 1.5}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
DEEPSEEK = BODY | LATENT | GROUPED_EXPERTS | yarn(mscale=1.0, mscale_all_dim=1.0) | {"first_k_dense_replace": 1}
LONG_ROPE = {"original_max_position_embeddings": CONTEXT // 2} | rope(
    "longrope", partial_rotary_factor=0.75, short_factor=[1.0] * 6, long_factor=[2.0] * 6
)
KIMI_TOWER = TOWER | {"patch_size": 4, "pos_emb_height": 2, "pos_emb_width": 2}
GRANITE_4 = {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "intermediate_size": 48,
    "shared_intermediate_size": 96,
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
}
NEMOTRON = {key: value for key, value in WIDE_HEADS.items() if key != "num_hidden_layers"} | {
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
}
NEMOTRON_EXPERTS = GROUPED_EXPERTS | {"hybrid_override_pattern": "ME*ME", "moe_shared_expert_intermediate_size": 96}
FALCON_H1 = {
    "mamba_d_ssm": 128,
    "mamba_n_groups": 2,
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    "lm_head_multiplier": 0.7,
    "embedding_multiplier": 2.0,
    "mlp_multipliers": [0.9, 0.6],
    "key_multiplier": 0.8,
    "attention_in_multiplier": 1.1,
    "attention_out_multiplier": 0.6,
    "ssm_multipliers": [0.7, 0.8, 0.9, 1.1, 1.2],
    "ssm_in_multiplier": 1.2,
    "ssm_out_multiplier": 0.5,
}
JAMBA = {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4}

FAMILIES = {
    "llama3": Family("Llama 3", "meta-llama/Llama-3.2-1B", "LlamaForCausalLM", BODY | TIED | LLAMA_3),
    "llama4": Family(
        "Llama 4",
        "meta-llama/Llama-4-Maverick-17B-128E",
        "Llama4ForConditionalGeneration",
        wrapped(WIDE_HEADS | UNTIED | LLAMA_4, LLAMA_4_TOWER),
        path="plain",
    ),
    "qwen2_5": Family("Qwen2.5", "Qwen/Qwen2.5-1.5B", "Qwen2ForCausalLM", BODY | TIED | rope()),
    "qwen3": Family("Qwen3", "Qwen/Qwen3-4B", "Qwen3ForCausalLM", QWEN_3 | TIED),
    "qwen3_fp8": Family("Qwen3", "Qwen/Qwen3-8B-FP8", "Qwen3ForCausalLM", QWEN_3, "FP8 in blocks"),
    "qwen3_moe": Family("Qwen3 MoE", "Qwen/Qwen3-30B-A3B", "Qwen3MoeForCausalLM", QWEN_3_MOE),
    "qwen3_next": Family(
        "Qwen3-Next",
        "Qwen/Qwen3-Next-80B-A3B-Instruct",
        "Qwen3NextForCausalLM",
        WIDE_HEADS | DELTA_NET | SHARED_EXPERT | rope(partial_rotary_factor=0.25),
    ),
    "qwen3_5": Family(
        "Qwen3.5", "Qwen/Qwen3.5-4B", "Qwen3_5ForConditionalGeneration", wrapped(QWEN_3_5 | TIED, QWEN_TOWER)
    ),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE",
        "Qwen/Qwen3.5-35B-A3B",
        "Qwen3_5MoeForConditionalGeneration",
        QWEN_3_5_MOE,
        stacked=True,
    ),
    "qwen3_5_moe_fp8": Family(
        "Qwen3.5 MoE", "Qwen/Qwen3.5-35B-A3B-FP8", "Qwen3_5MoeForConditionalGeneration", QWEN_3_5_MOE, "FP8 in blocks"
    ),
    "qwen3_vl": Family(
        "Qwen3-VL",
        "Qwen/Qwen3-VL-4B-Instruct",
        "Qwen3VLForConditionalGeneration",
        wrapped(QWEN_3 | QWEN_VL | TIED, QWEN_VL_TOWER),
    ),
    "qwen3_vl_moe": Family(
        "Qwen3-VL MoE",
        "Qwen/Qwen3-VL-30B-A3B-Instruct",
        "Qwen3VLMoeForConditionalGeneration",
        wrapped(QWEN_3_MOE | QWEN_VL | UNTIED, QWEN_VL_TOWER),
    ),
    "gemma2": Family(
        "Gemma 2",
        "google/gemma-2-2b",
        "Gemma2ForCausalLM",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 24},
    ),
    "gemma3": Family(
        "Gemma 3",
        "google/gemma-3-4b-it",
        "Gemma3ForConditionalGeneration",
        wrapped(GEMMA | {"query_pre_attn_scalar": 24}, PATCHES | {"vision_use_head": False}, mm_tokens_per_image=4),
    ),
    "gemma3n": Family(  # Without the wrapper, whose tower needs timm.
        "Gemma 3n",
        "google/gemma-3n-E2B-it",
        "Gemma3nForCausalLM",
        GEMMA | SHARED_KV | {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    ),
    "gemma4_small": Family(
        "Gemma 4 E2B and E4B",
        "google/gemma-4-E2B-it",
        "Gemma4ForConditionalGeneration",
        wrapped(GEMMA_4 | SHARED_KV | {"use_double_wide_mlp": True}, GEMMA_4_TOWER),
    ),
    "gemma4": Family(
        "Gemma 4", "google/gemma-4-31B-it", "Gemma4ForConditionalGeneration", wrapped(GEMMA_4_LARGE, GEMMA_4_TOWER)
    ),
    "gemma4_moe": Family(
        "Gemma 4 MoE",
        "google/gemma-4-26B-A4B-it",
        "Gemma4ForConditionalGeneration",
        wrapped(GEMMA_4_LARGE | GEMMA_4_EXPERTS, GEMMA_4_TOWER),
    ),
    "mistral": Family("Mistral", "mistralai/Mistral-7B-v0.1", "MistralForCausalLM", BODY | {"sliding_window": 5}),
    "ministral3": Family(
        "Ministral 3", "mistralai/Ministral-3-3B-Base-2512", "Mistral3ForConditionalGeneration", MINISTRAL_3
    ),
    "ministral3_fp8": Family(
        "Ministral 3",
        "mistralai/Ministral-3-3B-Instruct-2512",
        "Mistral3ForConditionalGeneration",
        MINISTRAL_3,
        "FP8 by tensor",
    ),
    "mixtral": Family("Mixtral", "mistralai/Mixtral-8x7B-v0.1", "MixtralForCausalLM", BODY | LOCAL_EXPERTS),
    "gpt_oss": Family("gpt-oss", "unsloth/gpt-oss-20b-BF16", "GptOssForCausalLM", GPT_OSS),
    "gpt_oss_mxfp4": Family("gpt-oss", "openai/gpt-oss-20b", "GptOssForCausalLM", GPT_OSS, "MXFP4"),
    "deepseek_v3": Family("DeepSeek V3", "unsloth/DeepSeek-V3-bf16", "DeepseekV3ForCausalLM", DEEPSEEK),
    "deepseek_v3_fp8": Family(
        "DeepSeek V3", "deepseek-ai/DeepSeek-V3.1", "DeepseekV3ForCausalLM", DEEPSEEK, "FP8 in blocks"
    ),
    "kimi_k2_5": Family(
        "Kimi K2.5",
        "moonshotai/Kimi-K2.5",
        "Kimi_K25ForConditionalGeneration",
        wrapped(DEEPSEEK | UNTIED | {"model_type": "kimi_k2", "n_group": 1}, KIMI_TOWER, projection_hidden_size=16),
    ),
    "glm4_5": Family(
        "GLM-4.5",
        "zai-org/GLM-4.5",
        "Glm4MoeForCausalLM",
        WIDE_HEADS | GROUPED_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    ),
    "glm4_7_flash": Family(
        "GLM-4.7-Flash", "zai-org/GLM-4.7-Flash", "Glm4MoeLiteForCausalLM", BODY | LATENT | GROUPED_EXPERTS
    ),
    "phi4": Family("Phi-4", "microsoft/phi-4", "Phi3ForCausalLM", BODY | rope()),
    "phi4_mini": Family("Phi-4-mini", "microsoft/Phi-4-mini-instruct", "Phi3ForCausalLM", BODY | TIED | LONG_ROPE),
    "olmo3": Family("OLMo 3", "allenai/Olmo-3-1025-7B", "Olmo3ForCausalLM", BODY | SLIDING),
    "olmo_hybrid": Family(
        "OLMo Hybrid",
        "allenai/Olmo-Hybrid-7B",
        "OlmoHybridForCausalLM",
        BODY | DELTA_NET | {"linear_num_key_heads": 4},
    ),
    "smollm3": Family(
        "SmolLM3", "HuggingFaceTB/SmolLM3-3B", "SmolLM3ForCausalLM", BODY | TIED | {"no_rope_layer_interval": 2}
    ),
    "granite4_dense": Family(
        "Granite 4",
        "ibm-granite/granite-4.0-h-micro",
        "GraniteMoeHybridForCausalLM",
        BODY | TIED | MAMBA_2 | GRANITE_4 | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "granite4": Family(
        "Granite 4 MoE",
        "ibm-granite/granite-4.0-h-tiny",
        "GraniteMoeHybridForCausalLM",
        BODY | TIED | MAMBA_2 | LOCAL_EXPERTS | GRANITE_4,
    ),
    "nemotron_h": Family(
        "Nemotron-H",
        "nvidia/NVIDIA-Nemotron-Nano-9B-v2",
        "NemotronHForCausalLM",
        NEMOTRON | {"hybrid_override_pattern": "M-*M-"},
        frozen=("mixer.out_proj",),
    ),
    "nemotron_h_moe": Family(
        "Nemotron 3 Nano",
        "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "NemotronHForCausalLM",
        NEMOTRON | NEMOTRON_EXPERTS,
        frozen=("mixer.out_proj",),
    ),
    "nemotron_h_latent_moe": Family(
        "Nemotron 3 Super",
        "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16",
        "NemotronHForCausalLM",
        NEMOTRON | NEMOTRON_EXPERTS | {"moe_latent_size": 32},
        frozen=("mixer.out_proj",),
    ),
    "falcon_h1": Family(
        "Falcon-H1",
        "tiiuae/Falcon-H1-7B-Base",
        "FalconH1ForCausalLM",
        BODY | MAMBA_2 | FALCON_H1,
        frozen=("mamba.out_proj",),
    ),
    "lfm2": Family(
        "LFM2", "LiquidAI/LFM2-1.2B", "Lfm2ForCausalLM", BODY | TIED | SHORT_CONV | {"block_multiple_of": 32}
    ),
    "lfm2_moe": Family(
        "LFM2 MoE",
        "LiquidAI/LFM2-8B-A1B",
        "Lfm2MoeForCausalLM",
        BODY | TIED | SHORT_CONV | QWEN_EXPERTS | {"num_dense_layers": 1},
    ),
    "minimax_m2": Family(
        "MiniMax-M2",
        "MiniMaxAI/MiniMax-M2",
        "MiniMaxM2ForCausalLM",
        WIDE_HEADS | LOCAL_EXPERTS | rope(partial_rotary_factor=0.5),
        "FP8 in blocks",
    ),
    "cohere2": Family(
        "Command R7B and A",
        "CohereLabs/c4ai-command-r7b-12-2024",
        "Cohere2ForCausalLM",
        BODY | TIED | SLIDING | {"logit_scale": 0.5},
    ),
    "jamba": Family(
        "Jamba",
        "ai21labs/AI21-Jamba-Mini-1.7",
        "JambaForCausalLM",
        BODY | JAMBA,
        frozen=("mamba.dt_proj",),
        path="plain",
        ranks=False,
    ),
}
