"""A model's config in llama.cpp's terms.

llama.cpp builds each architecture in one way, and silently ignores what else a config asks for. That is refused here.
"""

from collections.abc import Mapping
from typing import Any

import torch
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter, RopeScalingType
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

FAMILIES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen2_moe": MODEL_ARCH.QWEN2MOE,
    # On text, the three positions of a vision model's rotation are equal, which makes it the ordinary one.
    "qwen2_5_vl": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "qwen3_vl": MODEL_ARCH.QWEN3,
    "qwen3_vl_moe": MODEL_ARCH.QWEN3MOE,
    "qwen3_next": MODEL_ARCH.QWEN3NEXT,
    "qwen3_5": MODEL_ARCH.QWEN35,
    "qwen3_5_moe": MODEL_ARCH.QWEN35MOE,
}
"""By transformers' `model_type`."""
_HYBRIDS = (MODEL_ARCH.QWEN3NEXT, MODEL_ARCH.QWEN35, MODEL_ARCH.QWEN35MOE)
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def family_of(config: Mapping[str, Any]) -> MODEL_ARCH:
    """Reads config.json's content, so that a model that transformers does not know is refused by name too."""
    if (family := FAMILIES.get(str(config.get("model_type")).removesuffix("_text"))) is None:
        raise ValueError(
            f"its family is {config.get('model_type')}, and Tinsmith converts only {', '.join(FAMILIES)}; "
            "export it with --merge, and give that folder to llama.cpp's convert_hf_to_gguf.py"
        )
    return family


class Architecture:
    def __init__(self, family: MODEL_ARCH, config: Any) -> None:
        """`config` is that of the text model. Raises `ValueError` if llama.cpp would compute another model."""
        self.family, self.name, self.config = family, MODEL_ARCH_NAMES[family], config
        self.is_hybrid = family in _HYBRIDS
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._experts = getattr(config, "num_experts", 0) or getattr(config, "num_local_experts", 0)
        self._rope, self._layers = config.rope_parameters, list(getattr(config, "layer_types", None) or ())
        self._scaling = self._rope["rope_type"]
        self._require_fixed_settings()
        scalings = ["default", "linear", "yarn"] + ["llama3"] * (family == MODEL_ARCH.LLAMA)
        if self._scaling not in scalings:
            raise ValueError(f"its rope scaling is {self._scaling}, and Tinsmith converts only {', '.join(scalings)}")

    def describe(self, writer: GGUFWriter) -> None:
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self._context())
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(getattr(config, "intermediate_size", None) or config.moe_intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._describe_rope(writer)
        if self._experts:
            writer.add_expert_count(self._experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
        if hasattr(config, "moe_intermediate_size"):
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        if hasattr(config, "shared_expert_intermediate_size"):
            writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
        if self.is_hybrid:
            writer.add_full_attention_interval(self._attention_interval())
            writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
            writer.add_ssm_state_size(config.linear_key_head_dim)
            writer.add_ssm_group_count(config.linear_num_key_heads)
            writer.add_ssm_time_step_rank(config.linear_num_value_heads)
            writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def rope_divisors(self) -> Tensor | None:
        """llama.cpp takes Llama 3's scaling as a tensor, with a divisor for each frequency."""
        if self._scaling != "llama3":
            return None
        plain = self._rope["rope_theta"] ** (-torch.arange(0, self.head_size, 2) / self.head_size)
        divisors: Tensor = plain / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]
        return divisors

    def _describe_rope(self, writer: GGUFWriter) -> None:
        rope = self._rope
        rotated = int(self.head_size * rope.get("partial_rotary_factor", 1)) if self.is_hybrid else self.head_size
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_dimension_count(rotated)
        if self.family in (MODEL_ARCH.QWEN35, MODEL_ARCH.QWEN35MOE):
            writer.add_rope_dimension_sections([*rope.get("mrope_section", (11, 11, 10)), 0])
        if self._scaling in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self._scaling))
            stretch = rope["factor"] or self.config.max_position_embeddings / rope["original_max_position_embeddings"]
            writer.add_rope_scaling_factor(stretch)
        if self._scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _context(self) -> int:
        """llama.cpp gives these families no sliding window, so it is right only as far as the window reaches."""
        context: int = self.config.max_position_embeddings
        slides = not self._layers or "sliding_attention" in self._layers
        return min(context, getattr(self.config, "sliding_window", None) or context) if slides else context

    def _attention_interval(self) -> int:
        return [*self._layers, "full_attention"].index("full_attention") + 1

    def _require_fixed_settings(self) -> None:
        config, fixed = self.config, dict[str, Any](hidden_act="silu", decoder_sparse_step=1, mlp_only_layers=[])
        fixed["norm_topk_prob"] = self.family != MODEL_ARCH.QWEN2MOE
        if self.family != MODEL_ARCH.LLAMA:
            fixed["attention_bias"] = False
        if self.family in (MODEL_ARCH.QWEN2, MODEL_ARCH.QWEN2MOE):
            fixed["head_dim"] = config.hidden_size // config.num_attention_heads
        if self.is_hybrid:
            period = ["linear_attention"] * (self._attention_interval() - 1) + ["full_attention"]
            fixed["layer_types"] = (period * len(self._layers))[: len(self._layers)]
            fixed["linear_value_head_dim"] = config.linear_key_head_dim
        stated = {name: getattr(config, name, None) for name in fixed}
        if self._scaling == "yarn":
            fixed, stated = fixed | _YARN, stated | self._rope
        for name, wanted in fixed.items():
            if stated.get(name) not in (None, wanted):
                raise ValueError(f"its {name} is {stated[name]}, and llama.cpp's {self.name} works only with {wanted}")
