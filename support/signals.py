"""The signals that stop a run: Ctrl-C, a scheduler's pre-emption or warning, and a closed terminal."""

import signal
import threading
from typing import Any, Self

from support.errors import Interrupted


class StopSignals:
    """Inside this context a stop signal raises Interrupted or, while `is_deferred`, only sets `signal_number`."""

    def __init__(self) -> None:
        self.is_deferred = False
        self.signal_number = 0
        self.previous_handlers: dict[int, Any] = {}

    def handle_signal(self, signal_number: int, _: object) -> None:
        self.signal_number = signal_number
        if not self.is_deferred:
            raise Interrupted(signal_number, "interrupted")

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # only that thread can set handlers
            return self
        for name in {"SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"} & vars(signal).keys():  # Windows has the first two
            number = getattr(signal, name)
            is_under_nohup = name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                self.previous_handlers[number] = signal.signal(number, self.handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)
