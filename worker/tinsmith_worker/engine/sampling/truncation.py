"""The distribution that a token is drawn from: temperature, top-k, top-p and min-p."""

import math

import torch
from torch import Tensor

from ..layers.nucleus import Nucleus, keep_from, sorted_nucleus
from .jobs import SamplingOptions


def process(logprobs_RV: Tensor, options: SamplingOptions, nucleus: Nucleus = sorted_nucleus) -> Tensor:
    """Logprobs after temperature, top-k, top-p and min-p, in turn. Tokens that tie with the last one kept stay."""
    if options.temperature == 0:
        best_R1 = logprobs_RV.argmax(-1, keepdim=True)
        return torch.full_like(logprobs_RV, -torch.inf).scatter_(1, best_R1, 0.0)
    if options.temperature != 1:
        # With the best token at zero, no temperature is so low that the whole row overflows.
        shifted_RV = logprobs_RV - logprobs_RV.amax(-1, keepdim=True)
        logprobs_RV = shifted_RV.div_(max(options.temperature, 1e-30)).log_softmax(-1)
    if 0 < options.top_k < logprobs_RV.shape[1]:
        logprobs_RV = keep_from(logprobs_RV, logprobs_RV.topk(options.top_k).values[:, -1:])
    if options.top_p < 1:
        logprobs_RV = nucleus(logprobs_RV, options.top_p)
    if options.min_p:
        logprobs_RV = keep_from(logprobs_RV, logprobs_RV.amax(-1, keepdim=True) + math.log(options.min_p))
    return logprobs_RV
