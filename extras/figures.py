"""The paper's figures, from trained runs. Needs matplotlib.

python -m extras.figures curve RUN RUN ...      the first domain's accuracy through the sequence (Figs. 1b, 4)
python -m extras.figures average RUN RUN ...    the average accuracy over the domains learned so far
python -m extras.figures retention RUN RUN ...  the accuracy lost as later domains are learned, over all orders
python -m extras.figures matrix RUN             the accuracy matrix as a heat map
python -m extras.figures samples RUN            samples beside their corrupted versions (Fig. 5)
python -m extras.figures attention RUN          sorted attention weights (Fig. 9)
"""

import argparse
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import losses
from data import Samples, select_subset
from model import VQAModel, corrupt_tokens
from storage.checkpoints import load_model
from storage.comparison import compute_reference_accuracies, find_references, group_by_order, group_by_settings
from storage.results import Results, get_domain_index, read_finished_runs, read_results
from storage.splits import open_stored_split
from support.command import build_parser, require_package, run_command
from support.errors import UserError

with require_package("matplotlib"):
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MARKERS = "osD^vPX*<>"  # ten, against four line styles, so that no two of twenty lines differ by color alone
LINE_STYLES = ("-", "--", "-.", ":")
MAGENTA = torch.tensor([255, 0, 255], dtype=torch.uint8)


def add_legend(axes: Axes) -> None:
    labels = [str(line.get_label()) for line in axes.lines]  # given explicitly, or those that start with _ are dropped
    axes.legend(axes.lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=3)


def get_line_style(axes: Axes) -> dict[str, Any]:
    """Return the marker and the style of the next line."""
    index = len(axes.lines)
    return {"marker": MARKERS[index % len(MARKERS)], "linestyle": LINE_STYLES[index % len(LINE_STYLES)]}


def is_joint(run: Results) -> bool:
    return len(run["accuracy"][0]) > 1


def check_is_sequential(run: Results) -> None:
    if is_joint(run):
        raise UserError(f"{run.directory} is a joint run, which has no sequence of domains: use curve or average")


