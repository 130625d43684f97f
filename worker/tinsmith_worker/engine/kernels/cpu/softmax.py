"""The softmax over a vocabulary and the draw from it, by `softmax.c`."""

import torch
from torch import Tensor

from ...layers.softmaxes import Softmaxes
from .library import Library, require_floats


class RowSoftmaxes(Softmaxes):
    def __init__(self, library: Library) -> None:
        self._functions = library.functions

    def log_softmax(self, logits_RV: Tensor) -> Tensor:
        rows = require_floats(logits_RV := logits_RV.contiguous(), vocab := logits_RV.shape[1])
        out = torch.empty_like(logits_RV)
        self._functions.log_softmax(logits_RV.data_ptr(), out.data_ptr(), rows, vocab, torch.get_num_threads())
        return out

    def to_probabilities(
        self, logits_RV: Tensor, rows_N: Tensor, tokens_N: Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        rows = require_floats(logits_RV, vocab := logits_RV.shape[1])
        logits_N, found = logits_RV[rows_N, tokens_N], logits_RV.new_empty(rows, 4)
        self._functions.to_probabilities(logits_RV.data_ptr(), found.data_ptr(), rows, vocab, torch.get_num_threads())
        best_R, _, log_total_R, entropy_R = found.unbind(1)
        return logits_N - best_R[rows_N] - log_total_R[rows_N], entropy_R if with_entropy else None

    def race(self, logprobs_RV: Tensor, times_R2KS: Tensor) -> Tensor:
        (rows, vocab), (draws, side) = logprobs_RV.shape, times_R2KS.shape[2:]
        require_floats(logprobs_RV[0], vocab)
        if require_floats(times_R2KS, side) != 2 * rows * draws or side * side < vocab:
            raise ValueError(f"{tuple(times_R2KS.shape)} is no noise for {rows} rows of {vocab} tokens")
        tokens_RK = logprobs_RV.new_empty(rows, draws, dtype=torch.int64)
        addresses = logprobs_RV.data_ptr(), times_R2KS.data_ptr(), tokens_RK.data_ptr()
        self._functions.race(*addresses, rows, vocab, logprobs_RV.stride(0), draws, side, torch.get_num_threads())
        return tokens_RK
