"""Tells what each linear layer of a decoder is for, from the modules around it.

Names mislead: Nemotron-H calls its MLPs `mixer`, and Gemma 4's router keeps its weight in `proj`.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from tinsmith.protocol.adapter_files import LayerKind

from .stacks import expert_sites, is_expert_stack

LINEARS = nn.Linear, Conv1D
SEQUENCE_ARGUMENTS = {"past_key_values", "cache_params", "layer_past", "state", "attention_mask"}
"""How transformers tells a module about a token's neighbours."""


def find_parts(decoder: nn.Module) -> dict[nn.Module, LayerKind]:
    """The part of every linear layer. One that is in neither a token mixer nor a router counts as `mlp`."""
    mixers = [mixer for layer in _layers(decoder) for mixer in _mixers(layer)]
    parts: dict[nn.Module, LayerKind] = dict.fromkeys(_linears(decoder), "mlp")
    for mixer in mixers:
        parts |= dict.fromkeys(_linears(mixer), "attn")
    for block in decoder.modules():
        for router in _routers([child for child in block.children() if child not in mixers]):
            parts |= dict.fromkeys(_linears(router), "router")
    return parts


def _widths(linear: Any) -> tuple[int, int]:
    """Its inputs and outputs. Its weight may be only one rank's shard."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def _linears(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if isinstance(inner, LINEARS)]


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)


def _mixers(layer: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules in a layer that see a token's neighbours, other than mere wrappers of such modules."""
    for child in layer.children():
        inner = list(_mixers(child))
        is_wrapper = any(map(_linears, inner)) and not any(isinstance(own, LINEARS) for own in child.children())
        yield from [child] if _sees_neighbours(type(child).forward) and not is_wrapper else inner


@cache
def _sees_neighbours(forward: Callable[..., Any]) -> bool:
    return not SEQUENCE_ARGUMENTS.isdisjoint(inspect.signature(forward).parameters)


def _routers(siblings: list[nn.Module]) -> list[nn.Module]:
    """If there are experts among these modules, those that choose and weigh them, a shared expert's gate included."""
    if not (count := max(map(expert_count, siblings), default=0)):
        return []
    others = [module for module in siblings if not expert_count(module) and not _is_mlp(module)]
    bare = [module for module in others if isinstance(module, LINEARS)]
    routers = [module for module in others if module not in bare and any(p.dim() == 2 for p in module.parameters())]
    # A projection may by chance have one output for each expert, so widths decide only if nothing else routes.
    widths = (1,) if routers else (1, count)
    return routers + [linear for linear in bare if _widths(linear)[1] in widths]


def expert_count(module: Any) -> int:
    """Zero if the module is no stack of experts. It may be one that cannot take adapters."""
    if is_expert_stack(module):
        return expert_sites("", module)[0].experts
    if not isinstance(count := getattr(module, "num_experts", None), int) or _linears(module):
        return 0
    return count if any(p.dim() == 3 or len(p) > count for p in module.parameters() if p.dim() > 1) else 0


def _is_mlp(module: nn.Module) -> bool:
    """Whether it has several linear layers, and returns to the width that it reads."""
    shapes = list(map(_widths, _linears(module)))
    return any(outputs == shapes[0][0] for _, outputs in shapes[1:])
