"""`python -m benchmarks.constraints [MODEL]`: what a JSON schema costs of the decode rate, masks' process included."""

import json
import statistics
import sys
import time

import numpy as np

from tinsmith_worker.engine import Engine, EngineConfig, SampleJob, SamplingOptions
from tinsmith_worker.host.allocator import reuse_freed_memory
from tinsmith_worker.sampling.grammars.process import Compiler, GrammarProcess

MODEL, TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 7
FIELDS = {
    "name": {"type": "string"},
    "born": {"type": "string", "format": "date"},
    "height": {"type": "number"},
    "role": {"enum": ["smith", "miner", "trader"]},
    "motto": {"type": "string", "maxLength": 80},
}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON, "minItems": TOKENS}
"""No sample can complete it, so both sides draw the same number of tokens."""


def tokens_per_second(engine: Engine, samples: int, seed: int, constraint: GrammarProcess | None) -> float:
    prompt = np.array(engine.tokenizer.encode("The people of the town, as JSON:\n"))
    options = SamplingOptions(TOKENS, seed, stop_at_eos=constraint is not None)
    engine.submit(job := SampleJob(prompt, samples, options, constraint=constraint))
    started = time.perf_counter()
    engine.drain()
    seconds = time.perf_counter() - started
    assert all(len(completion.tokens) == TOKENS for completion in job.future.result(0).completions)
    return samples * TOKENS / seconds


def main(model: str = MODEL) -> None:
    engine = Engine.load(model, EngineConfig())
    reuse_freed_memory()  # As a worker does.
    compiler = Compiler(engine.tokenizer, engine.model.vocab_size)
    for what in ("the tokenizer and the schema", "the schema alone"):
        started = time.perf_counter()
        schema = compiler.compile("json_schema", json.dumps(SCHEMA))
        print(f"compiling {what}: {time.perf_counter() - started:.3f} s")
    for samples in (1, 32):
        rounds = [[tokens_per_second(engine, samples, n, own) for own in (None, schema)] for n in range(1 + ROUNDS)][1:]
        free, constrained = map(statistics.median, zip(*rounds, strict=True))
        cost = 1 - constrained / free
        print(f"{samples} at once: {free:.1f} tokens/s without a schema, {constrained:.1f} with it, {cost:.1%} less")


if __name__ == "__main__":
    main(*sys.argv[1:])
