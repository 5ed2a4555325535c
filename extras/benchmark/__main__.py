"""Time this code against stock transformers (stock.py), at ViLT-B/32's size, on generated JPEGs.

The two alternate. Each trial is a new process with an empty compilation cache, so its peak memory is its own.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from extras.benchmark.trials import WORKLOAD_METHODS, run_benchmark
from extras.benchmark.workloads import EPOCH_COUNT
from support.command import build_parser, run_command
from support.distributed import resolve_precision
from support.errors import UserError
from support.loader import get_default_worker_count
from support.markdown import format_markdown_table


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = build_parser(__doc__)
    add = parser.add_argument
    add(
        "--work", nargs="+", choices=WORKLOAD_METHODS, default=list(WORKLOAD_METHODS)[1:], help="default: all but stage"
    )
    add("--precision", nargs="+", choices=["fp32", "bf16"], default=[resolve_precision("auto")])
    add("--batch-size", type=int, default=32 if has_gpu else 16)
    add("--steps", type=int, default=100 if has_gpu else 2, help="batches in an epoch, and in each other pass")
    add("--timed-epochs", type=int, default=3 if has_gpu else 1, help="warm epochs of `training`")
    add("--train-limit", type=int, help="samples of `stage`, a ten-epoch domain (default: --steps batches)")
    add("--stock-epochs", type=int, default=EPOCH_COUNT, help="stock's epochs of `stage` to run; the rest are scaled")
    add("--rounds", type=int, default=2, help="trials of each implementation")
    add("--workers", type=int, default=get_default_worker_count(), help="loader workers of both implementations")
    add("--compile", choices=["on", "off"], default="off", help="as in train.py")
    add("--backbone", type=Path, help="a ViLT directory (default: ViLT-B/32 with random weights)")
    options = parser.parse_args(argv)
    options.train_limit = options.train_limit or options.steps * options.batch_size
    if min(options.steps, options.rounds, options.timed_epochs, options.stock_epochs) < 1 or options.batch_size < 2:
        raise UserError("--steps, --rounds and the epoch counts must be at least 1, and --batch-size at least 2")
    if options.backbone and not options.backbone.is_dir():
        raise UserError(f"--backbone {options.backbone} is not a directory")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    with run_command(), tempfile.TemporaryDirectory() as temporary_directory:
        options = parse_options(argv)
        options.directory = Path(temporary_directory)
        options.backbone = options.backbone or options.directory / "backbone"
        device = (
            torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads"
        )
        print(f"{device}; torch {torch.__version__}; {options.steps} steps of {options.batch_size} samples", flush=True)
        print(format_markdown_table(run_benchmark(options)))


if __name__ == "__main__":
    main()
