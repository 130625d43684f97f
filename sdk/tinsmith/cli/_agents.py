"""`tinsmith env`, `eval`, `optimize` and `train agent`."""

import json
from dataclasses import dataclass
from pathlib import Path

import click

from ..data import DataError, read_records
from ..data.records import ignored
from ..envs import logs, traces
from ..protocol.wire import printable
from ..recipes.agents import evaluate, optimize, train
from ..recipes.agents.scores import Score
from ..recipes.parts.config import FileSettings
from ..recipes.parts.settings import Settings, option
from ._clients import service_for
from ._grid import Grid
from ._train import AT_ONCE, run_recipe
from .options import FILE, JSON, command_for
from .output import print_fields, print_json, print_table


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Settings):
    host: str = option("127.0.0.1", "The server has no authentication.")
    port: int = option(8100, "0 takes a free one.", high=65535)
    sessions: int = option(64, "Episodes at once.", low=1)


@dataclass(frozen=True, kw_only=True)
class TracesSettings(FileSettings):
    out: Path = option(about="A new .json file, for tinsmith env serve.")
    held_out_share: float = option(0.2, "Of the conversations, for each of selection and test.", high=1 / 3)


def _serve(settings: ServeSettings, name: str) -> None:
    from ..envs.worlds.serving import serve

    serve(name, settings.host, settings.port, settings.sessions, click.echo)


def _from_traces(settings: TracesSettings, file: Path, as_json: bool) -> None:
    if settings.out.suffix != ".json":
        raise DataError(f"out is {settings.out}; its name must end in .json")
    records = read_records(file, logs.COLUMNS, settings.columns, settings.encoding)
    recording, idle = traces.record(
        [each.without(ignored(settings.columns)) for each in records], settings.held_out_share
    )
    try:
        with settings.out.open("x", encoding="utf-8", newline="\n") as out:
            json.dump(recording.as_json(), out, indent=1)
    except OSError as error:
        raise DataError(f"cannot write {settings.out}: {error.strerror}") from None
    counts = {f"{split}_tasks": len(tasks) for split, tasks in recording.tasks.items()}
    most = max(len(task.calls) for tasks in recording.tasks.values() for task in tasks)
    print_fields(
        {"tools": len(recording.tools), **counts, "conversations_without_calls": idle, "turns_needed": most}, as_json
    )


def _eval(config: evaluate.EvalConfig, as_json: bool) -> None:
    judges = [source.partition("judge:")[2] for source in config.reward]
    scorers = [source for source in config.reward if "tinsmith://" in source or "tinker://" in source]
    with service_for(config.model, config.against, *config.frozen_roles.values(), *judges, *scorers) as service:
        evaluation = evaluate.evaluate(config, service)
    (print_json if as_json else _print_evaluation)(evaluation)


def _optimize(config: optimize.OptimizeConfig, as_json: bool) -> None:
    with service_for(config.model, config.proposer, *config.other_model) as service:
        result = optimize.optimize(config, service)
    if as_json:
        print_json(result)
        return
    click.echo(
        printable(f"On the test split, {result.model} with {config.out / 'best_briefing.json'} against the start:")
    )
    _print_evaluation(result.test)


def _train_agent(config: train.AgentConfig, as_json: bool, grid: Grid, at_once: int) -> None:
    outcome = run_recipe(train.train, config, as_json, grid, at_once)
    for role, path in outcome.roles.items() if outcome and not as_json else ():
        click.echo(printable(f"the role {role}: {path}"), err=True)


def _print_evaluation(evaluation: evaluate.Evaluation) -> None:
    sides, gaps = [evaluation.result, *filter(None, [evaluation.against])], evaluation.difference or {}
    rows = []
    for name, score in evaluation.result.scores.items():
        compared = [_interval(gaps[name]), f"{gaps[name].p_value:.2g}"] if name in gaps else []
        rows.append([name, str(score.tasks), *(_interval(side.scores.get(name)) for side in sides), *compared])
    if evaluation.result.parse_rate is not None:
        rows.append(["parse rate", "", *(f"{side.parse_rate:.3f}" for side in sides)])
    rows.append(["tokens an episode", "", *(f"{side.tokens_per_episode:.0f}" for side in sides)])
    rows.append(["different openings", "", *(str(side.different_openings) for side in sides)])
    rows.append(["endings", "", *(", ".join(f"{name} {n}" for name, n in side.endings.items()) for side in sides)])
    print_table(["score", "tasks", "mean [95% interval]", *["against", "difference", "p"] * bool(gaps)], rows)
    for error, count in (pair for side in sides for pair in side.errors.items()):
        click.echo(printable(f"{count} episodes: {error}"), err=True)
    for line in (line for side in sides for line in side.log.splitlines()):
        click.echo(printable(line), err=True)


def _interval(score: Score | None) -> str:
    return f"{score.mean:.3f} [{score.low:.3f}, {score.high:.3f}]" if score else ""


_SERVE = "Serve terminal, invoice, a replay's .json or FILE.py:CLASS, and print its URL."
_FROM_TRACES = "Turn an agent's logs into an environment."
env = click.Group(
    "env",
    [
        command_for(ServeSettings, "serve", _SERVE, _serve, click.Argument(["name"])),
        command_for(TracesSettings, "from-traces", _FROM_TRACES, _from_traces, FILE, JSON),
    ],
    help="Serve OpenEnv environments, and make them from logs.",
)
evaluation = command_for(evaluate.EvalConfig, "eval", "Score a model on tasks, or compare two.", _eval, JSON)
optimization = command_for(optimize.OptimizeConfig, "optimize", "Improve a frozen model's skill.", _optimize, JSON)
_TRAIN = "GRPO on your own agent, or with ECHO in an OpenEnv environment."
agent = command_for(train.AgentConfig, "agent", _TRAIN, _train_agent, AT_ONCE, JSON, sweeps=True, often_swept=["echo"])
