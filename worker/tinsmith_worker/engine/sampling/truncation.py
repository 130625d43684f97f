"""The distribution that a token is drawn from: temperature, top-k and top-p."""

import torch
from torch import Tensor

from .jobs import SamplingOptions

NUCLEUS_GUESS = 1024


def process(logprobs_RV: Tensor, options: SamplingOptions) -> Tensor:
    """Logprobs after temperature, then top-k, then top-p. Tokens that tie with the last one kept stay."""
    if options.temperature == 0:
        best_R1 = logprobs_RV.argmax(-1, keepdim=True)
        return torch.full_like(logprobs_RV, -torch.inf).scatter_(1, best_R1, 0.0)
    if options.temperature != 1:
        # With the best token at zero, no temperature is so low that the whole row overflows.
        shifted_RV = logprobs_RV - logprobs_RV.amax(-1, keepdim=True)
        logprobs_RV = shifted_RV.div_(max(options.temperature, 1e-30)).log_softmax(-1)
    if 0 < options.top_k < logprobs_RV.shape[1]:
        logprobs_RV = _keep_from(logprobs_RV, logprobs_RV.topk(options.top_k).values[:, -1:])
    if options.top_p < 1:
        logprobs_RV = _keep_from(logprobs_RV, _nucleus_floor(logprobs_RV, options.top_p))
    return logprobs_RV


def _keep_from(logprobs_RV: Tensor, floor_R1: Tensor) -> Tensor:
    return logprobs_RV.masked_fill(logprobs_RV < floor_R1, -torch.inf).log_softmax(-1)


def _nucleus_floor(logprobs_RV: Tensor, top_p: float) -> Tensor:
    # On a CPU, try the top tokens first: the nucleus is nearly always small, and a full sort costs more than the
    # forward pass. A GPU sorts quickly, and checking whether the guess was enough would need a device sync.
    vocab = logprobs_RV.shape[1]
    for count in (min(NUCLEUS_GUESS, vocab) if logprobs_RV.is_cpu else vocab, vocab):
        best = logprobs_RV.topk(count).values
        short = best.exp().cumsum(-1) < top_p
        if count == vocab or not short[:, -1].any():
            break
    return best.gather(1, short.sum(-1, keepdim=True).clamp(max=count - 1))
