"""One prompt on two models, the vote, and the export of all votes."""

import asyncio
import json

from fastapi import Response

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.common_pb2 import Page
from tinsmith.v1.sampling_pb2 import SamplingParams

from ..core.sampling.playground import Pair
from .routing import View, Viewing, done, new_router

router = new_router()

OFFERED = 200


@router.get("/playground")
async def form(view: Viewing) -> Response:
    return await _page(view, None)


@router.post("/playground")
async def compare(view: Viewing) -> Response:
    try:
        temperature = float(view.text("temperature"))
    except ValueError:
        raise BadRequestError(f"temperature is {show(view.text('temperature'))}; it must be a number") from None
    params = SamplingParams(max_tokens=view.whole("max_tokens"), temperature=temperature, skip_draws=True)
    prompt, models = view.fields.get("prompt", ""), (view.text("first"), view.text("second"))
    id_ = await view.wait(view.core.playground.compare(view.caller, prompt, models, params, not view.text("plain")))
    return done(go=f"/playground/{id_}")


@router.get("/playground/preferences.jsonl")
async def export(view: Viewing) -> Response:
    rows = await view.core.playground.preferences(view.caller)
    text = await asyncio.to_thread(lambda: "".join(json.dumps(row._asdict()) + "\n" for row in rows))
    headers = {"Content-Disposition": 'attachment; filename="preferences.jsonl"'}
    return Response(text, headers=headers, media_type="application/jsonl")


@router.get("/playground/{comparison_id}")
async def pair(view: Viewing, comparison_id: str) -> Response:
    return await _page(view, await view.core.playground.get(view.caller, comparison_id))


@router.post("/playground/{comparison_id}")
async def vote(view: Viewing, comparison_id: str) -> Response:
    choice = view.text("choice") or None
    await view.core.playground.vote(view.caller, comparison_id, view.text("rater"), choice)
    return done("Your preference is stored." if choice else "")


async def _page(view: View, shown: Pair | None) -> Response:
    saved = await view.call("ListCheckpoints", pb.ListCheckpointsRequest(page=Page(limit=OFFERED)))
    models = [model.name for model in (await view.call("ListModels", pb.ListModelsRequest())).models]
    recent, preferences = await view.core.playground.recent(view.caller)
    paths = [checkpoint.path for checkpoint in saved.checkpoints]
    return await view.page(
        "playground.html", pair=shown, models=models, paths=paths, recent=recent, preferences=preferences
    )
