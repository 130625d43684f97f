"""The orders that rank 0 broadcasts to the other ranks, and their wire format. Nothing is pickled."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Order:
    kind: str
    about: dict[str, Any]
    """The order's arguments, which must be JSON-serializable."""
    arrays: Sequence[np.ndarray] = ()
    """One-dimensional arrays, sent as int32."""
    tensor: Tensor | None = None
    forget: list[int] = field(default_factory=list)
    """The ids of objects that the ranks can free, since no later order will refer to them."""


@dataclass(frozen=True)
class Group:
    """The ranks that compute each pass together. Here, rank 0 is the first of them."""

    mesh: DeviceMesh
    """Carries tensors."""
    control: dist.ProcessGroup
    """Carries orders. It uses gloo with no practical timeout, since idle ranks wait on it for the next order."""

    def send(self, order: Order) -> None:
        tensor = order.tensor
        form = None if tensor is None else [tensor.shape, str(tensor.dtype).removeprefix("torch.")]
        text = json.dumps([order.kind, order.about, order.forget, list(map(len, order.arrays)), form]).encode()
        text += b" " * (-len(text) % 4)
        frame = np.concatenate([np.frombuffer(text, np.int32), *order.arrays], dtype=np.int32)
        dist.broadcast(torch.tensor([len(text) // 4, len(frame)]), group=self.control, group_src=0)
        dist.broadcast(torch.from_numpy(frame), group=self.control, group_src=0)
        if tensor is not None:
            dist.broadcast(tensor.contiguous(), group=self.mesh.get_group(), group_src=0)

    def receive(self, device: torch.device) -> Order:
        dist.broadcast(sizes := torch.empty(2, dtype=torch.int64), group=self.control, group_src=0)
        text_size, size = sizes.tolist()
        dist.broadcast(frame := torch.empty(size, dtype=torch.int32), group=self.control, group_src=0)
        kind, about, forget, lengths, form = json.loads(frame[:text_size].numpy().tobytes())
        tensor = None
        if form is not None:
            tensor = torch.empty(form[0], dtype=getattr(torch, form[1]), device=device)
            dist.broadcast(tensor, group=self.mesh.get_group(), group_src=0)
        arrays = np.split(frame[text_size:].long().numpy(), np.cumsum(lengths, dtype=np.int64))[:-1]
        return Order(kind, about, arrays, tensor, forget)
