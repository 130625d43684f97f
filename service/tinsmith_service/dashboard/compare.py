"""Several runs side by side."""

from fastapi import Response

from tinsmith.v1.service_pb2 import GetRunRequest

from ..core.validation.checks import in_range
from .curves import charts
from .routing import Viewing, new_router

router = new_router()

MAX_RUNS = 8


@router.get("/compare")
async def compare(view: Viewing) -> Response:
    ids = list(dict.fromkeys(view.request.query_params.getlist("run")))
    in_range("the number of runs to compare", len(ids), 1, MAX_RUNS)
    runs = [(await view.call("GetRun", GetRunRequest(run_id=id_))).run for id_ in ids]
    ends = [(run, await view.core.curves.ends(view.caller, run.id)) for run in runs]
    return await view.page("compare.html", runs=runs, curves=charts(view, ends))
