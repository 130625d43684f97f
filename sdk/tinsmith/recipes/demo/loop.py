"""GRPO in one page: sample a group for each prompt, and push towards the replies that beat their group."""

from collections.abc import Iterator, Sequence
from statistics import mean
from typing import Any

import tinsmith

from .task import Problem, problems

PROMPTS_PER_STEP = 6
GROUP_SIZE = 8
MAX_TOKENS = 20
ADAM = tinsmith.AdamParams(learning_rate=5e-4, grad_clip_norm=1.0)


def train(trainer: tinsmith.TrainingClient, steps: int, seed: int) -> Iterator[float]:
    """Take `steps` steps, and yield the mean reward of each."""
    tokenizer = trainer.get_tokenizer()
    pool = problems(steps * PROMPTS_PER_STEP, seed)
    for step, start in enumerate(range(0, len(pool), PROMPTS_PER_STEP), 1):
        batch = pool[start : start + PROMPTS_PER_STEP]
        prompts = [tinsmith.chat_prompt(tokenizer, problem.chat) for problem in batch]

        # Ask for every group before waiting for any, so that they decode together.
        sampler = trainer.save_weights_and_get_sampling_client()
        groups = [
            sampler.sample(prompt, GROUP_SIZE, tinsmith.SamplingParams(max_tokens=MAX_TOKENS, seed=seed * 10**6 + n))
            for n, prompt in enumerate(prompts, start)
        ]

        data, rollouts, step_rewards = [], [], []
        for problem, prompt, group in zip(batch, prompts, groups, strict=True):
            samples = group.result().sequences
            replies = [read(tokenizer, sample) for sample in samples]
            rewards = [problem.reward(*reply) for reply in replies]
            step_rewards += rewards
            for sample, reward in zip(samples, rewards, strict=True):
                said = tinsmith.message_from_sample(tokenizer, problem.chat, sample)
                segments = tinsmith.segments_from_messages(problem.chat, [said])
                rollouts.append(tinsmith.Rollout(segments, reward, group=problem.order))
            if min(rewards) < max(rewards):  # Equal rewards have nothing to teach.
                data += tinsmith.datums_from_samples(prompt, samples, tinsmith.group_advantages(rewards))

        if data:
            gradient = trainer.forward_backward(data, "importance_sampling", skip_unused_logprobs=True)
            update = trainer.optim_step(ADAM)
            gradient.result()
            update.result()
        # For the dashboard.
        trainer.log_metrics(step, {"reward": mean(step_rewards)}).result()
        trainer.log_rollouts(step, rollouts).result()
        yield mean(step_rewards)


def answer(trainer: tinsmith.TrainingClient, held_out: Sequence[Problem]) -> list[tuple[str, bool]]:
    """The present weights' greedy reply to each problem, and whether it ended its turn."""
    tokenizer = trainer.get_tokenizer()
    sampler = trainer.save_weights_and_get_sampling_client()
    greedy = tinsmith.SamplingParams(max_tokens=MAX_TOKENS, temperature=0, skip_draws=True)
    futures = [sampler.sample(tinsmith.chat_prompt(tokenizer, problem.chat), 1, greedy) for problem in held_out]
    return [read(tokenizer, future.result().sequences[0]) for future in futures]


def read(tokenizer: Any, sample: tinsmith.SampledSequence) -> tuple[str, bool]:
    return tokenizer.decode(sample.tokens, skip_special_tokens=True), sample.stop_reason == "stop"
