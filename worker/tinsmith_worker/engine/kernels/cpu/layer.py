"""Runs a decoder layer of Llama's form through `layer.c`, in one call on each side of its attention.

Calling the same kernels through the modules takes a small model as long as a decode step needs to read its weights.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from ...attention.hook import LayerRules
from ...layers.rebind import same_code
from ...layers.recompute import GatedMlp
from ...layers.rotation import rotation_by, stock_rotation
from .activations import Activation
from .gathered import GatheredWeight
from .grouped import GroupedLora, GroupedUpdates
from .library import Library, require_floats
from .panels import PanelWeight
from .rows import Norm, rotate

WINDOWS: dict[type[nn.Module], Callable[[Any], int | None]] = {
    LlamaAttention: lambda _: None,
    MistralAttention: lambda own: getattr(own.config, "sliding_window", None),
    Qwen2Attention: lambda own: own.sliding_window,
    Qwen3Attention: lambda own: own.sliding_window,
}
"""The attention modules whose code `layer.c` follows, each with the window that its code asks for."""


def fuse_layer(library: Library, layer: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
    """The layer keeps its `stock` forward unless it has a known form, and each of its parts is a kernel already."""
    if not same_code(type(layer).forward, LlamaDecoderLayer.forward):
        return stock
    attention, mlp = layer.self_attn, layer.mlp
    known = next((own for own in WINDOWS if same_code(type(attention).forward, own.forward)), None)
    if not (known and isinstance(mlp.forward, GatedMlp) and isinstance(mlp.forward.gate, Activation)):
        return stock
    linears = [getattr(attention, f"{own}_proj") for own in "qkvo"] + [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    head_norms = [attention.q_norm, attention.k_norm] if known is Qwen3Attention else []
    norms = [own.forward for own in (layer.input_layernorm, layer.post_attention_layernorm, *head_norms)]
    # Some architectures have Llama's attention code, with another rotation under the same name.
    rotation = attention.head_dim % 2 == 0 and stock_rotation(attention)
    fine = (
        rotation
        and rotation_by(partial(rotate, library), rotation, attention.head_dim)
        and all(isinstance(getattr(own, "frozen", None), PanelWeight) for own in linears)
        and len({getattr(own.frozen, "unit", None) for own in linears}) == 1  # One call needs all of them gathered.
        and all(isinstance(own, Norm) for own in norms)
        and isinstance(linears[0].router.prepare, GroupedLora)
    )
    rules = LayerRules(attention.scaling, WINDOWS[known](attention), None, None)
    return WholeLayer(library, layer, stock, rules, linears, norms, mlp.forward.gate) if fine else stock


class WholeLayer:
    """Stands in for a layer's `forward`. That still runs while one of its modules has a hook, as on several ranks."""

    def __init__(
        self,
        library: Library,
        layer: Any,
        stock: Callable[..., Any],
        rules: LayerRules,
        linears: list[Any],
        norms: list[Norm],
        gate: Activation,
    ) -> None:
        self.functions, self._stock, self._attention, self._rules = library.functions, stock, layer.self_attn, rules
        self._router, self.head_size = linears[0].router, self._attention.head_dim
        self.gathered = [own.frozen for own in linears if isinstance(own.frozen, GatheredWeight)]
        self._sites = [own.site for own in linears]
        _, *parts = layer.modules()
        self._hooks = [hooks for own in parts for hooks in (own._forward_pre_hooks, own._forward_hooks)]
        (self.queries, self.size), (self.keys, _), *_, (_, self.inner) = (own.frozen.shape for own in linears)
        self.normed_heads = self.queries + self.keys if len(norms) > 2 else 0
        fields = [field for own in linears for field in (*own.frozen.addresses, self._router.prepare.place(own.site))]
        fields += [field for own in norms for field in own.addresses] + [0, 0] * (4 - len(norms))
        self.header = (ctypes.c_int64 * 31)(*fields, gate.address, self.head_size)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attend, updates = kwargs.get("tinsmith_attention"), self._router.updates
        if not (attend and len(args) == 1 and isinstance(updates, GroupedUpdates)) or any(self._hooks):
            return self._stock(*args, **kwargs)
        x, (cos, sin) = args[0].contiguous(), kwargs["position_embeddings"]
        work = _Work(self, updates, rows := require_floats(x, self.size), cos, sin)
        # The graph starts at the first layer with an adapter. That may be a neighbour's, so it must run the same code.
        if torch.is_grad_enabled() and not x.requires_grad and any(updates.at(site, rows) for site in self._sites):
            x = x.detach().requires_grad_()
        learns = torch.is_grad_enabled() and x.requires_grad
        q, k, v = _Before.apply(work, x) if learns else work.before(x)[1:]  # type: ignore[no-untyped-call]
        attended = attend(self._attention, q, k, v, self._rules).contiguous()
        return _After.apply(work, x, attended) if learns else work.after(x, attended)[1]  # type: ignore[no-untyped-call]


