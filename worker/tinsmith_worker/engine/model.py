"""Puts our LoRA layers into a transformers model, and reads its limits from its config."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from .adapter import Part, Site
from .cpu.check import checked_library
from .cpu.grouped import GroupedLora
from .cpu.library import Library
from .cpu.panels import PanelEmbedding, PanelWeight
from .cpu.rows import fuse_rows
from .experts import LoraExperts, is_expert_stack
from .frozen import FrozenWeight
from .lean import make_lean
from .lora import LoraLinear
from .routes import Router

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
ATTENTION_NAMES = ("attn", "attention", "mixer", "mamba", "conv")
UNSTATED_CONTEXT = 8192


class AdaptedModel:
    """A causal language model whose linear layers follow `router`. It takes over the model it is given."""

    def __init__(self, model: Any) -> None:
        self.stock = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.weight_bytes: int = sum(p.nbytes for p in model.parameters())
        self.vocab_size: int = min(
            model.get_input_embeddings().weight.shape[0], model.get_output_embeddings().weight.shape[0]
        )
        self.router = Router()
        self.sites: list[Site] = []
        self.recompute = 0.0
        """The share of layers, from the first on, that drop their activations and compute them again later."""
        self._layer_count = 0
        self.cpu_library = checked_library() if self.device.type == "cpu" and self.dtype == torch.float32 else None
        self._install(self.cpu_library)

    @property
    def context_length(self) -> int:
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length the longest sequence of a pass would change the rotation of all others.
            return int(rope["original_max_position_embeddings"])
        stated = (getattr(self.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return int(next(filter(None, stated), UNSTATED_CONTEXT))

    @property
    def eos_tokens(self) -> set[int]:
        found = set()
        for source in (self.config, self.stock.generation_config):
            ids = getattr(source, "eos_token_id", None)
            found |= {ids} if isinstance(ids, int) else set(ids or ())
        return found

    def _install(self, library: Library | None) -> None:
        head, embedding = self.stock.get_output_embeddings(), self.stock.get_input_embeddings()
        freeze = partial(PanelWeight, library) if library else FrozenWeight
        decoder = {id(module) for module in self.stock.get_decoder().modules()}
        # By name, so that each stock weight is freed as soon as it is replaced.
        names = [name for name, module in self.stock.named_modules() if id(module) in decoder or module is head]
        for name in names:
            if (module := self._stock_module(name)) is None:
                continue
            make_lean(module)
            if library:
                fuse_rows(library, module)
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(self._run_layer, self._layer_count, module.forward)
                self._layer_count += 1
            elif is_expert_stack(module):
                experts = LoraExperts(name, module, self.router)
                self.sites += experts.sites
                self.stock.set_submodule(name, experts)
            elif type(module) in (nn.Linear, Conv1D) and name.rpartition(".")[2] not in ROUTER_NAMES:
                matrix = module.weight.detach().T if isinstance(module, Conv1D) else module.weight.detach()
                weight = freeze(matrix, None if module.bias is None else module.bias.detach())
                self.sites.append(Site(name, "unembed" if module is head else _part(name), *matrix.shape[::-1]))
                self.stock.set_submodule(name, LoraLinear(name, weight, self.router))
        if library:
            self.router.prepare = GroupedLora(library, self.sites)
            if type(embedding) is nn.Embedding:
                table = self.stock.get_output_embeddings().frozen
                if embedding.weight is not head.weight:
                    table = PanelWeight(library, embedding.weight.detach(), None)
                self.stock.set_input_embeddings(PanelEmbedding(table))

    def _stock_module(self, name: str) -> Any:
        """None for a part of a module that was replaced."""
        try:
            return self.stock.get_submodule(name)
        except AttributeError:
            return None

    def _run_layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # transformers checkpoints only in training mode, which would also switch dropout on.
        if not (index < self.recompute * self._layer_count and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        updates = self.router.updates

        def routed(*args: Any) -> Any:
            with self.router.use(updates):
                return forward(*args, **kwargs)

        return checkpoint(routed, *args, use_reentrant=False, preserve_rng_state=False)


def _part(name: str) -> Part:
    return "attn" if any(word in name.lower() for word in ATTENTION_NAMES) else "mlp"
