"""Which layers of a model take adapters."""

from dataclasses import replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from tinsmith.protocol.adapter_files import LayerKind, Site

from .experts import expert_sites, is_expert_stack

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
ATTENTION_NAMES = ("attn", "attention", "mixer", "mamba", "conv")


def decoder_modules(model: Any) -> list[str]:
    """The names of the decoder's modules and the unembedding. A vision tower is left out."""
    inside = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return [name for name, module in model.named_modules() if module in inside]


def find_sites(model: Any) -> list[Site]:
    """The layers that can take an adapter. The model must not be adapted yet, and needs no weights."""
    sites = []
    for name in decoder_modules(model):
        if is_expert_stack(module := model.get_submodule(name)):
            sites += expert_sites(name, module)
        elif is_site(name, module):
            shape = module.weight.shape if isinstance(module, Conv1D) else module.weight.shape[::-1]
            sites.append(Site(name, "unembed" if module is model.get_output_embeddings() else part_of(name), *shape))
    return [replace(site, part_by_name=site.part) for site in sites]


def is_site(name: str, module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) and name.rpartition(".")[2] not in ROUTER_NAMES


def part_of(name: str) -> LayerKind:
    return "attn" if any(word in name.lower() for word in ATTENTION_NAMES) else "mlp"


def table_rows(table: Any) -> int:
    """The vocabulary size of an embedding or unembedding, even if its weight is only one rank's shard."""
    return int(getattr(table, "num_embeddings", None) or getattr(table, "out_features", None) or len(table.weight))
