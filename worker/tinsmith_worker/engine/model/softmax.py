"""The softmax of one chunk of a training pass, and its gradient. The vocabulary may be cut among ranks.

Axes: T nodes of the pass, R those of the chunk, N its targets, D features, V a rank's vocabulary, P the ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ..layers.softmaxes import Softmaxes
from ..lora.routes import Route
from ..upload import upload
from .backends import Backend
from .shaping import Shaping

DROPPED = -3e38
"""The logit of a token that cannot be drawn. Minus infinity times its probability of 0 would be NaN."""


@dataclass(frozen=True)
class Chunk:
    """Target `n` asks for the logprob of `tokens_N[n]` at node `nodes_R[rows_N[n]]`."""

    nodes_R: np.ndarray
    rows_N: np.ndarray
    tokens_N: np.ndarray
    temperature: float
    with_entropy: bool
    shaping: Shaping | None = None
    """Each row's distribution, unless all are the model's at `temperature`."""
    with_model_logprobs: bool = False
    """Also give the logprobs at `temperature`, without `shaping`."""


class OwnVocabulary(NamedTuple):
    """The part of the vocabulary whose logits a rank computes."""

    tokens: slice
    rank: int
    stack: Callable[[Tensor], Tensor]
    """Stacks every rank's tensor in the ranks' order, so that all ranks take the same sums in the same order."""


class Softmax(Protocol):
    logprobs_N: Tensor
    entropy_N: Tensor | None
    model_logprobs_N: Tensor | None

    def backward(
        self, slopes_N: Tensor, entropy_slopes_N: Tensor | None = None, model_slopes_N: Tensor | None = None
    ) -> Tensor:
        """From the loss's gradient with respect to the outputs, that of the chunk's features. Call it only once.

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
        nodes_R, *places = upload(arrays, features_TD.device)
        self._features_RD = features_TD.detach()[nodes_R].requires_grad_(torch.is_grad_enabled())
        self._logits_RV = backend.logits(self._features_RD, [Route(0, len(nodes_R), route.adapter, route.gradient)])
        # The backward pass does not read the logits, so their memory serves for the probabilities.
        logits_RV, softmaxes = self._logits_RV.detach().contiguous(), _OnRanks(own) if own else backend.softmaxes
        distribution = partial(_Probabilities, softmaxes, _Targets(*places), own)
        tempered = None if chunk.temperature == 1 else Shaping.tempered(len(nodes_R), chunk.temperature)
        self._model = distribution(logits_RV.clone(), tempered) if chunk.with_model_logprobs else None
        self._drawn = distribution(logits_RV, chunk.shaping or tempered, chunk.with_entropy)
        self.logprobs_N, self.entropy_N = self._drawn.logprobs_N, self._drawn.entropy_N
        self.model_logprobs_N = self._model.logprobs_N if self._model else None

    def backward(
        self, slopes_N: Tensor, entropy_slopes_N: Tensor | None = None, model_slopes_N: Tensor | None = None
    ) -> Tensor:
        dlogits_RV = self._drawn.backward(slopes_N, entropy_slopes_N)
        if self._model and model_slopes_N is not None:
            dlogits_RV += self._model.backward(model_slopes_N)
        # On several ranks, the unembedding's own hook sums this gradient.
        return torch.autograd.grad(self._logits_RV, self._features_RD, dlogits_RV)[0]


class _Targets(NamedTuple):
    rows_N: Tensor
    here: Tensor
    """The targets whose tokens are in this rank's part of the vocabulary."""
    rows_here: Tensor
    columns: Tensor


class _Probabilities:
    """One distribution over each row of logits, which it overwrites."""

    def __init__(
        self,
        softmaxes: Softmaxes,
        targets: _Targets,
        own: OwnVocabulary | None,
        logits_RV: Tensor,
        shaping: Shaping | None,
        with_entropy: bool = False,
    ) -> None:
        self._targets, self._unshape = targets, None
        if shaping:
            part = (own.tokens.start, lambda best_R: own.stack(best_R).amax(0)) if own else ()
            self._unshape = shaping.apply(logits_RV, *part)
            logits_RV.clamp_(min=DROPPED)
        found, entropy_R = softmaxes.to_probabilities(logits_RV, targets.rows_here, targets.columns, with_entropy)
        self._probabilities_RV, self.logprobs_N = logits_RV, logits_RV.new_zeros(len(targets.rows_N))
        self.logprobs_N[targets.here] = found
        if own:  # All ranks but one add zero.
            self.logprobs_N = own.stack(self.logprobs_N).sum(0)
        self.entropy_N: Tensor | None = None
        if entropy_R is not None:
            self._entropy_R = own.stack(entropy_R).sum(0) if own else entropy_R
            self.entropy_N = self._entropy_R[targets.rows_N]

    def backward(self, slopes_N: Tensor, entropy_slopes_N: Tensor | None = None) -> Tensor:
        """The gradient of the logits as they were given."""
        rows_N, here, rows_here, columns = self._targets
        # A logprob's gradient with respect to the logits is its one-hot vector minus the probabilities.
        slopes_R = add_at(slopes_N.new_zeros(len(self._probabilities_RV)), rows_N, slopes_N)
        factors = -slopes_R[:, None]
        if entropy_slopes_N is not None:  # The gradient of an entropy H is -p (log p + H).
            entropy_slopes_R = add_at(torch.zeros_like(slopes_R), rows_N, entropy_slopes_N)
            centered_RV = self._probabilities_RV.clamp(min=1e-37).log_().add_(self._entropy_R[:, None])
            factors = centered_RV.mul_(-entropy_slopes_R[:, None]).add_(factors)
        dlogits_RV = self._probabilities_RV.mul_(factors)
        add_at(dlogits_RV.view(-1), rows_here * dlogits_RV.shape[1] + columns, slopes_N[here])
        if self._unshape:
            self._unshape(dlogits_RV)
        return dlogits_RV


def add_at(total: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """`index_add_` in a fixed order. On a GPU that uses atomics, whereas `index_put_` sorts the indices."""
    if total.is_cuda:
        return total.index_put_((indices,), values, accumulate=True)
    return total.index_add_(0, indices, values)


class _OnRanks(Softmaxes):
    def __init__(self, own: OwnVocabulary) -> None:
        self._own = own

    def log_softmax(self, logits_RV: Tensor) -> Tensor:
        """A token's probability is that within its part of the vocabulary, times the probability of that part."""
        logprobs_RV = logits_RV.log_softmax(-1)
        # A part's log-sum-exp is its best logit minus its best logprob. Keeping the two apart saves their precision.
        logit_PR, logprob_PR = self._own.stack(torch.stack([logits_RV.amax(-1), logprobs_RV.amax(-1)])).unbind(1)
        # Over the first axis, a row would be rounded by its place in the chunk.
        parts_PR = (logit_PR - logit_PR.amax(0) - logprob_PR).T.log_softmax(-1).T
        return logprobs_RV.add_(parts_PR[self._own.rank, :, None])
