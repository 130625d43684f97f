"""What the recipes cost: a DPO step beside TRL's, RL with a slow reward, ECHO, and the memory of PPO's models."""

from ..adapters import lora_of
from ..measure import Job
from ..results import Figure, Result, Target
from ..suite import OURS, Suite

DPO = "TRL DPOTrainer"
DPO_MICRO_BATCH = 1
"""1, 2 and 4 are equally fast on two cores, and 1 needs the least memory. This trainer has no padding-free mode."""


def dpo(suite: Suite) -> Result:
    size, lengths = suite.sizes.dpo_pairs, suite.sizes.dpo_tokens
    steps = [suite.inputs.pairs(count, lengths) for count in [size // 4, *[size] * suite.settings.repeats]]
    sides = suite.measure(
        Job("ours.recipes.preferences", model=suite.model, steps=steps),
        {
            DPO: Job(
                "trl_dpo.run", model=suite.model, lora=lora_of(suite.model), steps=steps, micro_batch=DPO_MICRO_BATCH
            )
        },
    )
    for side in sides.values():
        side.require("loss_tokens", [sum(len(pair.chosen) + len(pair.rejected) for pair in step) for step in steps[1:]])
    ratio = sides[DPO].median("seconds") / sides[OURS].median("seconds") if DPO in sides else None
    return Result(
        f"reference logprobs and one update on {size} pairs; prompt, chosen and rejected average {lengths} tokens",
        sides,
        [Figure(title, side.each("seconds"), "s", side.peak_bytes) for title, side in sides.items()],
        [Target("Speed against TRL's", ratio, "at least", 1.5, "x")],
    )


def async_rl(suite: Suite) -> Result:
    groups, steps = suite.sizes.async_step, suite.sizes.async_steps
    prompts = suite.inputs.prompts(groups.prompts * steps, groups.prompt_tokens)
    job = Job("ours.recipes.slow_rewards", model=suite.model, groups=groups, steps=steps, prompts=prompts)
    side, kinds = suite.measure(job, warm_up=False)[OURS], ("synchronous", "asynchronous")
    slow, fast = (Figure(kind.capitalize(), side.each(f"{kind}_steps_per_minute"), "steps/min") for kind in kinds)
    return Result(
        f"{steps} steps of the GRPO recipe on up to {groups}, run once",
        {OURS: side},
        [Figure("A step's compute, and so the reward's wait", side.each("computing_seconds"), "s"), slow, fast],
        [Target("Steps per minute against synchronous", fast.median / slow.median, "at least", 1.4, "x")],
        ["They trained on {:.0f} and {:.0f} tokens.".format(*(side.median(f"{kind}_tokens") for kind in kinds))],
    )


def echo(suite: Suite) -> Result:
    groups, turns, words = suite.sizes.episodes, suite.sizes.episode_turns, suite.inputs.prompts
    steps = [
        (
            words(groups.prompts, groups.prompt_tokens),
            [words(groups.samples, groups.reply_tokens) for _ in range(turns)],
        )
        for _ in range(1 + suite.settings.repeats)
    ]
    side = suite.measure(Job("ours.agents.echo", model=suite.model, groups=groups, steps=steps))[OURS]
    titles = {"sampling": "Sampling", "without": "Training without ECHO", "with": "Training with ECHO"}
    sampling, off, on = (Figure(title, side.each(f"{name}_seconds"), "s") for name, title in titles.items())
    added = 100 * (on.median - off.median) / (sampling.median + off.median)
    return Result(
        f"{turns} turns of {groups}, each answered by {groups.reply_tokens} tokens",
        {OURS: side},
        [sampling, off, on],
        [Target("What ECHO adds to a step", added, "under", 15, "%")],
    )


def ppo_memory(suite: Suite) -> Result:
    """Subtracts a worker's memory with a tiny model as fixed overhead. Optimizer state and caches still count."""
    real, tiny = (
        suite.measure(Job("ours.recipes.resident", model=model, tokens=[1, 2, 3, 4]), warm_up=False)[OURS]
        for model in (suite.model, suite.tiny_model)
    )
    one, four = (
        Figure(title, [(real.median(name) - tiny.median("one_bytes")) / 1e6], "MB")
        for title, name in [("One run", "one_bytes"), ("Policy, critic, reference and reward model", "all_bytes")]
    )
    target = Target("Resident weights against one run's", four.median / (one.median or 1), "under", 1.3, "x")
    return Result(
        "the worker's resident memory, less a tiny model's, run once", {OURS: real, "tiny": tiny}, [one, four], [target]
    )
