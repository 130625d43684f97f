"""From a piece's features to its logprobs, its loss and the gradient of those features."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .backends import Backend
from .errors import NonFiniteError
from .losses import POLICY_LOSSES, SEQUENCE_LOSSES, Totals, complete_inputs, compute_loss
from .routes import Route
from .tables import send
from .training import Piece
from .vocabulary import Projection


@dataclass(frozen=True)
class PieceResult:
    logprobs: list[np.ndarray]
    totals: Totals


class Scoring:
    """Only `result` waits for the device."""

    def __init__(
        self, piece: Piece, paths: list[np.ndarray], backend: Backend, route: Route, features_TD: Tensor, rows: int
    ) -> None:
        self._piece, self._job, device = piece, piece.job, features_TD.device
        examples = [piece.job.examples[i] for i in piece.indices]
        targets = [example.inputs["target_tokens"] for example in examples]
        self._shapes = [own.shape for own in targets]
        self._datum_N = np.repeat(np.arange(len(targets)), [own.size for own in targets])
        completed = [complete_inputs(piece.job.loss, example.inputs) for example in examples]
        inputs = {name: np.concatenate([own[name] for own in completed]) for name in completed[0]}
        self._wanted_N, self._steering_N = inputs["needed"] | piece.job.all_logprobs, inputs.pop("steering")
        self._inputs = {name: send(value, device) for name, value in (inputs | {"datum": self._datum_N}).items()}
        nodes = [np.repeat(path, own.size // len(path)) for path, own in zip(paths, targets, strict=True)]
        self._projection = Projection(
            backend,
            route,
            features_TD.detach(),
            nodes_N=np.concatenate(nodes),
            tokens_N=np.concatenate([own.ravel() for own in targets], dtype=np.int64),
            temperature=piece.job.config.get("temperature", 1.0),
            with_entropy=piece.job.loss in POLICY_LOSSES,
            chunk_rows=rows,
        )

    def run(self, dfeatures_TD: Tensor | None) -> None:
        projection, wanted_N = self._projection, self._wanted_N
        if dfeatures_TD is None:
            projection.read(wanted_N)
        elif self._job.loss in SEQUENCE_LOSSES:
            projection.read(wanted_N)
            slopes_N = self._loss(slice(None))[0]
            projection.learn(self._steering_N, slopes_N.__getitem__, dfeatures_TD)
        else:
            learning_N = projection.on_same_nodes(self._steering_N)
            projection.read(wanted_N & ~learning_N)
            projection.learn(wanted_N & learning_N, lambda entries: self._loss(entries)[0], dfeatures_TD)
        self._slopes_N, self._sums = self._loss(slice(None))

    def result(self) -> PieceResult:
        logprobs_N, totals = self._projection.logprobs_N.cpu().numpy(), Totals(*self._sums.tolist())
        self._require_finite(logprobs_N, "logprob")
        self._require_finite(self._slopes_N.cpu().numpy(), f"{self._job.loss} loss")
        if not math.isfinite(totals.loss):
            raise NonFiniteError(f"the {self._job.loss} loss is {totals.loss}")
        flat = np.split(logprobs_N, np.cumsum([math.prod(shape) for shape in self._shapes])[:-1])
        return PieceResult([own.reshape(shape) for own, shape in zip(flat, self._shapes, strict=True)], totals)

    @torch.enable_grad()
    def _loss(self, entries: Tensor | slice) -> tuple[Tensor, Tensor]:
        """The slope of the loss over these targets, and its sums."""
        logprobs = self._projection.logprobs_N[entries].detach().requires_grad_()
        inputs = {name: value[entries] for name, value in self._inputs.items()}
        entropy = self._projection.entropy_N[entries]
        loss, sums = compute_loss(self._job.loss, self._job.config, logprobs, entropy, inputs)
        return torch.autograd.grad(loss, logprobs)[0], sums

    def _require_finite(self, values_N: np.ndarray, what: str) -> None:
        if len(bad := np.flatnonzero(~np.isfinite(values_N))):
            datum = self._datum_N[bad[0]]
            index = self._job.first_index + self._piece.indices[datum]
            entry = bad[0] - self._datum_N.searchsorted(datum)
            raise NonFiniteError(f"datum {index}: the {what} at target {entry} is not finite")
