"""The vocabulary projection of a training pass, in chunks: `[tokens, vocab]` never exists whole."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .adapter import Adapter
from .backends import Backend
from .routes import Route


@dataclass(frozen=True)
class _Chunk:
    nodes_R: Tensor
    """Rows of the features."""
    entries: Tensor
    """The targets that fall on these rows."""
    rows: Tensor
    """Each such target's row within the chunk."""
    tokens: Tensor


@dataclass(frozen=True)
class Projection:
    """Target `n` asks for the logprob of `tokens_N[n]` at row `nodes_N[n]` of the features.

    Targets on one node, as behind a shared prompt, share its logits.
    """

    backend: Backend
    adapter: Adapter
    features_TD: Tensor
    nodes_N: np.ndarray
    tokens_N: np.ndarray
    temperature: float
    chunk_rows: int

    @torch.no_grad()
    def forward(self, wanted_N: np.ndarray, with_entropy: bool) -> tuple[Tensor, Tensor]:
        """The logprob of each wanted target and the entropy at its node; zero for the others."""
        logprobs_N = self.features_TD.new_zeros(len(self.nodes_N), dtype=torch.float32)
        entropy_N = torch.zeros_like(logprobs_N)
        for chunk in self._chunks(wanted_N):
            logprobs_RV = self._logits(self.features_TD[chunk.nodes_R], None).log_softmax(-1)
            logprobs_N[chunk.entries] = logprobs_RV[chunk.rows, chunk.tokens]
            if with_entropy:
                entropy_N[chunk.entries] = -logprobs_RV.exp().mul_(logprobs_RV).sum(-1)[chunk.rows]
        return logprobs_N, entropy_N

    def backward(self, dlogprobs_N: Tensor, dfeatures_TD: Tensor, gradient: Adapter) -> None:
        """Add to the gradients of the features and of the unembedding adapter. Rows without loss are skipped."""
        for chunk in self._chunks((dlogprobs_N != 0).cpu().numpy()):
            features_RD = self.features_TD[chunk.nodes_R].requires_grad_()
            logits_RV = self._logits(features_RD, gradient)
            # The gradient of a logprob is its one-hot vector less the probabilities.
            weights = dlogprobs_N[chunk.entries]
            row_weights = weights.new_zeros(len(features_RD)).index_add_(0, chunk.rows, weights)
            dlogits_RV = logits_RV.detach().softmax(-1).mul_(-row_weights[:, None])
            dlogits_RV.index_put_((chunk.rows, chunk.tokens), weights, accumulate=True)
            (dfeatures_RD,) = torch.autograd.grad(logits_RV, features_RD, dlogits_RV)
            dfeatures_TD.index_add_(0, chunk.nodes_R, dfeatures_RD)

    def _logits(self, features_RD: Tensor, gradient: Adapter | None) -> Tensor:
        logits_RV = self.backend.logits(features_RD, [Route(0, len(features_RD), self.adapter, gradient)])
        return logits_RV if self.temperature == 1 else logits_RV / self.temperature

    def _chunks(self, wanted_N: np.ndarray) -> Iterator[_Chunk]:
        entries = np.flatnonzero(wanted_N)
        nodes, rows = np.unique(self.nodes_N[entries], return_inverse=True)
        for start in range(0, len(nodes), self.chunk_rows):
            own = (start <= rows) & (rows < start + self.chunk_rows)
            parts = nodes[start : start + self.chunk_rows], entries[own], rows[own] - start, self.tokens_N[entries[own]]
            yield _Chunk(*(torch.from_numpy(part).to(self.features_TD.device) for part in parts))
