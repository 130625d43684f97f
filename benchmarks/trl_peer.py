"""`rl-step` on TRL's `GRPOTrainer` with PEFT."""

import itertools
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from .workload import RlStep, reward

MICRO_BATCH = 2
"""The fastest and smallest of 2, 4, 8 and 32 on two cores."""


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(time.perf_counter())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(time.perf_counter())


def step_seconds(work: RlStep) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(work.model)

    def rewards(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        for prompt, reply in zip(prompts, completion_ids, strict=True):
            work.require_lengths(tokenizer.encode(prompt), [reply])
        return [reward(reply) for reply in completion_ids]

    clock = _Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=work.steps,
            num_generations=work.group_size,
            # All samples of a step are still generated in one batch.
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=work.prompts * work.group_size // MICRO_BATCH,
            max_completion_length=work.reply_tokens,
            generation_kwargs={"min_new_tokens": work.reply_tokens},
            learning_rate=work.learning_rate,
            lr_scheduler_type="constant",
            beta=0.0,
            use_cpu=True,
            # Both are on by default. One would change the precision, and the other adds a forward pass.
            bf16=False,
            activation_checkpointing=False,
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32),
            reward_funcs=rewards,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": work.texts(tokenizer)}),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=work.rank, lora_alpha=work.alpha, target_modules="all-linear"),
            callbacks=[clock],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [end - start for start, end in itertools.pairwise(clock.marks)]
