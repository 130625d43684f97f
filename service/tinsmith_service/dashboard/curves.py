"""Charts of one run or of several, and the points that they fetch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastapi import Response
from fastapi.responses import JSONResponse

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith.v1.runs_pb2 import Run

from ..core.watch.curves import ALARMS, LAST_STEP, SERVICE_METRICS, Point, Span
from .formats import run_name, run_url
from .routing import View, Viewing, new_router
from .run_names import short_names

router = new_router()

FIRST = ("reward", "success", "loss", "accuracy", "kl", "grad_norm", "sampler_gap")
MAX_CHARTS = 60


class Chart(NamedTuple):
    name: str
    sources: list[dict[str, Any]]
    """For static/charts.js, which fetches a source's points again when its end changes."""

    @property
    def unit(self) -> str:
        """The service counts a run's updates, which need not be its client's steps."""
        return "update" if self.name.startswith(SERVICE_METRICS) else "step"


class Charts(NamedTuple):
    shown: list[Chart]
    left_out: int
    is_overlay: bool
    smoothing: float


def charts(view: View, runs: Sequence[tuple[Run, Mapping[str, Point]]]) -> Charts:
    wanted = view.text("metric").casefold()
    names = {name for _, ends in runs for name in ends if wanted in name.casefold() and not name.startswith(ALARMS)}
    is_overlay, shown = len(runs) > 1, []
    labels = short_names([run for run, _ in runs]) if is_overlay else [""]
    for name in sorted(names, key=_place)[:MAX_CHARTS]:
        sources = [
            {"url": f"{run_url(run.id)}/curves", "name": name, "colour": index}
            | {"label": labels[index], "title": run_name(run)}
            | ends[name]._asdict()
            for index, (run, ends) in enumerate(runs)
            if name in ends
        ]
        shown.append(Chart(name, sources))
    return Charts(shown, max(len(names) - MAX_CHARTS, 0), is_overlay, _smoothing(view.text("smoothing")))


def _smoothing(text: str) -> float:
    """A slider takes a value that it cannot read as its middle, which would smooth the curves unasked."""
    return float(text) if re.fullmatch(r"0?\.[0-9]+", text) else 0


def _place(name: str) -> tuple[int, int, str]:
    """A sort key: the client's main metrics, each with its `eval/` version, then the service's, then the rest."""
    own, bare = name.startswith(SERVICE_METRICS), name.removeprefix(SERVICE_METRICS).removeprefix("eval/")
    if bare in FIRST:
        return own, 2 * FIRST.index(bare) + (name != bare), name
    return (1 if own else 2), 2 * len(FIRST), name


@router.get("/runs/{run_id}/curves")
async def curves(view: Viewing, run_id: str) -> Response:
    """Each `span` is a first step, a last one and a name, with commas between. An empty step leaves that end open."""
    spans = list(map(_span, view.request.query_params.getlist("span")))
    return JSONResponse(await view.core.curves.read(view.caller, run_id, spans))


def _span(text: str) -> Span:
    if not (found := re.fullmatch(r"([0-9]{0,19}),([0-9]{0,19}),(.+)", text)):
        raise BadRequestError(f"span is {show(text)}; write it as FIRST,LAST,NAME")
    return Span(found[3], int(found[1] or 0), int(found[2] or LAST_STEP))