class _Work:
    """One layer's calls in one pass. Each forward half first returns what its backward half needs."""

    def __init__(self, layer: WholeLayer, updates: GroupedUpdates, rows: int, cos: Tensor, sin: Tensor) -> None:
        self._layer, self._functions, self._updates, self._rows = layer, layer.functions, updates, rows
        self._angles, self._rank = self._checked([cos, sin], [layer.head_size] * 2), updates.max_rank

    def before(self, x: Tensor) -> tuple[Tensor, ...]:
        own, size = self._layer, self._layer.head_size
        heads = [x.new_empty(self._rows, width // size, size) for width in (own.queries, own.keys, own.keys)]
        kept = x.new_empty(self._rows, own.normed_heads + 3 * self._rank)
        self._call(self._functions.before_attention, kept, own.size + own.queries, x, *self._angles, *heads)
        return kept, *heads

    def before_backward(self, kept: Tensor, x: Tensor, *dheads: Tensor) -> Tensor:
        own, dx = self._layer, torch.empty_like(x)
        tensors = x, *self._angles, *self._checked(dheads, (own.queries, own.keys, own.keys)), dx
        self._call(self._functions.before_attention_backward, kept, 2 * (own.size + own.queries), *tensors)
        return dx

    def after(self, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        own, y = self._layer, torch.empty_like(x)
        kept = x.new_empty(self._rows, own.size + 2 * own.inner + 4 * self._rank)
        tensors = x, *self._checked([attended], [own.queries]), y
        self._call(self._functions.after_attention, kept, own.size + own.inner, *tensors)
        return kept, y

    def after_backward(self, kept: Tensor, attended: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
        own, dx, dattended = self._layer, dy.new_empty(dy.shape), torch.empty_like(attended)
        tensors = attended, *self._checked([dy], [own.size]), dx, dattended
        self._call(self._functions.after_attention_backward, kept, 2 * (own.size + own.inner), *tensors)
        return dx, dattended

    def _checked(self, tensors: Sequence[Tensor], widths: Sequence[int]) -> list[Tensor]:
        for tensor, width in zip(tensors, widths, strict=True):
            if tensor.numel() != self._rows * width or tensor.dtype is not torch.float32:
                raise ValueError(f"expected {self._rows} rows of {width}, and got {tensor.dtype} {tuple(tensor.shape)}")
        return [tensor.contiguous() for tensor in tensors]

    def _call(self, function: Any, kept: Tensor, scratch_width: int, *tensors: Tensor) -> None:
        scratch = kept.new_empty(self._rows, scratch_width + self._rank)
        sizes = self._rank, self._rows, torch.get_num_threads()
        header = (ctypes.c_int64 * 7)(*self._updates.shares(self._rows), *sizes, kept.data_ptr(), scratch.data_ptr())
        for weight in self._layer.gathered:
            weight.locate()
        function(ctypes.addressof(self._layer.header), ctypes.addressof(header), *map(Tensor.data_ptr, tensors))


class _Before(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, x: Tensor) -> tuple[Tensor, ...]:
        kept, *heads = work.before(x)
        ctx.work = work
        ctx.save_for_backward(kept, x)
        return tuple(heads)

    @staticmethod
    def backward(ctx: Any, *dheads: Tensor) -> tuple[None, Tensor]:
        return None, ctx.work.before_backward(*ctx.saved_tensors, *dheads)


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, x: Tensor, attended: Tensor) -> Tensor:
        kept, y = work.after(x, attended)
        ctx.work = work
        ctx.save_for_backward(kept, attended)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.work.after_backward(*ctx.saved_tensors, dy)
