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
from .config import total_memory
from .experts import LoraExperts, is_expert_stack
from .frozen import FrozenWeight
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
        self.recompute = False
        """Whether layers drop their activations and compute them again in the backward pass."""
        self._install()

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

    def _install(self) -> None:
        # Packed weights are a second copy, so they are for models that leave plenty of room.
        pack = (
            self.device.type == "cpu"
            and self.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
            and self.weight_bytes < total_memory(self.device) // 6
        )
        head = self.stock.get_output_embeddings()
        decoder = set(self.stock.get_decoder().modules())
        for name, module in list(self.stock.named_modules()):
            if module not in decoder and module is not head:
                continue
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(self._run_layer, module.forward)
            elif is_expert_stack(module):
                experts = LoraExperts(name, module, self.router)
                self.sites += experts.sites
                self.stock.set_submodule(name, experts)
            elif type(module) in (nn.Linear, Conv1D) and name.rpartition(".")[2] not in ROUTER_NAMES:
                weight = _freeze(module, pack)
                outputs, inputs = weight.matrix.shape
                self.sites.append(Site(name, "unembed" if module is head else _part(name), inputs, outputs))
                self.stock.set_submodule(name, LoraLinear(name, weight, self.router))

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # transformers checkpoints only in training mode, which would also switch dropout on.
        if not (self.recompute and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        updates = self.router.updates

        def routed(*args: Any) -> Any:
            with self.router.use(updates):
                return forward(*args, **kwargs)

        return checkpoint(routed, *args, use_reentrant=False, preserve_rng_state=False)


def _part(name: str) -> Part:
    return "attn" if any(word in name.lower() for word in ATTENTION_NAMES) else "mlp"


def _freeze(layer: Any, pack: bool) -> FrozenWeight:
    matrix = layer.weight.detach()
    matrix = matrix.T if isinstance(layer, Conv1D) else matrix
    bias = None if layer.bias is None else layer.bias.detach()
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), 32) if pack else None
    return FrozenWeight(matrix, bias, packed)
