"""Keeps the splits apart in an environment that does not, as when it ignores the seed or draws from few tasks.

Each opening then belongs to one split, by its hash, so all commands agree on it.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence

from ..errors import BadRequestError
from .session import EnvError, Observation, Session
from .tasks import SPLITS, Split, Task, split_of

PROBED: dict[Split, int] = {"train": 64, "selection": 32, "test": 32}
"""How many tasks of each split are compared. That finds a shared pool of up to a few thousand tasks."""
PROBED_APART = 3
"""How many of each also get a session of their own, as in an episode. Each instance may begin with the same task."""
MAX_DRAWS = 200
_SHARES: tuple[Split, ...] = ("train", "train", "train", "selection", "test")
_STRIDE = len(SPLITS) << 20
"""Between a task's seeds. It keeps the seed's split, and 200 of them stay within 31 bits."""
_ADVICE = "If tasks that begin alike differ later, as games do, or if you need no held-out score, give --shared-tasks"


def owner(opening: str) -> Split:
    return _SHARES[int.from_bytes(hashlib.sha256(opening.encode(errors="replace")).digest()) % len(_SHARES)]


def must_divide(openings: Mapping[Split, Sequence[str]]) -> bool:
    """Whether two splits share an opening. Raises if there are too few openings to give each split its own."""
    distinct = set().union(*openings.values())
    if len(distinct) == sum(len(set(own)) for own in openings.values()):
        return False
    if {owner(opening) for opening in distinct} != set(SPLITS):
        raise BadRequestError(
            f"the environment's splits share tasks, and {sum(map(len, openings.values()))} tasks began in only "
            f"{len(distinct)} way{'s' * (len(distinct) > 1)}, so none can be held out. {_ADVICE}"
        )
    return True


def require_apart(openings: Mapping[Split, Sequence[str]]) -> None:
    """For listed tasks, which cannot be drawn again. A data set may have a few duplicates."""
    trained, held_out = set(openings["train"]), [*openings["selection"], *openings["test"]]
    if 2 * (shared := sum(opening in trained for opening in held_out)) > len(held_out):
        raise BadRequestError(
            f"{shared} of {len(held_out)} held-out tasks began as a training task does, so the environment's reset may "
            f"ignore its split and index. {_ADVICE}"
        )


def draw_own(session: Session, task: Task, first: Observation, text_of: Callable[[Observation], str]) -> Observation:
    """Reset with further seeds until the opening belongs to the task's split."""
    split = split_of(task["seed"])
    for draw in range(1, MAX_DRAWS):
        if owner(text_of(first)) == split:
            return first
        first = session.reset(task | {"seed": task["seed"] + draw * _STRIDE})
    raise EnvError(f"none of {MAX_DRAWS} tasks belonged to the {split} split")
