"""The paper's figures, from trained runs. Needs matplotlib.

python -m extras.figures curve RUN RUN ...      the first domain's accuracy through the sequence (Figs. 1b, 4)
python -m extras.figures retention RUN RUN ...  the accuracy lost as later domains are learned, over all orders
python -m extras.figures matrix RUN             the accuracy matrix as a heat map
python -m extras.figures samples RUN            samples beside their corrupted versions (Fig. 5)
python -m extras.figures attention RUN          sorted attention weights (Fig. 9)
"""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import losses
from data import Samples, select_subset
from model import VQAModel, corrupt_tokens
from support.comparison import group_by_method, group_by_order, group_by_settings
from support.config import build_parser
from support.errors import UserError, exit_on_error
from support.run_files import (
    JOINT_METHOD,
    Results,
    get_domain_index,
    load_checkpoint,
    read_finished_runs,
    read_results,
)
from support.splits import open_stored_split

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("error: figures need matplotlib: pip install matplotlib") from None

MAGENTA = torch.tensor([255, 0, 255], dtype=torch.uint8)


def add_legend(axes: Axes) -> None:
    axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines])  # or names that start with _ are dropped


def check_is_sequential(runs: Sequence[Results]) -> None:
    if any(run["method"] == JOINT_METHOD for run in runs):
        raise UserError("a joint run has no sequence of domains to plot: leave it out")


