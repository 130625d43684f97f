"""How time and memory grow with the size of a call, and with the number of runs and samplers."""

from transformers import AutoConfig

from ..flops import Flops
from ..measure import Job, Measurement
from ..results import Figure, Result, Target
from ..suite import OURS, Suite
from ..work import RANK

FLAT_PERCENT = 5
"""Memory is flat if it grows by less than this share of what keeping everything would take."""
CHECKED_RUNS = 10


def many_datums(suite: Suite) -> Result:
    count, tokens = suite.sizes.datums, suite.sizes.datum_tokens
    # A small call goes on either side of the large one, to cancel drift. The warm-up has no large call, so the
    # first repeat begins with a peak that none has raised.
    sizes = [[count], *[[count, 10 * count, count]] * suite.settings.repeats]
    steps = [[suite.inputs.prompts(size, 1 + tokens) for size in step] for step in sizes]
    side = suite.measure(Job("ours.growth.datums", model=suite.model, steps=steps))[OURS]
    for place, size in enumerate(sizes[1]):
        side.require(f"loss_tokens_{place}", [size * tokens] * suite.settings.repeats)
    small_peak, large_peak = int(side.repeats[0]["worker_peak_0"]), int(side.repeats[-1]["worker_peak_1"])
    flops = count * suite.flops.training(0, tokens, tokens)
    seconds = [(reading["seconds_0"] + reading["seconds_2"]) / 2 for reading in side.repeats]
    small = Figure(f"{count} datums", seconds, "s", small_peak, flops)
    large = Figure(f"{10 * count} datums", side.each("seconds_1"), "s", large_peak, 10 * flops)
    targets = [
        Target("Time at ten times the datums", large.median / small.median, "at most", 11, "x"),
        Target("Worker's peak memory at ten times", large_peak / small_peak, "at most", 1.3, "x"),
    ]
    return Result(
        f"one update on datums of {tokens} tokens; memory is the worker's", {OURS: side}, [small, large], targets
    )


def long_datum(suite: Suite) -> Result:
    tokens = suite.sizes.long_datum_tokens
    job = Job("ours.growth.datums", model=suite.model, steps=[[suite.inputs.prompts(1, 1 + tokens)]])
    side = suite.measure(job, warm_up=False)[OURS]
    side.require("loss_tokens_0", [tokens])
    flops = suite.flops.training(0, tokens, tokens)
    figure = Figure(f"{tokens} tokens", side.each("seconds_0"), "s", side.peak_bytes, flops)
    targets = [
        figure.within_floor(suite.matrix_rate, 1.8),
        Target("Peak memory", side.peak_bytes / 1e9, "under", 2.5, "GB"),
    ]
    return Result("one update with loss on every token, run once", {OURS: side}, [figure], targets)


def long_neighbour(suite: Suite) -> Result:
    tokens = suite.sizes.longest_datum_tokens
    side = suite.measure(Job("ours.growth.long_neighbour", model=suite.long_model, tokens=tokens), warm_up=False)[OURS]
    side.require("loss_tokens", [tokens])
    sample = Figure("A neighbour's slowest sample", side.each("sample_seconds"), "s")
    figures = [
        Figure(f"{tokens} tokens", side.each("seconds"), "s", side.peak_bytes),
        sample,
        Figure("A neighbour's slowest update", side.each("update_seconds"), "s"),
    ]
    work = (
        f"one update on a tiny model, during which another tenant took turns at {side.median('rounds'):.0f} samples of "
        "four tokens and as many small updates"
    )
    return Result(work, {OURS: side}, figures, [Target(sample.title, sample.median, "under", 3, "s")])


def split_requests(suite: Suite) -> Result:
    groups = suite.sizes.one_prompt
    job = Job("ours.growth.one_prompt", model=suite.model, groups=groups, steps=suite.prompts(groups, times=2))
    side = suite.measure(job)[OURS]
    for name in ("whole", "split"):
        side.require(f"{name}_tokens", [groups.generated_tokens] * suite.settings.repeats)
    whole = Figure(f"1 request for {groups.samples}", side.each("whole_seconds"), "s")
    split = Figure(f"{groups.samples} requests for 1", side.each("split_seconds"), "s")
    target = Target("Time of many requests against one", split.median / whole.median, "at most", 1.15, "x")
    return Result(str(groups), {OURS: side}, [whole, split], [target])


def open_runs(suite: Suite) -> Result:
    runs, room = suite.sizes.open_runs, suite.sizes.resident_runs
    state_bytes = 4 * _adapter_bytes(suite)  # Weights, gradient and Adam's two moments.
    # The offload tier holds as many runs as stay resident, so that runs pass through both tiers. Both are full at the
    # first reading.
    options = [f"--resident-runs={room}", f"--offload-mib={room * state_bytes / 2**20}"]
    checked, baseline = sorted({n * (runs - 1) // (CHECKED_RUNS - 1) for n in range(CHECKED_RUNS)}), 3 * room
    job = Job(
        "ours.growth.open_runs", model=suite.small_model, runs=runs, checked=checked, baseline=baseline, options=options
    )
    side = suite.measure(job, warm_up=False)[OURS]
    side.require("distinct_runs", [runs])
    figures, flat = _flatness(side, "runs", baseline, runs, state_bytes)
    exact = Target("Largest logprob change from undisturbed", side.median("difference"), "at most", 0, "")
    work = f"{runs} runs of {state_bytes / 1e6:.1f} MB with room for {room}; {len(checked)} are compared with a twin"
    return Result(work, {OURS: side}, figures, [exact, flat])


def samplers(suite: Suite) -> Result:
    count, size = suite.sizes.samplers, _adapter_bytes(suite)
    job = Job("ours.growth.samplers", model=suite.small_model, steps=count, baseline=count // 10)
    side = suite.measure(job, warm_up=False)[OURS]
    side.require("samplers", [count])
    figures, flat = _flatness(side, "samplers", count // 10, count, size)
    return Result(f"{count} steps, each with a new sampler of {size / 1e6:.1f} MB", {OURS: side}, figures, [flat])


def _adapter_bytes(suite: Suite) -> int:
    return 4 * Flops.of(AutoConfig.from_pretrained(suite.small_model), RANK).lora_weights


def _flatness(side: Measurement, things: str, few: int, many: int, size: int) -> tuple[list[Figure], Target]:
    early, late = side.median("early_bytes"), side.median("late_bytes")
    figures = [
        Figure(f"Peak memory at {count} {things}", [peak / 1e6], "MB") for count, peak in [(few, early), (many, late)]
    ]
    share = 100 * (late - early) / ((many - few) * size)
    return figures, Target(f"Growth against the size of the added {things}", share, "under", FLAT_PERCENT, "%")
