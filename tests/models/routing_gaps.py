"""What routing replay does for the gap between sampler and trainer, on tiny random mixtures in bfloat16.

Run it with `python -m tests.models.routing_gaps`. It needs no GPU.
"""

import tempfile

import numpy as np
import torch

from tests.support.families import FAMILIES
from tinsmith_worker.engine import Datum, Engine, EngineConfig, LoraSpec, Run, SampleJob, SamplingOptions, TrainJob

PROMPTS, PROMPT_TOKENS, SAMPLES, REPLY_TOKENS = 4, 16, 8, 32
LAYERS = {"num_hidden_layers": 4}
CHANGES = {
    "qwen3_moe": LAYERS | {"num_experts": 32},
    "qwen3_next": {"num_experts": 32},
    "gemma4_moe": {"num_experts": 32},
    "deepseek_v3": LAYERS | {"n_routed_experts": 32},
    "nemotron_h_moe": {"n_routed_experts": 32},
}


def measure(engine):
    """By `[free, replayed]` and token: the gap in its logprob, and whether any layer routed its row differently."""
    run, found = Run(engine.new_state(LoraSpec(4), seed=0)), []
    for seed, prompt in enumerate(np.random.default_rng(0).integers(256, size=(PROMPTS, PROMPT_TOKENS))):
        engine.submit(asked := SampleJob(prompt, SAMPLES, SamplingOptions(REPLY_TOKENS, seed, stop_at_eos=False)))
        engine.drain()
        for sample in (result := asked.future.result(0)).completions:
            tokens, pair = np.r_[prompt, sample.tokens], []
            inputs = {"target_tokens": tokens[1:], "weights": np.ones(len(tokens) - 1)}
            for experts in {}, result.experts_of(sample):
                engine.submit(job := TrainJob(run, [Datum(tokens[:-1], inputs, experts)], "cross_entropy"))
                with engine.model.routing.watching() as choices:
                    engine.drain()
                chosen = torch.stack([choice.experts_TK for choice in choices], 1)[-REPLY_TOKENS:].numpy()
                gaps = np.abs(job.future.result(0).logprobs[0][-REPLY_TOKENS:] - sample.logprobs)
                pair.append([gaps, (np.sort(chosen) != np.sort(sample.experts)).any((1, 2))])
            found.append(pair)
    return np.concatenate(found, axis=-1)


def main():
    print("| Family | Tokens routed differently | Mean gap | Largest gap |\n|---|---|---|---|")
    for name, changes in CHANGES.items():
        with tempfile.TemporaryDirectory() as folder:
            engine = Engine.load(FAMILIES[name].save(folder, **changes), EngineConfig("cpu", "bfloat16"))
            (free, moved), (replayed, still_moved) = measure(engine)
        cells = f"{moved.mean():.1%} to {still_moved.mean():.0%}", f"{free.mean():.2g} to {replayed.mean():.2g}"
        print(f"| {FAMILIES[name].title} | {' | '.join(cells)} | {free.max():.2g} to {replayed.max():.2g} |")


if __name__ == "__main__":
    main()
