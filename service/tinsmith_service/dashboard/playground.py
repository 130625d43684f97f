"""One prompt on two models, the votes, the ranking that they give, and their export."""

import asyncio
import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from fastapi import Response

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.common_pb2 import Cursor, Page

from ..core.sampling.playground import Pair, Settings, Standing
from .routing import View, Viewing, done, new_router

router = new_router()

OFFERED = 200
LISTED = 10
MAX_TOKENS, TEMPERATURE = 128, 0.7


class RankingPage(NamedTuple):
    groups: dict[int, list[Standing]]
    """By the group's number, its rows on this page."""
    cursor: Cursor
    reach: float
    """The bars of the intervals span the ratings from `-reach` to `reach`."""
    saved_again: set[str]
    """The paths under which several saves are ranked."""


@router.get("/playground")
async def form(view: Viewing) -> Response:
    return await _page(view, None)


@router.post("/playground")
async def compare(view: Viewing) -> Response:
    try:
        temperature = float(view.text("temperature"))
    except ValueError:
        raise BadRequestError(f"“Temperature” is {show(view.text('temperature'))}; it must be a number") from None
    max_tokens, plain = view.whole("max_tokens", 2**31 - 1), view.text("format") == "plain"
    if not max_tokens:
        raise BadRequestError("“Most tokens” must be at least 1")
    if not 0 <= temperature < math.inf:
        raise BadRequestError(f"“Temperature” is {temperature:g}; it must be finite and at least 0")
    settings = Settings(view.text("first"), view.text("second"), max_tokens, temperature, plain)
    prompt = view.fields.get("prompt", "")
    id_ = await view.wait(view.core.playground.compare(view.caller, prompt, settings, view.request_id))
    return done(go=f"/playground/{id_}?{urlencode(_fields_of(settings))}")


@router.get("/playground/preferences.jsonl")
async def export(view: Viewing) -> Response:
    rows = await view.core.playground.votes.preferences(view.caller)
    text = await asyncio.to_thread(lambda: "".join(json.dumps(row._asdict()) + "\n" for row in rows))
    headers = {"Content-Disposition": 'attachment; filename="preferences.jsonl"'}
    return Response(text, headers=headers, media_type="application/jsonl")


@router.get("/playground/{comparison_id}")
async def pair(view: Viewing, comparison_id: str) -> Response:
    return await _page(view, await view.core.playground.votes.pair(view.caller, comparison_id))


@router.post("/playground/{comparison_id}")
async def vote(view: Viewing, comparison_id: str) -> Response:
    choice = view.text("choice") or None
    await view.core.playground.votes.cast(view.caller, comparison_id, choice)
    return done("Your vote is stored." if choice else "")


async def _page(view: View, shown: Pair | None) -> Response:
    playground, votes, caller = view.core.playground, view.core.playground.votes, view.caller
    saved = await view.call("ListCheckpoints", pb.ListCheckpointsRequest(page=Page(limit=OFFERED)))
    base_models = [model.name for model in (await view.call("ListModels", pb.ListModelsRequest())).models]
    offered = base_models + [checkpoint.path for checkpoint in saved.checkpoints]

    # No default may depend on what is saved, since a new checkpoint would then change a field under a refresh.
    last = await playground.last_settings(caller)
    defaults = _fields_of(last or Settings("", next(iter(base_models), ""), MAX_TOKENS, TEMPERATURE, plain=False))
    fields = {name: view.text(name) or default for name, default in defaults.items()}

    awaiting = await votes.listing(caller, view.paging("awaiting", LISTED), awaiting=True)
    settled = await votes.listing(caller, view.paging("voted", LISTED), awaiting=False)
    results = await votes.results(caller)
    ranking = _ranking_page(results.groups, view.paging("models"))
    named = [model for each in (shown, *settled.pairs) if each for model in each.models or ()]
    named += [standing.entrant.name for standings in ranking.groups.values() for standing in standings]
    return await view.page(
        "playground.html",
        pair=shown,
        next_id=shown and await votes.next_awaiting(caller, shown),
        fields=fields,
        same_weights=await playground.same_weights(caller, fields["first"], fields["second"]),
        offered=offered,
        run_names=await playground.run_names(caller, offered + named),
        awaiting=awaiting,
        settled=settled,
        results=results,
        ranking=ranking,
    )


def _fields_of(settings: Settings) -> dict[str, str]:
    return {
        "first": settings.first,
        "second": settings.second,
        "max_tokens": str(settings.max_tokens),
        "temperature": str(settings.temperature).removesuffix(".0"),
        "format": "plain" if settings.plain else "chat",
    }


def _ranking_page(groups: Sequence[Sequence[Standing]], page: Page) -> RankingPage:
    rows = [(number, standing) for number, group in enumerate(groups, 1) for standing in group]
    shown: dict[int, list[Standing]] = {}
    ends = [1.0]
    for number, standing in rows[page.offset :][: page.limit]:
        shown.setdefault(number, []).append(standing)
        ends += filter(None, (standing.low, standing.rating, standing.high))
    saves = Counter(standing.entrant.name for _, standing in rows)
    cursor = Cursor(limit=page.limit, offset=page.offset, total_count=len(rows))
    return RankingPage(shown, cursor, 1.1 * max(map(abs, ends)), {name for name in saves if saves[name] > 1})
