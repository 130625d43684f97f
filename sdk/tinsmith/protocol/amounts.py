"""A quota's limit as people type it, such as 500k, 1.5M or 20GiB."""

import re
from fractions import Fraction

from ..errors import BadRequestError
from .wire import show

NO_LIMIT = "none"
LARGEST = 2**63 - 1

DECIMAL_UNITS = {prefix: 1000**power for power, prefix in enumerate("kMGT", start=1)}
BINARY_UNITS = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGT", start=1)}
_FACTORS = {unit.lower(): factor for unit, factor in (DECIMAL_UNITS | BINARY_UNITS).items()}


def read_limit(text: str) -> int | None:
    """Returns None for `NO_LIMIT`."""
    if text.lower() == NO_LIMIT:
        return None
    # 5B could be five bytes or five billion tokens, so it is neither. Likewise, 1.000 is neither one nor a thousand.
    match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9}(?= ?[kmgt]))?)(?: ?([kmgt]i?)b?)?", text.lower())
    amount = Fraction(match[1]) * _FACTORS.get(match[2], 1) if match else None
    if amount is None or amount.denominator != 1:
        raise BadRequestError(f"{show(text)} is not a whole amount such as 8, 500k, 1.5M or 20GiB, nor {NO_LIMIT!r}")
    if amount > LARGEST:
        raise BadRequestError(f"{show(text)} is more than the largest limit, {LARGEST}")
    return int(amount)


def write_limit(amount: int, of_bytes: bool = False) -> str:
    """The shortest text that `read_limit` reads as exactly `amount`."""
    units, suffix = (DECIMAL_UNITS | BINARY_UNITS, "B") if of_bytes else (DECIMAL_UNITS, "")
    texts = []
    for unit, factor in units.items():
        hundredths, rest = divmod(100 * amount, factor)
        if amount >= factor and not rest:
            texts.append(f"{hundredths // 100}.{hundredths % 100:02}".rstrip("0").rstrip(".") + unit + suffix)
    return min([*texts, str(amount)], key=len)
