"""Puts our LoRA layers into a transformers model, and reads its limits from its config."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from ..config import context_length
from ..layers.frozen import FrozenEmbedding, WideWeight
from ..layers.invariant import Matmul, exempt, find_variant_modules, invariant
from ..layers.recompute import recompute_cheaply
from ..lora.experts import LoraExperts
from ..lora.linear import LoraLinear
from ..lora.routes import Router
from ..lora.sites import decoder_modules, find_sites, table_rows
from ..lora.stacks import is_expert_stack
from .operators import Operators
from .routing import Routing
from .shards import Shards


class AdaptedModel:
    """A causal language model whose linear layers follow `router`. It takes over the model it is given."""

    def __init__(self, model: Any, operators: Operators, shards: Shards | None = None) -> None:
        self.stock, self.shards = model.eval().requires_grad_(False), shards
        self.config = model.config.get_text_config()
        self.decoder = model.get_decoder()
        if self.decoder is model:  # Llama 4 misnames its base model.
            self.decoder = getattr(model, "model", model)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.weight_bytes: int = sum(p.nbytes for p in model.parameters())
        self.vocab_size = min(table_rows(model.get_input_embeddings()), table_rows(model.get_output_embeddings()))
        self.router = Router()
        self.routing = Routing(self.router)
        self.sites = find_sites(model)
        """The layers that take adapters, with the sizes of this rank's shards."""
        self.recompute = 0.0
        """The share of layers, from the first on, that drop their activations and compute them again later."""
        self._layers: dict[nn.Module, Callable[..., Any]] = {}
        """Each layer's own forward, which is what the backward pass may repeat."""
        self.exact = False
        """Whether the check at load found that a token's logits have the same bits in sampling and in training."""
        self.operators = operators
        self._install()
        self.whole_sites = list(map(shards.whole, self.sites)) if shards else self.sites

    @property
    def context_length(self) -> int:
        return context_length(self.config)

    @property
    def eos_tokens(self) -> set[int]:
        found = set()
        for source in (self.config, self.stock.config, self.stock.generation_config):
            ids = getattr(source, "eos_token_id", None)
            found |= {ids} if isinstance(ids, int) else set(ids or ())
        return found

    def use_attention(self, implementation: str) -> None:
        """Set it for the text model only, since transformers would warn of each tower that is gone."""
        owner = self.stock if self.config is self.stock.config else self.decoder
        (owner if isinstance(owner, PreTrainedModel) else self.stock).set_attn_implementation(implementation)

    def make_invariant(self, matmul: Matmul, run: Callable[[], Any]) -> None:
        """Make the code that no kernel has replaced batch-invariant. `run` makes a pass, which shows where that is."""
        found = find_variant_modules(self.decoder, run)
        for kernel in {inner for module in found for inner in module.modules()} - found:
            if isinstance(kernel, LoraLinear | LoraExperts):
                vars(kernel)["forward"] = exempt(kernel.forward)
        for module in found:
            if module in self._layers:
                self._layers[module] = invariant(matmul, self._layers[module])
            else:
                module.forward = invariant(matmul, module.forward)

    def _make_experts_invariant(self, stock: Any) -> None:
        """The backward pass repeats these functions outside any module's forward."""
        for name in ("act_fn", "_apply_gate", "_apply_post_expert_norm"):
            function = getattr(stock, name, None)
            if self.operators.matmul and function and name not in vars(stock):  # Otherwise it is a kernel.
                vars(stock)[name] = invariant(self.operators.matmul, function)

    def _install(self) -> None:
        head, embedding = self.stock.get_output_embeddings(), self.stock.get_input_embeddings()
        freeze, sites = self.operators.freeze, {site.name for site in self.sites}
        # By name, so that each stock weight is freed as soon as it is replaced.
        for name in decoder_modules(self.stock):
            if (module := self._stock_module(name)) is None:
                continue
            if getattr(module, "rope_type", None) == "longrope":
                # The context ends before its angles would change, and its look at the positions rules out a CUDA graph.
                module.rope_type = "default"
            recompute_cheaply(module)
            for fuse in self.operators.fusers:
                fuse(module)
            if isinstance(module, GradientCheckpointingLayer):
                run = partial(self._run_layer, len(self._layers), module)
                self._layers[module], module.forward = module.forward, run
            elif is_expert_stack(module):
                self._make_experts_invariant(module)
                self._replace(name, LoraExperts(name, module, self.router, self.operators.experts))
            elif name in sites:
                matrix = module.weight.detach().T if isinstance(module, Conv1D) else module.weight.detach()
                bias = None if module.bias is None else module.bias.detach()
                wide = module is head and matrix.is_cuda and self.dtype is not torch.float32
                self._replace(name, LoraLinear(name, (WideWeight if wide else freeze)(matrix, bias), self.router))
        self.router.prepare = self.operators.lora(self.sites)
        if self.operators.whole_layer:
            self._layers = {layer: self.operators.whole_layer(layer, own) for layer, own in self._layers.items()}
        if self.operators.freezes_embedding and type(embedding) is nn.Embedding:
            table = self.stock.get_output_embeddings().frozen
            # transformers ties two stored tables if they are equal, and each rank has compared only its shards.
            tied = embedding.weight is head.weight
            if not (self.shards.all_agree(tied) if self.shards else tied):
                table = freeze(embedding.weight.detach(), None)
            for name in [name for name, module in self.stock.named_modules() if module is embedding]:
                self._replace(name, FrozenEmbedding(table))

    def _replace(self, name: str, module: nn.Module) -> None:
        self.stock.set_submodule(name, module)
        if self.shards:
            self.shards.connect(name, module)

    def _stock_module(self, name: str) -> Any:
        """The named module, or None if its parent has been replaced."""
        try:
            return self.stock.get_submodule(name)
        except AttributeError:
            return None

    def _run_layer(self, index: int, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forward = self._layers[layer]
        # transformers checkpoints only in training mode, which would also switch dropout on.
        if not (index < self.recompute * len(self._layers) and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        updates = self.router.updates

        def routed(*args: Any) -> Any:
            with self.router.use(updates):
                return forward(*args, **kwargs)

        return checkpoint(routed, *args, use_reentrant=False, preserve_rng_state=False)
