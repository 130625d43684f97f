"""Top-p truncation in plain torch, which is the reference of its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

Nucleus = Callable[[Tensor, float], Tensor]
"""Keeps the fewest tokens whose probabilities add up to `top_p`, with their ties, and normalizes their logprobs."""
GUESS = 1024


def keep_from(logprobs_RV: Tensor, floor_R1: Tensor) -> Tensor:
    return logprobs_RV.masked_fill(logprobs_RV < floor_R1, -torch.inf).log_softmax(-1)


def sorted_nucleus(logprobs_RV: Tensor, top_p: float) -> Tensor:
    # On a CPU, try the top tokens first: the nucleus is nearly always small, and a full sort costs more than the
    # forward pass. On a GPU, checking whether the guess was enough would need a device sync.
    vocab = logprobs_RV.shape[1]
    for count in (min(GUESS, vocab) if logprobs_RV.is_cpu else vocab, vocab):
        best = logprobs_RV.topk(count).values
        short = best.exp().cumsum(-1) < top_p
        if count == vocab or not short[:, -1].any():
            break
    return keep_from(logprobs_RV, best.gather(1, short.sum(-1, keepdim=True).clamp(max=count - 1)))
