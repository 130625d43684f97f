"""The operators that a model is built from. This is where the CPU's kernels take the place of plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.protocol.adapter_files import Site

from ..attention.cached_attention import CachedAttention, KvCache, Span
from ..attention.hook import Attention
from ..attention.kept_keys import SliceKernel
from ..attention.tiled_attention import TiledAttention
from ..attention.tree import Forest
from ..attention.tree_attention import TreeAttention
from ..layers.frozen import FrozenWeight, Weight
from ..layers.invariant import Matmul
from ..layers.nucleus import Nucleus, sorted_nucleus
from ..layers.softmaxes import Softmaxes
from ..lora.expert_products import ExpertProducts
from ..lora.experts import route_sparsely
from ..lora.routes import LoopedUpdates, Route, Updates
from ..recurrent.carry import Carry
from ..recurrent.chunked import Scans
from ..recurrent.hook import Recurrence
from ..recurrent.segments import Segment

TreeAttentionFactory = Callable[[Forest, torch.device], Attention]
CachedAttentionFactory = Callable[[KvCache, Sequence[Span], torch.device], Attention]
RecurrenceFactory = Callable[[Sequence[Segment], KvCache | Carry | None, torch.device], Recurrence]


@dataclass
class Operators:
    """The defaults are the reference implementations."""

    freeze: Callable[[Tensor, Tensor | None], Weight] = FrozenWeight
    """Makes a linear layer's weight from its matrix, `[outputs, inputs]`, and its bias."""
    freezes_embedding: bool = False
    """Whether the embedding goes through `freeze` too. If that copies, a tied table would otherwise be held twice."""
    lora: Callable[[Sequence[Site]], Callable[[Sequence[Route]], Updates]] = lambda _: LoopedUpdates
    """Given the model's sites, makes the function that prepares the adapters of each pass."""
    experts: ExpertProducts = field(default_factory=ExpertProducts)
    tree_attention: TreeAttentionFactory = TreeAttention
    slice_attention: Callable[[Forest, int, int], SliceKernel] = TiledAttention
    """Takes the start and the end of a range of nodes."""
    cached_attention: CachedAttentionFactory = CachedAttention
    recurrence: RecurrenceFactory = field(default_factory=Scans)
    nucleus: Nucleus = sorted_nucleus
    softmaxes: Softmaxes = field(default_factory=Softmaxes)
    matmul: Matmul | None = None
    """A product whose sums have one order for any batch. With it, the model is made batch-invariant."""
    fusers: list[Callable[[nn.Module], None]] = field(default_factory=lambda: [route_sparsely])
    """Each is called with every module of the decoder, and may replace that module's `forward`."""
    whole_layer: Callable[[nn.Module, Callable[..., Any]], Callable[..., Any]] | None = None
    """Given a decoder layer whose parts are in place, and its forward, returns that or a quicker one."""
    why_plain: str | None = None
    """Why the CPU's kernels are not in use."""
