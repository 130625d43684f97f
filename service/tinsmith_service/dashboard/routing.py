"""What all dashboard routes share: the session check, form checks, security headers and error handling."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from tinsmith.errors import AuthenticationError, BadRequestError, TinsmithError
from tinsmith.protocol.wire import show
from tinsmith.v1.common_pb2 import Page

from ..api.failures import describe_error, status_of, unrouted
from ..api.gate import Gate
from ..api.rpcs import PLAIN
from ..api.web import ReportingRoute, RequestContext, read_body
from . import cookies
from .labels import in_page_words
from .rendering import render

Handler = Callable[[Request], Awaitable[Response]]

PAGE_ROWS = 25
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class View(RequestContext):
    """A request of a browser that is signed in."""

    key_name: str
    fields: Mapping[str, str]
    """The form's fields for a POST, and otherwise the query parameters."""

    def text(self, name: str) -> str:
        return self.fields.get(name, "").strip()

    def texts(self, name: str) -> list[str]:
        """The distinct values of a query parameter that may be repeated."""
        return list(dict.fromkeys(filter(None, self.request.query_params.getlist(name))))

    @property
    def request_id(self) -> str:
        """It stays the same when a form that has not succeeded is sent again."""
        return self.text("request_id")

    def whole(self, name: str, most: int = 2**63 - 1) -> int | None:
        """Parses a field as a whole number. Returns None if the field is empty."""
        if not (text := self.text(name)):
            return None
        if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
            raise BadRequestError(f"{name} is {show(text)}; it must be a whole number from 0 to {most}")
        return int(text)

    def paging(self, name: str = "offset", rows: int = PAGE_ROWS) -> Page:
        return Page(limit=rows, offset=self.whole(name, 2**31) or 0)

    def link(self, **changes: object) -> str:
        """Returns a link to this page with the given query values changed."""
        kept = [(name, value) for name, value in self.request.query_params.multi_items() if name not in changes]
        given = [(name, value) for name, value in changes.items() if value not in (None, "")]
        return "?" + urlencode(kept + given, doseq=True)

    async def page(self, template: str, status: int = 200, **values: Any) -> Response:
        values |= {"view": self, "me": self.caller, "csrf": cookies.form_token(cookies.read(self.request))}
        return HTMLResponse(await asyncio.to_thread(render, template, values), status)


async def _view(request: Request) -> View:
    view: View = request.scope["view"]
    return view


Viewing = Annotated[View, Depends(_view)]


def done(message: str = "", **more: object) -> Response:
    """The answer to a form. `go` leads to another page; `secret` and `links` are shown in the form."""
    return JSONResponse({"message": message, **more})


async def read_form(request: Request, limit: int = PLAIN.max_bytes) -> dict[str, str]:
    cookies.require_own_origin(request)
    body = await read_body(request, limit)
    try:
        return dict(parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=100))
    except ValueError:
        raise BadRequestError("the body is not a form in UTF-8") from None


class OpenRoute(ReportingRoute):
    async def answer(self, request: Request, handler: Handler) -> Response:
        response = await super().answer(request, handler)
        response.headers.update(HEADERS)
        return response


class SignedInRoute(OpenRoute):
    """Dashboard requests do not count against `calls_per_second`, or an open page could slow its tenant's training."""

    async def serve(self, request: Request, handler: Handler) -> Response:
        gate: Gate = request.app.state.gate
        caller, key_name = await gate.core.sign_ins.find(cookies.read(request))
        async with gate.browsing(caller) as place:
            fields: Mapping[str, str] = request.query_params
            if request.method == "POST":
                fields = await read_form(request)
                cookies.require_form_token(request, fields.get("csrf", ""))
            request.scope["view"] = View(gate, caller, request, place, key_name, fields)
            return await handler(request)

    def error_response(self, error: TinsmithError) -> Response:
        described = describe_error(error) | {"message": in_page_words(error.message)}
        return JSONResponse({"error": described}, status_of(error))

    async def failure(self, request: Request, error: TinsmithError) -> Response:
        if request.method != "GET" or request.headers.get("accept") == "application/json":
            return await super().failure(request, error)
        if isinstance(error, AuthenticationError):
            here = request.scope["raw_path"].partition(b"?")[0] + b"?" + request.scope["query_string"]
            return RedirectResponse(f"/sign-in?{urlencode({'next': here.rstrip(b'?')})}", 303)
        about = {"code": status_of(error), "message": in_page_words(error.message)}
        if view := request.scope.get("view"):
            response: Response = await view.page("error.html", status_of(error), **about)
            return response
        return HTMLResponse(render("error.html", {"view": None, **about}), status_of(error))


async def not_found(request: Request, error: Exception) -> Response:
    """Answers with an HTML page for a browser, and with the API's JSON error for other clients."""
    if "text/html" not in request.headers.get("accept", ""):
        return await unrouted(request, error)
    message = f"there is no page {show(request.scope['path'])}"
    return HTMLResponse(render("error.html", {"view": None, "code": 404, "message": message}), 404, HEADERS)


def new_router() -> APIRouter:
    return APIRouter(route_class=SignedInRoute)
