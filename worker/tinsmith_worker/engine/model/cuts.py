"""Decides how each weight is sharded, mostly by the tensor-parallel plan that transformers ships for the model."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP
from transformers.pytorch_utils import Conv1D

from ..attention.latent import latent_width
from ..errors import EngineError
from ..layers.rebind import same_code
from ..lora.sites import decoder_modules, find_sites
from ..lora.stacks import expert_sites, is_expert_stack, stack_layout
from .cut import Cut
from .heads import cut_by_heads


def choose_cuts(model: Any, ranks: int) -> dict[str, Cut]:
    """The cuts, by the name of a module or a parameter. Anything without a cut is replicated on every rank."""
    if ranks == 1:
        return {}
    cuts: dict[str, Cut] = {}
    parts = {site.name: site.part for site in find_sites(model)}
    for name in decoder_modules(model):
        module = model.get_submodule(name)
        if module is model.get_input_embeddings() and isinstance(module, nn.Embedding):
            cuts[name] = Cut.even("outputs", module.num_embeddings)
        elif is_expert_stack(module):
            cuts |= _of_experts(name, module, ranks)
        elif name.endswith(".kv_b_proj") and latent_width(model.get_submodule(name.rpartition(".")[0])):
            continue  # Sampling multiplies each head by its own rows of this weight, so they go where the heads go.
        elif name in parts:
            # Cutting and gathering outputs works for any linear layer. A plan only saves traffic between two layers.
            outputs = module.nf if isinstance(module, Conv1D) else module.out_features
            if (cut := Cut.even("outputs", outputs, gathered=True)).share(ranks - 1, ranks):
                cuts.setdefault(name, cut)
        else:
            cuts |= _of_block(name, module, model.tp_plan or {}, parts, ranks)
    return cuts


def _of_block(name: str, block: Any, plan: dict[str, str], parts: Mapping[str, str], ranks: int) -> dict[str, Cut]:
    """Cuts for an attention block or MLP that needs no gather between its layers. Empty for any other module."""
    children = {child: f"{name}.{child}" for child, _ in block.named_children()}
    styles = {child: plan.get(re.sub(r"\.\d+\.", ".*.", path)) for child, path in children.items()}
    if any(parts.get(path) == "attn" for path in children.values()):
        cuts = cut_by_heads(block, styles, ranks)
    else:
        cuts = _of_mlp(block, styles, ranks)
    return {f"{name}.{own}": cut for own, cut in cuts.items()}


def _of_mlp(block: Any, styles: Mapping[str, str | None], ranks: int) -> dict[str, Cut]:
    """Gemma 3n's plan cuts an MLP that takes a mean across its width, so only a known one is trusted."""
    if same_code(block.forward, Phi3MLP.forward):
        ups = {"gate_up_proj": 2}
    elif same_code(block.forward, LlamaMLP.forward) and styles["down_proj"] == "rowwise":
        ups = {"gate_proj": 1, "up_proj": 1}
    else:
        return {}
    owners = {name.partition(".")[0] for name, _ in block.named_parameters()}
    if owners != {*ups, "down_proj"} or any(type(block.get_submodule(own)) is not nn.Linear for own in owners):
        return {}
    down = Cut.even("inputs", block.down_proj.in_features)
    cuts = {name: Cut.even("outputs", count * down.size, count) for name, count in ups.items()}
    return cuts | {"down_proj": down} if down.share(ranks - 1, ranks) else {}


def _of_experts(name: str, experts: Any, ranks: int) -> dict[str, Cut]:
    """Cut every expert like an MLP, so that all ranks have equal work however the tokens are routed."""
    layout, (up, down) = stack_layout(experts), expert_sites(name, experts)
    if layout.normalized:  # The norm after each expert needs the sum over all ranks.
        return {}
    if down.inputs % ranks:
        raise EngineError(f"its experts are {down.inputs} wide, which does not divide by {ranks} ranks")
    return {up.name: Cut.even("outputs", up.outputs, 1 + layout.halves), down.name: Cut.even("inputs", down.inputs)}


def is_transposed(module: nn.Module) -> bool:
    """Whether a layer stores its weights as `[..., inputs, outputs]`."""
    return stack_layout(module).transposed if is_expert_stack(module) else isinstance(module, Conv1D)


def parameter_axes(model: Any, cuts: dict[str, Cut]) -> dict[str, tuple[Cut, int | None]]:
    """The cut and sharded axis of each parameter of a cut layer.

    The axis is None for the bias of a layer cut by inputs.
    """
    names, axes = dict(model.named_parameters(remove_duplicate=False)), dict[str, tuple[Cut, int | None]]()
    for name, cut in cuts.items():
        if name in names:  # Experts' matrices and sinks are parameters, not modules.
            weight, bias, owner = name, f"{name}_bias", name.rpartition(".")[0]
        else:
            weight, bias, owner = f"{name}.weight", f"{name}.bias", name
        transposed = is_transposed(model.get_submodule(owner))
        axes[weight] = cut, max(0, names[weight].dim() - (2 if (cut.side == "outputs") != transposed else 1))
        if bias in names:
            axes[bias] = cut, names[bias].dim() - 1 if cut.side == "outputs" else None
    return axes
