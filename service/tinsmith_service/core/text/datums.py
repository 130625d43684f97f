"""From tokens, of which some are marked to be trained on, to the datum that a loss takes."""

from collections.abc import Mapping

import numpy as np

from tinsmith._wire import pack_tensor, show
from tinsmith.errors import BadRequestError
from tinsmith.v1.operations_pb2 import Datum

from ..validation.losses import LOSSES

MAX_INPUTS = 16
"""Each is spread over the whole sequence before validation can refuse its name."""


def through_last_mark(tokens: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """What a reward model reads, in training and in scoring alike."""
    return tokens[: np.flatnonzero(marked).max(initial=0) + 1]


def fill_datum(
    datum: Datum, loss_fn: str, tokens: np.ndarray, marked: np.ndarray, given: Mapping[str, np.ndarray]
) -> None:
    """Each of the `given` inputs is one number, or has one for each token that is trained on."""
    if "target_tokens" in given:
        raise BadRequestError("target_tokens goes with model_input; from text it is made for you")
    if len(given) > MAX_INPUTS:
        raise BadRequestError(f"loss_fn_inputs has more than {MAX_INPUTS} entries, which no loss takes")
    if not marked[1:].any():
        raise BadRequestError("it has no token to train on; the first of a sequence cannot be one")
    tokens, inputs = through_last_mark(tokens, marked), dict(given)
    if loss_fn == "bradley_terry":  # It scores the last token, which no other loss reads.
        datum.model_input.CopyFrom(pack_tensor(tokens))
    else:
        datum.model_input.CopyFrom(pack_tensor(tokens[:-1]))
        inputs.setdefault("weights" if loss_fn == "cross_entropy" else "mask", np.array(1))
    if loss_fn in LOSSES and "target_tokens" in LOSSES[loss_fn].required:
        datum.loss_fn_inputs["target_tokens"].CopyFrom(pack_tensor(tokens[1:]))
    for name, values in inputs.items():
        rows = np.ones(1, bool) if name == "label" else marked[1 : len(tokens)]
        datum.loss_fn_inputs[name].CopyFrom(pack_tensor(_spread(name, values, rows)))


def _spread(name: str, values: np.ndarray, marked: np.ndarray) -> np.ndarray:
    if values.ndim and values.shape != (marked.sum(),):
        raise BadRequestError(f"{show(name)} has shape {list(values.shape)}, but {marked.sum()} tokens are trained on")
    row = np.zeros(len(marked), np.float32)
    row[marked] = values
    return row
