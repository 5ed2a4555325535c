"""The paper's Table 1, from stored runs."""

from collections.abc import Callable, Sequence
from statistics import mean, stdev

from storage.comparison import (
    compute_reference_accuracies,
    find_reference_differences,
    find_references,
    group_by_order,
    group_by_settings,
)
from storage.results import Results
from support.markdown import format_markdown_table

METRIC_HEADINGS = {"accuracy": "Average", "forgetting": "Forgetting (Eq. 16)", "backward transfer": "Backward transfer"}
MetricFunction = Callable[[list[list[float]]], dict[str, float]]  # evaluate.compute_metrics


def format_with_spread(value: float, spread: float | None, decimal_count: int) -> str:
    return f"{value:z.{decimal_count}f}" + ("" if spread is None else f" ± {spread:.{decimal_count}f}")


def format_mean(values: Sequence[float]) -> str:
    """Format mean ± sample standard deviation."""
    return format_with_spread(mean(values), stdev(values) if len(values) > 1 else None, 2) if values else ""


def format_comparison_table(
    runs: Sequence[Results], references: Sequence[Sequence[Results]], compute_metrics: MetricFunction
) -> str:
    """Format runs of one order: final accuracies and forgetting, as mean ± standard deviation over seeds.

    The paper defines forgetting by Eq. 16, but its Table 1 prints the drop from the Reference row, which is
    one model per domain. Given such `references`, the table has both.
    """
    reference_accuracies = compute_reference_accuracies(references)
    rows = [["Method", "Seeds", *runs[0]["order"], *METRIC_HEADINGS.values()]]
    for name, group in group_by_settings(runs).items():
        final_rows = [run["accuracy"][-1] for run in group]
        all_metrics = [compute_metrics(run["accuracy"]) for run in group]
        row = [name, str(len(group)), *map(format_mean, zip(*final_rows, strict=True))]
        row += [format_mean([metrics[key] for metrics in all_metrics if key in metrics]) for key in METRIC_HEADINGS]
        if references:
            drops = [mean(reference_accuracies[:-1]) - mean(final[:-1]) for final in final_rows if len(final) > 1]
            flags = find_reference_differences(group[0], references)
            row.append(format_mean(drops) + (f" (Reference differs in {flags})" if flags else ""))
        rows.append(row)
    if references:
        rows[0].append("Drop from Reference")
        accuracies = [*reference_accuracies, mean(reference_accuracies)]
        rows.append(["Reference", "", *(f"{accuracy:.2f}" for accuracy in accuracies)])
    return format_markdown_table(rows)


def format_comparison_tables(
    runs: Sequence[Results], reference_runs: Sequence[Results], split: str, compute_metrics: MetricFunction
) -> str:
    """Format a table for each order of `runs`, whose matrices are those of `split`."""
    tables = []
    for group in group_by_order(runs):
        references = find_references(reference_runs, group, split) if reference_runs else []
        tables.append(format_comparison_table(group, references, compute_metrics))
    return "\n\n".join([*tables, f"Accuracies are in percent, on the {split} split."])
