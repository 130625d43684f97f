"""What a caller is told when something unplanned goes wrong."""

import logging

from sqlalchemy.exc import OperationalError

from tinsmith.errors import APIConnectionError, InternalServerError, TinsmithError

logger = logging.getLogger(__name__)


def public_error(error: Exception) -> TinsmithError:
    if isinstance(error, TinsmithError):
        return error
    logger.error("a request failed", exc_info=error)
    if isinstance(error, OperationalError | OSError):
        # A full disk or a locked database may pass, and nothing was acknowledged, so clients retry.
        cause = error.orig if isinstance(error, OperationalError) else error.strerror
        return APIConnectionError(f"waiting for the service's storage: {cause}")
    return InternalServerError(f"the service failed with {type(error).__name__}; its log has the details")
