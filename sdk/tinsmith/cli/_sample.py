"""`tinsmith sample`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from ..chat import Message
from ..errors import BadRequestError
from ..models import open_sampler
from ..protocol.wire import printable
from ..recipes.parts.chat import ChatSettings
from ..types import SamplingParams
from ._clients import service
from ._completion import checkpoint_paths, model_names
from ._names import CHECKPOINT
from .output import json_option, print_json


@click.command(context_settings={"show_default": True})
@click.argument("prompt", required=False)
@click.option(
    "--model",
    type=CHECKPOINT,
    help="A base model or a checkpoint's path. Default: the service's base model, if it has only one.",
    shell_complete=lambda *given: model_names(*given) + checkpoint_paths(*given),
)
@click.option("--system", help="A system message.")
@click.option("--plain", is_flag=True, help="Continue the text as it is, without the chat template.")
@click.option("--template", type=click.Path(path_type=Path), help="A Jinja file to use as the chat template.")
@click.option("--template-option", multiple=True, help="NAME=VALUE for the chat template. May be repeated.")
@click.option("-n", "--samples", type=int, default=1)
@click.option("--max-tokens", type=int, default=128)
@click.option("--temperature", type=float, default=1.0, help="0 is greedy.")
@click.option("--top-p", type=float, default=1.0)
@click.option("--top-k", type=int, default=-1, help="-1 keeps every token.")
@click.option("--seed", type=int)
@click.option("--stop", multiple=True, help="End after this text. May be repeated.")
@json_option
def sample(
    prompt: str | None,
    model: str | None,
    system: str | None,
    plain: bool,
    template: Path | None,
    template_option: tuple[str, ...],
    samples: int,
    stop: tuple[str, ...],
    as_json: bool,
    **params: Any,
) -> None:
    """Print a model's reply to a prompt.

    Without PROMPT, or with -, it is read from standard input.
    """
    for flag, given in ("--system", system), ("--template", template), ("--template-option", template_option):
        if plain and given:
            raise click.UsageError(f"{flag} needs the chat template, which --plain leaves out")
    with _in_utf8("--system"):
        (system or "").encode()
    text, client = _read(prompt), service()
    if model is None:
        names = [each.model_name for each in client.get_server_capabilities().supported_models]
        if len(names) != 1:
            raise click.UsageError(f"name a --model; the service has {', '.join(names) or 'none'}")
        [model] = names
    sampler = open_sampler(client, model)
    renderer = ChatSettings(template=template, template_option=template_option).renderer(sampler.get_tokenizer())
    chat: list[Message] = [{"role": "system", "content": system}] if system else []
    chat.append({"role": "user", "content": text})
    tokens = renderer.vocabulary.encode_plain(text) if plain else renderer.prompt(chat)
    ends: list[Any] = [*stop, *([] if plain else renderer.end_tokens)]
    drawn = (
        sampler.sample(tokens, samples, SamplingParams(stop=ends or None, skip_draws=True, **params)).result().sequences
    )
    read = partial(renderer.tokenizer.decode, skip_special_tokens=True) if plain else renderer.text
    replies = [read(each.tokens) for each in drawn]
    if as_json:
        fields = ("tokens", "logprobs", "stop_reason", "weight_version")
        print_json(
            [{"text": r} | {name: getattr(s, name) for name in fields} for r, s in zip(replies, drawn, strict=True)]
        )
        return
    for number, reply in enumerate(replies, 1):
        if samples > 1:
            click.echo(f"--- {number} ---")
        click.echo(printable(reply, keep="\n\t"))


@contextmanager
def _in_utf8(what: str) -> Iterator[None]:
    """Refuse input that is not UTF-8. Python decodes bad bytes to surrogates, which fail only when encoded."""
    try:
        yield
    except UnicodeError:
        raise BadRequestError(f"{what} is not text in UTF-8") from None


def _read(prompt: str | None) -> str:
    if prompt is None and sys.stdin.isatty():
        raise click.UsageError("give a PROMPT, or pipe one in")
    with _in_utf8("the prompt"):
        text = sys.stdin.read() if prompt is None or prompt == "-" else prompt
        text.encode()
    if not text.strip():
        raise BadRequestError("the prompt is empty")
    return text
