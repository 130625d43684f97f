"""Counts the bytes that cross between ranks, as rank 0 sees them."""

from collections import Counter

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

COLLECTIVES = ("broadcast", "reduce", "gather", "scatter", "all_to_all", "alltoall", "send", "recv")


class Traffic(TorchDispatchMode):
    """A context that adds up the size of every collective's whole tensor. Orders count too, as they are broadcast."""

    def __init__(self):
        super().__init__()
        self.by_dtype = Counter()

    @property
    def bytes(self):
        return self.by_dtype.total()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back here with plain tensors.
        result = function(*args, **kwargs or {})
        if "c10d" in function.namespace and any(word in function.__name__ for word in COLLECTIVES):
            whole = max(filter(torch.is_tensor, tree_leaves((args, result))), key=torch.numel)
            self.by_dtype[whole.dtype] += whole.nbytes
        return result
