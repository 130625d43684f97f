"""What a caller is told when something unplanned goes wrong."""

import functools
import logging
import time

from tinsmith.errors import APIConnectionError, BadRequestError, InternalServerError, NotFoundError, TinsmithError
from tinsmith.v1.common_pb2 import ErrorCode
from tinsmith_store.database.outage import STORAGE_ERRORS, cause_of

logger = logging.getLogger(__name__)

QUIET_SECONDS = 10
PASSING_ERRORS = (APIConnectionError, *STORAGE_ERRORS)
FAILURE_SECONDS = 24 * 3600
"""How long a failure counts as recent. Its record is kept this long, but an operation's goes with the journal."""
WITHHELD = "only its tenant is told why"
"""What an operator reads in place of another tenant's error message, which can quote that tenant's data."""


class ContextLengthError(BadRequestError):
    """A prompt, or a prompt and the tokens that it asks for, does not fit the model's context."""


class SampleLostError(NotFoundError):
    """The service no longer has the sample, so its request must be sent again."""


def code_name(code: int) -> str:
    return ErrorCode.Name(ErrorCode.ValueType(code)).removeprefix("ERROR_CODE_").lower()


def public_error(error: Exception) -> TinsmithError:
    if isinstance(error, TinsmithError):
        return error
    if isinstance(error, STORAGE_ERRORS):
        # An outage or a full disk may pass, and nothing was acknowledged, so clients retry.
        cause = cause_of(error)
        _log_outage(cause, int(time.time()) // QUIET_SECONDS)
        # The database's error text may name hosts and users, and this caller may not even have a key.
        what = f"storage: {cause}" if isinstance(error, OSError) else "database"
        return APIConnectionError(f"waiting for the service's {what}")
    logger.error("a request failed", exc_info=error)
    return InternalServerError(f"the service failed with {type(error).__name__}; its log has the details")


@functools.lru_cache(16)
def _log_outage(cause: str, period: int) -> None:
    """Cached, so that thousands of retrying clients produce one log line per cause and period."""
    logger.warning("requests wait for storage: %s", cause)
