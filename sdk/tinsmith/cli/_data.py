"""`tinsmith data`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from ..clients.service import ServiceClient
from ..data import DataError, Renderer, read_examples, summary, votes
from ..data.files import writing_rows
from ..data.preparing import render
from ..models import open_sampler
from ..recipes import rlaif
from ..recipes.parts.config import FileSettings, option
from . import _clients
from ._options import FILE, JSON, command_for
from ._output import print_fields, print_json, print_table, printable


@dataclass(frozen=True, kw_only=True)
class CheckSettings(FileSettings):
    model: str | None = option(None, "A model of the service, to count tokens with.")
    tokenizer: str | None = option(None, "In its place, a tokenizer's hub name or folder. This needs no service.")
    chat_template: bool = option(True, "Use the model's, if it has one.")
    max_length: int | None = option(None, "Count the rows with more tokens.", low=1)
    show: int = option(1, "How many rows to print with the tokens that carry loss.")


@dataclass(frozen=True, kw_only=True)
class PrefsSettings(FileSettings):
    out: Path | None = option(None, "A new JSONL file for the pairs. Without it, there is only the report.")
    min_accuracy: float = option(0.0, "Leave out raters who do worse on the calibration items.", high=1)


def _check(settings: CheckSettings, file: Path, as_json: bool) -> None:
    examples = read_examples(file, settings.columns, settings.encoding)
    found, shown = summary.summarise(examples), {}
    if tokenizer := _tokenizer(settings):
        renderer = Renderer(tokenizer, settings.chat_template)
        rows, _ = render(examples, renderer, 2**62, "error")
        found |= summary.summarise_tokens(rows, settings.max_length)
        shown = {row.example.record.where: summary.stretches(row, renderer) for row in rows[: settings.show]}
    if as_json:
        print_json(found | {"shown": list(shown.values())})
        return
    print_fields({name: _words(value) for name, value in found.items()}, as_json=False)
    for where, sequences in shown.items():
        click.echo(f"\n{printable(where)}, with what carries loss in [[ ]]:")
        for parts in sequences:
            texts = (
                click.style(f"[[{printable(text)}]]", fg="green") if loss else printable(text) for loss, text in parts
            )
            click.echo("  " + "".join(texts))
    if not tokenizer:
        click.echo("\nGive --model or --tokenizer to see tokens, and which carry loss.")


def _tokenizer(settings: CheckSettings) -> Any:
    if not settings.tokenizer:
        return open_sampler(_clients.service(), settings.model).get_tokenizer() if settings.model else None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(settings.tokenizer, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise DataError(f"cannot load the tokenizer {settings.tokenizer}: {error}") from None


def _prefs(settings: PrefsSettings, file: Path, as_json: bool) -> None:
    pairs, report = votes.aggregate(votes.read_votes(file, settings.columns, settings.encoding), settings.min_accuracy)
    if settings.out:
        with writing_rows(settings.out) as write:
            for pair in pairs:
                write(pair)
    if as_json:
        print_json(report)
        return
    raters = [{"rater": rater, **about} for rater, about in report.pop("raters").items()]
    print_fields({name: _words(value) for name, value in report.items()}, as_json=False)
    click.echo()
    print_table(list(raters[0]), (map(_words, rater.values()) for rater in raters))


def _feedback(
    work: Callable[[Any, ServiceClient | None], dict[str, int]], config: rlaif.FeedbackConfig, as_json: bool
) -> None:
    with _clients.service_for(config.judge, config.model) as service:
        print_fields(work(config, service), as_json)


def _words(value: object) -> object:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {count:,}" for name, count in value.items())
    return ", ".join(value) if isinstance(value, list) else f"{value:.3f}" if isinstance(value, float) else value


data = click.Group(
    "data",
    [
        command_for(
            CheckSettings, "check", "Show a file's counts, lengths, and which tokens carry loss.", _check, FILE, JSON
        ),
        command_for(PrefsSettings, "prefs", "Turn raters' votes or rankings into pairs.", _prefs, FILE, JSON),
        command_for(
            rlaif.JudgeConfig, "judge", "Have a judge model label pairs.", partial(_feedback, rlaif.judge), JSON
        ),
        command_for(
            rlaif.ReviseConfig,
            "revise",
            "Critique and revise replies against principles.",
            partial(_feedback, rlaif.revise),
            JSON,
        ),
    ],
    help="Check training files, and make pairs from raters' or a model's feedback.",
)
