"""Tiny random models of real architectures."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 259
EOS = 258
CONTEXT = 256

# Weights far above the usual 0.02, so that attention is sharp and a wrong mask shows.
COMMON = {"vocab_size": VOCAB, "eos_token_id": EOS, "bos_token_id": 256, "pad_token_id": 256, "initializer_range": 0.15}
DECODER = COMMON | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": CONTEXT,
}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}

CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**DECODER, tie_word_embeddings=True),
    "qwen3": lambda: hf.Qwen3Config(**DECODER),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24),
    "gemma3": lambda: hf.Gemma3TextConfig(**DECODER, **MIXED, final_logit_softcapping=5.0),
    "gpt2": lambda: hf.GPT2Config(**COMMON, n_embd=32, n_layer=2, n_head=4, n_positions=CONTEXT),
    "mistral": lambda: hf.MistralConfig(**DECODER, sliding_window=5),
    "gemma2": lambda: hf.Gemma2Config(**DECODER, **MIXED, attn_logit_softcapping=0.5),
    "gpt_oss": lambda: hf.GptOssConfig(
        **DECODER, **MIXED, num_local_experts=4, num_experts_per_tok=2, rope_parameters={"rope_type": "default"}
    ),
    "qwen3_5": lambda: hf.Qwen3_5TextConfig(
        **DECODER,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
    "jamba": lambda: hf.JambaConfig(
        **DECODER, attn_layer_period=2, attn_layer_offset=1, num_experts=1, mamba_d_state=4, mamba_dt_rank=4
    ),
}

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_model(architecture, **changes):
    """The same weights on every call."""
    torch.manual_seed(0)
    (config := CONFIGS[architecture]()).update(changes)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|pad|>", "<|start|>", "<|end|>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|pad|>", chat_template=CHAT_TEMPLATE
    )


PIECES_TEMPLATE = """{{ bos_token }}{% for m in messages %}
    {% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}
    {% if m.role == 'user' %}
[INST] {{ m.content | tojson }} [/INST]{% continue %}
    {% endif %}
{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}
{% endfor %}"""


def pieces_tokenizer():
    """Like Llama 2's: a space is ▁, the first one is dropped, and unknown characters become byte tokens."""
    merges = [("▁", "t"), ("i", "n"), ("▁t", "in"), ("▁", "a"), ("▁", "▁")]
    names = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abcinostTY.",
        *map("".join, merges),
    ]
    vocabulary = {name: index for index, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=PIECES_TEMPLATE, **special)


def save_tiny_model(architecture, folder, tokenizer=True, **changes):
    tiny_model(architecture, **changes).save_pretrained(folder)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return str(folder)
