"""What the model wrote at one step, group by group."""

from fastapi import Response

from tinsmith.v1.logs_pb2 import Rollout, Segment

from .routing import Viewing, new_router
from .runs import get_run

router = new_router()


@router.get("/runs/{run_id}/rollouts")
async def rollouts(view: Viewing, run_id: str) -> Response:
    run, wanted = await get_run(view, run_id), view.whole("step")
    if not view.caller.owns(run):
        return await view.page("rollouts.html", run=run, steps=None)
    steps, step, groups, cursor = await view.core.rollout_groups.page(view.caller, run_id, wanted, view.paging().offset)
    return await view.page(
        "rollouts.html",
        run=run,
        steps=steps,
        step=step,
        earlier=max((each for each in steps if each < step), default=None),
        later=min((each for each in steps if each > step), default=None),
        cursor=cursor,
        groups=[(_shared_start(group), _best_first(group)) for group in groups if len(group) > 1],
        singles=[group[0] for group in groups if len(group) == 1],
    )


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
