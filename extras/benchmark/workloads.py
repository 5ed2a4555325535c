"""The workloads of extras.benchmark, for this project and for stock transformers. Each `time_*` returns seconds."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

import evaluate
import train
from data import Samples, build_samples, read_splits
from extras import train_simple
from extras.benchmark.stock import StockBatch, StockDataset, StockTrainer
from extras.stock_vilt import load_stock_vilt
from model import VQAModel, load_backbone
from storage.run import Run
from storage.startup import prepare_samples, read_run_splits
from support.config import Config
from support.distributed import get_device, shard_batches, shard_for_inference
from support.flags import parse_config
from support.loader import get_cache_bytes

EPOCH_COUNT = 10
OLD_ANSWERS = [str(index) for index in range(1000)]
PRELOADED_BATCH_COUNT = 4


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


class TimedRun(Run):
    """Records the training time at each save, which includes the end of each epoch."""

    def __init__(self, args: Config) -> None:
        super().__init__(args)
        self.seconds_by_step_count: dict[int, float] = {}

    def save_progress(self, step: Any, optimizer: Any, step_count: int) -> None:
        super().save_progress(step, optimizer, step_count)
        self.seconds_by_step_count[step_count] = self.train_seconds


def add_old_head(student: VQAModel) -> VQAModel:
    torch.manual_seed(0)
    student.add_head("old", OLD_ANSWERS)
    return student


class Workloads:
    """The start of a second domain: a student with an old head, and the generated domain `photos`."""

    def __init__(self, options: argparse.Namespace, precision: str) -> None:
        self.options = options
        self.precision = precision
        self.sample_count = options.steps * options.batch_size
        self.preloaded_bytes = 0  # not counted as peak memory


class ProjectWorkloads(Workloads):
    """Training goes through train.py's own functions, with a run directory."""

    def load_student(self) -> VQAModel:
        return add_old_head(load_backbone(self.options.backbone, self.precision))

    def build_config(self, run_directory: str, sample_count: int, epoch_count: int) -> Config:
        options = self.options
        flags = ["--order", "photos", "--data", options.directory, "--backbone", options.backbone]
        flags += ["--out", run_directory, "--precision", self.precision, "--train-limit", sample_count]
        flags += ["--batch-size", options.batch_size, "--workers", options.workers, "--compile", options.compile]
        return parse_config([*map(str, flags), "--epochs", str(epoch_count)], train.Step)

    def load_samples(self, student: VQAModel, split_name: str) -> Samples:
        split = read_splits(self.options.directory / "photos", split_name, self.sample_count)[split_name]
        cache_bytes = get_cache_bytes(None) if split_name == "train" else 0
        return build_samples(split, student.processor, self.options.workers, cache_bytes)

    def compute_first_loss(self, perturb: Callable[[torch.nn.Module], None]) -> float:
        student = self.load_student()
        samples = self.load_samples(student, "train")
        step = train.build_step(student, samples, parse_config([], train.Step), {})
        train.run_teacher(step)
        perturb(student)
        with torch.no_grad():
            return float(sum(step(next(samples.iterate_batches([torch.arange(self.options.batch_size)]))).values()))

    def time_training(self) -> float:
        """One step, after a first epoch has compiled, run the teacher and filled the image cache."""
        epoch_count = 1 + self.options.timed_epochs
        run = self.run_domain(self.sample_count, epoch_count)
        end_times = [run.seconds_by_step_count[epoch * self.options.steps] for epoch in range(1, epoch_count + 1)]
        return median(end - start for start, end in itertools.pairwise(end_times)) / self.options.steps

    def time_stage(self) -> float:
        """A whole domain: image verification, compilation, the teacher, ten epochs, their saves, and evaluation."""
        return measure_seconds(lambda: self.run_domain(self.options.train_limit, EPOCH_COUNT, evaluates=True))

    def run_domain(self, sample_count: int, epoch_count: int, evaluates: bool = False) -> TimedRun:
        with (
            tempfile.TemporaryDirectory(dir=self.options.directory) as run_directory,
            TimedRun(self.build_config(run_directory, sample_count, epoch_count)) as run,
        ):
            splits = read_run_splits(run)
            student = run.load_model()
            train_splits, test_splits = prepare_samples(run, student, splits)
            step = train.build_step(add_old_head(student), train_splits["photos"], run.args, {})
            train.run_teacher(step)
            train.train_epochs(step, run)
            if evaluates:
                evaluate.compute_accuracy(student, test_splits["test"][0])
        return run

    def time_loading(self) -> float:
        samples = self.load_samples(self.load_student(), "test")
        batch_indices = shard_for_inference(torch.arange(len(samples)), self.options.batch_size)
        return measure_seconds(lambda: sum(1 for _ in samples.iterate_batches(batch_indices)))

    def time_evaluation(self) -> float:
        student = self.load_student()
        samples = self.load_samples(student, "test")
        student.add_head("photos", samples.answers)
        return measure_seconds(lambda: evaluate.compute_accuracy(student, samples))

    def time_teacher(self) -> float:
        student = self.load_student()
        teacher = train.Teacher(student, self.load_samples(student, "train"), Config.tau_max)
        return measure_seconds(teacher.compute_features) + measure_seconds(teacher.compute_temperatures)


