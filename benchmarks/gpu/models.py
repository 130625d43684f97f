"""Random models with the shapes of real ones."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf

TOY = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TOY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


@dataclass(frozen=True)
class Model:
    name: str
    kind: str
    settings: dict[str, Any]
    toy_settings: dict[str, Any] = field(default_factory=dict)
    unsuited: frozenset[str] = frozenset({"grouped_experts", "chunked_scan", "state_step"})
    """The kernels that have nothing to replace in it."""

    def toy(self) -> "Model":
        return Model(self.name, self.kind, self.settings | TOY | self.toy_settings, unsuited=self.unsuited)

    def config(self) -> Any:
        return hf.AutoConfig.for_model(self.kind, max_position_embeddings=40960, **self.settings)

    def build(self, device: torch.device, dtype: torch.dtype, attention: str = "eager") -> Any:
        """The same weights on every call. Their depth magnifies rounding more than a trained model's does."""
        torch.manual_seed(0)
        with device:
            return hf.AutoModelForCausalLM.from_config(self.config(), dtype=dtype, attn_implementation=attention).eval()


def _sizes(
    vocab: int, layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int, head: int
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
    }


QWEN3_8B = Model("Qwen3-8B", "qwen3", _sizes(151936, 36, 4096, 12288, 32, 8, 128))
QWEN2_7B = Model("Qwen2.5-7B", "qwen2", _sizes(152064, 28, 3584, 18944, 28, 4, 128))
GEMMA3_4B = Model(
    "Gemma-3-4B",
    "gemma3_text",
    _sizes(262208, 34, 2560, 10240, 8, 4, 256) | {"sliding_window": 1024},
    {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    QWEN3_8B.unsuited | {"mlp_gate", "slice_attention"},
)
QWEN3_5_9B = Model(
    "Qwen3.5-9B",
    "qwen3_5_text",
    _sizes(248320, 32, 4096, 12288, 16, 4, 256),
    {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    frozenset({"grouped_experts"}),
)
QWEN3_30B_A3B = Model(
    "Qwen3-30B-A3B",
    "qwen3_moe",
    _sizes(151936, 48, 2048, 6144, 32, 4, 128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    frozenset({"mlp_gate", "chunked_scan", "state_step"}),
)
