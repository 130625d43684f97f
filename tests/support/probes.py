"""Faults to plant in a fast path, and models that make the check at load hard."""

from dataclasses import replace

import numpy as np
import torch
import transformers as hf

from tinsmith_worker.engine.check import adapt_and_check
from tinsmith_worker.engine.probe import passes


def deep_undamped_model():
    """Qwen3-8B's depth at a sixteenth of its width. Each matrix has the gain that a new model of full width has."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = hf.Qwen3Config(**sizes, head_dim=64, num_hidden_layers=36, vocab_size=2048, initializer_range=0.08)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.bfloat16)


def checked_with_probe(stock, tokenizer=None, kernels=()):
    """The checked model, and a probe like the one that judged its kernels."""
    probe = passes.Probe(stock, tokenizer)
    checked = adapt_and_check(stock, kernels, None, tokenizer)
    assert checked.fallback_reason is None
    return checked, probe


def _in_passes(change):
    def plant(backend, patch):
        forward = backend.forward

        def faulty(tokens, positions, routes, attention, *others):
            positions, attention = change(positions, attention)
            return forward(tokens, positions, routes, attention, *others)

        patch.setattr(backend, "forward", faulty)

    return plant


def a_branch_sees_its_sibling(backend, patch):
    attention = backend.tree_attention

    def faulty(forest, device):
        tree_ends = np.concatenate([np.full(end - start, end) for start, end in forest.bounds])
        return attention(replace(forest, subtree_ends=tree_ends), device)

    patch.setattr(backend, "tree_attention", faulty)


@_in_passes
def a_branch_counts_on_from_its_sibling(positions, attention):
    rows = torch.arange(len(positions), device=positions.device)
    return positions if positions[0] else rows - (rows * (positions == 0)).cummax(0).values, attention


@_in_passes
def decoding_is_one_position_late(positions, attention):
    return positions + (positions.min() >= passes.PROMPT), attention


def scores_are_scaled_by(factor):
    @_in_passes
    def plant(positions, attention):
        def scaled(layer, q, k, v, rules):
            return attention(layer, q * factor, k, v, rules)

        return positions, scaled

    return plant


FAULTS = {
    "mask": a_branch_sees_its_sibling,
    "branch position": a_branch_counts_on_from_its_sibling,
    "decode position": decoding_is_one_position_late,
    "scale": scores_are_scaled_by(2**0.5),
}
