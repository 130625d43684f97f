"""The list of detached jobs, and a job's page."""

from typing import NamedTuple

from fastapi import Response

from tinsmith.errors import BadRequestError
from tinsmith.protocol.jobs import JOB_STATES
from tinsmith.protocol.settings import in_full
from tinsmith.protocol.wire import show, unpack_json
from tinsmith.v1 import jobs_pb2 as pb
from tinsmith.v1.runs_pb2 import RUN_STATE_RUNNING, RUN_STATE_STUCK

from .routing import Viewing, done, new_router

router = new_router()

STATES = {name: code for code, name in JOB_STATES.items()}
LOG_LINES = 200


class ShownState(NamedTuple):
    word: str
    waiting_for: str


@router.get("/jobs")
async def list_jobs(view: Viewing) -> Response:
    if (state := view.text("state")) and state not in STATES:
        raise BadRequestError(f"the state is {show(state)}; it must be {' or '.join(STATES)}")
    request = pb.ListJobsRequest(
        page=view.paging(), state=STATES.get(state, pb.JOB_STATE_UNSPECIFIED), all_tenants=True
    )
    found = await view.call("ListJobs", request)
    runs = await view.core.jobs.runs(view.caller, [job.id for job in found.jobs])
    rows = [(job, _state(job), runs[job.id]) for job in found.jobs]
    return await view.page("jobs.html", rows=rows, cursor=found.cursor, states=STATES)


@router.get("/jobs/{job_id}")
async def job_page(view: Viewing, job_id: str) -> Response:
    job = (await view.call("GetJob", pb.GetJobRequest(job_id=job_id))).job
    own = job.owner == view.caller.tenant_name
    contents = await view.core.jobs.contents(view.caller, job.id, LOG_LINES) if own else None
    settings = unpack_json(contents.request.settings) if contents else {}
    return await view.page(
        "job.html",
        job=job,
        state=_state(job),
        runs=(await view.core.jobs.runs(view.caller, [job.id]))[job.id],
        contents=contents,
        settings={name: in_full(value) for name, value in settings.items() if value is not None},
    )


@router.post("/jobs/{job_id}/cancel")
async def cancel(view: Viewing, job_id: str) -> Response:
    job = (await view.call("CancelJob", pb.CancelJobRequest(job_id=job_id))).job
    if job.state == pb.JOB_STATE_RUNNING:
        return done("The job stops once it has saved.")
    return done("The job is cancelled." if job.state == pb.JOB_STATE_CANCELLED else "The job had already ended.")


def _state(job: pb.Job) -> ShownState:
    """A job that is held up does not read as running, and one whose step is being computed is not held up."""
    if job.state != pb.JOB_STATE_RUNNING:
        return ShownState(JOB_STATES[job.state], job.waiting_for)
    if not job.waiting_for or (job.run.state == RUN_STATE_RUNNING and job.waiting_for == job.run.waiting_for):
        return ShownState("running", "")
    return ShownState("stuck" if job.run.state == RUN_STATE_STUCK else "waiting", job.waiting_for)
