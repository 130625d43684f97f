"""Adam's moments, sharded across the replicas. Each holds one range of the flat tensors, and steps that range."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from ...engine import AdamSettings, Adapter, Engine, TrainState
from ...engine.lora.optimizer import overflow, prepare_step
from .remote import Remote

ALIGNMENT = 64
"""Ranges start at multiples of this many values, so that vector code treats them as it does a whole tensor."""


class Moments:
    """The engine's `SpreadMoments`. The replicas free their ranges when this object is garbage-collected."""

    own: Tensor
    """Rank 0's range, `[2, values]`."""

    def __init__(self, size: int, remotes: Sequence[Remote]) -> None:
        count = 1 + len(remotes)
        bounds = [size * rank // count // ALIGNMENT * ALIGNMENT for rank in range(count)]
        self.first, *others = [slice(*pair) for pair in pairwise([*bounds, size])]
        self.others = [(remote, remote.name(self), span) for remote, span in zip(remotes, others, strict=True)]

    def read(self, moment: int, start: int, stop: int) -> Tensor:
        answers = [
            remote.ask("read", name=name, moment=moment, start=max(0, start - span.start), stop=stop - span.start)
            for remote, name, span in self.others
            if start < span.stop and span.start < stop
        ]
        return torch.cat([self.own[moment, start:stop].cpu(), *(answer.result() for answer in answers)])


def spread(state: TrainState, engine: Engine, remotes: Sequence[Remote]) -> TrainState:
    if (exp_avg := state.exp_avg) is None or (exp_avg_sq := state.exp_avg_sq) is None:
        return state

    def part(span: slice) -> Tensor:
        return torch.stack([exp_avg[span], exp_avg_sq[span]])

    moments = Moments(len(exp_avg), remotes)
    answers = [remote.ask("hold", name=name, moments=part(span)) for remote, name, span in moments.others]
    own = part(moments.first)
    moments.own = engine.place(lambda: own.to(engine.model.device), own.nbytes)
    for answer in answers:
        answer.result()
    return replace(state, exp_avg=None, exp_avg_sq=None, spread=moments)


def sharded_step(
    state: TrainState, settings: AdamSettings, engine: Engine, remotes: Sequence[Remote]
) -> tuple[TrainState, float]:
    """Like `adamw_step`. Every range gets new moments, so a failure on one rank leaves all of the old ones intact."""
    gradient, factors, norm = prepare_step(state, settings)
    before, old = cast(Moments | None, spread(state, engine, remotes).spread), state.adapter.flat
    after = Moments(len(old), remotes)
    names = [name for _, name, _ in before.others] if before else [None] * len(remotes)
    answers = [
        remote.ask("update", name=name, before=previous, weights=old[span], gradient=gradient[span], factors=factors)
        for (remote, name, span), previous in zip(after.others, names, strict=True)
    ]
    own = engine.step_range(old[after.first], gradient[after.first], before.own if before else None, factors)
    parts = [answer.result() for answer in answers]
    if own is None or any(part is None for part in parts):
        raise overflow(norm, settings)
    new = engine.with_room(lambda: torch.empty_like(old), old.nbytes)
    new[after.first], after.own = own
    for (_, _, span), part in zip(after.others, parts, strict=True):
        new[span] = part
    return TrainState(Adapter(state.adapter.layout, new), step=state.step + 1, spread=after), norm
