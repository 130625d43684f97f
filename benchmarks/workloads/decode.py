"""Generated tokens per second after prefill, beside transformers and llama.cpp."""

import shutil
from collections.abc import Mapping
from dataclasses import replace

from ..flops import Flops
from ..gguf_file import write_gguf
from ..measure import Job, Measurement
from ..results import Figure, Result, Target
from ..suite import OURS, Suite

TRANSFORMERS = "transformers"
LLAMA_CPP = "llama.cpp"

LLAMA_CPP_OPTIONS = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "on", "--kv-unified"]
"""The fastest options found on two cores. llama.cpp's default float16 cache is faster, but at a lower precision."""


def decode(suite: Suite) -> Result:
    peers, notes = {}, []
    program = suite.settings.llama_cpp or shutil.which("llama-batched-bench")
    if suite.settings.peers and program:
        write_gguf(suite.model, file := suite.folder / "model.gguf")
        arguments = {"program": str(program), "model_file": str(file), "options": LLAMA_CPP_OPTIONS}
        peers[LLAMA_CPP] = Job("llama_cpp.run", groups=suite.sizes.decode, steps=suite.turns, **arguments)
    elif suite.settings.peers:
        notes.append("llama.cpp did not run: llama-batched-bench is not on PATH, and --llama-cpp was not given.")
    result = _decode(suite, suite.model, suite.flops, peers)
    one, many, *_ = result.figures
    targets = [
        Target("Rate against the faster peer's", _speed_up(result) if peers else None, "at least", 1.8, "x"),
        Target(
            f"Rate with {suite.sizes.adapters} adapters against one",
            100 * many.median / one.median,
            "at least",
            80,
            "%",
        ),
    ]
    return replace(result, targets=targets, notes=notes)


def hybrid_decode(suite: Suite) -> Result:
    result = _decode(suite, suite.hybrid_model, None, {})
    return replace(result, targets=[Target("Rate against transformers'", _speed_up(result), "at least", 1.5, "x")])


def _decode(suite: Suite, model: str, flops: Flops | None, more_peers: Mapping[str, Job]) -> Result:
    """The figures are our rate with one adapter, our rate with many, and then the peers'."""
    groups, adapters, repeats = suite.sizes.decode, suite.sizes.adapters, suite.settings.repeats
    # Two batches a turn: we run one with one adapter and one with many, and transformers one with each cache.
    work = {"model": model, "groups": groups, "steps": suite.prompts(groups, times=2)}
    peers = {TRANSFORMERS: Job("generate.run", **work), **more_peers}
    sides = suite.measure(Job("ours.alone.decode", adapters=adapters, **work), peers)
    sides[OURS].require("many_adapters", [adapters] * repeats)

    def rate(title: str, side: Measurement, batch: str) -> Figure:
        side.require(f"{batch}_tokens", [groups.generated_tokens] * repeats)
        own = replace(flops, lora_weights=0) if flops and side is not sides[OURS] else flops
        rates = [groups.generated_tokens / seconds for seconds in side.each(f"{batch}_seconds")]
        per_token = own.decode(groups) / groups.generated_tokens if own else None
        return Figure(title, rates, "tokens/s", side.peak_bytes, per_token)

    figures = [
        rate(f"{OURS}, 1 adapter", sides[OURS], "one"),
        rate(f"{OURS}, {adapters} adapters", sides[OURS], "many"),
    ]
    if side := sides.get(TRANSFORMERS):
        figures += [rate(f"{TRANSFORMERS}, {cache} cache", side, cache) for cache in ("dynamic", "static")]
    if side := sides.get(LLAMA_CPP):
        side.peak_bytes = int(max(side.each("peak_bytes")))  # Its processes end with each turn.
        figures.append(rate(LLAMA_CPP, side, "batch"))
    return Result(f"{groups}, timed after prefill", sides, figures, [])


def _speed_up(result: Result) -> float | None:
    one, _, *rivals = result.figures
    return one.median / max(rival.median for rival in rivals) if rivals else None
