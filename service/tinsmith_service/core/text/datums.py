"""Builds the datums that a loss takes from tokens and their training weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tinsmith.errors import BadRequestError
from tinsmith.protocol.losses import LOSSES, UNKNOWN
from tinsmith.protocol.wire import pack_tensor, show
from tinsmith.v1.operations_pb2 import Datum

MAX_INPUTS = 16
"""The most `loss_fn_inputs`. Each input is expanded to the sequence's length before validation can refuse its name."""


class Weighted(NamedTuple):
    tokens: np.ndarray
    weights: np.ndarray
    """One weight per token. Tokens with weight 0 are not trained on."""


def datums_of(sequences: Sequence[Weighted], loss_fn: str, given: Mapping[str, np.ndarray]) -> list[Datum]:
    """The datums of one text or chat. Each input in `given` is a scalar, or has one value per trained token.

    `draws` is taken as it is.
    """
    if (draws := given.get("draws")) is not None:
        if len(sequences) > 1:
            raise BadRequestError("draws belongs to one sequence; give a sample's tokens as the completion")
        [datum] = datums_of(sequences, loss_fn, {name: values for name, values in given.items() if name != "draws"})
        datum.loss_fn_inputs["draws"].CopyFrom(pack_tensor(draws))
        return [datum]
    if "target_tokens" in given:
        raise BadRequestError("target_tokens goes with model_input; from text it is made for you")
    if len(given) > MAX_INPUTS:
        raise BadRequestError(f"loss_fn_inputs has more than {MAX_INPUTS} entries, which no loss takes")
    if not all(counts := [np.count_nonzero(sequence.weights[1:]) for sequence in sequences]):
        raise BadRequestError("it has no token to train on; the first of a sequence cannot be one")
    if len(sequences) > 1 and not LOSSES.get(loss_fn, UNKNOWN).per_token:
        raise BadRequestError(
            f"the chat template needs {len(sequences)} sequences for these replies, and {loss_fn} judges one; "
            'give "replies": "last"'
        )
    for name, values in given.items():
        if values.ndim and values.shape != (count := 1 if name == "label" else sum(counts),):
            raise BadRequestError(f"{show(name)} has shape {list(values.shape)}, but {count} tokens are trained on")
    ends = np.cumsum(counts)
    shares = (
        {name: values[end - count : end] if values.ndim else values for name, values in given.items()}
        for count, end in zip(counts, ends, strict=True)
    )
    return [_datum(sequence, loss_fn, inputs) for sequence, inputs in zip(sequences, shares, strict=True)]


def _datum(sequence: Weighted, loss_fn: str, inputs: dict[str, np.ndarray]) -> Datum:
    length = np.flatnonzero(sequence.weights)[-1] + 1
    tokens, marked, weights = sequence.tokens[:length], sequence.weights[1:length] > 0, sequence.weights[1:length]
    loss = LOSSES.get(loss_fn, UNKNOWN)
    datum = Datum(model_input=pack_tensor(tokens if loss.scores_last_token else tokens[:-1]))
    if loss.family == "supervised":
        inputs["weights"] = inputs.get("weights", 1) * weights[marked]
    elif (weights[marked] != 1).any():
        raise BadRequestError(f"{loss_fn} takes no weight of a message other than 0 and 1")
    elif not loss.scores_last_token:
        inputs.setdefault("mask", np.array(1))
    if not loss.reads_head:
        datum.loss_fn_inputs["target_tokens"].CopyFrom(pack_tensor(tokens[1:]))
    for name, values in inputs.items():
        rows = np.ones(1, bool) if name == "label" else marked
        row = np.zeros(len(rows), np.float32)
        row[rows] = values
        datum.loss_fn_inputs[name].CopyFrom(pack_tensor(row))
    return datum