def plot_mean(axes: Axes, x: Sequence[Any], curves: Sequence[Sequence[float]], label: str, is_bound: bool) -> None:
    """Plot the mean of `curves`, with a band of ± one standard deviation. A bound is thin and grey."""
    style = get_line_style(axes)
    if is_bound:
        style |= {"color": "0.35", "linewidth": 1, "markerfacecolor": "none"}
    mean = np.mean(curves, axis=0)
    (line,) = axes.plot(x, mean, label=label, **style)
    if len(curves) > 1:
        sd = np.std(curves, axis=0, ddof=1)
        axes.fill_between(x, mean - sd, mean + sd, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.grid(alpha=0.3)


def expand_to_matrix(accuracies: Sequence[float]) -> list[Sequence[float]]:
    """Return the matrix of a bound, whose accuracy on a domain is the same after every domain."""
    return [accuracies[: t + 1] for t in range(len(accuracies))]


def get_matrix(run: Results) -> list[Sequence[float]]:
    return expand_to_matrix(run["accuracy"][0]) if is_joint(run) else run["accuracy"]


def read_runs_and_references(args: argparse.Namespace) -> tuple[list[Results], list[Results]]:
    """Among runs of several domains, a run of one domain is a Reference run even without --reference."""
    runs = read_finished_runs(args.runs)
    sequences = [run for run in runs if len(run["order"]) > 1] or runs
    return sequences, [run for run in runs if run not in sequences] + read_finished_runs(args.reference)


def plot_through_sequence(args: argparse.Namespace, reduce_row: Callable[[Any], Any], y_label: str) -> Figure:
    """One panel for each order. Runs that differ only in their seed make one line."""
    all_runs, reference_runs = read_runs_and_references(args)
    orders = group_by_order(all_runs)
    figure = Figure((7.5 * len(orders), 3.4), layout="constrained")
    for axes, runs in zip(figure.subplots(1, len(orders), squeeze=False)[0], orders, strict=True):
        order = runs[0]["order"]
        for name, group in group_by_settings(runs).items():
            curves = [list(map(reduce_row, get_matrix(run))) for run in group]
            plot_mean(axes, order, curves, name, is_bound=is_joint(group[0]))
        if reference_runs:
            accuracies = compute_reference_accuracies(find_references(reference_runs, runs, "test"))
            plot_mean(axes, order, [list(map(reduce_row, expand_to_matrix(accuracies)))], "Reference", is_bound=True)
        axes.set(xlabel="after learning", ylabel=y_label.format(order[0]))
        add_legend(axes)
    return figure


def plot_curve(args: argparse.Namespace) -> Figure:
    return plot_through_sequence(args, lambda row: row[0], "accuracy on {} (%)")


def plot_average(args: argparse.Namespace) -> Figure:
    return plot_through_sequence(args, np.mean, "average accuracy so far (%)")


def plot_retention(args: argparse.Namespace) -> Figure:
    """A domain's accuracy minus its accuracy when just learned, by the number of later domains. A bound's is 0."""
    runs, reference_runs = read_runs_and_references(args)
    lags = range(len(runs[0]["order"]))
    figure = Figure((7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, group in group_by_settings(runs).items():
        curves = []
        for matrix in map(get_matrix, group):
            changes = [[matrix[i + lag][i] - matrix[i][i] for i in range(len(matrix) - lag)] for lag in lags]
            curves.append([float(np.mean(values)) for values in changes])
        plot_mean(axes, lags, curves, name, is_bound=is_joint(group[0]))
    if reference_runs:
        plot_mean(axes, lags, [[0] * len(lags)], "Reference", is_bound=True)
    axes.set(xlabel="domains learned since", ylabel="change in accuracy (points)", xticks=lags)
    add_legend(axes)
    return figure


def plot_matrix(args: argparse.Namespace) -> Figure:
    results = read_results(args.runs[0])
    check_is_sequential(results)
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
    _, samples = open_stored_split(results, domain, "test", model.processor, args.data)
    return samples


def show_sample(axes: Axes, patches: Tensor, question: str) -> None:
    axes.imshow(patches.transpose(1, 2).flatten(0, 1).flatten(1, 2).numpy())
    axes.set_title(textwrap.fill(question, 38), fontsize=10)


@torch.no_grad()
def plot_samples(args: argparse.Namespace) -> Figure:
    """Test samples of one domain. The student is the model after that domain, and the teacher the one before."""
    results = read_results(args.runs[0])
    check_is_sequential(results)
    settings = results["settings"]
    t = get_domain_index(results, args.domain) if args.domain else len(results["accuracy"]) - 1
    if t == 0:
        raise UserError(f"{results['order'][0]} is the run's first domain, which has no teacher")
    teacher = load_model(results, t)
    student = load_model(results, t + 1)
    old_domain = results["order"][t - 1]
    samples = open_test_samples(args, results, results["order"][t], student)
    sample_indices = select_subset(len(samples), args.count or 4)
    batch = samples.load_batch(torch.tensor(sample_indices)).to(student.device)

    with student.apply_offsets(t):
        tokens = student.embed_batch(batch)
        _, attention = student.encode(tokens)
    is_removed = (tokens.attention_mask & ~corrupt_tokens(tokens, attention, settings["top_k"]).attention_mask).cpu()
    with teacher.apply_offsets(t - 1):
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
    model = load_model(results)
    figure = Figure((7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for k, domain in enumerate(model.answers_by_domain):
        sorted_weights = []
        for batch in open_test_samples(args, results, domain, model).iterate_shard("attention", args.count or 2000):
            with model.apply_offsets(k):
                tokens = model.embed_batch(batch)
                _, attention = model.encode(tokens)
            for weights, is_content in zip(attention.cpu(), tokens.content_mask.cpu(), strict=True):
                sorted_weights.append(weights[is_content].sort(descending=True).values)
        mean = torch.nn.utils.rnn.pad_sequence(sorted_weights, batch_first=True).mean(dim=0).numpy()
        axes.plot(range(1, len(mean) + 1), mean, label=domain, markevery=0.1, **get_line_style(axes))
    top_k = results["settings"]["top_k"]
    axes.axvline(top_k + 0.5, color="grey", linestyle=":", label=f"K = {top_k}")
    axes.set(xlabel="words and patches, by rank", ylabel="mean attention from [CLS]")
    add_legend(axes)
    return figure


PLOT_FUNCTIONS = {
    "curve": plot_curve,
    "average": plot_average,
    "retention": plot_retention,
    "matrix": plot_matrix,
    "samples": plot_samples,
    "attention": plot_attention,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("kind", choices=PLOT_FUNCTIONS)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--reference", nargs="+", type=Path, default=[], metavar="RUN", help="single-domain runs")
    parser.add_argument("--out", type=Path, help="a .png, .pdf or .svg file (default: <kind>.png)")
    parser.add_argument("--domain", help="whose samples to show (default: the last)")
    parser.add_argument("--count", type=int, help="samples from a domain (default: 4, or 2,000 for attention)")
    parser.add_argument("--data", type=Path, help="if the datasets have moved")
    with run_command(), matplotlib.rc_context({"text.parse_math": False}):  # a $ in a question or a name is literal
        args = parser.parse_args(argv)
        if args.kind not in ("curve", "average", "retention") and len(args.runs + args.reference) > 1:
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
