"""The first page, and the pages of failures."""

from fastapi import Response

from tinsmith.protocol.wire import RUN_STATES
from tinsmith.v1.admin_pb2 import DrainWorkerRequest, ListModelStatesRequest
from tinsmith.v1.common_pb2 import Page

from ..core.watch.failures import Found
from .formats import state_name
from .routing import View, Viewing, done, new_router

router = new_router()

OVERVIEW_FAILURES, RUN_ERRORS = 6, 5


@router.get("/")
async def overview(view: Viewing) -> Response:
    glance = await view.core.overview.glance(view.caller)
    models = (await view.call("ListModelStates", ListModelStatesRequest())).models
    return await view.page(
        "overview.html",
        glance=glance,
        states={state_name(state): glance.states[state] for state in RUN_STATES},
        set_aside=[model for model in models if model.state == "failed"],
        failures=await view.core.failures.recent(view.caller, Page(limit=OVERVIEW_FAILURES)),
    )


@router.post("/workers/drain")
async def drain(view: Viewing) -> Response:
    await view.call("DrainWorker", DrainWorkerRequest(worker_id=view.text("worker_id")))
    return done("The worker is handing its runs over.")


@router.get("/failures")
async def list_failures(view: Viewing) -> Response:
    found = await view.core.failures.recent(view.caller, view.paging(), view.text("source"), view.text("state"))
    return await view.page("failure_list.html", found=found)


@router.get("/failures/{failure_id}")
async def failure_page(view: Viewing, failure_id: str) -> Response:
    return await view.page("failure.html", failure=await view.core.failures.get(view.caller, failure_id))


async def run_errors(view: View, run_id: str) -> Found:
    return await view.core.failures.of_run(view.caller, run_id, view.paging("errors", RUN_ERRORS))
