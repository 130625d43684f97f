"""Recommends a layout for some devices, and how to divide them between training and sampling."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..engine.errors import EngineError
from .estimate import RANKS, Estimate, Hardware, Work, estimate, model_sizes
from .footprint import Footprint

WORK_PER_BYTE = {True: 75, False: 3}
"""On a GPU and on a CPU, roughly how many multiply-adds take as long as reading one byte of memory."""


@dataclass(frozen=True)
class Rollouts:
    """The work of RL, in groups of replies that share a prompt and together fill the context."""

    reply_tokens: int
    group_size: int


@dataclass(frozen=True)
class Split:
    trainer: Estimate
    """One worker."""
    sampler: Estimate
    samplers: int
    sampling_share: float
    """Of all the devices' time."""


class Adviser:
    def __init__(self, outline: Any, hardware: Hardware, most_ranks: int) -> None:
        self._hardware, self._footprints = hardware, list[Footprint]()
        for tensor in range(1, most_ranks + 1):
            if tensor in RANKS or most_ranks % tensor == 0:
                with suppress(EngineError):  # The model cannot be cut that way.
                    self._footprints.append(Footprint.of(outline, tensor))

    def layouts(self, ranks: int, work: Work) -> list[Estimate]:
        """Every way to arrange that many ranks, with those that fit first, and the best of them at the front.

        Replicas multiply the speed, and tensor ranks mostly add memory. A sharded base is gathered for every pass,
        which a training pass repays and a decode step does not.
        """
        found = [
            estimate(model, self._hardware, work, ranks // model.ranks, sharded)
            for model in self._footprints
            for sharded in (False, True)
            if ranks % model.ranks == 0 and not (sharded and ranks == model.ranks)
        ]

        def drawbacks(each: Estimate) -> tuple[int, ...]:
            room, layout = self._hardware.memory_bytes, each.layout
            samples_slowly = layout.sharded and work.role != "train"
            return each.least > room, samples_slowly, each.total > room, layout.tensor, layout.sharded

        return sorted(found, key=drawbacks)

    def split(self, devices: int, work: Work, rollouts: Rollouts) -> Split | None:
        """One trainer and a pool of samplers, such that the slower side of asynchronous RL is as fast as can be."""
        sampling = replace(work, role="sample")
        alone = (estimate(model, self._hardware, sampling) for model in self._footprints)
        if (sampler := next(filter(self._fits, alone), None)) is None:
            return None
        best, sampling_time = None, self._sampling_time(sampler, work, rollouts)
        for samplers in range(1, (devices - 1) // sampler.ranks + 1):
            layouts = self.layouts(devices - samplers * sampler.ranks, replace(work, role="train"))
            if layouts and self._fits(trainer := layouts[0]):
                training_time = self._training_time(trainer, work, rollouts)
                slower = max(sampling_time / (samplers * sampler.ranks), training_time / trainer.ranks)
                if best is None or slower < best[0]:
                    best = slower, Split(trainer, sampler, samplers, sampling_time / (sampling_time + training_time))
        return best[1] if best else None

    def _fits(self, found: Estimate) -> bool:
        return found.least <= self._hardware.memory_bytes

    def _forward_work(self, work: Work, rollouts: Rollouts) -> tuple[float, float]:
        """The multiply-adds of one reply's share of its prompt, and of the reply."""
        cost, prompt = model_sizes(self._footprints[0], self._hardware, 0).cost, work.context - rollouts.reply_tokens
        of_prompt = prompt * (cost.work + cost.pair_work * prompt / 2) / rollouts.group_size
        return of_prompt, rollouts.reply_tokens * (cost.work + cost.pair_work * (prompt + work.context) / 2)

    def _training_time(self, trainer: Estimate, work: Work, rollouts: Rollouts) -> float:
        """For one reply on one device, in multiply-adds. A frozen weight has one product in the backward pass."""
        passes = 2 + (trainer.total > self._hardware.memory_bytes)
        return passes * sum(self._forward_work(work, rollouts))

    def _sampling_time(self, sampler: Estimate, work: Work, rollouts: Rollouts) -> float:
        """Likewise. A decode step reads all weights once for its batch, and each sequence's keys and values."""
        model = next(each for each in self._footprints if each.ranks == sampler.ranks)
        of_prompt, of_reply = self._forward_work(work, rollouts)
        prompt, reply = work.context - rollouts.reply_tokens, rollouts.reply_tokens
        held = prompt / rollouts.group_size + reply
        together = max(1, min(sampler.max_sequences, sampler.kv_tokens_beside_adapters / held))
        cache = model.cache(self._hardware.item_bytes)
        own = (held - reply / 2) * cache.token_bytes + cache.window * cache.window_token_bytes + 2 * cache.state_bytes
        read = reply * (sampler.weights / together + own) * sampler.ranks
        return of_prompt + max(of_reply, read * WORK_PER_BYTE[self._hardware.gpu])
