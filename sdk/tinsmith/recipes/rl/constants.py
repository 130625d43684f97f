r"""The value of a number that is written with powers, roots, fractions or factorials, such as `\frac{\sqrt{4}}{2^3}`.

This is all the algebra that a numeric key needs, so such keys are graded without sympy, and alike in every install.
"""

import decimal
import math
import re
from decimal import Decimal
from fractions import Fraction

DIGITS = 100
"""The significant digits of a value that can be trusted, unless it involves pi."""

# With these bounds no reply takes long, however tall its tower of powers.
_LARGEST_COUNT = 1000
_TRAPS = [decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow, decimal.Underflow]
_CONTEXT = decimal.Context(prec=DIGITS + 20, Emin=-3000, Emax=3000, traps=_TRAPS)
_TOKEN = re.compile(r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+|\\?[a-z]+|\\?\S")
_CLOSING = {"(": ")", "[": "]", "{": "}", r"\{": r"\}"}
_ROOTS = (r"\sqrt", "sqrt")


def value_of(text: str) -> Fraction | None:
    """None if the text is anything else, such as a sum, a list or a formula with a variable."""
    reader = _Reader(text)
    try:
        with decimal.localcontext(_CONTEXT):
            return Fraction(reader.enclosed(until=""))
    except (ArithmeticError, IndexError, ValueError, RecursionError):
        return None


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]

    def enclosed(self, until: str) -> Decimal:
        value = self._product()
        while self._take("/", ":"):
            value /= self._product()
        if not self._take(until):
            raise ValueError
        return value

    def _product(self) -> Decimal:
        if self._take("-"):
            return -self._product()
        value = self._power()
        while self._tokens[-1] in (*_ROOTS, r"\pi"):
            value *= self._power()
        return value

    def _power(self) -> Decimal:
        value = self._atom()
        if self._take("!"):
            value = +Decimal(math.factorial(_count(value)))
        if self._take("^"):
            value **= -self._power() if self._take("-") else self._power()
        return value

    def _atom(self) -> Decimal:
        token = self._tokens.pop()
        if token in _CLOSING:
            return self.enclosed(_CLOSING[token])
        if token in _ROOTS:
            degree = self.enclosed("]") if self._take("[") else Decimal(2)
            value = self._atom()
            return -((-value) ** (1 / degree)) if value < 0 and degree % 2 == 1 else value ** (1 / degree)
        if token == r"\frac":
            return self._atom() / self._atom()
        if token in (r"\binom", r"\dbinom"):
            return +Decimal(math.comb(_count(self._atom()), _count(self._atom())))
        if token == r"\pi":
            return Decimal(math.pi)
        if not token[-1].isdecimal():  # `Decimal` would read "nan" and "inf".
            raise ValueError
        return Decimal(token.replace(",", ""))

    def _take(self, *wanted: str) -> bool:
        if found := self._tokens[-1] in wanted:
            self._tokens.pop()
        return found


def _count(value: Decimal) -> int:
    if value > _LARGEST_COUNT or value != int(value):
        raise ValueError
    return int(value)
