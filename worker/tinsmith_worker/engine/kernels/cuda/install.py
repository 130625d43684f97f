"""The list of CUDA kernels. Each is checked and installed by itself, so one that fails costs only its own speed.

Triton may be missing, so each kernel imports its code in `find`, where an error only turns that kernel off.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...attention.cached_attention import EMPTY_STATE, RESERVED_STATES, KvCache, Span
from ...attention.tiled_attention import Flash, TiledAttention
from ...attention.tree import pack
from ...errors import EngineError
from ...layers.norm import is_norm
from ...layers.recompute import GatedMlp
from ...layers.rotation import forward_with, stock_rotation
from ...lora.adapter import LoraSpec
from ...lora.experts import LoraExperts
from ...lora.linear import LoraLinear
from ...lora.stacks import chosen_experts
from ...model.operators import TreeAttentionFactory
from ..compare import compare
from . import parity, timing
from .kernel import Kernel, Unsuited
from .scan_parity import ScanShape, check_chunked_scan, check_state_step


class RmsNormKernel(Kernel):
    name = "rms_norm"

    def find(self) -> None:
        from .norms import fused_norm

        self.packed_backend()
        norms = filter(is_norm, self.model.stock.modules())
        self._norms = {module: fused for module in norms if (fused := fused_norm(module))}
        if not self._norms:
            raise Unsuited("the model has no plain RMSNorm")

    def check(self) -> None:
        for module, fused in self._norms.items():
            parity.check_norm(fused, module, self.inputs())

    def install(self) -> None:
        for module, fused in self._norms.items():
            self.swap(module, "forward", fused)


class MlpGateKernel(Kernel):
    name = "mlp_gate"

    def find(self) -> None:
        from .gate import fused_gate, is_silu

        self.packed_backend()
        forwards = (module.forward for module in self.model.stock.modules())
        self._gate = fused_gate
        self._mlps = [own for own in forwards if isinstance(own, GatedMlp) and is_silu(own.module.act_fn)]
        if not self._mlps:
            raise Unsuited("the model has no MLP with a SiLU gate")

    def check(self) -> None:
        parity.check_gate(self._gate, self.inputs())

    def install(self) -> None:
        for mlp in self._mlps:
            self.swap(mlp.module, "forward", mlp._replace(gate=self._gate))


class RotaryKernel(Kernel):
    name = "rotary"

    def find(self) -> None:
        from .rotary import fused_rotation

        self._rotations = [
            (layer, shape, stock, fused)
            for layer, shape in self.attention_shapes().items()
            if (stock := stock_rotation(layer)) and (fused := fused_rotation(stock, shape.k_size))
        ]
        if not self._rotations:
            raise Unsuited("the model does not rotate one half of each head against the other")

    def check(self) -> None:
        checked = set()
        for _, shape, stock, fused in self._rotations:
            if (key := (stock, shape.heads, shape.kv_heads, shape.k_size)) not in checked:
                parity.check_rotation(fused, stock, shape, self.inputs())
                checked.add(key)

    def install(self) -> None:
        for layer, _, _, fused in self._rotations:
            self.swap(layer, "forward", forward_with(layer, fused))


class TreeAttentionKernel(Kernel):
    name = "tree_attention"

    def find(self) -> None:
        from .flex_attention import FlexTreeAttention, suits_flex
        from .tree_attention import FusedTreeAttention

        self._shapes = self.distinct_attention_shapes()
        self._candidates: dict[str, TreeAttentionFactory] = {"triton": FusedTreeAttention}
        if self.model.dtype is not torch.float32 and all(map(suits_flex, self._shapes)):
            self._candidates["flex_attention"] = FlexTreeAttention

    def check(self) -> None:
        self._attention = self.registry.choices.choose(
            self.name,
            self._candidates,
            lambda own: [parity.check_tree_attention(own, shape, self.inputs()) for shape in self._shapes],
            lambda own: timing.time_tree_attention(own, self._shapes, self.inputs()),
        )

    def install(self) -> None:
        self.swap(self.packed_backend(), "tree_attention", self._attention)


class SliceAttentionKernel(Kernel):
    """While it is off, long datums run in whole passes, which need about as much of a GPU's memory."""

    name = "slice_attention"

    def find(self) -> None:
        self._shapes = self.distinct_attention_shapes()
        # Tiles that flash attention cannot take would be far slower than a whole pass.
        for shape in self._shapes:
            window = shape.rules.window or self.model.context_length
            if shape.rules.softcap or window < self.model.context_length:
                raise Unsuited("the model has a sliding window or soft-capped scores, so long datums run whole")
            if not Flash.takes(*self.inputs().qkv(2, shape)):
                raise Unsuited(
                    "flash attention does not take this device, dtype or head size, so long datums run whole"
                )

    def check(self) -> None:
        for shape in self._shapes:
            parity.check_slice_attention(TiledAttention, shape, self.inputs())

    def install(self) -> None:
        self.swap(self.model.operators, "slice_attention", TiledAttention)

    def check_model(self) -> None:
        """Nothing to check, since the probe's passes are whole."""


