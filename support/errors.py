"""Errors that the user can correct, and how a command reports them."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Invalid input. The message names the file or flag, and the remedy."""


class MissingDataError(UserError):
    """An annotation file or an image does not exist."""


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped the command."""

    def __init__(self, signal_number: int, message: str = "interrupted") -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def describe_exit(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit code for a UserError, an OSError or a KeyboardInterrupt."""
    if isinstance(error, KeyboardInterrupt):
        return str(error) or "interrupted", getattr(error, "exit_code", 130)
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}", 1
    return f"error: {error}", 1


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Run a command's `main`. A user error prints `error: ...` without a traceback, and exits with 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for characters that stdout's encoding lacks
    try:
        yield
    except (UserError, OSError, KeyboardInterrupt) as error:
        message, exit_code = describe_exit(error)
        print(message, file=sys.stderr)
        sys.exit(exit_code)
