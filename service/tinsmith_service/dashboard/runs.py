"""The list of runs, and a run's page."""

import asyncio

from fastapi import Response

from tinsmith.errors import BadRequestError
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.activity_pb2 import ListOperationsRequest
from tinsmith.v1.checkpoints_pb2 import CreateDownloadLinksRequest
from tinsmith.v1.runs_pb2 import Run

from ..core.watch.curves import ALARMS
from .compare import selection
from .curves import charts
from .overview import run_errors
from .routing import View, Viewing, done, new_router
from .run_columns import STATUSES
from .run_list import RunList

router = new_router()

OPERATIONS, CHECKPOINTS = 15, 10
WARNINGS = {
    "parted": "the reward rose while the held-out evaluator fell",
    "kl": "the policy is further from its reference than allowed",
}


@router.get("/runs")
async def list_runs(view: Viewing) -> Response:
    request = pb.ListRunsRequest(
        search=view.text("search"), base_model=view.text("base_model"), tenant=view.text("tenant"), all_tenants=True
    )
    try:
        runs, refusal = await view.core.runs.list_all(view.caller, request), ""
    except BadRequestError as error:
        runs, refusal = [], error.message
    return await view.page(
        "runs.html",
        found=await asyncio.to_thread(RunList, view, runs),
        refusal=refusal,
        selection=await selection(view),
        states=STATUSES,
        models=[model.name for model in (await view.call("ListModels", pb.ListModelsRequest())).models],
        tenants=await view.core.tenants.names(view.caller),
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
    if run.job_id and not await view.core.jobs.of_run(view.caller, run_id):
        run.ClearField("job_id")  # The job was deleted, so there is no page to link to.
    return run
