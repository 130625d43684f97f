"""Several sources of scores combined by weight, and corrections for length."""

import logging
import re
from collections.abc import Sequence
from functools import cache

import numpy as np

import tinsmith

from ...data import Example
from .config import RewardSettings, RlConfig, Source
from .replies import Group, Reply
from .sources import Scorer, open_source

_WEIGHTED = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?):(.+)", re.I)


class Scores:
    def __init__(
        self, config: RewardSettings, service: tinsmith.ServiceClient | None, examples: Sequence[Example]
    ) -> None:
        """Functions and endpoints need no service."""
        self._sources: dict[str, tuple[float, Scorer]] = {}
        for given in config.reward or ("answer",):
            weight, source = weighted(given)
            name, scorer = open_source(source, config, service, examples)
            name = f"{name}_{len(self._sources) + 1}" if name in self._sources else name
            self._sources[name] = weight, scorer

    def score(self, replies: Sequence[Reply]) -> None:
        """Sets each reply's `scores` and `reward`."""
        for name, (_, scorer) in self._sources.items():
            for reply, score in zip(replies, scorer(replies), strict=True):
                reply.scores[name] = score
        for reply in replies:
            reply.reward = sum(weight * reply.scores[name] for name, (weight, _) in self._sources.items())


def weighted(given: Source) -> tuple[float, Source]:
    found = _WEIGHTED.fullmatch(given) if isinstance(given, str) else None
    return (float(found[1]), found[2]) if found else (1.0, given)


class Rewards(Scores):
    """The scores, less the penalties of RL."""

    def __init__(self, config: RlConfig, service: tinsmith.ServiceClient | None, examples: Sequence[Example]) -> None:
        super().__init__(config, service, examples)
        self._config = config

    def score(self, replies: Sequence[Reply]) -> None:
        super().score(replies)
        config = self._config
        for reply in replies:
            total = reply.reward
            if config.length_normalization == "divide":
                total /= reply.length
                if total < 0:
                    _warn_of_negative_rewards()
            reply.reward = (
                total - config.length_penalty * reply.length - config.unfinished_penalty * (not reply.finished)
            )


@cache
def _warn_of_negative_rewards() -> None:
    logging.getLogger("tinsmith").warning("dividing a negative reward by length pays for length; try residual")


def remove_length_trend(groups: Sequence[Group]) -> None:
    """Subtract the rewards' linear trend with length.

    With groups of several replies it is fitted within groups, since a harder prompt has both longer and worse replies.
    """
    groups = groups if len(groups[0]) > 1 else [[reply for group in groups for reply in group]]
    replies = [reply for group in groups for reply in group]
    lengths = np.concatenate([(own := np.array([reply.length for reply in group])) - own.mean() for group in groups])
    if lengths.any():
        slope = float(lengths @ [reply.reward for reply in replies] / (lengths @ lengths))
        for reply, length in zip(replies, lengths, strict=True):
            reply.reward -= slope * float(length)


def summarise(replies: Sequence[Reply]) -> dict[str, float]:
    rewards = [reply.reward for reply in replies]
    means: dict[str, Sequence[float]]
    means = {"reward": rewards, "length": [r.length for r in replies], "finished": [r.finished for r in replies]}
    means |= {f"reward/{name}": [reply.scores[name] for reply in replies] for name in replies[0].scores}
    return {name: float(np.mean(values)) for name, values in means.items()} | {"reward_std": float(np.std(rewards))}
