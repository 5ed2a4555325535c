"""SIGINT (Ctrl-C) and SIGTERM (a scheduler's pre-emption)."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from support.errors import Interrupted


def raise_interrupted(signal_number: int) -> None:
    raise Interrupted(signal_number, "interrupted: repeat the command to resume")


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Inside the block, either signal calls `handler` with its number. Only the main thread can set handlers."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {}
    for signal_number in (signal.SIGINT, signal.SIGTERM) if is_main_thread else ():
        previous_handlers[signal_number] = signal.signal(signal_number, lambda number, _: handler(number))
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
