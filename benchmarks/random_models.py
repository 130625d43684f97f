"""Random models that some workloads run on."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf

from .work import TINY_VOCABULARY, Shape

Tokenizer = Any


def llama(folder: Path, width: int, layers: int, context: int = 2048) -> str:
    config = hf.LlamaConfig(
        vocab_size=TINY_VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=context,
    )
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def hybrid(folder: Path, shape: Shape, tokenizer: Tokenizer) -> str:
    """A narrower Qwen3.5-0.8B: three Gated DeltaNet layers to one of attention, with heads of the real sizes.

    Like the real checkpoints, it has the multimodal wrapper. Its vision tower is as small as can be.
    """
    text = _decoder(shape, tokenizer) | {
        "intermediate_size": shape.width * 7 // 2,
        "num_attention_heads": max(1, shape.width // 128),
        "num_key_value_heads": max(1, shape.width // 512),
        "head_dim": 256,
        "linear_num_key_heads": max(1, shape.width // 64),
        "linear_num_value_heads": max(1, shape.width // 64),
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": shape.width}
    config = hf.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    return _publish(folder, hf.AutoModelForImageTextToText, config, tokenizer)


def mixture(folder: Path, shape: Shape, tokenizer: Tokenizer) -> str:
    """A narrower and shallower Qwen3-30B-A3B, which sends each token to 8 of 64 experts."""
    decoder: dict[str, Any] = _decoder(shape, tokenizer) | {"head_dim": 128}
    config = hf.Qwen3MoeConfig(
        **decoder,
        moe_intermediate_size=shape.width * 3 // 8,
        num_experts=64,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_attention_heads=max(1, shape.width // 64),
        num_key_value_heads=max(1, shape.width // 512),
    )
    return _publish(folder, hf.AutoModelForCausalLM, config, tokenizer)


def _decoder(shape: Shape, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
    }


def _publish(folder: Path, auto_class: Any, config: Any, tokenizer: Tokenizer) -> str:
    """Published weights are in bfloat16."""
    torch.manual_seed(0)
    auto_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
