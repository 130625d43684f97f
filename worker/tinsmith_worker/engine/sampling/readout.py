"""From a pass's features to its samples' tokens, in two halves, between which the device works."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layers.nucleus import Nucleus
from ..layers.sums import head_values
from ..model.backends import STOPPED, Backend, row_routes
from ..upload import upload
from .draw import Picks
from .expert_records import ExpertRows
from .sequence import Sample


class _Chunk(NamedTuple):
    owners: Sequence[Sample]
    picks: Picks
    scores: dict[Sample, float]
    experts: ExpertRows | None


class Readout:
    def __init__(self, backend: Backend, vocab_size: int, nucleus: Nucleus) -> None:
        self._backend, self._vocab_size, self._nucleus = backend, vocab_size, nucleus
        self._chunks: list[_Chunk] = []
        self.owners: list[Sample] = []
        """The sample of each row that has been launched."""

    def launch(self, features_RD: Tensor, owners: Sequence[Sample], experts_SLK: Tensor | None) -> None:
        """Start picking the tokens of some more rows. If this raises, no sample has changed."""
        routes = row_routes([sample.adapter for sample in owners])
        logits_RV, softmaxes = self._backend.logits(features_RD, routes), self._backend.softmaxes
        logprobs_RV = softmaxes.log_softmax(logits_RV)
        # Logits take as much memory as the logprobs, so they are kept only if they are needed.
        if logits_RV.shape[1] <= self._vocab_size and all(sample.plain for sample in owners):
            logits_RV = logprobs_RV
        picks = Picks(logits_RV, logprobs_RV[:, : self._vocab_size], owners, softmaxes, self._nucleus)
        experts = None if experts_SLK is None else ExpertRows(experts_SLK, owners)
        self._chunks.append(_Chunk(owners, picks, self._scores(features_RD, owners), experts))
        for index, sample in enumerate(owners, len(self.owners)):
            sample.expect(index)
        self.owners += owners

    def drawn(self) -> Tensor:
        """Each row's token, on the device."""
        parts = [chunk.picks.tokens_R for chunk in self._chunks]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def drawn_or_stopped(self, eos: Collection[int]) -> Tensor:
        """As `drawn`, with `STOPPED` for each stop token."""
        kinds: dict[tuple[frozenset[int], bool], int] = {}
        options = [sample.options for sample in self.owners]
        kind_R = np.array([kinds.setdefault((o.stop_tokens, o.stop_at_eos), len(kinds)) for o in options])
        stops = [[*tokens, *(eos if at_eos else ())] for tokens, at_eos in kinds]
        width, tokens_R = max(map(len, stops)), self.drawn()
        table = np.array([own + [STOPPED] * (width - len(own)) for own in stops], dtype=np.int64)
        stops_SK, kinds_R = upload([table, kind_R], tokens_R.device)
        return tokens_R.masked_fill((stops_SK[kinds_R] == tokens_R[:, None]).any(1), STOPPED)

    def read(self, eos: Collection[int], decode: Callable[[list[int]], str]) -> set[Sample]:
        """Wait for the rows, and record them in the samples that still run. Returns those that are not finite."""
        broken: set[Sample] = set()
        for owners, picks, scores, experts in self._chunks:
            if experts:
                experts.read()
            tokens, logprobs, tops, draws, not_finite = picks.read()
            broken |= {owners[row] for row in not_finite}
            broken |= {sample for sample, score in scores.items() if not math.isfinite(score)}
            for sample, score in scores.items():
                if sample not in broken and sample.read_row + owners.count(sample) == sample.first_drawing_row + 1:
                    sample.results.score = score
            for sample, token, logprob, top, draw in zip(owners, tokens, logprobs, tops, draws, strict=True):
                if sample.slot_table is not None and sample not in broken:
                    if draw:
                        sample.record_draw(draw)
                    sample.record(token, logprob, top, eos, decode)
        return broken

    def _scores(self, features_RD: Tensor, owners: Sequence[Sample]) -> dict[Sample, float]:
        """The scalar head's value at the last row of each sample whose job still needs a score."""
        rows = {s: row for row, s in enumerate(owners) if s.options.score and s.results.score is None}
        hidden_RD = self._backend.hidden(features_RD)
        return {s: float(head_values(hidden_RD[row], s.adapter.head)) for s, row in rows.items() if s.adapter}
