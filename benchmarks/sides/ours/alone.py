"""Tinsmith's side of the workloads that are compared with other libraries."""

import time
from collections.abc import Sequence

import tinsmith

from ...work import Groups, Reading, Row, Tokens
from ..turns import Turns
from .stack import stack_for, stack_seconds
from .steps import datum, exactly, generated_tokens, rl_step, text_datum, update


def rl(turns: Turns, model: str, groups: Groups, steps: list[list[Tokens]], options: Sequence[str] = ()) -> None:
    stack = stack_for(model, *options)
    trainer = stack.new_run()
    for prompts in turns.over(steps):
        step = rl_step(trainer, prompts, groups)
        times = {
            "seconds": step.end - step.start,
            "sampling_seconds": step.sampling_end - step.sampling_start,
            "training_seconds": step.end - step.sampling_end,
            "stack_seconds": stack_seconds(stack.engine_calls(), step.start, step.end),
        }
        turns.report(times | step.counts)


def sft(turns: Turns, model: str, steps: list[list[Row]]) -> None:
    stack = stack_for(model)
    trainer = stack.new_run()
    for rows in turns.over(steps):
        start = time.monotonic()
        weight = 1 / sum(len(row.completion) for row in rows)
        counts = update(trainer, [datum(row, weight) for row in rows], "cross_entropy")
        end = time.monotonic()
        turns.report(
            {"seconds": end - start, "stack_seconds": stack_seconds(stack.engine_calls(), start, end)} | counts
        )


def decode(turns: Turns, model: str, groups: Groups, adapters: int, steps: list[list[Tokens]]) -> None:
    """A step's first batch of prompts goes to one adapter, and any second batch is spread over all."""
    stack = stack_for(model)
    samplers = []
    for seed in range(adapters):
        trainer = stack.new_run(seed)
        update(trainer, [text_datum([1, 2, 3, 4])], "cross_entropy")  # LoRA's B is zero until the first step.
        samplers.append(trainer.save_weights_and_get_sampling_client().result())
    for prompts in turns.over(steps):
        reading = _after_prefill(samplers[:1], prompts[: groups.prompts], groups.reply_tokens, "one")
        if rest := prompts[groups.prompts :]:
            reading |= _after_prefill(samplers, rest, groups.reply_tokens, "many")
        turns.report(reading)


def _after_prefill(samplers: list[tinsmith.SamplingClient], prompts: list[Tokens], tokens: int, name: str) -> Reading:
    """An untimed request puts each prompt in the prefix cache. Any cache miss after that counts in Tinsmith's time."""

    def sample(count: int) -> list[tinsmith.SampleResponse]:
        futures = [samplers[i % len(samplers)].sample(prompt, 1, exactly(count)) for i, prompt in enumerate(prompts)]
        return [future.result() for future in futures]

    sample(1)
    start = time.monotonic()
    responses = sample(tokens)
    return {
        f"{name}_seconds": time.monotonic() - start,
        f"{name}_tokens": generated_tokens(responses),
        f"{name}_cached_tokens": sum(response.prompt_cache_hit_tokens for response in responses),
        f"{name}_adapters": len({response.weight_version for response in responses}),
    }
