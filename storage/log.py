"""A run's log.jsonl, which has a line for each step, and the progress display that shows the same values."""

import json
import math
from pathlib import Path

import torch
from torch import Tensor

from support.config import Config
from support.distributed import get_device, get_rank
from support.filesystem import convert_write_errors
from support.progress import Progress

FLUSH_INTERVALS = {"cpu": 1, "cuda": 10}  # in steps; reading a loss waits for all work queued on a GPU
STEP_FIELDS = ("domain", "epoch", "step", "lr")  # a line's other keys are the loss terms


class TrainingLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.byte_count = 0  # the length of the file up to the last flushed step
        self.pending_steps: list[tuple[int, float, dict[str, Tensor]]] = []  # the arguments of append_step
        self.progress: Progress | None = None

    def begin_domain(self, domain: str, config: Config, steps_per_epoch: int, step_count: int) -> None:
        """Start the display of `domain`, of which `step_count` steps are finished."""
        self.domain = domain
        self.epoch_count = config.epochs
        self.steps_per_epoch = steps_per_epoch
        self.progress = Progress(config.epochs * steps_per_epoch, step_count, config.batch_size)

    def describe_position(self, step_count: int) -> str:
        """Name the step that follows `step_count` finished ones."""
        epoch_index, batch_index = divmod(step_count, self.steps_per_epoch)
        if epoch_index == self.epoch_count:
            return f"{self.domain} after its last epoch"
        return f"{self.domain} at epoch {epoch_index + 1}, step {batch_index + 1}"

    def append_step(self, step_number: int, lr: float, terms: dict[str, Tensor]) -> None:
        """Log a finished step. `step_number` counts from 1 in each domain."""
        self.pending_steps.append((step_number, lr, {name: term.detach() for name, term in terms.items()}))
        if step_number % self.steps_per_epoch == 0 or len(self.pending_steps) >= FLUSH_INTERVALS[get_device().type]:
            self.flush_steps()

    def flush_steps(self) -> None:
        """Copy the loss terms to the host in one transfer and write them. A non-finite one is a FloatingPointError."""
        values = iter(torch.stack([term for *_, terms in self.pending_steps for term in terms.values()]).tolist())
        lines = []
        for step_number, lr, terms in self.pending_steps:
            loss_values = {name: next(values) for name in terms}
            for name, value in loss_values.items():
                if not math.isfinite(value):
                    raise FloatingPointError(f"the {name} loss is {value} at step {step_number} of {self.domain}")
            epoch = math.ceil(step_number / self.steps_per_epoch)
            step_fields = dict(zip(STEP_FIELDS, (self.domain, epoch, step_number, lr), strict=True))
            lines.append(json.dumps(step_fields | loss_values) + "\n")
        self.pending_steps.clear()
        self.write_text("".join(lines))

        assert self.progress
        description = f"{self.domain} epoch {epoch}/{self.epoch_count}"
        details = ", ".join(f"{name} {value:.4g}" for name, value in loss_values.items())
        self.progress.update(step_number, description, details, force_line=step_number % self.steps_per_epoch == 0)

    def write_text(self, text: str) -> None:
        """Append `text`, replacing any lines that a killed run wrote after its last save."""
        if get_rank() == 0:
            with convert_write_errors(self.path), self.path.open("ab") as file:
                end = file.truncate(self.byte_count) if file.tell() > self.byte_count else file.tell()
                self.byte_count = end + file.write(text.encode())

    def close_display(self) -> None:
        if self.progress:
            self.progress.close()
