"""Decoding with transformers' `generate`, on the bare model."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

from ..work import Groups, Reading, Tokens
from .turns import Turns


class _Clock(BaseStreamer):
    """`generate` hands it the prompts, the tokens that prefill gives, and then those of each pass."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def put(self, value: torch.Tensor) -> None:
        self.marks.append((time.monotonic(), value.numel()))

    def end(self) -> None:
        pass


def run(turns: Turns, model: str, groups: Groups, steps: list[list[Tokens]]) -> None:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for prompts in turns.over(steps):
        dynamic = _after_prefill(loaded, prompts[: groups.prompts], groups.reply_tokens, "dynamic")
        static = _after_prefill(loaded, prompts[groups.prompts :], groups.reply_tokens, "static")
        turns.report(dynamic | static)


@torch.inference_mode()
def _after_prefill(model: Any, prompts: list[Tokens], tokens: int, cache: str) -> Reading:
    clock, ids = _Clock(), torch.tensor(prompts)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=1 + tokens,
        eos_token_id=None,
        # The same draw as ours: temperature 1 over the whole vocabulary.
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        cache_implementation=cache,
        streamer=clock,
    )
    _, (start, _), *passes = clock.marks
    return {f"{cache}_seconds": passes[-1][0] - start, f"{cache}_tokens": sum(count for _, count in passes)}
