"""From a micro-batch's features to its outputs, its loss and the gradient of those features."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..errors import EngineError, NonFiniteError
from ..layers.sums import head_values, row_sums
from ..lora.routes import Route
from ..losses.compute import Outputs, Sums, Totals, complete_inputs, compute_loss
from ..model.backends import Backend
from ..model.softmax import add_at
from ..upload import send, upload
from .chunked_logits import Projection
from .drawn_targets import DrawnTargets
from .jobs import MicroBatch

LEAST_EVIDENCE = 8
"""Fewer tokens than this could agree with a reference by chance."""


@dataclass(frozen=True)
class MicroBatchResult:
    outputs: dict[str, list[np.ndarray]]
    """One array per datum, keyed by the field names of `Outputs`."""
    totals: Totals


class Scoring:
    """Computes one micro-batch's outputs, loss and gradient, by ranges of nodes. Only `result` waits for the device."""

    def __init__(
        self,
        micro_batch: MicroBatch,
        paths: list[np.ndarray],
        backend: Backend,
        route: Route,
        features_TD: Tensor,
        rows: int,
    ) -> None:
        self._micro_batch, self._job, self._backend, self._route = micro_batch, micro_batch.job, backend, route
        job, device = micro_batch.job, features_TD.device
        datums = [job.datums[i] for i in micro_batch.indices]
        targets = [datum.inputs.get("target_tokens", datum.tokens) for datum in datums]
        self._shapes = [own.shape for own in targets]
        self._datum_N = np.repeat(np.arange(len(targets)), [own.size for own in targets])
        completed = [
            complete_inputs(job.loss_spec, job.config, datum.inputs, own.size)
            for datum, own in zip(datums, targets, strict=True)
        ]
        inputs = {name: np.concatenate([own[name] for own in completed]) for name in completed[0]}
        self._wanted_N = inputs.pop("read") | (job.all_logprobs and not job.loss_spec.reads_head)
        steering_N, compared_N = inputs.pop("steering"), inputs.pop("compared")
        temperature = job.config.get("temperature", 1.0)
        self._inputs = {name: send(value, device) for name, value in (inputs | {"datum": self._datum_N}).items()}
        nodes = [np.repeat(path, own.size // len(path)) for path, own in zip(paths, targets, strict=True)]
        self._projection = Projection(
            backend,
            route,
            features_TD,
            nodes_N=np.concatenate(nodes),
            tokens_N=np.concatenate([own.ravel() for own in targets], dtype=np.int64),
            temperature=temperature,
            with_entropy=job.loss_spec.family == "policy" or job.with_entropy,
            chunk_rows=rows,
            drawn=DrawnTargets(datums, [own.size for own in targets], temperature),
            compared_N=compared_N,
        )
        self._values_N = torch.zeros_like(self._projection.logprobs_N)
        # With a loss by token, `learn` also reads the other targets of its nodes, so that no logits are taken twice.
        if job.loss_spec.per_token:
            steering_N = self._wanted_N & self._projection.on_same_nodes(steering_N)
        self._learning_N = steering_N & job.backward

    def read(self, nodes: slice) -> None:
        """Compute the outputs at these nodes, except those that `learn` will give."""
        here_N = self._at(nodes)
        self._projection.read(here_N & self._wanted_N & ~(self._learning_N & self._job.loss_spec.per_token))
        if self._job.reads_head and self._route.adapter:
            entries, _, rows, hidden_RD = self._hidden(here_N)
            self._values_N[entries] = head_values(hidden_RD, self._route.adapter.head)[rows]

    def learn(self, nodes: slice, dfeatures_TD: Tensor) -> None:
        """Add the gradient of the features at these nodes. All nodes must have been read."""
        here_N = self._at(nodes)
        self._projection.learn(here_N & self._learning_N, self._logit_slopes, dfeatures_TD)
        if self._job.reads_head and self._route.adapter and self._route.gradient:
            entries, nodes_R, rows, hidden_RD = self._hidden(here_N)
            slopes_R = add_at(hidden_RD.new_zeros(len(hidden_RD)), rows, self._slopes(entries).values)
            self._route.gradient.head.add_(row_sums(hidden_RD.T * slopes_R))
            self._backend.hidden(dfeatures_TD)[nodes_R] += torch.outer(slopes_R, self._route.adapter.head)

    def sum_up(self) -> None:
        """Compute the loss and its metrics, once all outputs are there."""
        slopes, sums = self._loss(slice(None))
        self._slopes_N = slopes.logprobs + slopes.model_logprobs + slopes.values
        self._names, self._sums = list(sums), torch.stack([value.detach().double() for value in sums.values()])

    def result(self) -> MicroBatchResult:
        job, totals = self._job, Totals(dict(zip(self._names, self._sums.tolist(), strict=True)))
        wanted = {"logprobs": not job.loss_spec.reads_head, "entropy": job.with_entropy, "values": job.returns_values}
        outputs = {name: own.cpu().numpy() for name, own in self._outputs()._asdict().items() if wanted.get(name)}
        for name, own_N in outputs.items():
            self._require_finite(own_N, name.removesuffix("s"))
        self._require_model_reference()
        self._require_finite(self._slopes_N.cpu().numpy(), f"{job.loss} loss")
        if not math.isfinite(totals.values["loss:sum"]):
            raise NonFiniteError(f"the {job.loss} loss is {totals.values['loss:sum']}")
        return MicroBatchResult({name: self._by_datum(own_N) for name, own_N in outputs.items()}, totals)

    def _require_model_reference(self) -> None:
        """Catch `ref_logprobs` that were read through the datums' draws, while the run is still at its reference.

        They then equal the drawn logprobs wherever those are far from the model's, which no true reference does.
        """
        projection = self._projection
        if "ref_logprobs" not in self._inputs or not projection.drawn.kind_N.any():
            return
        shift_N = (projection.logprobs_N - projection.model_logprobs_N).abs()
        # A confident reference does agree with the draws on a token that was nearly certain.
        far_N = (shift_N > 0.05) & (projection.logprobs_N < -0.1) & self._inputs["counted"]
        alike_N = (self._inputs["ref_logprobs"] - projection.logprobs_N).abs() < shift_N / 10
        if (far := int(far_N.sum())) >= LEAST_EVIDENCE and int((alike_N & far_N).sum()) > 0.9 * far:
            raise EngineError(
                "ref_logprobs are those of the distribution that was sampled, but the KL term needs the model's own; "
                "take them with compute_logprobs, or with forward on datums without the input draws"
            )

    def _outputs(self) -> Outputs:
        projection = self._projection
        return Outputs(projection.logprobs_N, projection.entropy_N, self._values_N, projection.model_logprobs_N)

    def _by_datum(self, values_N: np.ndarray) -> list[np.ndarray]:
        flat = np.split(values_N, np.cumsum([math.prod(shape) for shape in self._shapes])[:-1])
        return [own.reshape(shape) for own, shape in zip(flat, self._shapes, strict=True)]

    def _at(self, nodes: slice) -> np.ndarray:
        nodes_N = self._projection.nodes_N
        return (nodes_N >= int(nodes.start)) & (nodes_N < int(nodes.stop))

    def _hidden(self, chosen_N: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The chosen targets, their distinct nodes, each target's row among those, and what the head reads there."""
        nodes, rows = np.unique(self._projection.nodes_N[chosen_N], return_inverse=True)
        entries, nodes_R, own_rows = upload([np.flatnonzero(chosen_N), nodes, rows], self._values_N.device)
        return entries, nodes_R, own_rows, self._backend.hidden(self._projection.features_TD.detach())[nodes_R].float()

    def _logit_slopes(self, entries: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        slopes = self._slopes(entries)
        return slopes.logprobs, slopes.entropy if self._job.config.get("entropy_coeff") else None, slopes.model_logprobs

    def _slopes(self, entries: Tensor) -> Outputs:
        if self._job.loss_spec.per_token:
            return self._loss(entries)[0]
        return Outputs(*(own_N[entries] for own_N in self._all_slopes))

    @cached_property
    def _all_slopes(self) -> Outputs:
        return self._loss(slice(None))[0]

    @torch.enable_grad()
    def _loss(self, entries: Tensor | slice) -> tuple[Outputs, Sums]:
        """The loss's gradient with respect to the outputs of these targets, and its metric sums."""
        outputs = Outputs(*(own[entries].detach().requires_grad_() for own in self._outputs()))
        inputs = {name: value[entries] for name, value in self._inputs.items()}
        loss, sums = compute_loss(self._job.loss, self._job.config, outputs, inputs, len(self._shapes))
        return Outputs(*torch.autograd.grad(loss, outputs, materialize_grads=True)), sums

    def _require_finite(self, values_N: np.ndarray, what: str) -> None:
        if len(bad := np.flatnonzero(~np.isfinite(values_N))):
            datum = self._datum_N[bad[0]]
            index = self._job.index_of(self._micro_batch.indices[datum])
            entry = bad[0] - self._datum_N.searchsorted(datum)
            raise NonFiniteError(f"datum {index}: the {what} at target {entry} is not finite")
