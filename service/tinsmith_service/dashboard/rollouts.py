"""What the model wrote at one step, group by group."""

from itertools import takewhile

from fastapi import Response

from tinsmith.v1.common_pb2 import Cursor
from tinsmith.v1.logs_pb2 import Rollout, Segment

from .routing import Viewing, new_router
from .runs import get_run

router = new_router()

PER_PAGE = 64


@router.get("/runs/{run_id}/rollouts")
async def rollouts(view: Viewing, run_id: str) -> Response:
    run, wanted = await get_run(view, run_id), view.whole("step")
    steps = await view.core.logs.rollout_steps(view.caller, run_id) if view.caller.owns(run) else None
    step = max(steps or [0]) if wanted is None else wanted
    groups = _grouped(await view.core.logs.rollouts_at(view.caller, run_id, step) if steps else [])
    page = view.paging(rows=max(PER_PAGE // max(map(len, groups), default=1), 1))
    shown = groups[page.offset : page.offset + page.limit]
    return await view.page(
        "rollouts.html",
        run=run,
        steps=steps,
        step=step,
        earlier=max((each for each in steps or () if each < step), default=None),
        later=min((each for each in steps or () if each > step), default=None),
        cursor=Cursor(offset=page.offset, limit=page.limit, total_count=len(groups)),
        groups=[(_shared_start(group), _best_first(group)) for group in shown if len(group) > 1],
        singles=[group[0] for group in shown if len(group) == 1],
    )


def _grouped(rollouts: list[Rollout]) -> list[list[Rollout]]:
    """Those without a group's name belong together if they begin with the same context."""
    groups: dict[object, list[Rollout]] = {}
    for place, rollout in enumerate(rollouts):
        context = tuple(each.text for each in takewhile(lambda each: each.role == "context", rollout.segments))
        groups.setdefault(rollout.group or context or place, []).append(rollout)
    return list(groups.values())


def _shared_start(group: list[Rollout]) -> list[Segment]:
    """A group's prompt is shown once."""
    shared = []
    for first, *others in zip(*(rollout.segments for rollout in group), strict=False):
        if first.role != "context" or any(other != first for other in others):
            break
        shared.append(first)
    return shared


def _best_first(group: list[Rollout]) -> list[Rollout]:
    return sorted(group, key=lambda rollout: (not rollout.HasField("reward"), -rollout.reward))
