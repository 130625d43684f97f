"""Two local clusters, each with a worker that only trains: one has one sampler, the other two. All have one thread."""

import os
import statistics
import time

import tinsmith

from ...work import RANK, Groups, Tokens
from ..cluster.stack import Cluster
from ..ours.steps import ADAM, exactly, generated_tokens, text_datum
from ..turns import Turns

HANDOVERS = 5


def run(turns: Turns, model: str, groups: Groups, prompts: list[list[Tokens]]) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    clusters = {count: Cluster(model, samplers=count) for count in (1, 2)}
    trainers = {count: own.client.create_lora_training_client(model, RANK) for count, own in clusters.items()}
    for own in turns.over(prompts):
        reading = {}
        for count, trainer in trainers.items():
            handovers = [_hand_over(trainer, own[:count]) for _ in range(HANDOVERS)]
            reading[f"ready_{count}"] = statistics.median(seconds for seconds, _ in handovers)
            reading[f"slowest_{count}"] = max(seconds for seconds, _ in handovers)
            start, sampler = time.monotonic(), handovers[-1][1]
            futures = [sampler.sample(prompt, groups.group_size, exactly(groups.reply_tokens)) for prompt in own]
            reading[f"tokens_{count}"] = tokens = generated_tokens([future.result() for future in futures])
            reading[f"rate_{count}"] = tokens / (time.monotonic() - start)
        turns.report(reading)


def _hand_over(trainer: tinsmith.TrainingClient, prompts: list[Tokens]) -> tuple[float, tinsmith.SamplingClient]:
    """From asking for new weights until every sampler has drawn a token with them. Different prompts go to each."""
    trainer.forward_backward([text_datum(prompts[0][:4])], "cross_entropy")
    trainer.optim_step(ADAM).result()
    start, sampler = time.monotonic(), trainer.save_weights_and_get_sampling_client()
    for future in [sampler.sample(prompt[:2], 1, exactly(1)) for prompt in prompts]:
        future.result()
    return time.monotonic() - start, sampler
