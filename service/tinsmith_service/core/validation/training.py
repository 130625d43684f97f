"""A run's settings and operations."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinsmith._wire import CHECKPOINT_KINDS, show, unpack_tensor
from tinsmith.errors import BadRequestError
from tinsmith.v1 import operations_pb2 as pb
from tinsmith.v1 import runs_pb2
from tinsmith_store.tables import Model

from .checks import (
    MAX_TTL_SECONDS,
    check_metadata,
    check_name,
    check_token_ids,
    first_position,
    in_range,
    refuse_unknown_fields,
    sequence_length,
    set_defaults,
)

MAX_RANK = 256
MAX_DATUMS = 16_384
"""In one operation. The SDK cuts a batch of any size into smaller chunks."""


@dataclass(frozen=True)
class Loss:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    defaults: dict[str, float] = field(default_factory=dict)


def _policy(*masks: str, **defaults: float) -> Loss:
    return Loss(("target_tokens", "logprobs", "advantages"), ("mask", *masks), {"temperature": 1.0} | defaults)


LOSSES = {
    "cross_entropy": Loss(("target_tokens", "weights")),
    "importance_sampling": _policy(),
    "ppo": _policy(clip_low_threshold=0.8, clip_high_threshold=1.2),
    "cispo": _policy(clip_low_threshold=0.0, clip_high_threshold=4.0),
    "dro": _policy(beta=0.05),
    "gspo": _policy("sequence_ratio_mask", clip_low_threshold=1 - 3e-4, clip_high_threshold=1 + 4e-4),
}


def complete_lora(lora: runs_pb2.LoraConfig) -> dict[str, Any]:
    defaults = {"rank": 32, "alpha": 32.0, "train_attn": True, "train_mlp": True, "train_unembed": True}
    given = {descriptor.name: value for descriptor, value in lora.ListFields()}
    settings = {name: given.get(name, default) for name, default in defaults.items()}
    in_range("rank", settings["rank"], 1, MAX_RANK)
    in_range("alpha", settings["alpha"], 0, 1_000_000, above=True)
    if not (settings["train_attn"] or settings["train_mlp"] or settings["train_unembed"]):
        raise BadRequestError("train_attn, train_mlp and train_unembed are all false; at least one must be true")
    return settings


def complete_operation(operation: pb.Operation, model: Model) -> None:
    in_range("the number of datums in one operation", len(operation.forward_backward.data), 0, MAX_DATUMS)
    refuse_unknown_fields(operation)
    match operation.WhichOneof("kind"):
        case "forward_backward":
            _complete_batch(operation.forward_backward, model)
        case "optim_step":
            _complete_step(operation.optim_step)
        case "save_checkpoint":
            _check_save(operation.save_checkpoint)
        case None:
            raise BadRequestError("the operation has no kind")


def _complete_batch(batch: pb.ForwardBackward, model: Model) -> None:
    if batch.loss_fn not in LOSSES:
        raise BadRequestError(f"unknown loss_fn {show(batch.loss_fn)}; the losses are {', '.join(LOSSES)}")
    _complete_config(batch)
    if not batch.data:
        raise BadRequestError("data is empty; a batch needs at least 1 datum")
    for index, datum in enumerate(batch.data, batch.first_datum):
        try:
            _check_datum(datum, batch.loss_fn, model)
        except BadRequestError as error:
            raise BadRequestError(f"datum {index}: {error}") from None


def _complete_config(batch: pb.ForwardBackward) -> None:
    config, defaults = batch.loss_fn_config, LOSSES[batch.loss_fn].defaults
    for name in sorted(config):
        if name not in defaults:
            takes = ", ".join(defaults) or "no options"
            raise BadRequestError(f"unknown loss_fn_config option {show(name)}; {batch.loss_fn} takes {takes}")
        in_range(f"loss_fn_config {name}", config[name], 0, 1e30, above=name == "temperature")
    config.update(defaults | dict(config))
    if "clip_low_threshold" in config and config["clip_low_threshold"] > config["clip_high_threshold"]:
        raise BadRequestError(
            f"clip_low_threshold is {config['clip_low_threshold']}, above clip_high_threshold "
            f"{config['clip_high_threshold']}; both are bounds on the ratio itself, such as 0.8 and 1.2"
        )


def _check_datum(datum: pb.Datum, loss_fn: str, model: Model) -> None:
    loss = LOSSES[loss_fn]
    length = sequence_length("model_input", datum.model_input, model)
    if unknown := sorted(set(datum.loss_fn_inputs) - {*loss.required, *loss.optional}):
        takes = ", ".join(loss.required + loss.optional)
        raise BadRequestError(f"unknown input {show(unknown[0])} in loss_fn_inputs; {loss_fn} takes {takes}")
    if missing := [name for name in loss.required if name not in datum.loss_fn_inputs]:
        raise BadRequestError(f"loss_fn_inputs lacks {' and '.join(missing)}, which {loss_fn} needs")

    inputs = {name: unpack_tensor(tensor, name) for name, tensor in sorted(datum.loss_fn_inputs.items())}
    targets = inputs.pop("target_tokens")
    if len(targets) != length:
        raise BadRequestError(f"target_tokens has length {len(targets)}, but model_input has {length} tokens")
    if targets.ndim == 2 and (loss_fn != "cross_entropy" or not targets.size):
        raise BadRequestError(
            f"target_tokens has shape {list(targets.shape)}; only cross_entropy takes [tokens, k], with k at least 1"
        )
    check_token_ids("target_tokens", targets, model)
    for name, values in inputs.items():
        if values.shape != targets.shape:
            raise BadRequestError(f"{name} has shape {list(values.shape)}, but target_tokens has {list(targets.shape)}")
        is_mask = name in loss.optional
        if (bad := (values != 0) & (values != 1) if is_mask else ~np.isfinite(values)).any():
            rule = "0 or 1" if is_mask else "finite, not NaN or infinity"
            raise BadRequestError(f"{first_position(name, bad)} is {values[bad][0]}; it must be {rule}")


def _complete_step(step: pb.OptimStep) -> None:
    set_defaults(step, learning_rate=1e-4, beta1=0.9, beta2=0.95, eps=1e-12, weight_decay=0, grad_clip_norm=0)
    for name in ("learning_rate", "weight_decay", "grad_clip_norm"):
        in_range(name, getattr(step, name), 0)
    # Below this, eps is zero in float32, and a weight without gradient would get 0/0.
    in_range("eps", step.eps, 1e-37)
    for name in ("beta1", "beta2"):
        if not 0 <= getattr(step, name) < 1:
            raise BadRequestError(f"{name} is {getattr(step, name)}; it must be at least 0 and below 1")


def _check_save(save: pb.SaveCheckpoint) -> None:
    if save.kind not in CHECKPOINT_KINDS:
        raise BadRequestError(f"kind is {save.kind}; it must be CHECKPOINT_KIND_TRAINING or CHECKPOINT_KIND_SAMPLER")
    check_name("name", save.name)
    check_metadata(save.user_metadata)
    if save.HasField("ttl_seconds"):
        in_range("ttl_seconds", save.ttl_seconds, 1, MAX_TTL_SECONDS)
