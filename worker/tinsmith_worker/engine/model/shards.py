"""One rank's shard of the model. DTensor does the collectives between the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from transformers.pytorch_utils import Conv1D

from tinsmith.protocol.adapter_files import Site

from ..attention.latent import latent_width
from ..layers.frozen import FrozenEmbedding
from .cut import Cut
from .cuts import choose_cuts, parameter_axes
from .heads import SpreadNorm, keep_own_heads


class Shards:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.rank, self.ranks = mesh, mesh.get_local_rank(), mesh.size()
        self.cuts: dict[str, Cut] = {}
        self._last_shared: tuple[Tensor, Tensor] | None = None
        self._foreign = torch.empty(0)
        self._head, self._gathers_logits = "", True

    def plan(self, model: Any) -> None:
        """Choose the cuts, which `placement.py` makes. Call this on the model before its weights load."""
        self.cuts = choose_cuts(model, self.ranks)
        self._head = next((name for name, own in model.named_modules() if own is model.get_output_embeddings()), "")
        if isinstance(embedding := model.get_input_embeddings(), nn.Embedding):
            embedding.padding_idx = None  # It only affects gradients, and its row may be on another rank.

    def take_over(self, model: Any) -> None:
        """After loading, make the shards compute the whole model together."""
        for name, (_, axis) in parameter_axes(model, self.cuts).items():
            if axis is None and self.rank:
                # Only rank 0 keeps a bias that is not sharded, so that the sum over ranks includes it once.
                model.get_parameter(name).detach().zero_()
        for name, cut in self.cuts.items():
            if cut.side == "inputs" and cut.parts[0].heads:
                block = name.rpartition(".")[0]
                self._connect_heads(block, model.get_submodule(block), cut.share(self.rank, self.ranks))
        for name, module in model.named_modules():
            if isinstance(module, Conv1D):
                module.nf = module.weight.shape[1]
            self.connect(name, module)

    def connect(self, name: str, module: Any) -> None:
        """Add hooks to a sharded module that run the collectives needed to give its full result."""
        cut = self.cuts.get(name)
        if f"{name}.down_proj" in self.cuts and "down_proj" not in dict(module.named_children()):  # Experts.
            module.register_forward_pre_hook(self._share_all, with_kwargs=True)
            module.register_forward_hook(lambda _, __, y: self._sum(y))
        elif cut is None or isinstance(module, SpreadNorm):
            return
        elif isinstance(module, nn.Embedding | FrozenEmbedding):
            module.register_forward_pre_hook(partial(self._own_rows, cut.spans(self.rank, self.ranks)[0]))
            module.register_forward_hook(lambda _, __, y: self._sum(y.masked_fill(self._foreign[..., None], 0)))
        elif cut.side == "inputs":
            module.register_forward_hook(lambda _, __, y: self._sum(y))
        else:
            module.register_forward_pre_hook(lambda _, args: (self._share(args[0]),))
            if cut.gathered:
                module.register_forward_hook(lambda _, __, y: self._whole_outputs(name, y))

    @property
    def own_tokens(self) -> slice | None:
        """This rank's part of the unembedding's vocabulary, or None if every rank has all of it."""
        return cut.spans(self.rank, self.ranks)[0] if (cut := self.cuts.get(self._head)) else None

    @contextmanager
    def own_logits(self) -> Iterator[None]:
        """While this lasts, the unembedding gives only the logits of `own_tokens`."""
        self._gathers_logits = False
        try:
            yield
        finally:
            self._gathers_logits = True

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's `x`, in the ranks' order."""
        return self._replicate(x[None], Shard(0), torch.Size((self.ranks, *x.shape)))

    def all_agree(self, fine: bool) -> bool:
        return bool(self.stack(torch.tensor([float(fine)], device=self.mesh.device_type)).all())

    def input_of(self, name: str, x: Tensor) -> Tensor:
        """For code that uses a layer's weight without calling it, and so misses the hook that sums the gradient."""
        return self._replicated(x) if name in self.cuts else x

    def end_pass(self) -> None:
        self._last_shared = None

    def whole(self, site: Site) -> Site:
        return cut.with_size(site, cut.size) if (cut := self.cuts.get(site.name)) else site

    def _connect_heads(self, name: str, block: Any, own_inputs: int) -> None:
        """Make an attention block work on this rank's heads alone."""
        keep_own_heads(block, own_inputs)
        for child, norm in list(block.named_children()):
            if (cut := self.cuts.get(f"{name}.{child}")) and not isinstance(norm, nn.Linear):
                width = sum(cut.share(rank, self.ranks) for rank in range(self.ranks))
                setattr(block, child, SpreadNorm(norm, width, lambda own: self._replicated(self._sum(own))))
        if latent_width(block):  # The rotary key reaches the heads through no layer whose hook would sum its gradient.
            expand = block.expand_kv
            block.expand_kv = lambda latent, rotary_key: expand(latent, self._replicated(rotary_key))

    def _own_rows(self, own: slice, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        """Map tokens to this rank's rows. A token of another rank looks up row 0, and its result is zeroed later."""
        self._foreign = (args[0] < own.start) | (args[0] >= own.stop)
        return args[0].sub(own.start).masked_fill(self._foreign, 0)

    def _replicated(self, x: Tensor) -> Tensor:
        """Mark `x` as the same on all ranks, so that their partial gradients for it are summed."""
        if not x.requires_grad:
            return x
        return DTensor.from_local(x, self.mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])

    def _share(self, x: Tensor) -> Tensor:
        """Like `_replicated`, but consecutive layers with the same input share one all-reduce."""
        if not x.requires_grad:
            return x
        if self._last_shared is None or self._last_shared[0] is not x:
            self._last_shared = x, self._replicated(x)
        return self._last_shared[1]

    def _share_all(self, _: nn.Module, args: Any, named: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        return tuple(map(self._share, args)), {name: self._share(x) for name, x in named.items()}

    def _sum(self, y: Tensor) -> Tensor:
        return self._replicate(y, Partial(), y.shape)

    def _whole_outputs(self, name: str, y: Tensor) -> Tensor:
        if name == self._head and not self._gathers_logits:
            return y
        return self._replicate(y, Shard(y.dim() - 1), torch.Size((*y.shape[:-1], self.cuts[name].size)))

    def _replicate(self, y: Tensor, placement: Placement, shape: torch.Size) -> Tensor:
        stride = torch.empty(shape, device="meta").stride()
        spread = DTensor.from_local(y.contiguous(), self.mesh, [placement], run_check=False, shape=shape, stride=stride)
        whole = spread.redistribute(placements=[Replicate()]).to_local()
        # Autograd forbids in-place writes to DTensor's result, and callers may make them.
        return whole.clone(memory_format=torch.contiguous_format) if whole.requires_grad else whole.contiguous()