class PagedAttentionKernel(Kernel):
    name = "paged_attention"

    def find(self) -> None:
        from . import latent
        from .paged_attention import PagedAttention

        self._latent = latent
        self._attention, self._shapes = PagedAttention.of, self.distinct_attention_shapes()

    def check(self) -> None:
        for shape in self._shapes:
            parity.check_paged_attention(self._attention, shape, self.inputs())
        self._latent.check_latent_layers(self._attention, self.packed_backend().latents, self.inputs())

    def install(self) -> None:
        self.swap(self.packed_backend(), "cached_attention", self._attention)
        self.swap(self.packed_backend().latents, "add_adapters", self._latent.add_grouped_adapters)

    def check_model(self) -> None:
        self.probe.check_decoding(self.packed_backend())


class _ShapeRecorder:
    """A `Recurrence` that only notes the shapes of the scans."""

    def __init__(self) -> None:
        self.shapes: dict[ScanShape, None] = {}

    def convolve(self, layer: Any, x_TC: Tensor, *_: Any) -> Tensor:
        return x_TC

    def scan(self, layer: Any, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, _: Tensor, beta_TH: Any) -> Tensor:
        (key_heads, k_size), (heads, v_size) = k_THK.shape[1:], v_THV.shape[1:]
        self.shapes[ScanShape(heads, key_heads, k_size, v_size, beta_TH is not None)] = None
        return v_THV


class _ScanKernel(Kernel):
    @torch.no_grad()
    def find_scans(self) -> None:
        backend, recorder = self.packed_backend(), _ShapeRecorder()
        if backend.recurrent:
            attention = backend.tree_attention(forest := pack([[np.arange(2)]]), self.model.device)
            backend.run(forest.tokens, forest.positions, [], attention, recorder)
        if not recorder.shapes:
            raise Unsuited("the model has no Gated DeltaNet or Mamba-2 layer")
        self._shapes = list(recorder.shapes)
        self._scans = backend.scans

    def install(self) -> None:
        self.swap(self.packed_backend(), "recurrence", self._scans)

    def check_model(self) -> None:
        super().check_model()
        self.probe.check_decoding(self.packed_backend())


class ChunkedScanKernel(_ScanKernel):
    name = "chunked_scan"

    def find(self) -> None:
        from .scans import library_scan

        self.find_scans()
        if self.model.dtype is torch.float32:
            raise Unsuited("flash-linear-attention rounds float32 products to TF32")
        self._scans = replace(self._scans, prefill=library_scan())

    def check(self) -> None:
        for shape in self._shapes:
            check_chunked_scan(self._scans, shape, self.inputs())


class StateStepKernel(_ScanKernel):
    name = "state_step"

    def find(self) -> None:
        from .scans import scan_one_token

        self.find_scans()
        self._scans = replace(self._scans, decode=scan_one_token)

    def check(self) -> None:
        for shape in self._shapes:
            check_state_step(self._scans, shape, self.inputs())


class GroupedLoraKernel(Kernel):
    name = "grouped_lora"

    def find(self) -> None:
        from .lora import FEW_ROWS, GroupedLora

        self.packed_backend()
        self._lora, self._row_counts = GroupedLora, (24, FEW_ROWS + 8)

    def check(self) -> None:
        sites = list({(site.inputs, site.outputs): site for site in self.model.sites if not site.stack}.values())
        for rows in self._row_counts:
            parity.check_lora(self._lora, sites, self.inputs(), rows)

    def install(self) -> None:
        self.swap(self.model.router, "prepare", self._lora(self.model.sites, self.model.device))


class JointLinearKernel(Kernel):
    name = "joint_linear"

    def find(self) -> None:
        from .linear import MAX_ROWS, JointLinear, sibling_groups
        from .lora import GroupedLora

        self._groups = sibling_groups(self.model.stock, self.attention_shapes)
        if not self._groups:
            raise Unsuited("the model's weights are stored transposed or quantized")
        if not isinstance(lora := self.model.router.prepare, GroupedLora):
            raise EngineError("it needs grouped_lora")
        self._joint, self._lora, self._row_counts = JointLinear, lora, (24, MAX_ROWS)

    def check(self) -> None:
        for layers in {tuple(layer.weight.shape for layer in own): own for own in self._groups}.values():
            for rows in self._row_counts:
                parity.check_joint_linear(self._joint, type(self._lora), layers, self.inputs(), rows)
        candidates: dict[str, Callable[[Sequence[LoraLinear]], Any] | None]
        candidates = {"triton": partial(self._joint, lora=self._lora), "cublas": None}
        time = partial(timing.time_linear_layers, groups=self._groups, model=self.model, make=self.inputs())
        if not self.registry.choices.choose(self.name, candidates, lambda _: None, time):
            raise Unsuited("cuBLAS is faster for this model on this device")

    def install(self) -> None:
        for layers in self._groups:
            joint = self._joint(layers, self._lora)
            for index, layer in enumerate(layers):
                self.swap(layer, "forward", partial(joint.forward, index))


