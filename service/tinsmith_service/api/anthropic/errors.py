"""Errors in Anthropic's shape."""

from typing import Literal

from typing_extensions import TypedDict

from tinsmith.errors import TinsmithError

from ...core.errors import ContextLengthError
from ..failures import status_of

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicError(TypedDict):
    type: str
    message: str


class AnthropicFailure(TypedDict):
    type: Literal["error"]
    error: AnthropicError


def describe(error: TinsmithError) -> AnthropicFailure:
    # Anthropic has no code for a full context, so agents look for these words.
    message = f"prompt is too long: {error.message}" if isinstance(error, ContextLengthError) else error.message
    return {
        "type": "error",
        "error": {"type": _TYPES.get(status_of(error), "invalid_request_error"), "message": message},
    }
