"""The list of runs, and a run's page."""

from fastapi import Response

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.activity_pb2 import ListOperationsRequest
from tinsmith.v1.admin_pb2 import ListTenantsRequest
from tinsmith.v1.checkpoints_pb2 import CreateDownloadLinksRequest
from tinsmith.v1.common_pb2 import Page
from tinsmith.v1.runs_pb2 import RUN_STATE_UNSPECIFIED, Run, RunState

from ..core.common import MAX_PAGE
from ..core.watch.curves import ALARMS
from .curves import charts
from .formats import state_name
from .overview import run_errors
from .routing import View, Viewing, done, new_router

router = new_router()

STATES = {state_name(state): state for state in RunState.values() if state}
OPERATIONS, CHECKPOINTS = 15, 10
WARNINGS = {
    "parted": "the reward rose while the held-out evaluator fell",
    "kl": "the policy is further from its reference than allowed",
}


@router.get("/runs")
async def list_runs(view: Viewing) -> Response:
    if (state := view.text("state")) and state not in STATES:
        raise BadRequestError(f"state is {show(state)}; it must be {' or '.join(STATES)}")
    filters = {name: view.text(name) for name in ("search", "base_model", "tenant")}
    request = pb.ListRunsRequest(
        page=view.paging(), state=STATES.get(state, RUN_STATE_UNSPECIFIED), all_tenants=True, **filters
    )
    return await view.page(
        "runs.html",
        found=await view.call("ListRuns", request),
        filtered=bool(state or any(filters.values())),
        states=STATES,
        models=[model.name for model in (await view.call("ListModels", pb.ListModelsRequest())).models],
        tenants=await tenant_names(view),
    )


@router.get("/runs/{run_id}")
async def run_page(view: Viewing, run_id: str) -> Response:
    run, ends = await get_run(view, run_id), await view.core.curves.ends(view.caller, run_id)
    timeline = ListOperationsRequest(run_id=run_id, page=view.paging("operations", OPERATIONS))
    checkpoints = pb.ListCheckpointsRequest(run_id=run_id, page=view.paging("checkpoints", CHECKPOINTS))
    alarms = {name.removeprefix(ALARMS): end.step for name, end in ends.items() if name.startswith(ALARMS)}
    return await view.page(
        "run.html",
        run=run,
        curves=charts(view, [(run, ends)]),
        warnings=[(step, WARNINGS.get(kind, f"{kind} rose with the reward")) for kind, step in alarms.items()],
        timeline=await view.call("ListOperations", timeline),
        errors=await run_errors(view, run_id),
        checkpoints=await view.call("ListCheckpoints", checkpoints) if view.caller.owns(run) else None,
    )


@router.post("/runs/{run_id}/cancel")
async def cancel(view: Viewing, run_id: str) -> Response:
    await view.call("CancelOperations", pb.CancelOperationsRequest(run_id=run_id, all=True, stop=True))
    return done("The run is cancelled.")


@router.post("/checkpoints/links")
async def download_links(view: Viewing) -> Response:
    """This is a POST, since creating links adds an entry to the audit log."""
    made = await view.call("CreateDownloadLinks", CreateDownloadLinksRequest(path=view.text("path")))
    return done(links=dict(sorted(made.links.items())))


async def get_run(view: View, run_id: str) -> Run:
    run: Run = (await view.call("GetRun", pb.GetRunRequest(run_id=run_id))).run
    return run


async def tenant_names(view: View) -> list[str]:
    """The choices of the tenant filter. Empty unless the caller is an operator."""
    if not view.caller.is_operator:
        return []
    found = await view.call("ListTenants", ListTenantsRequest(page=Page(limit=MAX_PAGE)))
    return [each.name for each in found.tenants]