class GroupedExpertsKernel(Kernel):
    name = "grouped_experts"

    def find(self) -> None:
        from .experts import LIBRARY_ROWS, grouped_experts, library_experts
        from .lora import GroupedLora

        self.packed_backend()
        self._candidates, self._lora = {"triton": grouped_experts}, GroupedLora
        if self.model.dtype is torch.bfloat16:
            self._candidates["grouped_mm"] = library_experts
        # A large pass has tiles of its own, and is too slow for Triton's interpreter.
        self._row_counts = (19, LIBRARY_ROWS) if self.model.device.type == "cuda" else (19,)
        self._layers = [module for module in self.model.stock.modules() if isinstance(module, LoraExperts)]
        if not self._layers:
            raise Unsuited("the model has no experts")
        if "grouped_lora" not in self.registry.active:
            raise EngineError("it needs grouped_lora")

    def check(self) -> None:
        layer, make = self._layers[0], self.inputs
        self._experts = self.registry.choices.choose(
            self.name,
            self._candidates,
            lambda own: [parity.check_experts(own, self._lora, layer, make(), rows) for rows in self._row_counts],
            lambda own: timing.time_experts(own, layer, chosen_experts(self.model.config), make()),
        )

    def install(self) -> None:
        for layer in self._layers:
            self.swap(layer, "forward", partial(self._experts, layer))


class DecodeGraphsKernel(Kernel):
    name = "decode_graphs"

    def find(self) -> None:
        from .graphs import DecodeGraphs
        from .lora import GroupedLora

        backend, lora = self.packed_backend(), self.model.router.prepare
        if not isinstance(lora, GroupedLora) or "paged_attention" not in self.registry.active:
            raise EngineError("it needs paged_attention and grouped_lora")
        self._graphs = DecodeGraphs(backend, lora, partial(self.registry.drop, self.name))

    def check(self) -> None:
        """A graph holds the whole model, so `check_model` makes the comparison."""

    def install(self) -> None:
        self.swap(self.packed_backend(), "replay", self._graphs)

    @torch.no_grad()
    def check_model(self) -> None:
        backend = self.packed_backend()
        self.probe.check_decoding(backend)  # With a padding row.
        if backend.replay:
            self._check_replay()
        self._graphs.clear()

    def _check_replay(self) -> None:
        """Compare replays with eager steps, changing the adapters in between.

        The batch fills its bucket, so both sides round alike.
        """
        make = self.inputs()
        adapters = [None, *(make.adapter(LoraSpec(rank, rank), self.model.sites, 0.02) for rank in (1, 2))]
        backend, cache, eager_cache = self.packed_backend(), KvCache(4, 0, 2), KvCache(4, 0, 2)
        for step in range(2):
            own = np.arange(step + 1)
            spans = [Span(own + i, step, 1, adapters[step + i], own + 2 * i) for i in range(2)]
            for slot, span in enumerate(spans, RESERVED_STATES):
                span.states = [(step, slot if step else EMPTY_STATE), (step + 1, slot)]
            if (replayed := self._graphs(spans, cache)) is None:
                return  # The capture failed, and the kernel is off already.
            compare([replayed], [backend.extend_eagerly(spans, eager_cache)], make.tolerance)


class NucleusKernel(Kernel):
    name = "nucleus"

    def find(self) -> None:
        from .nucleus import fused_nucleus

        self._nucleus = fused_nucleus

    def check(self) -> None:
        parity.check_nucleus(self._nucleus, self.model.vocab_size, self.inputs())

    def install(self) -> None:
        self.swap(self.model.operators, "nucleus", self._nucleus)

    def check_model(self) -> None:
        """Nothing to check, since truncation comes after the logits."""


class AdamWKernel(Kernel):
    name = "adamw"

    def find(self) -> None:
        from .adamw import fused_update

        self._update = fused_update

    def check(self) -> None:
        parity.check_adamw(self._update, self.inputs())

    def install(self) -> None:
        self.swap(self.registry, "adam_update", self._update)

    def check_model(self) -> None:
        """Nothing to check, since the optimizer does not affect the logits."""


KERNELS: tuple[type[Kernel], ...] = (
    RmsNormKernel,
    MlpGateKernel,
    RotaryKernel,
    TreeAttentionKernel,
    SliceAttentionKernel,
    PagedAttentionKernel,
    ChunkedScanKernel,
    StateStepKernel,
    GroupedLoraKernel,
    JointLinearKernel,
    GroupedExpertsKernel,
    DecodeGraphsKernel,
    NucleusKernel,
    AdamWKernel,
)
"""In the order in which they are installed, so a kernel comes after those that it needs."""
