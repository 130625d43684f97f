"""Reads what an agent returned: its reward, or its answer."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..protocol.wire import show


class NoResult(Exception):
    pass


@dataclass(frozen=True)
class Result:
    rewards: dict[str, float]
    """By role."""
    success: bool | None = None
    scores: dict[str, float] = field(default_factory=dict)


def printed_value(printed: str, is_answer: bool) -> Any:
    """A command's last JSON object that is a result, whatever else it printed. Failing that, its last line.

    A reward on the last line comes first, since a logged tool's result may have a `success` too.
    """
    last, keys = printed.strip().rpartition("\n")[2].strip(), {"answer"} if is_answer else {"reward", "success"}
    with suppress(ValueError, RecursionError):
        if not is_answer and isinstance(reward := json.loads(last), int | float):
            return reward
    for start in reversed(list(re.finditer(r"^\{", printed, re.M))):
        with suppress(ValueError, RecursionError):
            if keys & (found := json.JSONDecoder().raw_decode(printed, start.start())[0]).keys():
                return found
    return last


def answer_of(value: Any) -> str:
    answer = value.get("answer", value) if isinstance(value, dict) else value
    return "" if answer is None else answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def result_of(value: Any, roles: Sequence[str], known: Sequence[str]) -> Result:
    """Each of `roles` must get a reward, and the other `known` roles may."""
    given = value if isinstance(value, dict) else {"reward": value}
    reward, success, scores = given.get("reward", given.get("success")), given.get("success"), given.get("scores") or {}
    if reward is None or isinstance(reward, str):
        advice = "return a number or an object with a reward, or give --reward or --rubric to score an answer"
        raise NoResult(f"the agent returned {show(value)}; {advice}")
    rewards = _numbers(reward if isinstance(reward, dict) else dict.fromkeys(roles, reward), "reward")
    if not set(roles) <= rewards.keys() <= {*roles, *known}:
        raise NoResult(f"the agent's rewards are for {show(list(rewards))}, and must be for {', '.join(roles)}")
    if success not in (None, True, False):
        raise NoResult(f"the agent's success is {show(success)}; it must be true or false")
    return Result(rewards, None if success is None else bool(success), _numbers(scores, "scores"))


def _numbers(given: Any, what: str) -> dict[str, float]:
    if not isinstance(given, Mapping) or not all(map(_is_number, given.values())):
        raise NoResult(f"the agent's {what} must be finite numbers, not {show(given)}")
    return {name: float(value) for name, value in given.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e30 and math.isfinite(value)
