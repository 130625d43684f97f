"""What the model wrote at one step, group by group."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from fastapi import Response

from tinsmith.errors import BadRequestError
from tinsmith.v1.logs_pb2 import Rollout, Segment

from ..core.training.logs import is_context
from .routing import Viewing, new_router
from .runs import get_run

router = new_router()

INLINE = {"context": "context", "action": "reply", "env_output": "environment", "warning": "warning"}
"""These roles may cut a line in two, so they are shown as one running text. Every other is a block of its own."""
BLOCKS = {"reasoning": "Reasoning", "tool_call": "Tool call", "tool_result": "Result", "verbatim": "As written"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, str]


class Block(NamedTuple):
    kind: str
    """`inline`, one of `BLOCKS`, or `other`."""
    segments: list[Segment]
    title: str = ""
    call: Call | None = None


class Card(NamedTuple):
    rollout: Rollout
    blocks: list[Block]
    standing: str = ""
    """`better` or `worse` than its group's mean."""


class Group(NamedTuple):
    name: str
    mean: float | None
    prompt: list[Block]
    cards: list[Card]


@router.get("/runs/{run_id}/rollouts")
async def rollouts(view: Viewing, run_id: str) -> Response:
    run, wanted, refusal = await get_run(view, run_id), None, ""
    if not view.caller.owns(run):
        return await view.page("rollouts.html", run=run, steps=None)
    try:
        wanted = view.whole("step")
    except BadRequestError:  # The field is read as it is typed, so the page must stay.
        refusal = "A step is a whole number from 0. This is the latest step."
    steps, step, groups, cursor = await view.core.rollout_groups.page(view.caller, run_id, wanted, view.paging().offset)
    roles = {segment.role for group in groups for rollout in group for segment in rollout.segments}
    return await view.page(
        "rollouts.html",
        run=run,
        steps=steps,
        step=step,
        follows=wanted is None,
        refusal=refusal,
        earlier=max((each for each in steps if each < step), default=None),
        later=min((each for each in steps if each > step), default=None),
        cursor=cursor,
        legend={role: word for role, word in INLINE.items() if role in roles},
        has_reasoning=any(role.endswith("reasoning") for role in roles),
        groups=[_group(group) for group in groups if len(group) > 1],
        singles=[Card(group[0], list(_blocks(group[0].segments))) for group in groups if len(group) == 1],
    )


def _group(rollouts: list[Rollout]) -> Group:
    shared = _shared_start(rollouts)
    mean = fmean(each.reward for each in rollouts) if all(each.HasField("reward") for each in rollouts) else None
    cards = [
        Card(each, list(_blocks(each.segments[len(shared) :])), "" if mean is None else _standing(each.reward - mean))
        for each in sorted(rollouts, key=lambda rollout: (not rollout.HasField("reward"), -rollout.reward))
    ]
    return Group(rollouts[0].group, mean, list(_blocks(shared)), cards)


def _standing(advantage: float) -> str:
    return "better" if advantage > 1e-9 else "worse" if advantage < -1e-9 else ""


def _shared_start(group: list[Rollout]) -> list[Segment]:
    """A group's prompt is shown once."""
    shared = []
    for first, *others in zip(*(rollout.segments for rollout in group), strict=False):
        if not is_context(first) or any(other != first for other in others):
            break
        shared.append(first)
    return shared


def _blocks(segments: Sequence[Segment]) -> Iterator[Block]:
    for inline, run in groupby(segments, lambda segment: segment.role in INLINE):
        if inline:
            yield Block("inline", list(run))
        else:
            yield from map(_block, run)


def _block(segment: Segment) -> Block:
    if (kind := segment.role.removeprefix("context/")) not in BLOCKS:
        return Block("other", [segment], segment.role)
    title = BLOCKS[kind] + " in the prompt" * is_context(segment)
    return Block(kind, [segment], title, _call(segment.text) if kind == "tool_call" else None)


def _call(text: str) -> Call | None:
    """None unless the text is a name and arguments and nothing more. The page then shows the text itself."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"name": str(name), "arguments": dict(arguments), **more} if not more:
                # JSON can spell half of a surrogate pair, which no page can hold.
                json.dumps([name, arguments], ensure_ascii=False).encode()
                return Call(name, {key: _argument(value) for key, value in arguments.items()})
    return None


def _argument(value: object) -> str:
    """A string is quoted, to tell it from a number, but not escaped, so that code keeps its lines."""
    return f'"{value}"' if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
