"""What a recipe is a part of, such as a sweep or a pipeline.

It travels in a context variable, so that a recipe, or a user's copy of one, need not pass it on.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ...clients.service import ServiceClient
from .peers import Peers

T = TypeVar("T")


@dataclass(frozen=True)
class Scope:
    name: str | None = None
    """Of the run on the service. Default: the last part of `out`."""
    recipe: str | None = None
    settings: Mapping[str, Any] | None = None
    """With `recipe`, what the last stage of a pipeline records in place of its own."""
    series: str | None = None
    """The same for all attempts at one piece of work. Default: derived from the host and `out`."""
    sweep: str | None = None
    label: str = ""
    """Goes before the run's lines, where several runs share a terminal."""
    peers: Peers | None = None
    checking: bool = False


class Checked(Exception):
    """Ends a recipe that is only being checked, where it would make its first trainer."""


_SCOPE = ContextVar("scope", default=Scope())  # noqa: B039 - It is frozen.
current = _SCOPE.get


@contextmanager
def within(**changes: Any) -> Iterator[None]:
    token = _SCOPE.set(replace(current(), **changes))
    try:
        yield
    finally:
        _SCOPE.reset(token)


def check(recipe: Callable[[T, ServiceClient], object], config: T, service: ServiceClient) -> None:
    """Raises what the recipe would raise before it trains, as for a bad row or a refused resume. Opens no run."""
    with within(checking=True), suppress(Checked):
        recipe(config, service)


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """The result of `make`. A sweep's runs get the same one for the same `key`."""
    peers = current().peers
    return peers.once(key, make) if peers else make()
