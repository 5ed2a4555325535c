"""Progress on stderr of rank 0: a bar in a terminal, and otherwise a line every minute."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from tqdm import tqdm

from support.distributed import get_rank

LINE_INTERVAL_SECONDS = 50  # checked between steps, so under 60 to print at least one line a minute


class Progress:
    """The progress of `total` steps, of which `initial` are finished."""

    def __init__(self, total: int, initial: int = 0, batch_size: int | None = None) -> None:
        self.total = total
        self.initial = initial
        self.batch_size = batch_size
        self.start_time = time.monotonic()
        self.line_time = self.start_time
        self.prints_lines = get_rank() == 0 and not sys.stderr.isatty()
        has_bar = get_rank() == 0 and sys.stderr.isatty()
        self.bar = tqdm(total=total, initial=initial, leave=False, disable=not has_bar)

    def update(self, step_count: int, description: str, details: str = "", force_line: bool = False) -> None:
        """Show that `step_count` steps are finished."""
        self.bar.set_description(description, refresh=False)
        self.bar.set_postfix_str(details, refresh=False)
        self.bar.update(step_count - self.bar.n)
        if not self.prints_lines or not (force_line or time.monotonic() - self.line_time >= LINE_INTERVAL_SECONDS):
            return
        self.line_time = time.monotonic()
        step_seconds = max(self.line_time - self.start_time, 1e-9) / (step_count - self.initial)
        speed = f"{self.batch_size / step_seconds:.1f} samples/s" if self.batch_size else ""
        time_left = f"{tqdm.format_interval(step_seconds * (self.total - step_count))} left"
        parts = [f"{description}: step {step_count}/{self.total}", details, speed, time_left]
        with suppress(OSError):  # a closed terminal or pipe must not prevent the save that follows its signal
            print(", ".join(filter(None, parts)), file=sys.stderr, flush=True)

    def close(self) -> None:
        self.bar.close()


def show_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    with closing(Progress(total)) as progress:
        for step_count, item in enumerate(items, start=1):
            yield item
            progress.update(step_count, description)
