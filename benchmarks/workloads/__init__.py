"""Each workload hands the same work to its sides, checks that they did it, and states its figures and targets."""

from collections.abc import Callable

from ..results import Result
from ..suite import Suite
from . import decode, training

SPEED: dict[str, Callable[[Suite], Result]] = {
    "rl-step": training.rl_step,
    "long-replies": training.long_replies,
    "sft": training.sft,
    "decode": decode.decode,
}
WORKLOADS = SPEED
GROUPS = {"speed": list(SPEED)}
