"""What every command's `main` needs."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support.errors import UserError, describe_exit


def build_parser(description: str | None, **options: Any) -> argparse.ArgumentParser:
    formatter_class = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter_class, **options)


@contextmanager
def run_command() -> Iterator[None]:
    """The context of a command's `main`. A user error prints `error: ...` without a traceback, and exits with 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # escapes the characters that its encoding lacks
    try:
        yield
    except (UserError, OSError, KeyboardInterrupt) as error:
        message, exit_code = describe_exit(error)
        print(message, file=sys.stderr)
        sys.exit(exit_code)


def get_extra_command(name: str) -> str:
    """Return the command that runs extras.<name>, in a clone or in the installed package."""
    is_installed = Path(__file__).parents[1].name == "scd_vqa"
    return f"python -m scd_vqa {name}" if is_installed else f"python -m extras.{name}"