class StockWorkloads(Workloads):
    def build_stock(self) -> StockTrainer:
        vilt, self.processor = load_stock_vilt(self.options.backbone)
        student = train_simple.Model(vilt).to(get_device())
        torch.manual_seed(0)  # the head of add_old_head
        student.add_head(OLD_ANSWERS)
        return StockTrainer(student, ["0", "1"], self.precision)

    def iterate_batches(self, split_name: str, sample_count: int) -> Iterator[StockBatch]:
        split = read_splits(self.options.directory / "photos", split_name, sample_count)[split_name]
        batch_indices = shard_batches(torch.arange(len(split.records)), self.options.batch_size)
        return StockDataset(split, self.processor).iterate_batches(batch_indices, self.options.workers)

    def compute_first_loss(self, perturb: Callable[[torch.nn.Module], None]) -> float:
        stock = self.build_stock()
        perturb(stock.student)
        with torch.no_grad():
            return float(stock.compute_loss(*next(self.iterate_batches("train", self.sample_count))))

    def time_training(self) -> float:
        """One step, after a warm-up, on batches that are already on the device."""
        stock = self.build_stock()
        batches = list(itertools.islice(self.iterate_batches("train", self.sample_count), PRELOADED_BATCH_COUNT))
        self.preloaded_bytes = sum(tensor.nbytes for batch, _ in batches for tensor in batch.values())
        stock.train_batches(batches[:2])
        epoch_seconds = [
            measure_seconds(lambda: stock.train_batches(batches)) for _ in range(self.options.timed_epochs)
        ]
        return median(epoch_seconds) / len(batches)

    def time_stage(self) -> float:
        """Every epoch is the same work, so --stock-epochs of the ten are timed and scaled. Each ends with a save."""
        start_time = time.perf_counter()
        stock = self.build_stock()
        stock.count_correct(self.iterate_batches("test", self.sample_count))  # first, so that it warms up
        fixed_seconds = time.perf_counter() - start_time

        def run_epoch() -> None:
            stock.train_batches(self.iterate_batches("train", self.options.train_limit))
            state = {"model": stock.student.state_dict(), "optimizer": stock.optimizer.state_dict()}
            torch.save(state, Path(self.options.directory, "stock.pt"))

        epoch_seconds = [measure_seconds(run_epoch) for _ in range(self.options.stock_epochs)]
        return fixed_seconds + sum(epoch_seconds) + epoch_seconds[-1] * (EPOCH_COUNT - len(epoch_seconds))

    def time_loading(self) -> float:
        self.build_stock()
        batches = self.iterate_batches("test", self.sample_count)
        return measure_seconds(lambda: sum(1 for _ in batches))

    def time_evaluation(self) -> float:
        stock = self.build_stock()
        batches = self.iterate_batches("test", self.sample_count)
        return measure_seconds(lambda: stock.count_correct(batches))

    def time_teacher(self) -> float:
        stock = self.build_stock()
        batches = self.iterate_batches("train", self.sample_count)
        return measure_seconds(lambda: [stock.compute_temperatures(batch) for batch, _ in batches])
