"""The workloads on transformers and PEFT, set up as a careful user would.

It has SDPA attention, float32 adapters under autocast, fused AdamW, no activation checkpointing, micro-batches
sorted by length, logits only where there is a loss, and one `generate` call for all samples.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import StoppingCriteriaList

from .workloads import ALPHA, LEARNING_RATE, RANK, Row, Work, advantages, clock

Loss = Callable[[Tensor, Tensor], Tensor]
"""From the logprobs of reply tokens, and the index of each one's row, to their summed loss."""


class Baseline:
    def __init__(self, work: Work, device: torch.device, dtype: torch.dtype) -> None:
        self._work, self._device = work, device
        self._stock = work.model.build(device, dtype, "sdpa")
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        self._model: Any = peft.get_peft_model(self._stock, config)
        self._weights = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._weights, LEARNING_RATE, weight_decay=0, fused=True)
        self._autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
        # Under autocast, PEFT's float32 copy of each input would only be rounded back.
        for module in self._model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.cast_input_dtype_enabled = False
        self.micro_batches: dict[int, int] = {}
        """Rows in a micro-batch, by a batch's longest row. The number is halved after every out-of-memory error."""

    def sft(self, rows: Sequence[Row]) -> float:
        return self._update(rows, lambda logprobs, _: -logprobs.sum())

    def rl_step(self, prompts: np.ndarray) -> None:
        tokens = self._generate(prompts.repeat(self._work.group_size, axis=0))
        replies = tokens[:, prompts.shape[1] :].reshape(len(prompts), self._work.group_size, -1)
        by_row = torch.tensor(advantages(replies).ravel(), dtype=torch.float32, device=self._device)

        def clipped(logprobs: Tensor, rows: Tensor) -> Tensor:
            # With one update a batch, the old logprobs are these, and need no pass of their own.
            ratio = (logprobs - logprobs.detach()).exp()
            return -torch.minimum(ratio * by_row[rows], ratio.clamp(0.8, 1.2) * by_row[rows]).sum()

        self._update([Row(own, prompts.shape[1]) for own in tokens], clipped)

    def decode(self, prompts: np.ndarray) -> float:
        """Merges the adapter into the weights first, which is the fastest way to serve a fixed adapter."""
        first_token: list[float] = []

        def note(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            if not first_token:
                first_token.append(clock(self._device))
            return tokens.new_zeros(len(tokens), dtype=torch.bool)

        if isinstance(self._model, peft.PeftModel):
            self._model = self._model.merge_and_unload()
        self._generate(prompts, stopping_criteria=StoppingCriteriaList([note]))
        return clock(self._device) - first_token[0]

    def checks(self) -> dict[str, float]:
        return {f"micro_batch at {longest}": rows for longest, rows in self.micro_batches.items()}

    def _generate(self, prompts: np.ndarray, **options: Any) -> np.ndarray:
        inputs = torch.tensor(prompts, device=self._device)
        with torch.no_grad(), self._autocast(enabled=False) if self._model is self._stock else self._autocast():
            output = self._model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=self._work.reply_tokens,
                do_sample=True,
                top_k=0,
                pad_token_id=0,
                **options,
            )
        tokens: np.ndarray = output.cpu().numpy()
        self._work.require_replies([len(own) - prompts.shape[1] for own in tokens], len(prompts))
        return tokens

    def _update(self, rows: Sequence[Row], loss: Loss) -> float:
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index].tokens))
        count = sum(len(row.tokens) - row.prompt_length for row in rows)
        longest = len(rows[order[0]].tokens)
        while True:
            size = self.micro_batches.setdefault(longest, min(16, len(rows)))
            self._optimizer.zero_grad()
            try:
                batches = [order[start : start + size] for start in range(0, len(rows), size)]
                total = sum(self._backward(rows, batch, loss, count) for batch in batches)
                break
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.micro_batches[longest] = size // 2
            gc.collect()
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        self._optimizer.step()
        return float(total)

    def _backward(self, rows: Sequence[Row], batch: list[int], loss: Loss, count: int) -> Tensor:
        width = len(rows[batch[0]].tokens)
        padded = np.array([np.pad(rows[index].tokens, (0, width - len(rows[index].tokens))) for index in batch])
        scored = np.array([[rows[i].prompt_length <= n < len(rows[i].tokens) for n in range(1, width)] for i in batch])
        line, place = scored.nonzero()
        arrays = padded[:, :-1], line, place, padded[line, place + 1], np.array(batch)[line]
        tokens, lines, places, targets, owners = (torch.tensor(array, device=self._device) for array in arrays)
        with self._autocast():
            # Padding is on the right, where causality hides it. Without a mask SDPA can use its flash kernel.
            hidden = self._stock.model(input_ids=tokens, use_cache=False).last_hidden_state
            logits = self._stock.lm_head(hidden[lines, places])
        value = loss(-F.cross_entropy(logits.float(), targets, reduction="none"), owners) / count
        value.backward()
        return value.detach()
