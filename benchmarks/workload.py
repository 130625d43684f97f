"""The `rl-step` workload, as both sides run it."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RlStep:
    """Sample groups for fresh prompts, update once with the clipped loss, and hand the weights to the sampler."""

    model: str
    steps: int
    prompts: int = 4
    prompt_tokens: int = 192
    group_size: int = 8
    reply_tokens: int = 32
    rank: int = 16
    alpha: int = 32
    learning_rate: float = 1e-5

    def texts(self, tokenizer: Any) -> list[str]:
        """A prompt for every group of every step. They are random words, so no cache can help either side."""
        chance = random.Random(0)
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        words = [piece for piece in pieces if re.fullmatch(r" [a-z]+|[0-9]", piece)]
        words = [word for word in words if len(tokenizer.encode(word * 2, add_special_tokens=False)) == 2]
        return ["".join(chance.choices(words, k=self.prompt_tokens)) for _ in range(self.steps * self.prompts)]

    def require_lengths(self, prompt: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        """A side that did less work must not be reported as faster."""
        lengths = {len(reply) for reply in replies}
        if len(prompt) != self.prompt_tokens or lengths != {self.reply_tokens}:
            raise RuntimeError(f"got a prompt of {len(prompt)} tokens and replies of {sorted(lengths)}")


def reward(reply: Sequence[int]) -> float:
    """Arbitrary but varied, so that every sample has an advantage and a gradient."""
    return sum(reply) % 1000 / 1000
