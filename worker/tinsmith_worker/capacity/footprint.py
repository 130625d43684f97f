"""Counts the parameters, caches and activations on the fullest rank, without loading any weights."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tinsmith.protocol.adapter_files import Site

from ..engine.config import CacheShape
from ..engine.lora.adapter import Layout, LoraSpec
from ..engine.lora.expert_products import UNPACKED_VALUES
from ..engine.lora.sites import find_sites, table_rows
from ..engine.lora.stacks import chosen_experts, is_expert_stack, stack_layout
from ..engine.model.cuts import choose_cuts, parameter_axes
from ..engine.model.fsdp import unit_name
from ..engine.model.placement import quantized_parameters, sharded_parameters
from .caches import cache_shape, scan_state

PAIR_COPIES = 4
"""Rows as wide as the model that a layer of experts has at once for each token and expert, in its backward pass."""
SCAN_COPIES = 2
"""A recurrent layer keeps its projections' results about this many times, since its convolution and norm keep more."""


class Unit(NamedTuple):
    """The parameters that a sharded base gathers together."""

    parameters: int
    quantizable: int


@dataclass(frozen=True)
class Footprint:
    """Sizes are counts of elements, not bytes."""

    outline: Any
    ranks: int
    """Tensor ranks."""
    parameters: int
    packable: int
    """How many of the parameters a CPU worker keeps in bfloat16. Zero unless the model was published in that dtype."""
    quantizable: int
    unpacked: int
    """The most quantized parameters that one product unpacks."""
    units: list[Unit]
    gathered: int
    """The most parameters of a sharded base that one product unpacks."""
    largest: int
    """The largest unsharded weight. While it loads, a rank reads one whole weight at a time."""
    layers: int
    hidden: int
    vocabulary: int
    kept_per_token: int
    """Activations that a training pass saves per token for the backward pass."""
    passing_per_token: int
    """Activations that exist only while the backward pass is in one layer."""
    whole_sites: list[Site]
    sites: list[Site]
    seen_sites: list[Site]
    """With the shapes of their activations on one rank. A gathered output has its full size."""

    @classmethod
    def of(cls, outline: Any, ranks: int) -> "Footprint":
        config, cuts = outline.config.get_text_config(), choose_cuts(outline, ranks)
        axes, parameters, counts = parameter_axes(outline, cuts), dict(outline.named_parameters()), {}
        for name, parameter in parameters.items():
            cut, axis = axes.get(name, (None, None))
            counts[name] = parameter.numel()
            if cut and axis is not None:
                counts[name] = counts[name] // cut.size * cut.share(0, ranks)
        whole = find_sites(outline)
        own = [cut.with_size(site, cut.share(0, ranks)) if (cut := cuts.get(site.name)) else site for site in whole]
        gathered = {name for name, cut in cuts.items() if cut.gathered}
        seen = [site if site.name in gathered else part for site, part in zip(whole, own, strict=True)]
        layers, hidden = config.num_hidden_layers, config.hidden_size
        kept = sum(_kept(outline, site) for site in seen if site.part != "unembed")
        pair_rows = chosen_experts(config) * any(site.stack for site in whole)
        matrices = sum(count for name, count in counts.items() if parameters[name].dim() > 1)
        quantizable = {name: counts[name] for name in quantized_parameters(outline) if name in counts}
        unpacked = {name: min(n, UNPACKED_VALUES) if parameters[name].dim() == 3 else n for name, n in counts.items()}
        sharded, units, packed = sharded_parameters(outline).keys() & counts, Counter[str](), Counter[str]()
        for name in sharded:
            units[unit_name(name)] += counts[name]
            packed[unit_name(name)] += quantizable.get(name, 0)
        return cls(
            outline=outline,
            ranks=ranks,
            parameters=sum(counts.values()),
            packable=matrices if config.dtype == torch.bfloat16 else 0,
            quantizable=sum(quantizable.values()),
            unpacked=max((unpacked[name] for name in quantizable), default=0),
            units=[Unit(count, packed[name]) for name, count in units.items()],
            gathered=max((unpacked[name] for name in sharded), default=0),
            largest=max(parameter.numel() for parameter in parameters.values()),
            layers=layers,
            hidden=hidden,
            vocabulary=table_rows(outline.get_output_embeddings()),
            kept_per_token=kept,
            passing_per_token=kept // layers + PAIR_COPIES * pair_rows * hidden,
            whole_sites=whole,
            sites=own,
            seen_sites=seen,
        )

    def adapter(self, lora_rank: int, whole: bool, expert_rank: int | None = None) -> int:
        """By default a run leaves a tied unembedding alone."""
        tied = self.outline.get_output_embeddings().weight is self.outline.get_input_embeddings().weight
        spec = LoraSpec(lora_rank, train_unembed=not tied, expert_rank=expert_rank)
        return Layout(spec, self.whole_sites if whole else self.sites).size

    def cache(self, item_bytes: int) -> CacheShape:
        return cache_shape(self.outline, {site.name: site for site in self.seen_sites}, item_bytes)


def _kept(outline: Any, site: Site) -> int:
    """About one result for each product, since what lies between two products is mostly computed again."""
    parent, _, own = site.name.rpartition(".")
    if is_expert_stack(block := outline.get_submodule(parent)):
        layout = stack_layout(block)
        summed = own == "down_proj" and not (layout.biased or layout.normalized)
        return site.outputs * (1 if summed else chosen_experts(outline.config.get_text_config()))
    if scan_state(block):
        return SCAN_COPIES * site.outputs
    normalized = own in ("q_proj", "k_proj") and hasattr(block, "q_norm")
    return site.outputs * (1 + normalized) + site.inputs * (own == "o_proj")
