"""Errors as one line and an exit code, which scripts can tell apart."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from .. import errors
from ..protocol.wire import printable
from ..systems.terminal import is_broken_pipe

INTERRUPTED = 130
_CODES: dict[type[BaseException], int] = {
    errors.BadRequestError: 2,
    errors.AuthenticationError: 3,
    errors.PermissionDeniedError: 3,
    errors.NotFoundError: 4,
    errors.ConflictError: 5,
    errors.QuotaExceededError: 6,
    errors.APIConnectionError: 7,
}


@contextmanager
def without_traceback() -> Iterator[None]:
    try:
        yield
    except (errors.TinsmithError, OSError) as error:
        if isinstance(error, OSError) and is_broken_pipe(error):
            raise BrokenPipeError(errno.EPIPE, error.strerror) from None  # click ends quietly, as `| head` expects.
        failure = click.ClickException("\n".join(map(printable, str(error).split("\n"))))
        failure.exit_code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), 1)  # type: ignore[misc]
        raise failure from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(INTERRUPTED) from None


@contextmanager
def leaving_at_once() -> Iterator[None]:
    """Exit at once on Ctrl-C. A normal exit would wait for reward functions and episodes that are still running."""
    try:
        yield
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)
