"""The route behind download links. It takes no key: the link's signature stands in for one."""

from contextlib import AsyncExitStack
from typing import Literal

from fastapi import APIRouter, FastAPI, Request, Response

from ..core import Core
from ..core.exchange import DOWNLOADS, Link
from .large_replies import LargeReply
from .web import ReportingRoute

router = APIRouter(route_class=ReportingRoute)


def install(app: FastAPI) -> None:
    app.include_router(router)


def absolute(request: Request, link: str) -> str:
    """Prefixes a path, such as a link from `CreateDownloadLinks`, with the base URL that this request used."""
    return str(request.base_url).rstrip("/") + link


@router.get(
    DOWNLOADS + "/{file_name}",
    tags=["Checkpoints"],
    openapi_extra={"security": [{}]},
    response_class=Response,
    responses={
        200: {"description": "The file.", "content": {"application/octet-stream": {}}},
    },
)
async def download(
    request: Request,
    file_name: str,
    path: str,
    version: str,
    key_id: str,
    expires: str,
    signature: str,
    layout: Literal["peft", "tinker"] = "peft",
) -> Response:
    """Fetch one file of a checkpoint by its signed link, without a key. `layout` may be added to any link."""
    core: Core = request.app.state.gate.core
    held = AsyncExitStack()
    link = Link(file_name, path, version, key_id, expires, signature)
    file = await held.enter_async_context(core.exchange.download(link, tinker=layout == "tinker"))
    headers = {
        "Content-Type": "application/octet-stream",
        "Content-Length": str(file.size_bytes),
        "Content-Disposition": f'attachment; filename="{file.name}"',
        "Cache-Control": "no-store",
    }
    (reply := LargeReply(file.pieces(), 0, headers)).held.push_async_exit(held)
    return reply
