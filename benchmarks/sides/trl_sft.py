"""Supervised steps on TRL's `SFTTrainer` with PEFT."""

from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from ..work import Lora, Row
from .trl_shared import SETTINGS, Clock, lora_model
from .turns import Turns

NO_LOSS = -100


def run(turns: Turns, model: str, lora: Lora, steps: list[list[Row]], micro_batch: int, padding_free: bool) -> None:
    tokenizer, policy, clock = AutoTokenizer.from_pretrained(model), lora_model(model, lora), Clock(turns)

    class CountingTrainer(SFTTrainer):  # type: ignore[misc]
        def compute_loss(self, model: Any, inputs: Any, **options: Any) -> Any:
            tokens = inputs["input_ids"].numel() if padding_free else int(inputs["attention_mask"].sum())
            clock.counts.update(tokens=tokens, loss_tokens=int((inputs["labels"] != NO_LOSS).sum()))
            loss = super().compute_loss(model, inputs, **options)
            clock.counts["loss"] += loss.item()
            return loss

    def trainer(steps: list[list[Row]], folder: str) -> Any:
        # Sorted within each step, which pads as little as length grouping can and keeps a step's rows the same as ours.
        rows = [row for step in steps for row in sorted(step, key=lambda row: len(row.prompt) + len(row.completion))]
        data = {
            "input_ids": [row.prompt + row.completion for row in rows],
            "labels": [[NO_LOSS] * len(row.prompt) + row.completion for row in rows],
        }
        config = SFTConfig(
            output_dir=folder,
            max_steps=len(steps),
            per_device_train_batch_size=min(micro_batch, len(steps[0])),
            gradient_accumulation_steps=-(-len(steps[0]) // micro_batch),
            padding_free=padding_free,
            train_sampling_strategy="sequential",
            max_length=None,
            router_aux_loss_coef=0.0,  # Routers are frozen, and Tinsmith has no such loss.
            dataset_kwargs={"skip_prepare_dataset": True},
            **SETTINGS,
        )
        return CountingTrainer(policy, config, train_dataset=Dataset.from_dict(data), processing_class=tokenizer)

    clock.train(trainer, steps[:1])
    clock.train(trainer, steps[1:])
