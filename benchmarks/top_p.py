"""`python -m benchmarks.top_p`: what `top_p` adds to sampling, where the model itself costs next to nothing."""

import statistics
import time

import numpy as np
import torch
import transformers as hf

from tinsmith_worker.engine import Engine, EngineConfig, SampleJob, SamplingOptions
from tinsmith_worker.host.allocator import reuse_freed_memory

VOCABULARY, SAMPLES, TOKENS, ROUNDS = 150_000, 32, 16, 7


def seconds(engine: Engine, top_p: float) -> float:
    engine.submit(job := SampleJob(np.arange(8), SAMPLES, SamplingOptions(TOKENS, top_p=top_p, stop_at_eos=False)))
    started = time.perf_counter()
    engine.drain()
    job.future.result(0)
    return time.perf_counter() - started


def main() -> None:
    reuse_freed_memory()  # As a worker does.
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    for name, spread in {"flat": 0.02, "peaked": 1.0}.items():
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model("llama", vocab_size=VOCABULARY, initializer_range=spread, **sizes)
        model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        engine = Engine(model, None, EngineConfig(device="cpu"))
        rounds = [(seconds(engine, 1.0), seconds(engine, 0.95)) for _ in range(1 + ROUNDS)][1:]
        without, truncated = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name} logits: {without:.3f} s without top_p, {truncated:.3f} s with 0.95, {truncated / without:.2f}x")


if __name__ == "__main__":
    main()
