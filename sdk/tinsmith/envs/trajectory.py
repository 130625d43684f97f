"""What happened in an episode, token by token."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from ..data import read_records
from .tasks import Task

FORMAT = 1

Role = Literal["context", "action", "env_output", "warning"]
ROLES: tuple[Role, ...] = get_args(Role)
Ending = Literal["done", "turns", "context", "invalid", "timeout", "crash"]
ENDINGS: tuple[Ending, ...] = get_args(Ending)


@dataclass(frozen=True)
class Segment:
    role: Role
    text: str
    tokens: list[int] = field(default_factory=list)
    """For an action, these are the sampled tokens. Empty if the policy is an endpoint."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's logprobs, for an action."""


@dataclass(frozen=True)
class Turn:
    action: dict[str, Any] | None
    """None if the reply was unparsable, or the environment called it invalid."""
    answer: str


@dataclass
class Trajectory:
    task: Task
    opening: str = ""
    """The first observation, as the policy saw it."""
    kind: str = ""
    segments: list[Segment] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    reward: float = 0.0
    """The sum of the rewards of the episode's steps."""
    success: bool = False
    scores: dict[str, float] = field(default_factory=dict)
    ending: Ending = "turns"
    error: str = ""
    used_tokens: int = 0
    """Prompt and completion tokens over all turns, as an API would bill them."""
    weight_version: str = ""

    @property
    def broke(self) -> bool:
        """Whether the episode timed out or crashed, in which case its reward says little about the policy."""
        return self.ending in ("timeout", "crash")

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]

    def mask(self, role: Role) -> np.ndarray:
        """For each token, 1 if it has this role."""
        marks = [segment.role == role for segment in self.segments]
        return np.repeat(np.array(marks, np.float32), [len(segment.tokens) for segment in self.segments])

    def count(self, role: Role) -> int:
        return sum(len(segment.tokens) for segment in self.segments if segment.role == role)

    def as_row(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def flatten(groups: Iterable[Sequence[Trajectory]]) -> list[Trajectory]:
    return [episode for group in groups for episode in group]


def by_opening(groups: Sequence[Sequence[Trajectory]]) -> list[list[Trajectory]]:
    """Groups whose episodes began alike.

    The episodes of a task that began in several ways, as when the environment ignores its seed, are grouped anew.
    """
    regrouped: dict[str, list[Trajectory]] = {}
    for episode in flatten(group for group in groups if not began_alike(group)):
        regrouped.setdefault(episode.opening, []).append(episode)
    return [*(list(group) for group in groups if began_alike(group)), *regrouped.values()]


def began_alike(episodes: Sequence[Trajectory]) -> bool:
    """An episode that broke may never have begun."""
    return len({episode.opening for episode in episodes if not episode.broke}) <= 1


def read_trajectories(path: Path | str) -> list[Trajectory]:
    episodes = []
    for record in read_records(Path(path), ()):
        fields = dict(record.fields)
        if (version := fields.pop("format", None)) != FORMAT:
            raise record.error("format", f"is {version}, and this release reads trajectories of format {FORMAT}")
        try:
            fields["segments"] = [Segment(**segment) for segment in fields.get("segments", ())]
            fields["turns"] = [Turn(**turn) for turn in fields.get("turns", ())]
            episodes.append(Trajectory(**fields))
        except TypeError as error:
            raise record.error("the row", f"is no trajectory: {error}") from None
    return episodes
