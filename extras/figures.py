"""Plots of the accuracies of trained runs. Needs matplotlib. extras/explain/ draws the last two kinds.

python -m extras.figures curve RUN RUN ...      the first domain's accuracy through the sequence (Figs. 1b, 4)
python -m extras.figures average RUN RUN ...    the average accuracy over the domains learned so far
python -m extras.figures retention RUN RUN ...  the accuracy lost as later domains are learned, over all orders
python -m extras.figures matrix RUN             the accuracy matrix as a heat map
python -m extras.figures samples RUN            samples beside their corrupted versions (Fig. 5)
python -m extras.figures attention RUN          sorted attention weights (Fig. 9)
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from extras.explain import pictures
from extras.explain.measurements import (
    check_is_sequential,
    find_later_domain,
    inspect_domain,
    is_joint_run,
    measure_attention,
)
from extras.plotting import Axes, Figure, add_legend, get_line_style, write_figure
from storage.comparison import compute_reference_accuracies, find_references, group_by_order, group_by_settings
from storage.results import Results, read_finished_runs, read_results
from support.command import build_parser, run_command
from support.errors import UserError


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
    return expand_to_matrix(run["accuracy"][0]) if is_joint_run(run) else run["accuracy"]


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
            plot_mean(axes, order, curves, name, is_bound=is_joint_run(group[0]))
        if reference_runs:
            accuracies = compute_reference_accuracies(find_references(reference_runs, runs, "test"))
            plot_mean(axes, order, [list(map(reduce_row, expand_to_matrix(accuracies)))], "Reference", is_bound=True)
        axes.set(xlabel="after learning", ylabel=y_label.format(order[0]))
        add_legend(axes)
    return figure


def plot_curve(args: argparse.Namespace) -> Figure:
    return plot_through_sequence(args, lambda row: row[0], "test accuracy on {} (%)")


def plot_average(args: argparse.Namespace) -> Figure:
    return plot_through_sequence(args, np.mean, "average test accuracy so far (%)")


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
        plot_mean(axes, lags, curves, name, is_bound=is_joint_run(group[0]))
    if reference_runs:
        plot_mean(axes, lags, [[0] * len(lags)], "Reference", is_bound=True)
    axes.set(xlabel="domains learned since", ylabel="change in test accuracy (points)", xticks=lags)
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
    figure.colorbar(axes.imshow(grid, cmap="Blues", vmin=0, vmax=100, aspect="auto"), label="test accuracy (%)")
    for t, row in enumerate(matrix):
        for i, value in enumerate(row):
            axes.text(i, t, f"{value:.1f}", ha="center", va="center", color="white" if value > 60 else "black")
    axes.set_xticks(range(n), results["order"][:n], rotation=30, ha="right")
    axes.set_yticks(range(n), results["order"][:n])
    title = f"{results['method']}, seed {results['seed']}" + " (unfinished)" * (n < len(results["order"]))
    axes.set(xlabel="tested on", ylabel="after learning", title=title)
    return figure


def plot_samples(args: argparse.Namespace) -> Figure:
    results = read_results(args.runs[0])
    domain = find_later_domain(results, args.domain)
    return pictures.draw_samples(inspect_domain(results, domain, args.data, limit=args.count or 4))


def plot_attention(args: argparse.Namespace) -> Figure:
    results = read_results(args.runs[0])
    return pictures.draw_attention(measure_attention(results, args.data, args.count or 2000), results.settings["top_k"])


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
    parser.add_argument("--out", type=Path, help="a .png, .pdf or .svg file, or a directory (default: <kind>.png)")
    parser.add_argument("--domain", help="whose samples to show (default: the last)")
    parser.add_argument("--count", type=int, help="samples from a domain (default: 4, or 2,000 for attention)")
    parser.add_argument("--data", type=Path, help="if the datasets have moved")
    with run_command():
        args = parser.parse_args(argv)
        if args.kind not in ("curve", "average", "retention") and len(args.runs + args.reference) > 1:
            raise UserError(f"{args.kind} takes one RUN")
        if args.count is not None and args.count < 1:
            raise UserError("--count must be at least 1")
        write_figure(lambda: PLOT_FUNCTIONS[args.kind](args), args.out, f"{args.kind}.png")


if __name__ == "__main__":
    main()
