"""The same work on a worker of one rank and on one of two, with each rank's memory."""

import atexit
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psutil
from safetensors.numpy import load_file

import tinsmith

from ... import memory
from ...work import RANK, Groups, Tokens
from ..ours.stack import Stack
from ..ours.steps import ADAM, exactly, rl_step, text_datum
from ..turns import Turns

REST_SECONDS = 3
"""After this long idle, a worker has returned its free memory to the operating system."""


def parity(turns: Turns, model: str, tiny_model: str, groups: Groups, prompts: list[list[Tokens]]) -> None:
    """A worker on the tiny model shows how much of a rank's memory is not weights."""
    turns.wait()
    reading, outputs = dict[str, float](), []
    for ranks in (1, 2):
        with serving(tiny_model, ranks) as (_, pids):
            bare = rank_memory(pids)
        with serving(model, ranks) as (stack, pids):
            for name, sizes in rank_memory(pids).items():
                reading[f"{name}_{ranks}"] = max(size - own for size, own in zip(sizes, bare[name], strict=True))
            outputs.append(_outputs(stack, prompts[0], groups.reply_tokens))
            trainer = stack.new_run()
            steps = [rl_step(trainer, own, groups) for own in prompts[1:]][1:]
            reading[f"seconds_{ranks}"] = float(np.median([step.end - step.start for step in steps]))
    one, two = outputs
    reading["logprobs"] = float(np.abs(two["logprobs"] - one["logprobs"]).max())
    reading["gradient"] = float(np.linalg.norm(two["gradient"] - one["gradient"]) / np.linalg.norm(one["gradient"]))
    reading["other_tokens"] = int((two["tokens"] != one["tokens"]).sum())
    turns.report(reading)


def peak(turns: Turns, model: str, ranks: int, runs: int, prompts: list[Tokens], cache_tokens: int) -> None:
    """The runs take three steps together on the prompts, and sample them, which fills the KV cache."""
    turns.wait()
    with serving(model, ranks, f"--kv-cache-tokens={cache_tokens}") as (stack, pids):
        trainers = [stack.client.create_lora_training_client(model, RANK) for _ in range(runs)]
        for step in range(3):
            futures: list[tinsmith.APIFuture[object]] = []
            for trainer, prompt in zip(trainers, prompts[step::3], strict=True):
                sample = trainer.save_weights_and_get_sampling_client().sample(prompt[:-4], 1, exactly(4))
                futures += [sample, trainer.forward_backward([text_datum(prompt)], "cross_entropy")]  # type: ignore[list-item]
                futures.append(trainer.optim_step(ADAM))  # type: ignore[arg-type]
            for future in futures:
                future.result()
        turns.report({"peak_bytes": max(rank_memory(pids)["peak"])})


@contextmanager
def serving(model: str, ranks: int, *options: str) -> Iterator[tuple[Stack, list[int]]]:
    stack = Stack(model, (f"--ranks={ranks}", *options))
    try:
        yield stack, memory.family(stack.api)[1:]
    finally:
        stack.client.close()
        stack.service.stop()
        atexit.unregister(stack.service.stop)


def rank_memory(pids: list[int]) -> dict[str, list[int]]:
    time.sleep(REST_SECONDS)
    held = [psutil.Process(pid).memory_info().rss for pid in pids]
    return {"held": held, "peak": [memory.peak_bytes([pid]) for pid in pids]}


def _outputs(stack: Stack, prompts: list[Tokens], new_tokens: int) -> dict[str, np.ndarray]:
    """Takes a step first, so that LoRA's B is not zero. A large epsilon keeps Adam from magnifying rounding errors."""
    trainer = stack.client.create_lora_training_client(stack.model, RANK, 0, train_unembed=True)
    data = list(map(text_datum, prompts))
    trainer.forward_backward(data, "cross_entropy")
    trainer.optim_step(tinsmith.AdamParams(1e-3, eps=1.0)).result()
    outputs = trainer.forward_backward(data, "cross_entropy").result().loss_fn_outputs
    trainer.save_state("with-gradient").result()
    [state] = map(load_file, (stack.service.home / "blobs").glob("checkpoint-*"))
    sampler = trainer.save_weights_and_get_sampling_client()
    greedy = tinsmith.SamplingParams(max_tokens=new_tokens, temperature=0, stop=[])
    samples = [sampler.sample(prompt, 1, greedy) for prompt in prompts]
    return {
        "logprobs": np.array([each["logprobs"].tolist() for each in outputs]),
        "gradient": np.concatenate([state[name].ravel() for name in sorted(state) if name.startswith("gradient/")]),
        "tokens": np.array([sample.result().sequences[0].tokens for sample in samples]),
    }
