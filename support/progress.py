"""Progress on stderr of rank 0: a bar in a terminal, and otherwise a line every minute."""

import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from support.distributed import get_rank

LINE_INTERVAL_SECONDS = 50  # checked between steps, so under 60 to print at least one line a minute


class Progress:
    """The progress of one pass of `total` steps, of which `initial` are finished."""

    def __init__(self, description: str, total: int, initial: int = 0, batch_size: int | None = None) -> None:
        self.description = description
        self.total = total
        self.initial = initial
        self.batch_size = batch_size
        self.step_count = initial
        self.details = ""
        self.start_time = time.monotonic()
        self.line_time = self.start_time
        self.prints_lines = get_rank() == 0 and not sys.stderr.isatty()
        has_bar = get_rank() == 0 and sys.stderr.isatty()
        self.bar = tqdm(desc=description, total=total, initial=initial, leave=False, disable=not has_bar)

    def advance(self, step_count: int = 1, details: str = "") -> None:
        self.step_count += step_count
        self.details = details
        self.bar.set_postfix_str(details, refresh=False)
        self.bar.update(step_count)
        if time.monotonic() - self.line_time >= LINE_INTERVAL_SECONDS and self.step_count < self.total:
            self.print_line()

    def print_line(self) -> None:
        self.line_time = time.monotonic()
        if not self.prints_lines or self.step_count == self.initial:
            return
        step_seconds = max(self.line_time - self.start_time, 1e-9) / (self.step_count - self.initial)
        parts = [f"{self.description}: step {self.step_count}/{self.total}", self.details]
        if self.batch_size:
            parts.append(f"{self.batch_size / step_seconds:.1f} samples/s")
        parts.append(self.format_time_left(step_seconds))
        print(", ".join(filter(None, parts)), file=sys.stderr, flush=True)

    def format_time_left(self, step_seconds: float) -> str:
        return f"{tqdm.format_interval(step_seconds * (self.total - self.step_count))} left"

    def close(self) -> None:
        self.bar.close()


class EpochProgress(Progress):
    """The progress of one epoch. Its lines count the time left to the end of the domain."""

    remaining_epoch_count = 0

    def format_time_left(self, step_seconds: float) -> str:
        remaining_step_count = (1 + self.remaining_epoch_count) * self.total - self.step_count
        return f"{tqdm.format_interval(step_seconds * remaining_step_count)} left in this domain"


def show_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    progress = Progress(description, total)
    try:
        for item in items:
            yield item
            progress.advance()
    finally:
        progress.close()
