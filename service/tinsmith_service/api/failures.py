"""Maps an error to an HTTP status, headers and body."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tinsmith import errors
from tinsmith.errors import BadRequestError, QuotaExceededError, TinsmithError
from tinsmith.protocol.wire import show

from ..core.errors import SampleLostError, code_name

MAX_FIELD_LENGTH = 200

_STATUSES: dict[type[TinsmithError], int] = {
    errors.BadRequestError: 400,
    errors.AuthenticationError: 401,
    errors.PermissionDeniedError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    SampleLostError: 410,
    errors.RequestFailedError: 422,
    errors.QuotaExceededError: 429,
    errors.TinsmithError: 500,
    errors.APIConnectionError: 503,
}


class FieldError(BadRequestError):
    """One field of a JSON body is at fault."""

    def __init__(self, message: str, field: str, fault: Literal["unknown", "missing", "invalid"]) -> None:
        super().__init__(message)
        self.field, self.fault = field, fault


def name_the_field(error: RequestValidationError) -> FieldError:
    first = max(error.errors()[:20], key=lambda each: len(each["loc"]))  # Of a union, the branch that got furthest.
    place, *steps = first["loc"]
    path = _within(error.body, steps, first["type"] == "missing") if place == "body" and error.body else steps
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    shown, field = show(field) if field else "the body", field[:MAX_FIELD_LENGTH]
    if first["type"] == "extra_forbidden":
        return FieldError(f"unknown field {shown}", field, "unknown")
    if first["type"] == "missing":
        return FieldError(f"{shown} is missing", field, "missing")
    reason = first["msg"].removeprefix("Value error, ")
    return FieldError(f"{shown} is {show(first['input'])}: {reason[:1].lower()}{reason[1:500]}", field, "invalid")


def _within(value: Any, steps: list[str | int], is_missing: bool) -> Iterator[str | int]:
    """The steps that lead through the body. Pydantic's path also names the branches that it took in unions."""
    for count, step in enumerate(steps, 1):
        is_last = count == len(steps)
        if isinstance(value, list) and isinstance(step, int):
            found = step < len(value)
        else:
            found = isinstance(value, dict) and step in value and (is_last or value.get("type") != step)
        if found or (is_last and is_missing):
            yield step
            value = value[step] if found else None


def status_of(error: TinsmithError) -> int:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def error_headers(error: TinsmithError) -> dict[str, str]:
    if isinstance(error, QuotaExceededError) and error.retry_after is not None:
        return {"Retry-After": str(math.ceil(error.retry_after))}
    return {"WWW-Authenticate": "Bearer"} if isinstance(error, errors.AuthenticationError) else {}


def describe_error(error: TinsmithError) -> dict[str, Any]:
    described = {"code": code_name(error.code), "message": error.message}
    if isinstance(error, QuotaExceededError):
        return described | {"limit": error.limit, "retry_after_seconds": error.retry_after}
    return described


async def unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    kind = errors.NotFoundError if error.status_code == 404 else BadRequestError
    described = describe_error(
        kind(f"{error.detail.lower()}: {request.method} {show(request.scope['path'])}; see /docs")
    )
    return JSONResponse({"error": described}, error.status_code, error.headers)
