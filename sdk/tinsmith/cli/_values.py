"""Durations, times and amounts as people type them."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import click

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_FACTORS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}

NO_LIMIT = "none"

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
    if text.lower() == NO_LIMIT:
        return NO_LIMIT
    match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?)(?:([kmgt]i?)b?)?", text.lower())
    # 5B could be five bytes or five billion tokens, so it is neither.
    amount = Decimal(match[1]) * _FACTORS[match[2] or ""] if match else None
    if amount is None or amount != int(amount):
        raise click.BadParameter(f"{text!r} is not a whole amount such as 8, 500k, 1.5M or 20GiB, nor {NO_LIMIT!r}")
    return int(amount)
