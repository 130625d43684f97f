"""The work on whole rows of logits in plain torch, which is the reference of its kernels.

Axes: R rows, V the vocabulary, N targets, K the draws from one row, S the side of a square that holds the vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .sums import row_sums


class Softmaxes:
    """The sampler's `log_softmax` and the trainer's `to_probabilities` give a token the same bits."""

    def log_softmax(self, logits_RV: Tensor) -> Tensor:
        return logits_RV.log_softmax(-1)

    def to_probabilities(
        self, logits_RV: Tensor, rows_N: Tensor, tokens_N: Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Overwrite the logits with probabilities. Returns the targets' logprobs and the rows' entropies."""
        logprobs_RV = self.log_softmax(logits_RV)
        logprobs_N = logprobs_RV[rows_N, tokens_N]
        torch.exp(logprobs_RV, out=logits_RV)
        return logprobs_N, -row_sums(logprobs_RV.mul_(logits_RV)) if with_entropy else None

    def race(self, logprobs_RV: Tensor, times_R2KS: Tensor) -> Tensor:
        """Draw `[R, K]` independent tokens, given exponential random numbers.

        The vocabulary is reshaped into a square. An exponential race (the Gumbel-max trick) picks a line, and another
        picks a token in it. That is exact and takes 2 sqrt(V) random numbers. Rounding changes a race only at a near
        tie, whereas in a search of the cumulative sum it can shift the boundary of every token.
        """
        (rows, vocab), side, times_R2KS = logprobs_RV.shape, times_R2KS.shape[-1], times_R2KS.clamp(min=1e-30)
        # On a CPU, `exp` takes three times as long as this for the many infinities of a truncated row.
        square = F.pad(logprobs_RV, (0, side * side - vocab), value=-torch.inf).softmax(-1).view(rows, side, side)
        line_RK = (square.sum(-1)[:, None] / times_R2KS[:, 0]).argmax(-1)
        place_RK = (square[torch.arange(rows, device=square.device)[:, None], line_RK] / times_R2KS[:, 1]).argmax(-1)
        return place_RK.add_(line_RK, alpha=side).clamp_(max=vocab - 1)  # A row of NaN may pick anything.
