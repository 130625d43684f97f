"""RL steps on TRL's `GRPOTrainer` with PEFT."""

from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from ..work import Groups, Lora, Tokens, reward
from .trl_shared import SETTINGS, Clock, lora_model
from .turns import Turns


def run(turns: Turns, model: str, lora: Lora, groups: Groups, steps: list[list[Tokens]], micro_batch: int) -> None:
    tokenizer, policy, clock = AutoTokenizer.from_pretrained(model), lora_model(model, lora), Clock(turns)

    def rewards(completion_ids: list[Tokens], **_: Any) -> list[float]:
        clock.counts["generated_tokens"] += sum(map(len, completion_ids))
        return [reward(reply) for reply in completion_ids]

    class CountingTrainer(GRPOTrainer):  # type: ignore[misc]
        def compute_loss(self, model: Any, inputs: Any, **options: Any) -> Any:
            replies = int(inputs["completion_mask"].sum())
            clock.counts.update(loss_tokens=replies, tokens=replies + int(inputs["prompt_mask"].sum()))
            return super().compute_loss(model, inputs, **options)

    def trainer(steps: list[list[Tokens]], folder: str) -> Any:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=len(steps),
            num_generations=groups.group_size,
            # All samples of a step are still generated in one batch.
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(steps[0]) * groups.group_size // micro_batch,
            max_completion_length=groups.reply_tokens,
            generation_kwargs={"min_new_tokens": groups.reply_tokens},
            beta=0.0,
            shuffle_dataset=False,
            **SETTINGS,
        )
        data = Dataset.from_dict({"prompt": [tokenizer.decode(prompt) for step in steps for prompt in step]})
        return CountingTrainer(policy, rewards, config, data, processing_class=tokenizer)

    # One group warms it up as well as a whole step would: the micro-batches have the same shape, and nothing compiles.
    clock.train(trainer, [steps[0][:1]])
    clock.train(trainer, steps[1:])
