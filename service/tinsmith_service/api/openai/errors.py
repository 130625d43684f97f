"""Errors in OpenAI's shape, with OpenAI's codes where it has one for the case."""

from typing import NotRequired, cast

from typing_extensions import TypedDict

from tinsmith import errors

from ...core.errors import ContextLengthError
from ..failures import FieldError, describe_error, status_of

_CODES: dict[type, str] = {
    ContextLengthError: "context_length_exceeded",
    errors.AuthenticationError: "invalid_api_key",
    errors.NotFoundError: "model_not_found",
    errors.RateLimitError: "rate_limit_exceeded",
    errors.QuotaExceededError: "insufficient_quota",
}
_FAULTS = {"unknown": "unknown_parameter", "missing": "missing_required_parameter", "invalid": "invalid_value"}
_TYPES = {"rate_limit_exceeded": "rate_limit_error", "insufficient_quota": "insufficient_quota"}
_PARAMS = {"model_not_found": "model"}


class OpenAIError(TypedDict):
    """`param` names the field at fault, where that is known. A quota's error has its `limit`."""

    message: str
    type: str
    param: str | None
    code: str
    limit: NotRequired[int]
    retry_after_seconds: NotRequired[float | None]


class OpenAIFailure(TypedDict):
    error: OpenAIError


def describe(error: errors.TinsmithError) -> OpenAIError:
    own = describe_error(error)
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), own["code"])
    param = _PARAMS.get(code)
    if isinstance(error, FieldError):
        code, param = _FAULTS[error.fault], error.field or None
    kind = _TYPES.get(code, "server_error" if status_of(error) >= 500 else "invalid_request_error")
    return cast(OpenAIError, own | {"type": kind, "param": param, "code": code})
