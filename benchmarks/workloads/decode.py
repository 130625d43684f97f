"""Generated tokens per second after prefill, beside transformers and llama.cpp."""

import shutil
from collections.abc import Mapping
from dataclasses import replace

from ..flops import Flops
from ..gguf_file import write_gguf
from ..measure import Job, Measurement
from ..results import Figure, Result, Target
from ..suite import OURS, Suite
from ..work import Groups

TRANSFORMERS = "transformers"
LLAMA_CPP = "llama.cpp"

FLOAT32_CACHE = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--kv-unified"]
"""llama.cpp's default float16 cache is faster, but at a lower precision."""
NO_LLAMA_CPP = "llama.cpp did not run: llama-batched-bench is not on PATH, and --llama-cpp was not given."


def decode(suite: Suite) -> Result:
    peers = _llama_cpp(suite, suite.sizes.decode, flash_attention="on")
    result = _decode(suite, suite.model, suite.flops, peers)
    notes = [NO_LLAMA_CPP] if suite.settings.peers and not peers else []
    one, many, *_ = result.figures
    targets = [
        Target("Rate against the fastest peer's", _speed_up(result), "at least", 2.3, "x"),
        Target(
            f"Rate with {suite.sizes.adapters} adapters against one",
            100 * many.median / one.median,
            "at least",
            80,
            "%",
        ),
    ]
    return replace(result, targets=targets, notes=notes)


def decode_one(suite: Suite) -> Result:
    groups = suite.sizes.decode_one
    peers = _llama_cpp(suite, groups, flash_attention="off")
    ours = Job("ours.alone.decode", adapters=1, model=suite.model, groups=groups, steps=suite.prompts(groups))
    sides = suite.measure(ours, peers)
    figures = [
        _rate(suite, title, side, "one" if title == OURS else "batch", groups, None) for title, side in sides.items()
    ]
    ratio = figures[0].median / figures[1].median if peers else None
    target = Target("Rate against llama.cpp's", ratio, "at least", 1, "x")
    notes = [NO_LLAMA_CPP] if suite.settings.peers and not peers else []
    return Result(f"{groups}, timed after prefill", sides, figures, [target], notes)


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

    bare = flops and replace(flops, lora_weights=0)
    figures = [
        _rate(suite, f"{OURS}, 1 adapter", sides[OURS], "one", groups, flops),
        _rate(suite, f"{OURS}, {adapters} adapters", sides[OURS], "many", groups, flops),
    ]
    if side := sides.get(TRANSFORMERS):
        figures += [
            _rate(suite, f"{TRANSFORMERS}, {own} cache", side, own, groups, bare) for own in ("dynamic", "static")
        ]
    if side := sides.get(LLAMA_CPP):
        figures.append(_rate(suite, LLAMA_CPP, side, "batch", groups, bare))
    return Result(f"{groups}, timed after prefill", sides, figures, [])


def _llama_cpp(suite: Suite, groups: Groups, flash_attention: str) -> dict[str, Job]:
    """On two cores, its flash attention is the faster for 32 sequences and the slower for one."""
    program = suite.settings.llama_cpp or shutil.which("llama-batched-bench")
    if not (suite.settings.peers and program):
        return {}
    write_gguf(suite.model, file := suite.folder / "model.gguf")
    options = [*FLOAT32_CACHE, "--flash-attn", flash_attention]
    arguments = {"program": str(program), "model_file": str(file), "options": options}
    return {LLAMA_CPP: Job("llama_cpp.run", groups=groups, steps=suite.turns, **arguments)}


def _rate(suite: Suite, title: str, side: Measurement, batch: str, groups: Groups, flops: Flops | None) -> Figure:
    seconds = side.each(f"{batch}_seconds")
    side.require(f"{batch}_tokens", [groups.generated_tokens] * suite.settings.repeats)
    if title == LLAMA_CPP:
        side.peak_bytes = int(max(side.each("peak_bytes")))  # Its processes end with each turn.
    per_token = flops.decode(groups) / groups.generated_tokens if flops else None
    return Figure(title, [groups.generated_tokens / own for own in seconds], "tokens/s", side.peak_bytes, per_token)


def _speed_up(result: Result) -> float | None:
    one, _, *rivals = result.figures
    return one.median / max(rival.median for rival in rivals) if rivals else None
