"""Checks a batch against what its loss takes."""

import logging
from functools import cache
from itertools import islice

import numpy as np

from tinsmith.errors import BadRequestError
from tinsmith.protocol.draws import unpack_records
from tinsmith.protocol.losses import LOSSES
from tinsmith.protocol.wire import show, unpack_tensor
from tinsmith.v1 import operations_pb2 as pb
from tinsmith_store.tables import Model

from .checks import check_token_ids, first_position, in_range, sequence_length

logger = logging.getLogger(__name__)

MAX_DRAWN_SAMPLES = 32_768
"""The most samples in the draws of one operation, which bounds the time that it takes to check them."""
_ZERO_OR_ONE = ("mask", "sequence_ratio_mask", "label")
_NEEDS = {"ref_kl_coeff": "ref_logprobs", "value_coeff": "returns"}
"""Maps each option to the optional input without which it would have no effect."""


def complete_batch(batch: pb.ForwardBackward, model: Model) -> None:
    if (loss := LOSSES.get(batch.loss_fn)) is None:
        raise BadRequestError(f"unknown loss_fn {show(batch.loss_fn)}; the losses are {', '.join(LOSSES)}")
    needs = {_NEEDS[name]: f"loss_fn_config {name}" for name in _NEEDS if batch.loss_fn_config.get(name)}
    _complete_config(batch)
    if not batch.data:
        raise BadRequestError("data is empty; a batch needs at least 1 datum")
    if loss.paired and len(batch.data) % 2:
        raise BadRequestError(
            f"data has {batch.first_datum + len(batch.data)} datums, but {batch.loss_fn} takes pairs: "
            "each chosen datum, and then its rejected one"
        )
    if batch.include_entropy and loss.reads_head:
        raise BadRequestError(f"include_entropy needs a loss that computes logits, and {batch.loss_fn} does not")
    for names in (["ref_logprobs"], ["old_logprobs"], ["cross_entropy_weights"], ["returns", "values"]):
        if given := next((name for name in names for datum in batch.data if name in datum.loss_fn_inputs), None):
            needs |= dict.fromkeys(names, f"a batch with {given}")
    if "old_logprobs" in needs and "old_logprobs" in loss.optional and not batch.loss_fn_config["importance_cap"]:
        raise BadRequestError("old_logprobs has no effect without loss_fn_config importance_cap")
    samples_left = MAX_DRAWN_SAMPLES
    for index, datum in enumerate(batch.data, batch.first_datum):
        try:
            _check_datum(datum, batch.loss_fn, needs, model)
            if "draws" in datum.loss_fn_inputs:
                samples_left -= _check_draws(datum, samples_left)
        except BadRequestError as error:
            raise BadRequestError(f"datum {index}: {error}") from None
    if loss.warning:
        _warn_once(loss.warning)


@cache
def _warn_once(warning: str) -> None:
    logger.warning("%s", warning)


def _complete_config(batch: pb.ForwardBackward) -> None:
    config, words, loss = batch.loss_fn_config, batch.loss_fn_choices, LOSSES[batch.loss_fn]
    given: list[tuple[str, float | str]] = [*sorted(config.items()), *sorted(words.items())]
    for name, value in given:
        if name in loss.choices:
            if value not in loss.choices[name]:
                allowed = " or ".join(loss.choices[name])
                raise BadRequestError(f"loss_fn_config {name} is {show(value)}; it must be {allowed}")
        elif name not in loss.defaults:
            takes = ", ".join([*loss.defaults, *loss.choices]) or "no options"
            raise BadRequestError(f"unknown loss_fn_config option {show(name)}; {batch.loss_fn} takes {takes}")
        elif isinstance(value, str):
            raise BadRequestError(f"loss_fn_config {name} is {show(value)}; it must be a number")
        else:
            in_range(f"loss_fn_config {name}", value, 0, 1e30, above=name in loss.positive)
    config.update({**loss.defaults, **config})
    words.update({name: allowed[0] for name, allowed in loss.choices.items()} | dict(words))
    if "clip_low_threshold" in config and config["clip_low_threshold"] > config["clip_high_threshold"]:
        raise BadRequestError(
            f"clip_low_threshold is {config['clip_low_threshold']}, above clip_high_threshold "
            f"{config['clip_high_threshold']}; both are bounds on the ratio itself, such as 0.8 and 1.2"
        )


