"""Which layers of a model take adapters."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from tinsmith.protocol.adapter_files import LayerKind, Site

from .parts import expert_count, find_parts
from .stacks import expert_sites, is_expert_stack

logger = logging.getLogger(__name__)

PLAIN_FORWARDS = nn.Linear.forward, Conv1D.forward, FalconLinear.forward
"""They compute `x W' + b` and nothing else, so that `LoraLinear` can stand in for them."""
PEFT_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""The model types on which PEFT refuses an adapter that has an `out_proj`."""

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
ATTENTION_NAMES = ("attn", "attention", "mixer", "mamba", "conv")


def decoder_modules(model: Any) -> list[str]:
    """The names of the decoder's modules and the unembedding. A vision tower is left out."""
    inside = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return [name for name, module in model.named_modules() if module in inside]


def find_sites(model: Any) -> list[Site]:
    """The layers that can take an adapter. The model must not be adapted yet, and needs no weights."""
    sites, parts = [], find_parts(model.get_decoder())
    parts[model.get_output_embeddings()] = "unembed"
    for name in decoder_modules(model):
        module = model.get_submodule(name)
        by_name = _part_by_name(name, module, parts.get(module))
        if is_expert_stack(module):
            sites += [replace(site, part_by_name=by_name) for site in expert_sites(name, module)]
        elif expert_count(module):
            _report_skipped(type(module).__name__)
        # A router is a site only where a stored state may have an adapter on it.
        elif (part := parts.get(module)) is None or (part == "router" and not by_name):
            continue
        elif type(module).forward in PLAIN_FORWARDS:
            in_new_runs = part != "router" and _suits_peft(model, name)
            inputs, outputs = module.weight.shape if isinstance(module, Conv1D) else module.weight.shape[::-1]
            sites.append(Site(name, part, inputs, outputs, in_new_runs=in_new_runs, part_by_name=by_name))
        else:
            _report_skipped(type(module).__name__)
    return sites


def _suits_peft(model: Any, name: str) -> bool:
    parent, _, own = name.rpartition(".")
    if own == "dt_proj":  # Mamba-1 reads this layer's weight and never calls it, so its adapter would have no effect.
        return not hasattr(model.get_submodule(parent), "A_log")
    return not (own == "out_proj" and model.config.model_type in PEFT_MAMBAS)


@cache
def _report_skipped(kind: str) -> None:
    logger.warning("the model's layers of type %s cannot take adapters, so no run will train them", kind)


def _part_by_name(name: str, module: nn.Module, part: LayerKind | None) -> LayerKind | None:
    """The rule of `LoraSpec.by_name`. Stored journals depend on it, so it must never change."""
    if is_expert_stack(module):
        gated = getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False)
        return "mlp" if gated else None
    if type(module) not in (nn.Linear, Conv1D) or name.rpartition(".")[2] in ROUTER_NAMES:
        return None
    if part == "unembed":
        return part
    return "attn" if any(word in name.lower() for word in ATTENTION_NAMES) else "mlp"


def table_rows(table: Any) -> int:
    """The vocabulary size of an embedding or unembedding, even if its weight is only one rank's shard."""
    return int(getattr(table, "num_embeddings", None) or getattr(table, "out_features", None) or len(table.weight))
