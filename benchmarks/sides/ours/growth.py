"""The same work at a small size and at a large one."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tinsmith

from ... import memory
from ...work import TINY_VOCABULARY, Groups, Reading, Tokens
from ..turns import Turns
from .stack import stack_for
from .steps import ADAM, exactly, generated_tokens, text_datum, update


def datums(turns: Turns, model: str, steps: list[list[list[Tokens]]]) -> None:
    """A turn is an update on each of a step's batches. The worker's peak is the highest since it loaded the model."""
    stack = stack_for(model)
    trainer = stack.new_run()
    memory.forget_peak(stack.worker)
    for batches in turns.over(steps):
        reading: Reading = {}
        for place, batch in enumerate(batches):
            start = time.monotonic()
            counts = update(trainer, [text_datum(tokens) for tokens in batch], "cross_entropy")
            reading[f"seconds_{place}"], reading[f"loss_tokens_{place}"] = (
                time.monotonic() - start,
                counts["loss_tokens"],
            )
            reading[f"worker_peak_{place}"] = memory.peak_bytes([stack.worker])
        turns.report(reading)


def long_neighbour(turns: Turns, model: str, tokens: int) -> None:
    """The neighbour always has a call under way, from before the long datum is sent until its step is done."""
    stack = stack_for(model)
    trainer, neighbour = stack.new_run(), stack.new_run(client=stack.tenant("neighbour"))
    sampler = neighbour.save_weights_and_get_sampling_client().result()
    data = [text_datum(np.random.default_rng(0).integers(0, TINY_VOCABULARY, 1 + tokens).tolist())]
    samples: list[float] = []
    updates: list[float] = []
    turns.wait()
    with ThreadPoolExecutor(1) as thread:
        start, training = time.monotonic(), thread.submit(update, trainer, data, "cross_entropy")
        while not (samples and training.done()):
            asked = time.monotonic()
            sampler.sample([1, 2], 1, exactly(4)).result()
            samples.append((sampled := time.monotonic()) - asked)
            update(neighbour, _batch(len(samples)), "cross_entropy")
            updates.append(time.monotonic() - sampled)
    waits = {"sample_seconds": max(samples), "update_seconds": max(updates), "rounds": len(samples)}
    turns.report(training.result() | waits | {"seconds": time.monotonic() - start})


def one_prompt(turns: Turns, model: str, groups: Groups, steps: list[list[Tokens]]) -> None:
    sampler = stack_for(model).new_run().save_weights_and_get_sampling_client().result()
    for prompts in turns.over(steps):
        reading: Reading = {}
        for name, prompt, size in zip(("whole", "split"), prompts, (groups.group_size, 1), strict=True):
            start = time.monotonic()
            futures = [
                sampler.sample(prompt, size, exactly(groups.reply_tokens)) for _ in range(groups.samples // size)
            ]
            reading[f"{name}_tokens"] = generated_tokens([future.result() for future in futures])
            reading[f"{name}_seconds"] = time.monotonic() - start
        turns.report(reading)


def open_runs(turns: Turns, model: str, runs: int, checked: list[int], baseline: int, options: list[str]) -> None:
    """Each run is left with optimizer state and a pending gradient, and continues once all runs have started."""
    stack = stack_for(model, *options)

    def begin(seed: int) -> tinsmith.TrainingClient:
        trainer = stack.new_run(seed)
        update(trainer, _batch(seed), "cross_entropy")
        trainer.forward_backward(_batch(seed + 1), "cross_entropy").result()
        return trainer

    def finish(trainer: tinsmith.TrainingClient) -> np.ndarray:
        trainer.optim_step(ADAM).result()
        return np.array(trainer.forward(_batch(0), "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist())

    turns.wait()
    undisturbed = {seed: finish(begin(seed)) for seed in checked}
    start = time.monotonic()
    trainers = [begin(seed) for seed in range(baseline)]
    early = memory.peak_bytes(stack.processes)
    trainers += [begin(seed) for seed in range(baseline, runs)]
    # In reverse order, so that some runs are still resident, some are offloaded and some come back from storage.
    logprobs = [finish(trainer) for trainer in reversed(trainers)][::-1]
    turns.report(
        {
            "seconds": time.monotonic() - start,
            "distinct_runs": len({each.tobytes() for each in logprobs}),
            "difference": float(np.abs([logprobs[seed] - undisturbed[seed] for seed in checked]).max()),
            "early_bytes": early,
            "late_bytes": memory.peak_bytes(stack.processes),
        }
    )


def samplers(turns: Turns, model: str, steps: int, baseline: int) -> None:
    """Every step opens a sampler and uses it, and the client keeps them all."""
    stack = stack_for(model)
    trainer, kept = stack.new_run(), []
    turns.wait()
    start = time.monotonic()
    for step in range(steps):
        if step == baseline:
            early = memory.peak_bytes(stack.processes)
        update(trainer, _batch(step), "cross_entropy")
        kept.append(trainer.save_weights_and_get_sampling_client())
        kept[-1].sample([1, 2], 1, exactly(1)).result()
    turns.report(
        {
            "seconds": time.monotonic() - start,
            "samplers": len({sampler.weight_version for sampler in kept}),
            "early_bytes": early,
            "late_bytes": memory.peak_bytes(stack.processes),
        }
    )


def _batch(seed: int) -> list[tinsmith.Datum]:
    return [text_datum(np.random.default_rng(seed).integers(0, 256, 8).tolist())]
