"""Exchanges small values between ranks."""

import json
from typing import Any

import torch
import torch.distributed as dist


def gather(value: object, group: dist.ProcessGroup) -> list[Any]:
    """All-gather one value from each rank of a gloo group as JSON. `dist.all_gather_object` would use pickle."""
    text = bytearray(json.dumps(value).encode())
    dist.all_reduce(longest := torch.tensor(len(text)), dist.ReduceOp.MAX, group)
    own = torch.frombuffer(text.ljust(int(longest)), dtype=torch.uint8)
    dist.all_gather(texts := [torch.empty_like(own) for _ in range(group.size())], own, group)
    return [json.loads(each.numpy().tobytes()) for each in texts]
