"""What the sides are asked to do. Sides import this, so it loads nothing large."""

from collections.abc import Sequence
from dataclasses import dataclass

Tokens = list[int]
Reading = dict[str, float]
"""What a side reports of one turn."""

RANK = 16
ALPHA = 32
LEARNING_RATE = 1e-5
TINY_VOCABULARY = 256
DATABASE_POOL = 5


@dataclass(frozen=True)
class Lora:
    ranks: dict[str, int]
    """By the end of each adapted weight's name."""
    weights: int


@dataclass(frozen=True)
class Shape:
    """The size of a random model. Its other sizes follow from these."""

    width: int
    layers: int


@dataclass(frozen=True)
class Groups:
    """Replies of one exact length to prompts of one exact length."""

    prompts: int
    prompt_tokens: int
    group_size: int
    reply_tokens: int

    @property
    def samples(self) -> int:
        return self.prompts * self.group_size

    @property
    def generated_tokens(self) -> int:
        return self.samples * self.reply_tokens

    def __str__(self) -> str:
        return (
            f"{self.prompts} x {self.prompt_tokens} prompt tokens, {self.group_size} x {self.reply_tokens} sampled each"
        )


@dataclass(frozen=True)
class Row:
    """A supervised example. The loss is on the completion."""

    prompt: Tokens
    completion: Tokens


@dataclass(frozen=True)
class Pair:
    prompt: Tokens
    chosen: Tokens
    rejected: Tokens

    @property
    def longer(self) -> int:
        return len(self.prompt) + max(len(self.chosen), len(self.rejected))


@dataclass(frozen=True)
class Round:
    """One round of the soak test.

    Each run does its passes, zero_grad, optim_step, save_state, a new sampler, and its samples.
    """

    runs: int
    passes: int
    samples: int
    tokens: int
    """The length of each datum, prompt and reply."""

    @property
    def operations(self) -> int:
        return self.runs * (self.passes + 4 + self.samples)


SOAK = Round(runs=4, passes=3, samples=3, tokens=4)


@dataclass(frozen=True)
class Simulation:
    """A cluster whose engines only wait. A step is forward_backward, optim_step, a new sampler, and one sample call."""

    workers: int = 100
    runs: int = 1000
    tenants: int = 20
    steps: int = 1
    group: Groups = Groups(1, 32, 8, 32)
    pass_seconds: float = 0.1
    watch_seconds: float = 15
    """How long the cluster is watched while it is idle, and while all runs wait."""

    @property
    def operations(self) -> int:
        """The number of operations when every run takes one step."""
        return 4 * self.runs


@dataclass(frozen=True)
class Sizes:
    """The defaults are the benchmark. Tests run it smaller."""

    rl_step: Groups = Groups(4, 192, 8, 32)
    long_replies: Groups = Groups(4, 32, 8, 128)
    sft_rows: int = 32
    sft_tokens: tuple[int, int] = (61, 124)
    """Mean lengths of synthetic questions and answers, as in GSM8K."""
    dpo_pairs: int = 8
    dpo_tokens: tuple[int, int, int] = (70, 66, 52)
    """Mean lengths of a prompt, a chosen and a rejected reply, as in PandaLM's pairs under SmolLM2's chat template."""
    async_step: Groups = Groups(2, 32, 4, 16)
    async_steps: int = 10
    episodes: Groups = Groups(2, 48, 8, 16)
    """Each turn of an episode has a reply of this length, and an environment's answer of the same length."""
    episode_turns: int = 4
    decode: Groups = Groups(32, 32, 1, 32)
    decode_one: Groups = Groups(1, 32, 1, 128)
    adapters: int = 8
    tenants: int = 8
    tenant_step: Groups = Groups(1, 32, 4, 32)
    saturating: Groups = Groups(32, 192, 8, 32)
    """For the training load, the prompts are one call's datums.

    For the sampling load, one call draws all the samples from the first prompt.
    """
    hybrid: Shape = Shape(512, 24)
    """150M parameters with SmolLM2's vocabulary."""
    mixture: Shape = Shape(512, 12)
    """291M parameters, of which a token uses 93M."""
    round_trips: int = 100
    datums: int = 8
    datum_tokens: int = 96
    long_datum_tokens: int = 8192
    longest_datum_tokens: int = 65_536
    one_prompt: Groups = Groups(1, 192, 32, 32)
    open_runs: int = 200
    resident_runs: int = 16
    samplers: int = 1000
    pool_samples: Groups = Groups(16, 64, 8, 32)
    data_rows: int = 16
    data_samples: Groups = Groups(4, 64, 8, 8)
    planned: tuple[tuple[int, int, int], ...] = ((1, 1, 256), (1, 4, 1024), (2, 2, 512))
    """Each case is a number of ranks, a number of runs and a sequence length."""
    listed_runs: int = 1000
    curve_points: int = 100_000
    failover_seconds: tuple[float, ...] = (2, 2, 5, 5, 45)
    """For each kill, the least time that its run has trained."""
    waiting: int = 2000
    waiting_runs: int = 50
    bodies: int = 200
    body_bytes: int = 3_000_000
    burst_tenants: int = 20
    soak_operations: int = 10_000
    soak_warm_up: int = 2000
    simulation: Simulation = Simulation()


def reward(reply: Sequence[int]) -> float:
    """Arbitrary but varied, so that every sample has an advantage and a gradient."""
    return sum(reply) % 1000 / 1000
