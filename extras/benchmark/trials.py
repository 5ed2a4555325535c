"""The benchmark's inputs, and its trials: one new process for each implementation and round."""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image

from extras import toy
from extras.benchmark.workloads import ProjectWorkloads, StockWorkloads
from support.distributed import get_cpu_count
from support.errors import UserError

VILT_B32 = dict(hidden_size=768, num_hidden_layers=12, num_attention_heads=12, intermediate_size=3072)
VILT_B32 |= dict(image_size=384, patch_size=32, vocab_size=30522, shortest_edge=384)
IMAGE_SIZES = [(640, 480), (500, 375), (480, 320), (700, 400), (968, 1296), (500, 333), (375, 500), (612, 612)]
WORKLOAD_METHODS = {  # in execution order: `stage` must pay for compilation
    "stage": "time_stage",
    "training": "time_training",
    "loading": "time_loading",
    "evaluation": "time_evaluation",
    "teacher": "time_teacher",
}
PEAK_MEMORY = "peak memory"


def write_jpeg_record(domain_directory: Path, split: str, index: int) -> str:
    """Write a textured JPEG in a size of the paper's datasets. Returns its record, with a question of 4 to 20 words."""
    rng = np.random.default_rng([len(split), index])
    width, height = IMAGE_SIZES[rng.integers(len(IMAGE_SIZES))]
    texture = Image.fromarray(rng.integers(64, 192, (height // 8, width // 8, 3), dtype=np.uint8))
    texture.resize((width, height)).save(domain_directory / f"{split}{index}.jpg", quality=90)
    question = " ".join(rng.choice(list(toy.COLORS), rng.integers(4, 21)))
    return json.dumps({"image": f"{split}{index}.jpg", "question": question, "answer": index % 2}) + "\n"


def write_inputs(options: argparse.Namespace) -> None:
    domain_directory = options.directory / "photos"
    domain_directory.mkdir()
    sample_count = options.steps * options.batch_size
    train_count = max(sample_count, options.train_limit) if "stage" in options.work else sample_count
    with ThreadPoolExecutor(get_cpu_count()) as executor:
        for split, count in (("train", train_count), ("test", sample_count)):
            lines = executor.map(write_jpeg_record, [domain_directory] * count, [split] * count, range(count))
            (domain_directory / f"{split}.jsonl").write_text("".join(lines))
    if not options.backbone.exists():
        toy.write_backbone(options.backbone, **VILT_B32)


@torch.no_grad()
def perturb_student(student: torch.nn.Module) -> None:
    """Move the student away from the teacher, so that every term is nonzero."""
    torch.manual_seed(0)
    for parameter in student.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.01)


def check_loss_parity(options: argparse.Namespace) -> None:
    """Stop unless both implementations compute the same float32 loss on one batch."""
    one_batch = argparse.Namespace(**vars(options) | {"steps": 1, "workers": 0})
    stock_loss = StockWorkloads(one_batch, "fp32").compute_first_loss(perturb_student)
    project_loss = ProjectWorkloads(one_batch, "fp32").compute_first_loss(perturb_student)
    print(f"loss on one batch: stock {stock_loss:.5f}, ours {project_loss:.5f}", flush=True)
    if not abs(project_loss - stock_loss) < 1e-3 * stock_loss:
        raise UserError("the losses differ, so the two implementations are not doing the same work")


def prepare_benchmark(options: argparse.Namespace) -> None:
    write_inputs(options)
    check_loss_parity(options)


def run_trial(options: argparse.Namespace, precision: str, is_stock: bool) -> dict[str, float]:
    """Return each workload's seconds, and the peak gigabytes on the training device."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=options.directory)
    workloads = (StockWorkloads if is_stock else ProjectWorkloads)(options, precision)
    measurements = {}
    for workload, method_name in WORKLOAD_METHODS.items():
        if workload in options.work:
            with contextlib.redirect_stdout(io.StringIO()):
                measurements[workload] = getattr(workloads, method_name)()
            print(f"{'stock' if is_stock else 'ours'} {workload}: {measurements[workload]:.4g} s", file=sys.stderr)
    if torch.cuda.is_available():
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return measurements | {PEAK_MEMORY: (peak_bytes - workloads.preloaded_bytes) / 1e9}


def run_in_subprocess(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def format_row(name: str, precision: str, stock_values: Sequence[float], project_values: Sequence[float]) -> list[str]:
    """The ratio is stock's time over ours, or our memory over stock's."""
    is_memory = name == PEAK_MEMORY
    pairs = zip(stock_values, project_values, strict=True)
    ratios = [project / stock if is_memory else stock / project for stock, project in pairs]
    medians = [f"{median(values):.4g} {'GB' if is_memory else 's'}" for values in (stock_values, project_values)]
    return [f"{name}, {precision}", *medians, f"{median(ratios):.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}"]


def run_benchmark(options: argparse.Namespace) -> list[list[str]]:
    run_in_subprocess(prepare_benchmark, options)
    rows = [["Work", "Stock", "Ours", "Ratio", "Range over rounds"]]
    for precision in options.precision:
        trials = [
            run_in_subprocess(run_trial, options, precision, is_stock) for is_stock in [True, False] * options.rounds
        ]
        for name in trials[0]:
            values = [trial[name] for trial in trials]
            rows.append(format_row(name, precision, values[::2], values[1::2]))
    return rows
