"""Custom losses, computed on the client from logprobs.

Cross-entropy with the weights `-d(loss)/d(logprobs)` has the same gradient, so the service computes that instead.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._transport import encode
from ..errors import BadRequestError, RequestFailedError
from ..types import Datum, ForwardBackwardOutput
from ..types.inputs import to_array
from ..v1 import operations_pb2 as ops

if TYPE_CHECKING:
    import torch

CustomLossFn = Callable[[list[Datum], list["torch.Tensor"]], tuple["torch.Tensor", Mapping[str, float]]]
_SENT = "target_tokens", "draws"


class CustomLoss:
    def __init__(self, data: list[Datum], loss_fn: CustomLossFn) -> None:
        if not callable(loss_fn):
            raise BadRequestError(f"loss_fn must be a function of (data, logprobs), not {type(loss_fn).__name__}")
        for index, datum in enumerate(data):
            if "target_tokens" not in datum.loss_fn_inputs:
                raise BadRequestError(f"datum {index}: loss_fn_inputs lacks target_tokens")
        self._data, self._loss_fn = data, loss_fn
        # Copies, so that both passes see the same tokens whatever happens to the datums in between.
        self._inputs = [
            (
                d.model_input,
                {name: to_array(d.loss_fn_inputs[name], name) for name in _SENT if name in d.loss_fn_inputs},
            )
            for d in data
        ]
        self._forward: ForwardBackwardOutput

    def forward_operations(self) -> list[ops.Operation]:
        zeros = [np.zeros(inputs["target_tokens"].shape) for _, inputs in self._inputs]
        return self._cross_entropy(zeros, forward_only=True)

    def backward_operations(self, forward: ForwardBackwardOutput) -> list[ops.Operation]:
        import torch

        logprobs = [output["logprobs"].to_torch().requires_grad_() for output in forward.loss_fn_outputs]
        try:
            returned = self._loss_fn(self._data, logprobs)
        except Exception:
            raise
        except BaseException as error:  # Such as sys.exit(), which would only end the sender thread.
            raise RequestFailedError(f"loss_fn raised {error!r}") from error
        if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)):
            raise BadRequestError("loss_fn must return (loss, metrics): a scalar tensor and a dict")
        loss, metrics = returned
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise BadRequestError("loss_fn must return as its loss a scalar tensor that depends on the logprobs")
        if not loss.isfinite():
            raise BadRequestError(f"loss_fn returned a loss of {loss.item()}; it must be finite")
        gradients = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        own = {name: float(value) for name, value in metrics.items()} | {"loss:sum": loss.item()}
        self._forward = replace(forward, loss_fn_output_type="custom", metrics=own)
        return self._cross_entropy([-gradient for gradient in gradients], skip_unused_logprobs=True)

    def output(self, backward: ForwardBackwardOutput) -> ForwardBackwardOutput:
        surrogate = {"surrogate_loss:sum": backward.metrics["loss:sum"]}
        return replace(self._forward, metrics=surrogate | self._forward.metrics)

    def _cross_entropy(self, weights: Sequence[Any], **flags: bool) -> list[ops.Operation]:
        data = [
            Datum(model_input, inputs | {"weights": own})
            for (model_input, inputs), own in zip(self._inputs, weights, strict=True)
        ]
        return encode.batch(data, "cross_entropy", None, **flags)
