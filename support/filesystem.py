"""Atomic writes and lock files."""

__lazy_modules__ = ["filelock"]  # printing stored results needs no lock

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

from support.errors import UserError, get_first_line


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Raise any failure inside the block as a UserError that names `path`."""
    try:
        yield
    except Exception as error:  # on a full disk, torch raises RuntimeError and tokenizers raises Exception
        reason = get_first_line(error)
        raise UserError(f"cannot write {path} ({reason}): check disk space and permissions, then repeat") from None


def get_partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path` if the block succeeds, and is deleted otherwise."""
    partial_path = get_partial_path(path)
    try:
        with partial_path.open("wb") as file:
            yield file
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Hold the lock file `path`. The operating system releases it when the process ends, however it ends."""
    path.open("ab").close()  # raises the errors that are not about locking
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)  # a soft lock outlives a killed process
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"another command is writing to {path.parent}: wait for it or use another directory. "
            f"If no command is running, delete {path}"
        ) from None
    except OSError:  # each file system without locks has its own error number
        print(f"the file system cannot lock {path}: continuing, so start no second command there", flush=True)
    try:
        yield
    finally:
        lock.release()
