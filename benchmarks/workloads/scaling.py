"""Workers of two ranks, a pool of samplers, and `tinsmith plan` against measured memory."""

import statistics

from tinsmith_worker.capacity.estimate import Work
from tinsmith_worker.capacity.layout import RankLayout
from tinsmith_worker.capacity.plan import make_plan

from ..measure import Job
from ..results import Figure, Result, Target
from ..suite import OURS, Suite
from ..work import RANK


def ranks(suite: Suite) -> Result:
    groups = suite.sizes.rl_step
    prompts = [suite.inputs.prompts(groups.prompts, groups.prompt_tokens) for _ in range(1 + suite.turns)]
    job = Job("scaling.ranks.parity", model=suite.model, tiny_model=suite.tiny_model, groups=groups, prompts=prompts)
    side = suite.measure_alone(job)
    figures = [
        Figure(f"{title} on {count}", [side.median(f"{name}_{count}") / scale], unit)
        for name, title, scale, unit in [
            ("held", "Weights of the fullest rank", 1e6, "MB"),
            ("peak", "The same at the height of loading", 1e6, "MB"),
            ("seconds", "rl-step", 1, "s"),
        ]
        for count in (1, 2)
    ]
    targets = [
        Target("Largest difference of a logprob", side.median("logprobs"), "under", 1e-4, ""),
        Target("Difference of the gradient, against its norm", side.median("gradient"), "under", 1e-4, ""),
        Target("Greedy tokens that differ", side.median("other_tokens"), "at most", 0, ""),
        *(
            Target(
                f"A rank's weights {when}", 100 * side.median(f"{name}_2") / side.median(f"{name}_1"), "under", 65, "%"
            )
            for name, when in [("held", "at rest"), ("peak", "while loading")]
        ),
    ]
    work = f"one rank against two gloo ranks on {groups}; weights are resident memory less that on a tiny model"
    return Result(work, {OURS: side}, figures, targets)


def data_ranks(suite: Suite) -> Result:
    size, groups = suite.sizes.data_rows, suite.sizes.data_samples
    counts = [max(2, size // 4), *[size] * suite.settings.repeats]
    steps = [suite.inputs.synthetic_rows(count, suite.sizes.sft_tokens) for count in counts]
    work = {"model": suite.model, "tiny_model": suite.tiny_model, "steps": steps, "groups": groups}
    side = suite.measure_alone(Job("scaling.data.run", **work, prompts=suite.prompts(groups)), warm_up=True)
    titles = {"one": "one rank", "replicated": "two replicas", "sharded": "two shards"}
    tokens = [sum(len(row.prompt) + len(row.completion) for row in step) for step in steps[1:]]
    for layout in titles:
        side.require(f"tokens_{layout}", tokens)
        side.require(f"generated_{layout}", [groups.generated_tokens] * suite.settings.repeats)
    figures = [
        Figure(f"{title} {where}", [value / scale for value in side.each(f"{name}_{layout}")], unit)
        for name, title, scale, unit in [
            ("step", "A supervised step on", 1, "s"),
            ("sampling", "Sampling on", 1, "s"),
            ("held", "Weights of the fullest rank of", 1e6, "MB"),
            ("peak", "The same at the height of loading,", 1e6, "MB"),
        ]
        for layout, where in titles.items()
    ]

    def ratio(name: str, first: str, second: str) -> float:
        pairs = zip(side.each(f"{name}_{first}"), side.each(f"{name}_{second}"), strict=True)
        return statistics.median(one / other for one, other in pairs)

    targets = [
        Target(
            "Two replicas against one rank, in a supervised step",
            ratio("step", "one", "replicated"),
            "at least",
            1.7,
            "x",
        ),
        Target("A shard's weights at rest", 100 * ratio("held", "sharded", "one"), "under", 65, "%"),
        Target("A shard's weights while loading", 100 * ratio("peak", "sharded", "one"), "under", 65, "%"),
        *(
            Target(
                f"The gradient's norm on {titles[layout]} differs by",
                abs(ratio("grad_norm", layout, "one") - 1),
                "under",
                1e-5,
                "",
            )
            for layout in ("replicated", "sharded")
        ),
    ]
    about = f"one update on {size} synthetic rows, a median of {statistics.median(tokens):.0f} tokens, and {groups}"
    about += "; every rank has one thread, and weights are resident memory less that on a tiny model"
    return Result(about, {OURS: side}, figures, targets)


def sampler_pool(suite: Suite) -> Result:
    groups = suite.sizes.pool_samples
    job = Job("scaling.pool.run", model=suite.model, groups=groups, prompts=suite.prompts(groups))
    side, titles = suite.measure_cluster(job, warm_up=True), {1: "one sampler", 2: "two samplers"}
    for count in titles:
        side.require(f"tokens_{count}", [groups.generated_tokens] * suite.settings.repeats)
    ready = [Figure(f"Until new weights are on {title}", side.each(f"ready_{n}"), "s") for n, title in titles.items()]
    drawn = [Figure(f"Until a token with them on {title}", side.each(f"token_{n}"), "s") for n, title in titles.items()]
    one, two = (Figure(f"Sampling on {title}", side.each(f"rate_{n}"), "tokens/s") for n, title in titles.items())
    targets = [
        Target("Until new weights are on every sampler", max(each.median for each in ready), "under", 0.5, "s"),
        Target("Two samplers against one", two.median / one.median, "at least", 1.6, "x"),
    ]
    slowest = max(seconds for count in titles for seconds in side.each(f"slowest_{count}"))
    work = f"{groups}, prefill included, with an adapter of rank {RANK} from a worker that only trains"
    return Result(
        work, {OURS: side}, [*ready, *drawn, one, two], targets, [f"The slowest handover took {slowest:.2f} s."]
    )


def plan(suite: Suite) -> Result:
    sides, figures, targets = {}, [], []
    for count, runs, context in suite.sizes.planned:
        title, cache = f"ranks {count}, runs {runs}, context {context}", 2 * runs * context
        prompts = suite.inputs.prompts(3 * runs, context)
        job = Job("scaling.ranks.peak", model=suite.model, ranks=count, runs=runs, prompts=prompts, cache_tokens=cache)
        sides[title] = suite.measure_alone(job)
        measured = sides[title].median("peak_bytes")
        [planned] = make_plan(suite.model, "cpu", None, RankLayout(tensor=count), Work(runs, RANK, context, cache))[
            "estimates"
        ]
        figures += [Figure(f"{title}: measured", [measured / 1e6], "MB")]
        figures += [Figure(f"{title}: planned", [planned["total"] / 1e6], "MB")]
        targets.append(Target(f"{title}: error", 100 * abs(planned["total"] / measured - 1), "at most", 20, "%"))
    work = "the fullest rank's peak resident memory, from its start through three steps of sampling and training"
    return Result(work, sides, figures, targets)
