"""Validates a run's settings and operations, and fills in their defaults."""

from typing import Any

import pyrage

from tinsmith.errors import BadRequestError
from tinsmith.protocol.adapter_files import default_expert_rank
from tinsmith.protocol.wire import CHECKPOINT_KINDS
from tinsmith.v1 import operations_pb2 as pb
from tinsmith.v1 import runs_pb2
from tinsmith_store.tables import Model

from .checks import (
    MAX_TTL_SECONDS,
    check_metadata,
    check_name,
    in_range,
    refuse_unknown_fields,
    set_defaults,
)
from .losses import complete_batch

MAX_RANK = 256
MAX_RECIPIENTS = 32
MAX_DATUMS = 16_384
"""The most datums in one operation. The SDK cuts a batch of any size into smaller chunks."""


def complete_lora(lora: runs_pb2.LoraConfig) -> dict[str, Any]:
    defaults = {"rank": 32, "alpha": 32.0, "train_attn": True, "train_mlp": True, "train_unembed": True}
    given = {descriptor.name: value for descriptor, value in lora.ListFields()}
    settings = {name: given.get(name, default) for name, default in defaults.items()}
    in_range("rank", settings["rank"], 1, MAX_RANK)
    settings["expert_rank"] = given.get("expert_rank", default_expert_rank(settings["rank"]))
    in_range("expert_rank", settings["expert_rank"], 0, settings["rank"])
    in_range("alpha", settings["alpha"], 0, 1_000_000, above=True)
    if not (settings["train_attn"] or settings["train_mlp"] or settings["train_unembed"]):
        raise BadRequestError("train_attn, train_mlp and train_unembed are all false; at least one must be true")
    return settings | {"scalar_head": lora.scalar_head}


def complete_operation(operation: pb.Operation, model: Model) -> None:
    in_range("the number of datums in one operation", len(operation.forward_backward.data), 0, MAX_DATUMS)
    refuse_unknown_fields(operation)
    match operation.WhichOneof("kind"):
        case "forward_backward":
            complete_batch(operation.forward_backward, model)
        case "optim_step":
            _complete_step(operation.optim_step)
        case "save_checkpoint":
            _check_save(operation.save_checkpoint)
        case None:
            raise BadRequestError("the operation has no kind")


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
        kinds = ", ".join(map(runs_pb2.CheckpointKind.Name, CHECKPOINT_KINDS))
        raise BadRequestError(f"kind is {save.kind}; it must be one of {kinds}")
    check_name("name", save.name)
    check_metadata(save.user_metadata)
    if save.HasField("ttl_seconds"):
        in_range("ttl_seconds", save.ttl_seconds, 1, MAX_TTL_SECONDS)
    if save.age_recipients and save.kind != runs_pb2.CHECKPOINT_KIND_EXTERNAL:
        raise BadRequestError("age_recipients is only for checkpoints of the external kind")
    in_range("the number of age_recipients", len(save.age_recipients), 0, MAX_RECIPIENTS)
    for index, recipient in enumerate(save.age_recipients):
        try:
            pyrage.x25519.Recipient.from_str(recipient)
        except pyrage.RecipientError:
            # The value is not quoted, since a likely mistake is to send the secret key.
            raise BadRequestError(
                f"age_recipients[{index}] is not an X25519 public key (age1...); SSH keys are not supported"
            ) from None
