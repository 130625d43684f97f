"""Decides how each weight is sharded, from the tensor-parallel plan that transformers ships for the architecture."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

from tinsmith.protocol.adapter_files import Site

from ..attention.latent import latent_width
from ..errors import EngineError
from ..layers.recompute import has_forward_of
from ..lora.sites import decoder_modules, find_sites
from ..lora.stacks import expert_sites, is_expert_stack, stack_layout


@dataclass(frozen=True)
class Cut:
    """Each rank has one chunk of a matrix's inputs or outputs, as `torch.chunk` makes them."""

    side: Literal["inputs", "outputs"]
    size: int
    gathered: bool = False
    """Whether outputs are all-gathered. If not, each rank feeds its own outputs to a layer that is cut by inputs."""
    halves: bool = False
    """Whether the matrix is two concatenated ones, such as gate and up, which are cut separately."""

    def spans(self, rank: int, ranks: int) -> list[slice]:
        size = self.size // (1 + self.halves)
        chunk = -(-size // ranks)
        start, end = min(rank * chunk, size), min((rank + 1) * chunk, size)
        return [slice(base + start, base + end) for base in range(0, self.size, size)]

    def share(self, rank: int, ranks: int) -> int:
        return sum(span.stop - span.start for span in self.spans(rank, ranks))

    def with_size(self, site: Site, size: int) -> Site:
        return replace(site, inputs=size) if self.side == "inputs" else replace(site, outputs=size)


def choose_cuts(model: Any, ranks: int) -> dict[str, Cut]:
    """The cuts, keyed by the name of a site or of the embedding. Anything without a cut is replicated on every rank."""
    if ranks == 1:
        return {}
    cuts: dict[str, Cut] = {}
    parts = {site.name: site.part for site in find_sites(model)}
    for name in decoder_modules(model):
        module = model.get_submodule(name)
        if module is model.get_input_embeddings() and isinstance(module, nn.Embedding):
            cuts[name] = Cut("outputs", module.num_embeddings)
        elif is_expert_stack(module):
            cuts |= _of_experts(name, module, ranks)
        elif name in parts:
            # Cutting and gathering outputs works for any linear layer. A plan only saves traffic between two layers.
            outputs = module.nf if isinstance(module, Conv1D) else module.out_features
            if (cut := Cut("outputs", outputs, gathered=True)).share(ranks - 1, ranks):
                cuts.setdefault(name, cut)
        else:
            cuts |= _by_plan(name, module, model.tp_plan or {}, parts, ranks)
    # Every rank attends with all of an MLA layer's heads, and sampling multiplies each by its own rows of this weight.
    whole = {f"{name}.kv_b_proj" for name, module in model.named_modules() if latent_width(module)}
    return {name: cut for name, cut in cuts.items() if name not in whole}


def _by_plan(name: str, block: nn.Module, plan: dict[str, str], parts: Mapping[str, str], ranks: int) -> dict[str, Cut]:
    """Cuts for an attention block or MLP that needs no communication between its layers. Empty for any other module."""
    cuts = {}
    for child, layer in block.named_children():
        style = plan.get(re.sub(r"\.\d+\.", ".*.", f"{name}.{child}"))
        if type(layer) is nn.Linear and style in ("colwise", "rowwise"):
            cut = Cut("outputs", layer.out_features) if style == "colwise" else Cut("inputs", layer.in_features)
            cuts[f"{name}.{child}"] = cut
        # That style marks a per-head norm.
        elif style != "replicated_with_grad_allreduce" and list(layer.parameters()):
            return {}
    if list(block.parameters(recurse=False)) or {cut.side for cut in cuts.values()} != {"inputs", "outputs"}:
        return {}
    if any(parts.get(layer) == "attn" for layer in cuts):
        head_size = getattr(block, "head_dim", None)
        fits = isinstance(head_size, int) and all(cut.size % (ranks * head_size) == 0 for cut in cuts.values())
    else:  # Gemma 3n's plan cuts an MLP that takes a mean across its width, so only a known one is trusted.
        fits = has_forward_of(block, LlamaMLP) and all(cut.share(ranks - 1, ranks) for cut in cuts.values())
    return cuts if fits else {}


def _of_experts(name: str, experts: Any, ranks: int) -> dict[str, Cut]:
    """Cut every expert like an MLP, so that all ranks have equal work however the tokens are routed."""
    layout, (up, down) = stack_layout(experts), expert_sites(name, experts)
    if layout.normalized:  # The norm after each expert needs the sum over all ranks.
        return {}
    if down.inputs % ranks:
        raise EngineError(f"its experts are {down.inputs} wide, which does not divide by {ranks} ranks")
    return {up.name: Cut("outputs", up.outputs, halves=layout.halves), down.name: Cut("inputs", down.inputs)}


def is_transposed(module: nn.Module) -> bool:
    """Whether a layer stores its weights as `[..., inputs, outputs]`."""
    return stack_layout(module).transposed if is_expert_stack(module) else isinstance(module, Conv1D)


def parameter_axes(model: Any, cuts: dict[str, Cut]) -> dict[str, tuple[Cut, int | None]]:
    """The cut and sharded axis of each parameter of a cut layer.

    The axis is None for the bias of a layer cut by inputs.
    """
    names, axes = dict(model.named_parameters(remove_duplicate=False)), dict[str, tuple[Cut, int | None]]()
    for name, cut in cuts.items():
        if name in names:  # Experts' matrices are parameters, not modules.
            weight, bias, owner = name, f"{name}_bias", name.rpartition(".")[0]
        else:
            weight, bias, owner = f"{name}.weight", f"{name}.bias", name
        transposed = is_transposed(model.get_submodule(owner))
        axes[weight] = cut, names[weight].dim() - (2 if (cut.side == "outputs") != transposed else 1)
        if bias in names:
            axes[bias] = cut, names[bias].dim() - 1 if cut.side == "outputs" else None
    return axes