def plot_mean(axes: Axes, x: Sequence[Any], curves: Sequence[Sequence[float]], label: str) -> None:
    """Plot the mean of `curves`, with a band of ± one standard deviation."""
    mean = np.mean(curves, axis=0)
    (line,) = axes.plot(x, mean, marker="o", label=label)
    if len(curves) > 1:
        sd = np.std(curves, axis=0, ddof=1)
        axes.fill_between(x, mean - sd, mean + sd, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.grid(alpha=0.3)


def plot_curve(args: argparse.Namespace) -> Figure:
    """One panel for each order. Runs that differ only in their seed make one line."""
    all_runs = read_finished_runs(args.runs)
    check_is_sequential(all_runs)
    orders = group_by_order(all_runs)
    figure = Figure((6 * len(orders), 3.4), layout="constrained")
    for axes, runs in zip(figure.subplots(1, len(orders), squeeze=False)[0], orders, strict=True):
        order = runs[0]["order"]
        for name, group in group_by_settings(runs).items():
            first_domain_accuracies = [[row[0] for row in run["accuracy"]] for run in group]
            plot_mean(axes, order, first_domain_accuracies, name)
        axes.set(xlabel="after learning", ylabel=f"accuracy on {order[0]} (%)")
        add_legend(axes)
    return figure


def plot_retention(args: argparse.Namespace) -> Figure:
    """A domain's accuracy minus its accuracy when just learned, by the number of later domains."""
    runs = read_finished_runs(args.runs)
    check_is_sequential(runs)
    domain_count = min(len(run["order"]) for run in runs)
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, group in group_by_method(runs).items():
        curves = []
        for run in group:
            matrix = run["accuracy"]
            changes = [
                [matrix[i + lag][i] - matrix[i][i] for i in range(len(matrix) - lag)] for lag in range(domain_count)
            ]
            curves.append([float(np.mean(values)) for values in changes])
        plot_mean(axes, range(domain_count), curves, name)
    axes.set(xlabel="domains learned since", ylabel="change in accuracy (points)", xticks=range(domain_count))
    add_legend(axes)
    return figure


def plot_matrix(args: argparse.Namespace) -> Figure:
    results = read_results(args.runs[0])
    check_is_sequential([results])
    matrix = results["accuracy"]
    n = len(matrix)
    figure = Figure((2.5 + 0.8 * n, 1.5 + 0.6 * n), layout="constrained")
    axes = figure.subplots()
    grid = [row + [np.nan] * (n - len(row)) for row in matrix]
    figure.colorbar(axes.imshow(grid, cmap="Blues", vmin=0, vmax=100, aspect="auto"), label="accuracy (%)")
    for t, row in enumerate(matrix):
        for i, value in enumerate(row):
            axes.text(i, t, f"{value:.1f}", ha="center", va="center", color="white" if value > 60 else "black")
    axes.set_xticks(range(n), results["order"][:n], rotation=30, ha="right")
    axes.set_yticks(range(n), results["order"][:n])
    axes.set(xlabel="tested on", ylabel="after learning", title=f"{results['method']}, seed {results['seed']}")
    return figure


def open_test_samples(args: argparse.Namespace, results: Results, domain: str, model: VQAModel) -> Samples:
    _, samples = open_stored_split(args.runs[0], results, (domain, "test"), model.processor, args.data)
    return samples


def show_sample(axes: Axes, patches: Tensor, question: str) -> None:
    axes.imshow(patches.transpose(1, 2).flatten(0, 1).flatten(1, 2).numpy())
    axes.set_title(textwrap.fill(question, 38), fontsize=10)


@torch.no_grad()
def plot_samples(args: argparse.Namespace) -> Figure:
    """Test samples of one domain. The student is the model after that domain, and the teacher the one before."""
    results = read_results(args.runs[0])
    check_is_sequential([results])
    settings = results["settings"]
    t = get_domain_index(results, args.domain) if args.domain else len(results["accuracy"]) - 1
    if t == 0:
        raise UserError(f"{results['order'][0]} is the run's first domain, which has no teacher")
    teacher, _ = load_checkpoint(args.runs[0], results, t)
    student, _ = load_checkpoint(args.runs[0], results, t + 1)
    old_domain = results["order"][t - 1]
    samples = open_test_samples(args, results, results["order"][t], student)
    sample_indices = select_subset(len(samples), args.count or 4)
    batch = samples.load_batch(torch.tensor(sample_indices)).to(student.device)

    tokens = student.embed_batch(batch)
    _, attention = student.encode(tokens)
    is_removed = (tokens.attention_mask & ~corrupt_tokens(tokens, attention, settings["top_k"]).attention_mask).cpu()
    f_hat = teacher(batch)
    alpha, _ = losses.self_critical_temperatures(f_hat, teacher(batch, counterfactual=True), settings["tau_max"])
    probabilities, top_answers = teacher.heads[-1](f_hat).softmax(dim=1).sort(descending=True)

    figure = Figure((10, 2.9 * len(sample_indices)), layout="constrained")
    tokenizer = student.processor.tokenizer
    L = batch.token_ids.shape[1]
    for i, row_axes in enumerate(figure.subplots(len(sample_indices), 3, squeeze=False)):
        sample_index = sample_indices[i]
        patches = student.processor.load_patches(samples.image_paths[samples.image_indices[sample_index]])
        height, width = patches.shape[:2]
        masked_patches = patches.clone()
        masked_patches[is_removed[i, L + 1 :][: height * width].view(height, width)] = MAGENTA
        words = tokenizer.convert_ids_to_tokens(batch.token_ids[i, 1 : batch.text_lengths[i] - 1].tolist())
        masked_words = ["___" if is_removed[i, 1 + position] else word for position, word in enumerate(words)]
        show_sample(row_axes[0], patches, tokenizer.convert_tokens_to_string(words))
        show_sample(row_axes[1], masked_patches, tokenizer.convert_tokens_to_string(masked_words))

        answer = samples.answers[samples.labels[sample_index]]
        lines = [f"answer: {answer}", f"α = {alpha[i]:.2f}", f"teacher, on {old_domain}:"]
        for probability, output_index in zip(probabilities[i, :3], top_answers[i], strict=False):
            lines.append(f"  {teacher.answers_by_domain[old_domain][output_index]} ({probability:.0%})")
        row_axes[2].text(0, 0.5, "\n".join(lines), va="center", linespacing=1.6)
        for axes in row_axes:
            axes.axis("off")
    return figure


@torch.no_grad()
def plot_attention(args: argparse.Namespace) -> Figure:
    """The latest model's attention to each sample's words and patches, sorted, then averaged over samples."""
    results = read_results(args.runs[0])
    model, _ = load_checkpoint(args.runs[0], results)
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for domain in model.answers_by_domain:
        sorted_weights = []
        for batch in open_test_samples(args, results, domain, model).iterate_shard("attention", args.count or 2000):
            tokens = model.embed_batch(batch)
            _, attention = model.encode(tokens)
            for weights, is_content in zip(attention.cpu(), tokens.content_mask.cpu(), strict=True):
                sorted_weights.append(weights[is_content].sort(descending=True).values)
        mean = torch.nn.utils.rnn.pad_sequence(sorted_weights, batch_first=True).mean(dim=0).numpy()
        axes.plot(range(1, len(mean) + 1), mean, label=domain)
    top_k = results["settings"]["top_k"]
    axes.axvline(top_k + 0.5, color="grey", linestyle=":", label=f"K = {top_k}")
    axes.set(xlabel="words and patches, by rank", ylabel="mean attention from [CLS]")
    add_legend(axes)
    return figure


PLOT_FUNCTIONS = {
    "curve": plot_curve,
    "retention": plot_retention,
    "matrix": plot_matrix,
    "samples": plot_samples,
    "attention": plot_attention,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("kind", choices=PLOT_FUNCTIONS)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, help="a .png, .pdf or .svg file (default: <kind>.png)")
    parser.add_argument("--domain", help="whose samples to show (default: the last)")
    parser.add_argument("--count", type=int, help="samples from a domain (default: 4, or 2,000 for attention)")
    parser.add_argument("--data", type=Path, help="if the datasets have moved")
    with exit_on_error(), matplotlib.rc_context({"text.parse_math": False}):  # a $ in a question or a name is literal
        args = parser.parse_args(argv)
        if args.kind not in ("curve", "retention") and len(args.runs) > 1:
            raise UserError(f"{args.kind} takes one RUN")
        if args.count is not None and args.count < 1:
            raise UserError("--count must be at least 1")
        output_path = args.out or Path(f"{args.kind}.png")
        figure = PLOT_FUNCTIONS[args.kind](args)
        try:
            figure.savefig(output_path, dpi=120)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot write --out {output_path}: {error}") from None
        print(f"wrote {output_path}")


if __name__ == "__main__":
    main()
