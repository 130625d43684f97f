"""The errors of the SDK. The service raises the same classes, and the wire carries their codes."""

from typing import ClassVar

import grpc

from .v1 import common_pb2 as pb


class TinsmithError(Exception):
    """The base of every error that Tinsmith raises."""

    code: ClassVar[pb.ErrorCode.ValueType] = pb.ERROR_CODE_INTERNAL
    status: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.request_id = request_id
        """The id of the operation that failed, if it was one."""

    def to_proto(self) -> pb.Error:
        return pb.Error(code=self.code, message=self.message)


class BadRequestError(TinsmithError, ValueError):
    """The input was refused. The message names the datum, the field, the value and the limit."""

    code, status = pb.ERROR_CODE_BAD_REQUEST, grpc.StatusCode.INVALID_ARGUMENT


class AuthenticationError(TinsmithError):
    """The API key is missing, unknown, expired or revoked."""

    code, status = pb.ERROR_CODE_AUTHENTICATION, grpc.StatusCode.UNAUTHENTICATED


class PermissionDeniedError(TinsmithError):
    """The key is valid, but its role does not allow the call."""

    code, status = pb.ERROR_CODE_PERMISSION_DENIED, grpc.StatusCode.PERMISSION_DENIED


class NotFoundError(TinsmithError):
    """No such model, run, checkpoint or sampler exists for this tenant."""

    code, status = pb.ERROR_CODE_NOT_FOUND, grpc.StatusCode.NOT_FOUND


class ConflictError(TinsmithError):
    """A name is taken, or a newer client has attached to the run."""

    code, status = pb.ERROR_CODE_CONFLICT, grpc.StatusCode.ALREADY_EXISTS


class RequestFailedError(TinsmithError):
    """The request was accepted but could not be carried out, as with a gradient that is not finite."""

    code, status = pb.ERROR_CODE_REQUEST_FAILED, grpc.StatusCode.FAILED_PRECONDITION


class RequestCancelledError(RequestFailedError):
    """The call was cancelled, and had no effect."""

    code = pb.ERROR_CODE_CANCELLED


class EpisodeLostError(RequestFailedError):
    """An episode's record is incomplete or gone, so none of it can be trained on."""


class QuotaExceededError(TinsmithError):
    """One of the tenant's quotas has no room for the request."""

    code, status = pb.ERROR_CODE_QUOTA_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED

    def __init__(
        self, message: str, request_id: str | None = None, *, limit: int = 0, retry_after: float | None = None
    ) -> None:
        super().__init__(message, request_id)
        self.limit = limit
        self.retry_after = retry_after
        """Seconds until there may be room, or None if waiting will not make any."""

    def to_proto(self) -> pb.Error:
        return pb.Error(code=self.code, message=self.message, limit=self.limit, retry_after_seconds=self.retry_after)


class RateLimitError(QuotaExceededError):
    """Too much at once. The SDK waits and sends the request again."""

    code = pb.ERROR_CODE_RATE_LIMITED


class APIConnectionError(TinsmithError, ConnectionError):
    """The service stayed out of reach, or unable to answer, through every retry."""

    code, status = pb.ERROR_CODE_UNAVAILABLE, grpc.StatusCode.UNAVAILABLE


class InternalServerError(TinsmithError):
    """The fault is the service's; its log says more."""


class APITimeoutError(TinsmithError, TimeoutError):
    """A future was not done in time. The work goes on, and the message says what it waits for."""


TinkerError = TinsmithError

_SENT: tuple[type[TinsmithError], ...] = (
    BadRequestError,
    AuthenticationError,
    PermissionDeniedError,
    NotFoundError,
    ConflictError,
    RequestFailedError,
    RequestCancelledError,
    QuotaExceededError,
    RateLimitError,
    APIConnectionError,
)


def from_proto(error: pb.Error, request_id: str | None = None) -> TinsmithError:
    kind = next((kind for kind in _SENT if kind.code == error.code), InternalServerError)
    if issubclass(kind, QuotaExceededError):
        retry_after = error.retry_after_seconds if error.HasField("retry_after_seconds") else None
        return kind(error.message, request_id, limit=error.limit, retry_after=retry_after)
    return kind(error.message, request_id)


def from_status(status: grpc.StatusCode, message: str) -> TinsmithError:
    if status == grpc.StatusCode.RESOURCE_EXHAUSTED:  # gRPC's own refusal of an oversized message.
        return BadRequestError(message)
    return next((kind for kind in _SENT if kind.status == status), InternalServerError)(message)
