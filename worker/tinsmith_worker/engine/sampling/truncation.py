"""Which tokens a draw may pick: the best one at temperature 0, or those that top-k, top-p and min-p keep."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tinsmith.protocol.draws import pack_bits

from ..layers.nucleus import Nucleus, keep_from
from ..layers.softmaxes import Softmaxes
from .jobs import SamplingOptions


class Kept(NamedTuple):
    """What truncation kept, in the forms that a sample's draws take."""

    logprobs_RV: Tensor
    bits_RW: Tensor
    floor_R: Tensor


def greedy(logits_RV: Tensor) -> Tensor:
    return torch.full_like(logits_RV, -torch.inf).scatter_(1, logits_RV.argmax(-1, keepdim=True), 0.0)


def truncate(logprobs_RV: Tensor, options: SamplingOptions, nucleus: Nucleus) -> Tensor:
    """Logprobs after top-k, top-p and min-p, in turn. Tokens that tie with the last one kept stay."""
    if 0 < options.top_k < logprobs_RV.shape[1]:
        logprobs_RV = keep_from(logprobs_RV, logprobs_RV.topk(options.top_k).values[:, -1:])
    if options.top_p < 1:
        logprobs_RV = nucleus(logprobs_RV, options.top_p)
    if options.min_p:
        logprobs_RV = keep_from(logprobs_RV, logprobs_RV.amax(-1, keepdim=True) + math.log(options.min_p))
    return logprobs_RV


def describe_kept(logits_RV: Tensor, truncated_RV: Tensor, vocab: int, softmaxes: Softmaxes) -> Kept:
    """This overwrites the logits. The trainer takes one softmax over the kept ones, so this does too."""
    dropped_RV = truncated_RV.isneginf()
    best_R = logits_RV.amax(-1)
    floor_R = logits_RV.masked_fill_(dropped_RV, torch.inf).amin(-1) - best_R
    logprobs_RV = softmaxes.log_softmax(logits_RV.masked_fill_(dropped_RV, -torch.inf))
    return Kept(logprobs_RV, _bitmaps(F.pad(~dropped_RV[:, :vocab], (0, -vocab % 32))), floor_R)


def _bitmaps(flags_RV: Tensor) -> Tensor:
    if flags_RV.is_cpu:
        return torch.from_numpy(pack_bits(flags_RV.numpy()))
    return bitmaps_on_device(flags_RV)


def bitmaps_on_device(flags_RV: Tensor) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=flags_RV.device)
    bits_RB8 = flags_RV.view(torch.uint8).view(len(flags_RV), -1, 8).bitwise_left_shift(places)
    return bits_RB8.sum(-1, dtype=torch.uint8).view(torch.int32)
