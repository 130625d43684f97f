"""Sums whose bits depend on neither the number of threads nor the other rows."""

import torch
from torch import Tensor


def row_sums(x: Tensor) -> Tensor:
    """Sum over the last axis. torch gives each row to one thread, but cuts a lone row among them."""
    lone = x.is_cpu and x.numel() == x.shape[-1]
    return torch.stack([x, x]).sum(-1)[0] if lone else x.contiguous().sum(-1)


def head_values(hidden_RD: Tensor, head_D: Tensor) -> Tensor:
    """A scalar head's outputs. BLAS would sum a row in an order that depends on how many there are."""
    return row_sums(hidden_RD.float() * head_D)
