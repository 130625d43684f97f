"""Steps on TRL's `DPOTrainer` with PEFT. The reference is the same model with its adapter switched off."""

from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from ..work import Lora, Pair
from .trl_shared import SETTINGS, Clock, lora_model
from .turns import Turns


def run(turns: Turns, model: str, lora: Lora, steps: list[list[Pair]], micro_batch: int) -> None:
    tokenizer, policy, clock = AutoTokenizer.from_pretrained(model), lora_model(model, lora), Clock(turns)

    class CountingTrainer(DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

        def compute_loss(self, model: Any, inputs: Any, **options: Any) -> Any:
            clock.counts.update(loss_tokens=int(inputs["completion_mask"].sum()))
            return super().compute_loss(model, inputs, **options)

    def trainer(steps: list[list[Pair]], folder: str) -> Any:
        # Sorted within each step, which pads least.
        pairs = [pair for step in steps for pair in sorted(step, key=lambda pair: pair.longer)]
        data = [{f"{name}_ids": tokens for name, tokens in vars(pair).items()} for pair in pairs]
        config = DPOConfig(
            output_dir=folder,
            max_steps=len(steps),
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(steps[0]) // micro_batch,
            train_sampling_strategy="sequential",
            max_length=None,
            **SETTINGS,
        )
        built = CountingTrainer(policy, args=config, train_dataset=Dataset.from_list(data), processing_class=tokenizer)
        policy.delete_adapter("ref")  # A copy of the new adapter, which would only slow the reference down.
        return built

    clock.train(trainer, steps[:1])
    clock.train(trainer, steps[1:])
