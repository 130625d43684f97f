"""The names that `import tinsmith` offers."""

from . import types
from .clients.admin import AdminClient
from .clients.episodes import Episode
from .clients.jobs import JobClient
from .clients.recording import Recording
from .clients.rest import RestClient
from .clients.sampling import SamplingClient
from .clients.service import ServiceClient
from .clients.training import TrainingClient
from .datums import (
    chat_prompt,
    datum_from_messages,
    datums_from_messages,
    datums_from_samples,
    group_advantages,
    message_from_sample,
    segments_from_messages,
)
from .errors import (
    APIConnectionError,
    APITimeoutError,
    AuthenticationError,
    BadRequestError,
    ConflictError,
    EpisodeLostError,
    InternalServerError,
    NotFoundError,
    PermissionDeniedError,
    QuotaExceededError,
    RateLimitError,
    RequestCancelledError,
    RequestFailedError,
    TinkerError,
    TinsmithError,
)
from .futures import APIFuture
from .types import *  # noqa: F403

__all__ = [
    "APIConnectionError",
    "APIFuture",
    "APITimeoutError",
    "AdminClient",
    "AuthenticationError",
    "BadRequestError",
    "ConflictError",
    "Episode",
    "EpisodeLostError",
    "InternalServerError",
    "JobClient",
    "NotFoundError",
    "PermissionDeniedError",
    "QuotaExceededError",
    "RateLimitError",
    "Recording",
    "RequestCancelledError",
    "RequestFailedError",
    "RestClient",
    "SamplingClient",
    "ServiceClient",
    "TinkerError",
    "TinsmithError",
    "TrainingClient",
    "chat_prompt",
    "datum_from_messages",
    "datums_from_messages",
    "datums_from_samples",
    "group_advantages",
    "message_from_sample",
    "segments_from_messages",
    "types",
]
__all__ += types.__all__
