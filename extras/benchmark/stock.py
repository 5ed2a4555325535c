"""What the benchmark compares with: the SCD of train_simple.py, with a DataLoader and optionally in bf16."""

import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import losses
from data import Split, assign_labels
from extras import train_simple
from support.config import Config
from support.distributed import get_device

StockBatch = tuple[Any, Tensor]  # the processor's output, and the labels


class StockDataset(Dataset[tuple[dict[str, Tensor], Tensor]]):
    """Each item is a whole batch."""

    def __init__(self, split: Split, processor: Any) -> None:
        self.split = split
        self.processor = processor
        _, self.labels = assign_labels(split.votes)

    def __getitem__(self, sample_indices: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        return dict(train_simple.load_batch(self.processor, self.split, sample_indices)), self.labels[sample_indices]

    def iterate_batches(self, batch_indices: Sequence[Tensor], worker_count: int) -> Iterator[StockBatch]:
        device = get_device()
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=batch_indices,
            num_workers=worker_count,
            pin_memory=device.type == "cuda",
            multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,  # the fastest start
        )
        for inputs, labels in loader:
            batch = transformers.BatchEncoding(inputs).to(device, non_blocking=True)
            yield batch, labels.to(device, non_blocking=True)


class StockTrainer:
    """The passes of a second domain. `student` has the first domain's head, and gets one for `answers`."""

    def __init__(self, student: train_simple.Model, answers: list[str], precision: str) -> None:
        self.student = student
        self.teacher = copy.deepcopy(student).requires_grad_(False).eval()
        train_simple.seed_generator(Config.seed, 1, 0)
        student.add_head(answers)
        self.autocast = torch.autocast(get_device().type, torch.bfloat16, enabled=precision == "bf16")
        self.optimizer = torch.optim.AdamW(student.parameters(), lr=Config.lr)

    def compute_temperatures(self, batch: Any) -> tuple[Tensor, Tensor]:
        with self.autocast:
            return losses.self_critical_temperatures(*train_simple.run_teacher(self.teacher, batch))

    def compute_loss(self, batch: Any, labels: Tensor) -> Tensor:
        with self.autocast:
            terms = train_simple.compute_terms(self.student, self.teacher, batch, labels, Config.top_k)
        return torch.stack(list(terms.values())).sum()

    def train_batches(self, batches: Iterable[StockBatch]) -> None:
        for batch, labels in batches:
            self.compute_loss(batch, labels).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def count_correct(self, batches: Iterable[StockBatch]) -> int:
        correct_count = 0
        for batch, labels in batches:
            with self.autocast:
                logits = self.student.heads[-1](self.student(batch, batch.pixel_values))
            correct_count += int((logits.argmax(dim=1) == labels).sum())
        return correct_count
