"""Top-p truncation, by `nucleus.c`."""

import ctypes

import torch
from torch import Tensor

from .library import Library, require_floats


def keep_nucleus(library: Library, logprobs_RV: Tensor, top_p: float) -> Tensor:
    (rows, vocab), out, mass = logprobs_RV.shape, logprobs_RV.new_empty(logprobs_RV.shape), ctypes.c_double(top_p)
    require_floats(logprobs_RV[0], vocab)
    addresses = logprobs_RV.data_ptr(), out.data_ptr(), ctypes.addressof(mass)
    library.functions.keep_nucleus(*addresses, rows, vocab, logprobs_RV.stride(0), torch.get_num_threads())
    return out
