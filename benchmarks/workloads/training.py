"""Training steps beside TRL. `tinker-sdk` is `rl-step` by another client."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from ..adapters import lora_of
from ..flops import Flops
from ..measure import BenchmarkError, Job, Measurement
from ..results import Figure, Result, Target
from ..suite import OURS, Suite
from ..work import Groups

GRPO = "TRL GRPOTrainer"
SFT = "TRL SFTTrainer"
TINKER = f"{OURS} through the Tinker SDK"
FRUGAL_OPTION = "--activation-mib=32"
FRUGAL = f"{OURS} {FRUGAL_OPTION}"

RL_STEP_MICRO_BATCH = 1
"""The fastest of 1, 2, 4, 8 and 32 on two cores. TRL's continuous batching is slower than `generate` there."""

LONG_REPLIES_MICRO_BATCH = 2
"""1, 2, 4 and 8 are equally fast on two cores."""

SFT_BATCHING = {"micro_batch": 2, "padding_free": True}
"""The fastest on two cores, of micro-batches of 1 to 8 rows with and without padding. Packing would change which
rows a step holds."""

HYBRID_MICRO_BATCH = 1
"""The fastest of 1, 2, 4 and 8."""

MOE_BATCHING = {"micro_batch": 4, "padding_free": False}
"""The fastest of micro-batches of 4 to 16 rows. PEFT builds every expert's adapted weight for each micro-batch.

On a CPU transformers picks `grouped_mm` for the experts. `eager` is several times slower with PEFT, and `batched_mm`
copies an expert for every token.
"""


def rl_step(suite: Suite) -> Result:
    result = _rl(suite, suite.model, suite.flops, suite.sizes.rl_step, RL_STEP_MICRO_BATCH, speed_up=7, frugal=True)
    sides, peer = result.measurements, result.measurements.get(GRPO)
    shares = [100 * sides[title].peak_bytes / peer.peak_bytes if peer else None for title in (OURS, FRUGAL)]
    result.targets.extend(
        [
            Target("Peak memory against TRL's", shares[0], "at most", 50, "%"),
            _speed_up(sides, GRPO, 5, FRUGAL),
            Target(f"Peak memory with {FRUGAL_OPTION}", shares[1], "at most", 50, "%"),
        ]
    )
    return result


def long_replies(suite: Suite) -> Result:
    return _rl(suite, suite.model, suite.flops, suite.sizes.long_replies, LONG_REPLIES_MICRO_BATCH, speed_up=2.5)


def hybrid_rl_step(suite: Suite) -> Result:
    return _rl(suite, suite.hybrid_model, None, suite.sizes.rl_step, HYBRID_MICRO_BATCH, speed_up=4)


def tinker_sdk(suite: Suite) -> Result:
    groups = suite.sizes.rl_step
    work = {"model": suite.model, "groups": groups, "steps": suite.prompts(groups)}
    sides = suite.measure(Job("ours.alone.rl", **work), {TINKER: Job("tinker_sdk.rl", **work)})
    _require_rl_work(sides, groups, suite.settings.repeats)
    share = 100 * sides[TINKER].median("seconds") / sides[OURS].median("seconds")
    return Result(
        f"{groups}, one update",
        sides,
        _step_times(sides, suite.flops.rl_step(groups)),
        [Target("Time of rl-step against our own SDK's", share, "at most", 125, "%")],
    )


def sft(suite: Suite) -> Result:
    result = _sft(suite, suite.model, suite.flops, SFT_BATCHING, speed_up=1.4)
    result.targets.append(result.figures[0].within_floor(suite.matrix_rate, 1.4))
    return result


def moe_sft(suite: Suite) -> Result:
    return _sft(suite, suite.mixture_model, None, MOE_BATCHING, speed_up=1.5)


def _sft(suite: Suite, model: str, flops: Flops | None, batching: Mapping[str, Any], speed_up: float) -> Result:
    size, path = suite.sizes.sft_rows, suite.settings.gsm8k
    warm_up = size // 4
    count = warm_up + size * suite.settings.repeats
    rows = suite.inputs.gsm8k_rows(count, path) if path else suite.inputs.synthetic_rows(count, suite.sizes.sft_tokens)
    steps = [rows[:warm_up], *(rows[start : start + size] for start in range(warm_up, count, size))]
    sides = suite.measure(
        Job("ours.alone.sft", model=model, steps=steps),
        {SFT: Job("trl_sft.run", model=model, lora=lora_of(model), steps=steps, **batching)},
    )
    tokens = [sum(len(row.prompt) + len(row.completion) for row in step) for step in steps[1:]]
    for side in sides.values():
        side.require("tokens", tokens)
        side.require("loss_tokens", [sum(len(row.completion) for row in step) for step in steps[1:]])
    # Before the first update both have the bare model, so the same rows, mask and precision give the same loss.
    losses = [side.warm_up["loss"] for side in sides.values() if side.warm_up]
    if not math.isclose(min(losses), max(losses), rel_tol=1e-4):
        raise BenchmarkError(f"the sides' first losses differ: {losses}")
    kind = "GSM8K" if path else "synthetic"
    return Result(
        f"one update on {size} {kind} rows, a median of {statistics.median(tokens):.0f} tokens",
        sides,
        _step_times(sides, statistics.median(map(flops.sft, steps[1:])) if flops else None),
        [_speed_up(sides, SFT, speed_up)],
        [] if path else ["They are random words with GSM8K's lengths; --gsm8k gives real ones."],
    )


def _rl(
    suite: Suite,
    model: str,
    flops: Flops | None,
    groups: Groups,
    micro_batch: int,
    speed_up: float,
    frugal: bool = False,
) -> Result:
    work = {"model": model, "groups": groups, "steps": suite.prompts(groups)}
    others = {GRPO: Job("trl_grpo.run", lora=lora_of(model), micro_batch=micro_batch, **work)}
    if frugal:
        others[FRUGAL] = Job("ours.alone.rl", options=[FRUGAL_OPTION], **work)
    sides = suite.measure(Job("ours.alone.rl", **work), others)
    _require_rl_work(sides, groups, suite.settings.repeats)
    figures = _step_times(sides, flops.rl_step(groups) if flops else None)
    figures[1:1] = [
        Figure(f"of which {part}", sides[OURS].each(f"{part}_seconds"), "s") for part in ("sampling", "training")
    ]
    return Result(f"{groups}, one update", sides, figures, [_speed_up(sides, GRPO, speed_up)])


def _require_rl_work(sides: Mapping[str, Measurement], groups: Groups, repeats: int) -> None:
    for side in sides.values():
        side.require("generated_tokens", [groups.generated_tokens] * repeats)
        side.require("loss_tokens", [groups.generated_tokens] * repeats)
        side.require("tokens", [groups.samples * (groups.prompt_tokens + groups.reply_tokens)] * repeats)


def _step_times(sides: Mapping[str, Measurement], flops: float | None) -> list[Figure]:
    return [Figure(title, side.each("seconds"), "s", side.peak_bytes, flops) for title, side in sides.items()]


def _speed_up(sides: Mapping[str, Measurement], peer: str, bound: float, ours: str = OURS) -> Target:
    ratio = sides[peer].median("seconds") / sides[ours].median("seconds") if peer in sides else None
    return Target(
        "Speed against TRL's" if ours == OURS else f"Speed with {FRUGAL_OPTION}", ratio, "at least", bound, "x"
    )
