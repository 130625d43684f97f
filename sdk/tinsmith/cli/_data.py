"""`tinsmith data`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import click
import numpy as np

from ..clients.service import ServiceClient
from ..data import DataError, Examples, Renderer, read_examples, summary, votes
from ..data.checking import find_overlong
from ..data.files import writing_rows
from ..data.progress import watched
from ..data.rows import Row, render_row
from ..data.unshown import unshown_columns, unshown_keys
from ..models import open_sampler
from ..protocol.wire import printable
from ..recipes import generate, rlaif
from ..recipes.agents import prompts
from ..recipes.parts.chat import ChatSettings
from ..recipes.parts.config import FileSettings
from ..recipes.parts.settings import option
from . import _clients
from .options import DATA, FILE, JSON, command_for
from .output import print_fields, print_json, print_table


@dataclass(frozen=True, kw_only=True)
class CheckSettings(FileSettings, ChatSettings):
    model: str | None = option(None, "A model of the service, to count tokens with.")
    tokenizer: str | None = option(None, "In its place, a tokenizer's hub name or folder. This needs no service.")
    max_length: int | None = option(None, "Count the rows with more tokens.", low=1)
    token_rows: int = option(2000, "Count the tokens of this many rows, evenly spaced. 0 is all.")
    show: int = option(1, "How many rows to print with the tokens that carry loss.")


@dataclass(frozen=True, kw_only=True)
class PrefsSettings(FileSettings):
    out: Path | None = option(None, "A new JSONL file for the pairs. Without it, there is only the report.")
    min_accuracy: float = option(0.0, "Leave out raters who do worse on the calibration items.", high=1)


def _check(settings: CheckSettings, data: tuple[str, ...], as_json: bool) -> None:
    tally = summary.Tally()
    examples = read_examples(data, settings.columns, settings.encoding, tally)
    renderer = settings.renderer(tokenizer) if (tokenizer := _tokenizer(settings)) else None
    found, shown = tally.summary() | {"other_columns": unshown_columns(examples)}, {}
    if keys := unshown_keys(examples, renderer):
        found["other_message_keys"] = keys
    if renderer:
        found |= _tokens(settings, examples, renderer)
        rows = [render_row(example, renderer) for example in examples[: settings.show]]
        shown = {row.example.record.where: _stretches(row, renderer) for row in rows}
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


def _tokens(settings: CheckSettings, examples: Examples, renderer: Renderer) -> dict[str, Any]:
    long = find_overlong(examples, renderer, settings.max_length or 2**31, "drop")
    count = min(settings.token_rows or len(examples), len(examples))
    sample = watched(examples.take(np.linspace(0, len(examples) - 1, count).round().astype(int)), "counting tokens")
    sequences = (sequence for example in sample for sequence in render_row(example, renderer).sequences)
    found = summary.summarise_tokens(sequences, len(examples) / count)
    if count < len(examples):
        found["tokens_estimated_from_rows"] = count
    return found | {f"rows_over_{settings.max_length}_tokens": int(long.sum())} if settings.max_length else found


def _stretches(row: Row, renderer: Renderer) -> list[list[tuple[bool, str]]]:
    """For each sequence, its text in stretches that carry loss or do not."""
    return [
        [
            (bool(mark), renderer.vocabulary.decode([token for token, _ in own]))
            for mark, own in groupby(zip(sequence.tokens, [0, *sequence.mask], strict=True), lambda pair: pair[1])
        ]
        for sequence in row.sequences
    ]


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


def _asking(work: Callable[[Any, ServiceClient | None], Mapping[str, float]], config: Any, as_json: bool) -> None:
    with _clients.service_for(*config.models) as service:
        print_fields(work(config, service), as_json)


def _words(value: object) -> object:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {count:,}" for name, count in value.items())
    return ", ".join(value) if isinstance(value, list) else f"{value:.3f}" if isinstance(value, float) else value


data = click.Group(
    "data",
    [
        command_for(
            CheckSettings, "check", "Show a file's counts, lengths, and which tokens carry loss.", _check, DATA, JSON
        ),
        command_for(PrefsSettings, "prefs", "Turn raters' votes or rankings into pairs.", _prefs, FILE, JSON),
        command_for(
            generate.GenerateConfig,
            "generate",
            "Write a model's replies to a file's prompts.",
            partial(_asking, generate.generate),
            JSON,
        ),
        command_for(
            prompts.PromptsConfig,
            "prompts",
            "Write the prompts that a model meets in an environment.",
            partial(_asking, prompts.collect),
            JSON,
        ),
        command_for(rlaif.JudgeConfig, "judge", "Have a judge model label pairs.", partial(_asking, rlaif.judge), JSON),
        command_for(
            rlaif.ReviseConfig,
            "revise",
            "Critique and revise replies against principles.",
            partial(_asking, rlaif.revise),
            JSON,
        ),
    ],
    help="Check training files, and make new ones from raters' votes or a model's replies.",
)
