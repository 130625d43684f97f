"""Runs a decoder layer of Llama's form in two calls of `layer.c`, when no gradient is wanted.

Calling the same kernels through the layer's modules takes a small model as long as reading its weights.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, apply_rotary_pos_emb
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from ...attention.hook import Attention, LayerRules
from ...layers.recompute import GatedMlp
from ...layers.rotation import NAME
from .activations import Activation
from .grouped import GroupedLora, GroupedUpdates
from .library import Library, require_floats
from .panels import PanelWeight
from .rows import Norm

WINDOWS: dict[type[nn.Module], Callable[[Any], int | None]] = {
    LlamaAttention: lambda _: None,
    MistralAttention: lambda own: getattr(own.config, "sliding_window", None),
    Qwen2Attention: lambda own: own.sliding_window,
    Qwen3Attention: lambda own: own.sliding_window,
}
"""The attention modules whose code `layer.c` follows, each with the window that its code asks for."""


def fuse_layer(library: Library, layer: Any) -> "WholeLayer | None":
    """None unless the layer has a known form, and each of its parts is a kernel already."""
    if not _same_code(type(layer).forward, LlamaDecoderLayer.forward):
        return None
    attention, mlp = layer.self_attn, layer.mlp
    known = next((own for own in WINDOWS if _same_code(type(attention).forward, own.forward)), None)
    if not (known and isinstance(mlp.forward, GatedMlp) and isinstance(mlp.forward.gate, Activation)):
        return None
    linears = [getattr(attention, f"{own}_proj") for own in "qkvo"] + [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    head_norms = [attention.q_norm, attention.k_norm] if known is Qwen3Attention else []
    norms = [own.forward for own in (layer.input_layernorm, layer.post_attention_layernorm, *head_norms)]
    fine = (
        _rotates_halves(attention)
        and all(isinstance(getattr(own, "frozen", None), PanelWeight) for own in linears)
        and all(isinstance(own, Norm) for own in norms)
        and isinstance(linears[0].router.prepare, GroupedLora)
    )
    rules = LayerRules(attention.scaling, WINDOWS[known](attention), None, None)
    return WholeLayer(library, attention, rules, linears, norms, mlp.forward.gate) if fine else None


def _same_code(*functions: Callable[..., Any]) -> bool:
    own, other = (inspect.unwrap(function).__code__ for function in functions)
    return all(getattr(own, part) == getattr(other, part) for part in ("co_code", "co_names", "co_consts"))


def _rotates_halves(attention: Any) -> bool:
    """Some architectures have Llama's attention code, with another rotation under the same name."""
    x, angles = torch.arange(2.0 * attention.head_dim).view(2, 1, 1, 1, -1), torch.arange(1.0, attention.head_dim + 1)
    own = inspect.unwrap(type(attention).forward).__globals__[NAME]
    arguments = *x, angles.cos().view(1, 1, -1), angles.sin().view(1, 1, -1)
    return attention.head_dim % 2 == 0 and all(map(torch.equal, own(*arguments), apply_rotary_pos_emb(*arguments)))


class WholeLayer:
    def __init__(
        self,
        library: Library,
        attention: Any,
        rules: LayerRules,
        linears: list[Any],
        norms: list[Norm],
        gate: Activation,
    ) -> None:
        self._functions, self._attention, self._rules = library.functions, attention, rules
        self._router, self._head_size = linears[0].router, attention.head_dim
        (self._queries, self._size), (self._keys, _), *_, (_, self._inner) = (own.frozen.shape for own in linears)
        fields = [field for own in linears for field in (*own.frozen.addresses, self._router.prepare.place(own.site))]
        fields += [field for own in norms for field in own.addresses] + [0, 0] * (4 - len(norms))
        self._layer = (ctypes.c_int64 * 31)(*fields, gate.address, self._head_size)

    def __call__(
        self, x: Tensor, *, position_embeddings: tuple[Tensor, Tensor], tinsmith_attention: Attention, **_: Any
    ) -> Tensor | None:
        """Takes the layer's arguments. Returns None if the pass needs the layer's own code."""
        (cos, sin), updates, size = position_embeddings, self._router.updates, self._head_size
        rows = require_floats(x := x.contiguous(), self._size)
        if not (isinstance(updates, GroupedUpdates) and cos.shape == sin.shape == (1, rows, size)):
            return None
        require_floats(cos, size), require_floats(sin, size)
        header = (ctypes.c_int64 * 6)(*updates.addresses(rows), rows, torch.get_num_threads())
        start = ctypes.addressof(self._layer), ctypes.addressof(header), x.data_ptr()
        q, k, v = (x.new_empty(rows, width // size, size) for width in (self._queries, self._keys, self._keys))
        scratch = x.new_empty(rows, self._size + max(self._queries, 2 * self._inner))
        self._functions.before_attention(*start, *map(Tensor.data_ptr, (cos, sin, q, k, v, scratch)))
        attended, y = tinsmith_attention(self._attention, q, k, v, self._rules).contiguous(), torch.empty_like(x)
        if require_floats(attended, size) * size != rows * self._queries:
            raise ValueError(f"attention gave {tuple(attended.shape)} for queries of {tuple(q.shape)}")
        self._functions.after_attention(*start, *map(Tensor.data_ptr, (attended, y, scratch)))
        return y
