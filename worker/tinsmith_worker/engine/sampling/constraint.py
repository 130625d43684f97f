"""What the engine asks of a grammar. Masks are computed elsewhere, so that a slow one holds up only its own sample."""

from collections.abc import Collection
from typing import Protocol

from ..errors import ConstraintError


class Matcher(Protocol):
    """Follows one sample."""

    mask: bytes | ConstraintError | None
    """A bit for each token, lowest first, that is set if it may come next. None until it has arrived."""

    def advance(self, token: int) -> None: ...


class Constraint(Protocol):
    def matcher(self, stop_tokens: Collection[int]) -> Matcher:
        """Its masks allow a stop token only where the sample matches."""

    def exchange(self, seconds: float) -> None:
        """Ask for the masks that its matchers lack, and take those that arrive within this time."""
