"""The count behind the floors, against what torch counts in a real pass."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig

from benchmarks.flops import Flops
from benchmarks.work import Groups, Row, Sizes
from tests.support.models import tiny_model

TOKENS, LOGITS, RANK = 12, 5, 4


@pytest.mark.parametrize("backward", [False, True])
def test_count_matches_torchs(backward):
    model = get_peft_model(tiny_model("llama"), LoraConfig(r=RANK, target_modules="all-linear"))
    embeddings = torch.randn(1, TOKENS, model.config.hidden_size, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        logits = model(inputs_embeds=embeddings, logits_to_keep=LOGITS).logits
        if backward:
            logits.sum().backward()
    flops = Flops.of(model.config, RANK)
    ours = (flops.training if backward else flops.forward)(0, TOKENS, LOGITS)
    # Eager attention also multiplies the pairs that its mask then drops, and the rotary table is one small product.
    masked = (12 if backward else 4) * flops.attention_width * TOKENS * (TOKENS - 1) // 2
    assert ours + masked == pytest.approx(counter.get_total_flops(), abs=TOKENS * model.config.head_dim)


def test_a_group_costs_its_prompt_once():
    flops = Flops(base_weights=1000, lora_weights=10, head_weights=300, attention_width=7)
    alone = flops.forward(0, 13, 4) + flops.sft([Row([0] * 10, [0] * 4)])
    prompt = flops.forward(0, 10, 1) + flops.training(0, 10, 1)
    assert flops.rl_step(Groups(1, 10, 1, 4)) == alone
    assert flops.rl_step(Groups(2, 10, 3, 4)) == 2 * (3 * alone - 2 * prompt)


def test_decode_leaves_out_prefill():
    flops = Flops(base_weights=1000, lora_weights=0, head_weights=300, attention_width=1)
    assert flops.decode(Groups(5, 10, 1, 2)) == 5 * (2 * 2 * 1300 + 4 * (10 + 11))


def test_rl_step_of_the_default_model():
    config = LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
    )
    assert Flops.of(config, 16).rl_step(Sizes().rl_step) == pytest.approx(1.4e12, rel=0.05)