def _check_datum(datum: pb.Datum, loss_fn: str, needs: dict[str, str], model: Model) -> None:
    loss = LOSSES[loss_fn]
    length = sequence_length("model_input", datum.model_input, model, model.training_length)
    if unknown := sorted(set(datum.loss_fn_inputs) - {*loss.required, *loss.optional}):
        takes = ", ".join(loss.required + loss.optional) or "none"
        raise BadRequestError(f"unknown input {show(unknown[0])} in loss_fn_inputs; {loss_fn} takes {takes}")
    if missing := [name for name in loss.required if name not in datum.loss_fn_inputs]:
        raise BadRequestError(f"loss_fn_inputs lacks {' and '.join(missing)}, which {loss_fn} needs")
    if lacking := next((name for name in needs if name in loss.optional and name not in datum.loss_fn_inputs), None):
        raise BadRequestError(f"loss_fn_inputs lacks {lacking}, which {needs[lacking]} needs on every datum")

    inputs = {name: unpack_tensor(tensor, name) for name, tensor in sorted(datum.loss_fn_inputs.items())}
    inputs.pop("draws", None)
    shape: tuple[int, ...]
    shape, like = (length,), "model_input"
    if (targets := inputs.pop("target_tokens", None)) is not None:
        _check_targets(targets, length, loss_fn, model)
        shape, like = targets.shape, "target_tokens"
    for name, values in inputs.items():
        if name == "label" and values.shape != (1,):
            raise BadRequestError(f"label has shape {list(values.shape)}; it must be [1] if desirable, and else [0]")
        if name != "label" and values.shape != shape:
            raise BadRequestError(f"{name} has shape {list(values.shape)}, but {like} has {list(shape)}")
        if (bad := (values != 0) & (values != 1) if name in _ZERO_OR_ONE else ~np.isfinite(values)).any():
            rule = "0 or 1" if name in _ZERO_OR_ONE else "finite, not NaN or infinity"
            raise BadRequestError(f"{first_position(name, bad)} is {values[bad][0]}; it must be {rule}")
    if "mask" in loss.required and not inputs["mask"].any():
        raise BadRequestError(f"mask is all 0; {loss_fn} needs a reply of at least 1 token")


def _check_draws(datum: pb.Datum, most: int) -> int:
    """Returns the number of samples. A record of experts counts as one too."""
    words, targets = (unpack_tensor(datum.loss_fn_inputs[name]) for name in ("draws", "target_tokens"))
    try:
        samples = sum(1 for _ in islice(unpack_records(words, targets), most + 1))
    except ValueError as error:
        raise BadRequestError(f"draws cannot be used: {error}") from None
    if samples > most:
        raise BadRequestError(f"the draws of one operation may cover {MAX_DRAWN_SAMPLES} samples; send fewer datums")
    return samples


def _check_targets(targets: np.ndarray, length: int, loss_fn: str, model: Model) -> None:
    if len(targets) != length:
        raise BadRequestError(f"target_tokens has length {len(targets)}, but model_input has {length} tokens")
    if targets.ndim == 2 and not (LOSSES[loss_fn].several_targets and targets.size):
        takers = " and ".join(name for name, loss in LOSSES.items() if loss.several_targets)
        raise BadRequestError(
            f"target_tokens has shape {list(targets.shape)}; only {takers} takes [tokens, k], with k at least 1"
        )
    check_token_ids("target_tokens", targets, model)
