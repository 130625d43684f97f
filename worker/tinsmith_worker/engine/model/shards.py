"""One rank's shard of the model. DTensor does the collectives between the ranks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from transformers.pytorch_utils import Conv1D

from tinsmith.protocol.adapter_files import Site

from ..layers.frozen import FrozenEmbedding
from .cuts import Cut, choose_cuts, parameter_axes


class Shards:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.rank, self.ranks = mesh, mesh.get_local_rank(), mesh.size()
        self.cuts: dict[str, Cut] = {}
        self._last_shared: tuple[Tensor, Tensor] | None = None
        self._foreign = torch.empty(0)

    def plan(self, model: Any) -> None:
        """Choose the cuts, which `placement.py` makes. Call this on the model before its weights load."""
        self.cuts = choose_cuts(model, self.ranks)

    def take_over(self, model: Any) -> None:
        """After loading, make the shards compute the whole model together."""
        for name, (_, axis) in parameter_axes(model, self.cuts).items():
            if axis is None and self.rank:
                # Only rank 0 keeps a bias that is not sharded, so that the sum over ranks includes it once.
                model.get_parameter(name).detach().zero_()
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
        elif cut is None:
            return
        elif isinstance(module, nn.Embedding | FrozenEmbedding):
            vars(module)["padding_idx"] = None  # It only affects gradients, and its row may be on another rank.
            module.register_forward_pre_hook(partial(self._own_tokens, cut.spans(self.rank, self.ranks)[0]))
            module.register_forward_hook(lambda _, __, y: self._sum(y.masked_fill(self._foreign[..., None], 0)))
        elif cut.side == "inputs":
            module.register_forward_hook(lambda _, __, y: self._sum(y))
        else:
            module.register_forward_pre_hook(lambda _, args: (self._share(args[0]),))
            if cut.gathered:
                module.register_forward_hook(lambda _, __, y: self._gather(y, cut.size))

    def all_agree(self, fine: bool) -> bool:
        vote = torch.tensor([float(fine)], device=self.mesh.device_type)
        return bool(self._gather(vote, self.ranks).all())

    def end_pass(self) -> None:
        self._last_shared = None

    def whole(self, site: Site) -> Site:
        return cut.with_size(site, cut.size) if (cut := self.cuts.get(site.name)) else site

    def _own_tokens(self, own: slice, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        """Map tokens to this rank's rows. A token of another rank looks up row 0, and its result is zeroed later."""
        self._foreign = (args[0] < own.start) | (args[0] >= own.stop)
        return args[0].sub(own.start).masked_fill(self._foreign, 0)

    def _share(self, x: Tensor) -> Tensor:
        """Mark `x` as replicated, so that the ranks' partial gradients for it are summed.

        Consecutive layers with the same input share one all-reduce.
        """
        if not x.requires_grad:
            return x
        if self._last_shared is None or self._last_shared[0] is not x:
            everywhere = DTensor.from_local(x, self.mesh, [Replicate()], run_check=False)
            self._last_shared = x, everywhere.to_local(grad_placements=[Partial()])
        return self._last_shared[1]

    def _share_all(self, _: nn.Module, args: Any, named: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        return tuple(map(self._share, args)), {name: self._share(x) for name, x in named.items()}

    def _sum(self, y: Tensor) -> Tensor:
        return self._replicate(y, Partial(), y.shape)

    def _gather(self, y: Tensor, size: int) -> Tensor:
        return self._replicate(y, Shard(y.dim() - 1), torch.Size((*y.shape[:-1], size)))

    def _replicate(self, y: Tensor, placement: Placement, shape: torch.Size) -> Tensor:
        stride = torch.empty(shape, device="meta").stride()
        spread = DTensor.from_local(y.contiguous(), self.mesh, [placement], run_check=False, shape=shape, stride=stride)
        whole = spread.redistribute(placements=[Replicate()]).to_local()
        # Autograd forbids in-place writes to DTensor's result, and callers may make them.
        return whole.clone(memory_format=torch.contiguous_format) if whole.requires_grad else whole.contiguous()
