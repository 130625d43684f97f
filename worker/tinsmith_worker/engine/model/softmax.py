"""The softmax of one chunk of a training pass, and its gradient. The vocabulary may be cut among ranks.

Axes: T nodes of the pass, R those of the chunk, N its targets, D features, V a rank's vocabulary, P the ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ..lora.routes import Route
from ..upload import upload
from .backends import Backend


@dataclass(frozen=True)
class Chunk:
    """Target `n` asks for the logprob of `tokens_N[n]` at node `nodes_R[rows_N[n]]`."""

    nodes_R: np.ndarray
    rows_N: np.ndarray
    tokens_N: np.ndarray
    temperature: float
    with_entropy: bool


class OwnVocabulary(NamedTuple):
    """The part of the vocabulary whose logits a rank computes."""

    tokens: slice
    rank: int
    stack: Callable[[Tensor], Tensor]
    """Stacks every rank's tensor in the ranks' order, so that all ranks take the same sums in the same order."""


class Softmax(Protocol):
    logprobs_N: Tensor
    entropy_N: Tensor | None

    def backward(self, slopes_N: Tensor, entropy_slopes_N: Tensor | None = None) -> Tensor:
        """From the loss's gradient with respect to the two outputs, that of the chunk's features. Call it only once.

        It also adds to the gradient of the unembedding's adapter, and needs a softmax made with gradients enabled.
        """


@runtime_checkable
class SpreadBackend(Protocol):
    """A backend on several ranks, which takes the softmax where the logits are."""

    def softmax(self, features_TD: Tensor, route: Route, chunk: Chunk) -> Softmax:
        """`features_TD` must be the very tensor that `encode` returned."""


def take_softmax(backend: Backend, features_TD: Tensor, route: Route, chunk: Chunk) -> Softmax:
    if isinstance(backend, SpreadBackend):
        return backend.softmax(features_TD, route, chunk)
    return LocalSoftmax(backend, features_TD, route, chunk)


class LocalSoftmax:
    """What one rank computes. With `own`, `backend` gives only those logits, and all ranks must call this together."""

    def __init__(
        self, backend: Backend, features_TD: Tensor, route: Route, chunk: Chunk, own: OwnVocabulary | None = None
    ) -> None:
        tokens, first = chunk.tokens_N, own.tokens.start if own else 0
        here = np.flatnonzero((first <= tokens) & (tokens < own.tokens.stop)) if own else np.arange(len(tokens))
        arrays = chunk.nodes_R, chunk.rows_N, here, chunk.rows_N[here], tokens[here] - first
        nodes_R, self._rows_N, self._here, self._rows_here, self._columns = upload(arrays, features_TD.device)
        self._features_RD = features_TD.detach()[nodes_R].requires_grad_(torch.is_grad_enabled())
        logits_RV = backend.logits(self._features_RD, [Route(0, len(nodes_R), route.adapter, route.gradient)])
        self._logits_RV = logits_RV = logits_RV if chunk.temperature == 1 else logits_RV / chunk.temperature

        logprobs_RV = _log_softmax(logits_RV.detach(), own)
        self.logprobs_N = logprobs_RV.new_zeros(len(tokens))
        self.logprobs_N[self._here] = logprobs_RV[self._rows_here, self._columns]
        if own:  # All ranks but one add zero.
            self.logprobs_N = own.stack(self.logprobs_N).sum(0)
        # The backward pass does not read the logits, so their memory serves for the probabilities.
        self._probabilities_RV = torch.exp(logprobs_RV, out=logits_RV.detach())
        self.entropy_N: Tensor | None = None
        if chunk.with_entropy:
            self._p_log_p_RV = logprobs_RV.mul_(self._probabilities_RV)
            entropy_R = -self._p_log_p_RV.sum(-1)
            self._entropy_R = own.stack(entropy_R).sum(0) if own else entropy_R
            self.entropy_N = self._entropy_R[self._rows_N]

    def backward(self, slopes_N: Tensor, entropy_slopes_N: Tensor | None = None) -> Tensor:
        # A logprob's gradient with respect to the logits is its one-hot vector minus the probabilities.
        slopes_R = add_at(slopes_N.new_zeros(len(self._features_RD)), self._rows_N, slopes_N)
        if entropy_slopes_N is not None:  # The gradient of an entropy H is -p (log p + H).
            entropy_slopes_R = add_at(torch.zeros_like(slopes_R), self._rows_N, entropy_slopes_N)
            slopes_R += entropy_slopes_R * self._entropy_R
        dlogits_RV = self._probabilities_RV.mul_(-slopes_R[:, None])
        if entropy_slopes_N is not None:
            dlogits_RV.addcmul_(self._p_log_p_RV, -entropy_slopes_R[:, None])
        if self.entropy_N is not None:
            del self._p_log_p_RV
        add_at(dlogits_RV.view(-1), self._rows_here * dlogits_RV.shape[1] + self._columns, slopes_N[self._here])
        # On several ranks, the unembedding's own hook sums this gradient.
        return torch.autograd.grad(self._logits_RV, self._features_RD, dlogits_RV)[0]


def add_at(total: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """`index_add_` in a fixed order. On a GPU that uses atomics, whereas `index_put_` sorts the indices."""
    if total.is_cuda:
        return total.index_put_((indices,), values, accumulate=True)
    return total.index_add_(0, indices, values)


def _log_softmax(logits_RV: Tensor, own: OwnVocabulary | None) -> Tensor:
    """A token's probability is that within its part of the vocabulary, times the probability of that part."""
    logprobs_RV = logits_RV.log_softmax(-1)
    if own is None:
        return logprobs_RV
    # A part's log-sum-exp is its highest logit minus its highest logprob. Keeping the two apart saves their precision.
    logit_PR, logprob_PR = own.stack(torch.stack([logits_RV.amax(-1), logprobs_RV.amax(-1)])).unbind(1)
    parts_PR = (logit_PR - logit_PR.amax(0) - logprob_PR).log_softmax(0)
    return logprobs_RV.add_(parts_PR[own.rank, :, None])
