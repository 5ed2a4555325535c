"""Errors that the user can correct."""


class UserError(Exception):
    """Invalid input. The message names the file or flag, and the remedy."""


class MissingDataError(UserError):
    """An annotation file or an image does not exist."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the command."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(f"{message}: repeat the command to resume")
        self.exit_code = 128 + signal_number


def get_first_line(error: BaseException) -> str:
    """Return the reason in a library's exception."""
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]


def describe_exit(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit code for a UserError, an OSError or a KeyboardInterrupt."""
    if isinstance(error, KeyboardInterrupt):
        return str(error) or "interrupted", getattr(error, "exit_code", 130)
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}", 1
    return f"error: {error}", 1
