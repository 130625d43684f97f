"""`tinsmith eval`: score a policy, or two on the same tasks."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import tinsmith
from tinsmith.data.files import writing_rows
from tinsmith.envs.tasks import Split
from tinsmith.envs.trajectory import began_alike, flatten
from tinsmith.recipes.agents.gym import POLICY, require_a_turn
from tinsmith.recipes.agents.program import Program
from tinsmith.recipes.agents.scores import Difference, Summary, compare, summarise
from tinsmith.recipes.agents.sources import Environment, Source, SourceConfig
from tinsmith.recipes.parts import option


@dataclass(frozen=True, kw_only=True)
class EvalConfig(SourceConfig):
    model: str = option(about=POLICY)
    against: str | None = option(None, "A second model, which plays the same tasks. It is not given --skill.")
    against_skill: Path | None = option(None, "The second side's skill. Its model is by default the first.")
    split: Split = option("test", "Which tasks.")
    tasks: int = option(200, "How many, or all if the split has fewer.", low=1)
    samples: int = option(1, "Episodes of each task: the largest k of pass@k.", low=1)
    temperature: float | None = option(None, "Default: 0 for one sample, and 1 for more.")
    out: Path | None = option(None, "A new JSONL file for the trajectories. The second side's follow the first's.")

    _for_env = (*SourceConfig._for_env, "against_skill", "chat_template", "template", "template_option")


@dataclass(frozen=True)
class Evaluation:
    result: Summary
    against: Summary | None = None
    difference: dict[str, Difference] | None = None


def evaluate(config: EvalConfig, service: tinsmith.ServiceClient | None) -> Evaluation:
    with (Program if config.agent else Environment)(config, service) as source:
        return _evaluate(config, source)


def _evaluate(config: EvalConfig, source: Source) -> Evaluation:
    sides = [source.named(config.model, config.skill)]
    if config.against or config.against_skill:
        sides.append(source.named(config.against or config.model, config.against_skill))
    tasks, played = source.tasks.first(config.split, config.tasks, config.difficulty), []
    temperature = float(config.samples > 1) if config.temperature is None else config.temperature
    with writing_rows(config.out) if config.out else nullcontext() as write:
        for play in sides:
            played.append(play(tasks, config.samples, temperature, 0))
            require_a_turn(episodes := flatten(played[-1]))
            if mixed := next((group for group in played[-1] if not began_alike(group)), None):
                raise tinsmith.BadRequestError(
                    f"episodes of the task {json.dumps(mixed[0].task)} began differently, so pass@k would mix tasks. "
                    "The environment must follow its seed; or give --samples 1, or an --adapter that hides what varies"
                )
            for episode in episodes:
                if write:
                    write(episode.as_row())
    if len(played) == 1:
        return Evaluation(summarise(played[0]))
    return Evaluation(summarise(played[0]), summarise(played[1]), compare(*played))
