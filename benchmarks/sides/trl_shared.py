"""What TRL's trainers have in common here: the model, the settings and the clock."""

import gc
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback

from ..work import ALPHA, LEARNING_RATE, RANK, Lora
from .turns import Turns

SETTINGS = {
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "use_cpu": True,
    # Both are on by default. bf16 would change the precision, and checkpointing adds a forward pass.
    "bf16": False,
    "activation_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
}


def lora_model(name: str, lora: Lora) -> Any:
    """PEFT's `all-linear` would not do: on a mixture of experts it adds the routers, and doubles one of the ranks."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    parameters = tuple(dict(model.named_parameters()))
    stacks = [site for site in lora.ranks if any(each.endswith(site) for each in parameters)]
    ranks = {site: rank for site, rank in lora.ranks.items() if rank != RANK}
    config = LoraConfig(
        r=RANK,
        lora_alpha=ALPHA,
        target_modules=[site for site in lora.ranks if site not in stacks],
        target_parameters=stacks or None,
        rank_pattern=ranks,
        alpha_pattern={site: ALPHA * rank / RANK for site, rank in ranks.items()},
        task_type="CAUSAL_LM",
    )
    adapted = get_peft_model(model, config)
    if (weights := adapted.get_nb_trainable_parameters()[0]) != lora.weights:
        raise ValueError(f"PEFT trains {weights} weights, and Tinsmith {lora.weights}")
    return adapted


class Clock(TrainerCallback):
    """Makes each optimizer step a turn, and reports it with what was added to `counts` meanwhile."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.counts: Counter[str] = Counter()

    def train(self, build: Callable[[list[Any], str], Any], steps: list[Any]) -> None:
        """A trainer has one batch size, so a smaller warm-up needs its own."""
        gc.collect()  # The previous trainer's optimizer must not count towards peak memory.
        with tempfile.TemporaryDirectory() as folder:
            trainer = build(steps, folder)
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(self)
            trainer.train()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._turns.wait()
        self.counts.clear()
        self._start = time.monotonic()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._turns.report({"seconds": time.monotonic() - self._start, **self.counts})
