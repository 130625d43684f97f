"""Durations, times and amounts as people type them."""

import re
from datetime import UTC, datetime, timedelta

import click

from ..errors import BadRequestError
from ..protocol.amounts import NO_LIMIT, read_limit

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

tenant_option = click.option("--tenant", help="Only this tenant's. Default: those of every tenant that you manage.")


def duration(text: str) -> int:
    """In seconds."""
    if not (match := re.fullmatch(r"([0-9]{1,12})([smhdw])", text)):
        raise click.BadParameter(f"{text!r} is not a duration such as 90s, 15m, 12h, 30d or 2w")
    return int(match[1]) * _SECONDS[match[2]]


def moment(text: str) -> datetime:
    """An ISO 8601 time, in UTC unless it says otherwise, or a duration before now."""
    try:
        if text[-1:] in _SECONDS:
            return datetime.now(UTC) - timedelta(seconds=duration(text))
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError, click.BadParameter):
        raise click.BadParameter(f"{text!r} is not a time such as 2026-01-31, 2026-01-31T12:00 or 7d") from None


def limit(text: str) -> int | str:
    """A whole amount, or `NO_LIMIT`."""
    try:
        amount = read_limit(text)
    except BadRequestError as error:
        raise click.BadParameter(error.message) from None
    return NO_LIMIT if amount is None else amount
