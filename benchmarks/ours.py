"""`rl-step` through the whole stack: SDK, gRPC, journal on disk, worker."""

import tempfile
import time
from pathlib import Path

import numpy as np

import tinsmith
from tinsmith._launch import LocalService

from .workload import RlStep, reward


def step_seconds(work: RlStep) -> list[float]:
    with (
        tempfile.TemporaryDirectory() as home,
        LocalService([work.model], Path(home), ["--device=cpu", "--dtype=float32"]) as service,
        service.client() as client,
    ):
        trainer = client.create_lora_training_client(work.model, work.rank, 0, train_unembed=False, alpha=work.alpha)
        tokenizer = trainer.get_tokenizer()
        texts = work.texts(tokenizer)
        params = tinsmith.SamplingParams(max_tokens=work.reply_tokens, stop=[])
        adam = tinsmith.AdamParams(work.learning_rate, beta2=0.999, eps=1e-8, grad_clip_norm=1.0)
        loss_tokens = work.prompts * work.group_size * work.reply_tokens

        sampler = trainer.save_weights_and_get_sampling_client().result()
        seconds = []
        for start in range(0, len(texts), work.prompts):
            started = time.perf_counter()
            prompts = [tokenizer.encode(text) for text in texts[start : start + work.prompts]]
            groups = [sampler.sample(prompt, work.group_size, params) for prompt in prompts]
            data = []
            for prompt, group in zip(prompts, groups, strict=True):
                replies = [sequence.tokens for sequence in group.result().sequences]
                work.require_lengths(prompt, replies)
                advantages = np.array(tinsmith.group_advantages([reward(reply) for reply in replies]))
                data += tinsmith.datums_from_samples(prompt, group.result(), advantages / loss_tokens)
            gradient = trainer.forward_backward(data, "ppo", skip_unused_logprobs=True)
            step = trainer.optim_step(adam)
            sampler = trainer.save_weights_and_get_sampling_client()
            gradient.result()
            step.result()
            sampler.result()
            seconds.append(time.perf_counter() - started)
    return seconds
