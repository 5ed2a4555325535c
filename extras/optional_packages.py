"""Import a package that only some extras need."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_package(name: str) -> Iterator[None]:
    """Exit with the install command if the block cannot import the optional package `name`."""
    try:
        yield
    except ImportError:
        sys.exit(f"error: this command needs {name}: pip install {name}")
