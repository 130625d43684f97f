"""The vocabulary projection of a training pass, in chunks: `[tokens, vocab]` never exists whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..lora.routes import Route
from ..model.backends import Backend
from ..model.softmax import Chunk, Softmax, add_at, take_softmax
from ..upload import upload
from .drawn_targets import DrawnTargets

Slope = Callable[[Tensor], tuple[Tensor, Tensor | None, Tensor]]
"""Given targets that have just been read, returns the loss's gradient with respect to their logprobs, their entropies
and their model logprobs."""


@dataclass(frozen=True)
class Projection:
    """Target `n` asks for the logprob of `tokens_N[n]` at row `nodes_N[n]` of the features.

    Targets on the same node, such as the last token of a shared prompt, share its logits if they were drawn alike.
    """

    backend: Backend
    route: Route
    features_TD: Tensor
    nodes_N: np.ndarray
    tokens_N: np.ndarray
    temperature: float
    with_entropy: bool
    chunk_rows: int
    drawn: DrawnTargets
    compared_N: np.ndarray
    """The targets whose model logprobs are read."""

    @cached_property
    def logprobs_N(self) -> Tensor:
        """Zero for targets that were not read."""
        return self.features_TD.new_zeros(len(self.nodes_N), dtype=torch.float32)

    @cached_property
    def entropy_N(self) -> Tensor:
        return torch.zeros_like(self.logprobs_N)

    @cached_property
    def model_logprobs_N(self) -> Tensor:
        """At `temperature`, however the tokens were drawn."""
        return torch.zeros_like(self.logprobs_N)

    def on_same_nodes(self, chosen_N: np.ndarray) -> np.ndarray:
        return np.isin(self.nodes_N, self.nodes_N[chosen_N])

    @torch.no_grad()
    def read(self, wanted_N: np.ndarray) -> None:
        for chunk, _, entries in self._chunks(wanted_N):
            self._read(chunk, entries)

    @torch.enable_grad()
    def learn(self, wanted_N: np.ndarray, slope: Slope, dfeatures_TD: Tensor) -> None:
        """Like `read`, but also backpropagate each chunk into the features and the unembedding's adapter."""
        for chunk, nodes_R, entries in self._chunks(wanted_N):
            # No variable holds the softmax, so it is freed before the next chunk's is made.
            add_at(dfeatures_TD, nodes_R, _backward(self._read(chunk, entries), *slope(entries)))

    def _read(self, chunk: Chunk, entries: Tensor) -> Softmax:
        softmax = take_softmax(self.backend, self.features_TD, self.route, chunk)
        self.logprobs_N[entries] = softmax.logprobs_N
        model_logprobs_N = softmax.model_logprobs_N
        self.model_logprobs_N[entries] = softmax.logprobs_N if model_logprobs_N is None else model_logprobs_N
        if softmax.entropy_N is not None:
            self.entropy_N[entries] = softmax.entropy_N
        return softmax

    def _chunks(self, wanted_N: np.ndarray) -> Iterator[tuple[Chunk, Tensor, Tensor]]:
        """Each chunk, with its nodes and the indices of its targets on the device."""
        entries = np.flatnonzero(wanted_N)
        keys = self.nodes_N[entries].astype(np.int64) * (len(self.nodes_N) + 1) + self.drawn.kind_N[entries]
        _, firsts, rows = np.unique(keys, return_index=True, return_inverse=True)
        nodes = self.nodes_N[entries[firsts]]
        # Make the chunks about equal, since a last chunk of a few rows would still read the whole weight.
        size = -(-len(nodes) // -(-len(nodes) // self.chunk_rows)) if len(nodes) else 1
        for start in range(0, len(nodes), size):
            own = (start <= rows) & (rows < start + size)
            arrays = nodes[start : start + size], rows[own] - start, self.tokens_N[entries[own]]
            nodes_R, own_entries = upload([arrays[0], entries[own]], self.features_TD.device)
            shaping = self.drawn.shaping(entries[firsts[start : start + size]])
            both = bool(self.drawn.kind_N[entries[own]][self.compared_N[entries[own]]].any())
            yield Chunk(*arrays, self.temperature, self.with_entropy, shaping, both), nodes_R, own_entries


def _backward(softmax: Softmax, slopes_N: Tensor, entropy_slopes_N: Tensor | None, model_slopes_N: Tensor) -> Tensor:
    if softmax.model_logprobs_N is None:
        return softmax.backward(slopes_N + model_slopes_N, entropy_slopes_N)
    return softmax.backward(slopes_N, entropy_slopes_N, model_slopes_N)
