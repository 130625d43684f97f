"""Embedded mode's round trips, on a cluster."""

from ..ours.round_trips import on_stack
from ..turns import Turns
from .stack import with_small_pool


def run(turns: Turns, model: str, round_trips: int, steps: int) -> None:
    on_stack(turns, with_small_pool(model), round_trips, steps)
