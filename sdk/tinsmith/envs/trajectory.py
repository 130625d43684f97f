"""What happened in an episode, token by token."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from ..chat.segments import Segments
from ..data import read_records
from ..types import Drawn
from .tasks import Task

FORMAT = 2
_SINCE_FORMAT_1 = ("earlier", "role", "frozen", "others", "log", "messages", "tools")
_UNSAVED = ("drawn", "parts")

Role = Literal["context", "action", "env_output", "warning"]
ROLES: tuple[Role, ...] = get_args(Role)
Ending = Literal["done", "turns", "context", "invalid", "failed", "timeout", "crash", "lost"]
ENDINGS: tuple[Ending, ...] = get_args(Ending)


@dataclass(frozen=True)
class Segment:
    role: Role
    text: str
    tokens: list[int] = field(default_factory=list)
    """For an action, these are the sampled tokens. Empty if the policy is an endpoint."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's logprobs, for an action."""
    drawn: Drawn | None = field(default=None, compare=False)
    """The sample's, for training on it at once. It is not saved."""
    parts: Segments = field(default_factory=list, compare=False)
    """Its reasoning, calls and results apart, for a logged rollout. Empty if it was not parsed. It is not saved."""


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
    earlier: list[list[Segment]] = field(default_factory=list)
    """The sequences before that of `segments`. A new one begins where a prompt does not extend the last."""
    role: str = ""
    """Whose side of an agent's episode this is."""
    frozen: bool = False
    """Whether that role is only played, and neither trained nor evaluated."""
    others: list["Trajectory"] = field(default_factory=list)
    """The sides of the episode's other roles."""
    log: str = ""
    """The end of what an agent that failed had written to its standard error."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The chat, where the model was given one with `tools`, and not the system prompt and the opening."""
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def broke(self) -> bool:
        """Whether the episode timed out, crashed or was lost, so that its reward says little about the policy."""
        return self.ending in ("timeout", "crash", "lost")

    @property
    def sides(self) -> dict[str, "Trajectory"]:
        return {side.role: side for side in (self, *self.others)}

    @property
    def sequences(self) -> list["Trajectory"]:
        return [replace(self, segments=segments, earlier=[]) for segments in (*self.earlier, self.segments)]

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]

    def mask(self, role: Role) -> np.ndarray:
        """For each token, 1 if it has this role."""
        marks = [segment.role == role for segment in self.segments]
        return np.repeat(np.array(marks, np.float32), [len(segment.tokens) for segment in self.segments])

    def count(self, role: Role) -> int:
        """Over all sequences."""
        return sum(len(each.tokens) for own in (*self.earlier, self.segments) for each in own if each.role == role)

    def as_row(self) -> dict[str, Any]:
        """In the oldest format that holds it."""
        fields = asdict(self, dict_factory=lambda pairs: {name: value for name, value in pairs if name not in _UNSAVED})
        row = {name: value for name, value in fields.items() if value or name not in _SINCE_FORMAT_1}
        return {"format": 1 if row.keys().isdisjoint(_SINCE_FORMAT_1) else FORMAT, **row}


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
        if (version := fields.pop("format", None)) not in range(1, FORMAT + 1):
            raise record.error("format", f"is {version}, and this release reads trajectories up to format {FORMAT}")
        try:
            episodes.append(_trajectory(**fields))
        except TypeError as error:
            raise record.error("the row", f"is no trajectory: {error}") from None
    return episodes


def _trajectory(segments: Any = (), turns: Any = (), earlier: Any = (), others: Any = (), **fields: Any) -> Trajectory:
    return Trajectory(
        segments=[Segment(**segment) for segment in segments],
        turns=[Turn(**turn) for turn in turns],
        earlier=[[Segment(**segment) for segment in sequence] for sequence in earlier],
        others=[_trajectory(**other) for other in others],
        **fields,
    )
