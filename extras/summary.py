"""One row for each method over several orders and seeds, with its paired gain over fine-tuning.

python -m extras.summary RUN ... [--reference RUN ...] [--validation] [--format markdown|csv|latex]

Every row is over the same orders and seeds: those that all methods have. The missing runs are named.
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

import evaluate
from extras.router_file import read_routed_accuracies
from extras.table_formats import FORMATTERS, Statistic, Table
from storage.comparison import (
    build_run_labels,
    compute_reference_accuracies,
    find_differing_flags,
    find_reference_differences,
    find_references,
    group_by_settings,
)
from storage.results import Results, read_finished_runs
from support.command import build_parser, get_extra_command, run_command
from support.errors import UserError

HEADINGS = {
    "accuracy": "Accuracy",
    "forgetting": "Forgetting",
    "just learned": "Just learned",
    "gain": "Gain over SFT",
    "without label": "Without the label",
    "seconds": "Seconds a domain",
    "megabytes": "MB a domain",
}
SPREAD_NOTE = (
    "± is the sample standard deviation over runs; for the gain, the standard error of the paired differences."
)
Trial = tuple[str, int]  # an order and a seed
Group = dict[Trial, Results]  # the runs of one row


def select_common_trials(groups: dict[str, Group]) -> tuple[list[Trial], list[str]]:
    """Return the trials that every group has, and the flags of each missing run."""
    trials = list(dict.fromkeys(trial for group in groups.values() for trial in group))
    runs = [run for group in groups.values() for run in group.values()]
    missing_runs = []
    get_labels = functools.cache(lambda order: build_run_labels(runs, order.split(",")))  # with limits in that order
    for group in groups.values():
        run_index = runs.index(next(iter(group.values())))
        for order, seed in trials:
            if (order, seed) not in group:
                missing_runs.append(f"{get_labels(order)[run_index]} --order {order} --seed {seed}")
    common_trials = [trial for trial in trials if all(trial in group for group in groups.values())]
    if not common_trials:
        raise UserError(
            f"no order and seed is common to all methods; these runs are missing: {'; '.join(missing_runs)}"
        )
    return common_trials, missing_runs


def compute_costs(run: Results) -> dict[str, float]:
    """Return the training time, and the size of what the method stores beside the encoder and the heads."""
    domain_count = len(run["order"])
    costs = {}
    if "train_seconds" in run:
        costs["seconds"] = sum(run["train_seconds"]) / domain_count
    if "method_bytes" in run:
        costs["megabytes"] = run["method_bytes"] / 1e6 / domain_count
    return costs


def compute_run_values(run: Results, split: str) -> dict[str, float]:
    values = evaluate.compute_metrics(run["accuracy"]) | compute_costs(run)
    if split == "test" and (accuracies := read_routed_accuracies(run)):
        values["without label"] = mean(accuracies)
    return values


def compute_statistics(all_values: Sequence[dict[str, float]]) -> dict[str, Statistic]:
    """Return the mean and the spread of each value that all runs have."""
    statistics = {}
    for key in HEADINGS:
        if all(key in values for values in all_values):
            column = [values[key] for values in all_values]
            divisor = len(column) ** 0.5 if key == "gain" else 1
            statistics[key] = Statistic(mean(column), stdev(column) / divisor if len(column) > 1 else None)
    return statistics


def find_baseline(run: Results, sft_runs: Sequence[Results]) -> Results | None:
    """Return the `sft` run of the same trial and training flags or, if there is just one, with a --lr of its own."""
    allowed_flags = {"--lr"} if len(sft_runs) == 1 else set()
    return next((other for other in sft_runs if set(find_differing_flags(run, other)) <= allowed_flags), None)


def compute_reference_values(references: list[list[Results]], seeds: set[int]) -> list[dict[str, float]]:
    """Return the values for each of `seeds` that every domain has. Without any, return one mean over all runs."""
    all_values = []
    for seed in sorted(seeds):
        runs = [run for group in references for run in group if run["seed"] == seed]
        if len(runs) == len(references):
            values = {"accuracy": mean(run["accuracy"][0][0] for run in runs)}
            if all("train_seconds" in run for run in runs):
                values["seconds"] = mean(run["train_seconds"][0] for run in runs)
            all_values.append(values)
    return all_values or [{"accuracy": mean(compute_reference_accuracies(references))}]


def list_missing_references(references: list[list[Results]], seeds: set[int]) -> list[str]:
    names = []
    for group in references:
        missing_seeds = sorted(seeds - {run["seed"] for run in group})
        names += [f"--order {group[0]['order'][0]} --seed {seed}" for seed in missing_seeds]
    return names


def list_reference_differences(groups: dict[str, Group], references: list[list[Results]]) -> list[str]:
    """Return a note for each set of training flags in which Reference differs from some rows."""
    names_by_flags: dict[str, list[str]] = {}
    for name, group in groups.items():
        if flags := find_reference_differences(next(iter(group.values())), references):
            names_by_flags.setdefault(flags, []).append(name)
    return [f"Reference differs in {flags} from: {'; '.join(names)}." for flags, names in names_by_flags.items()]


def build_summary(runs: Sequence[Results], reference_runs: Sequence[Results], split: str) -> Table:
    groups = {}
    for name, group_runs in group_by_settings(runs).items():
        groups[name] = {(",".join(run["order"]), run["seed"]): run for run in group_runs}
    trials, missing_runs = select_common_trials(groups)
    notes = [f"Accuracies are in percent, on the {split} split.", SPREAD_NOTE]
    rows = []
    for name, group in groups.items():
        all_values = []
        for trial in trials:
            values = compute_run_values(group[trial], split)
            sft_runs = [other[trial] for other in groups.values() if other[trial]["method"] == "sft"]
            if group[trial]["method"] != "sft" and (baseline := find_baseline(group[trial], sft_runs)):
                values["gain"] = values["accuracy"] - mean(baseline["accuracy"][-1])
            all_values.append(values)
        rows.append((name, len(trials), compute_statistics(all_values)))
        if sft_runs and group[trials[0]]["method"] != "sft" and "gain" not in rows[-1][2]:
            notes.append(f"No sft run has the training flags of {name}.")

    if reference_runs:
        references = find_references(reference_runs, runs, split)
        seeds = {seed for _, seed in trials}
        all_values = compute_reference_values(references, seeds)
        if missing_references := list_missing_references(references, seeds):
            notes.append(f"Reference lacks these runs: {'; '.join(missing_references)}.")
        rows.append(("Reference", len(all_values), compute_statistics(all_values)))
        notes += list_reference_differences(groups, references)
    used_runs = [group[trial] for group in groups.values() for trial in trials]
    unrouted_runs = [str(run.directory) for run in used_runs if not read_routed_accuracies(run)]
    if split == "test" and 0 < len(unrouted_runs) < len(used_runs):
        notes.append(
            f"Without the label is missing until {get_extra_command('router')} is run on: {' '.join(unrouted_runs)}"
        )
    if missing_runs:
        notes.append(f"Each row omits the orders and seeds of these missing runs: {'; '.join(missing_runs)}.")
    headings = {key: heading for key, heading in HEADINGS.items() if any(key in statistics for *_, statistics in rows)}
    return Table(headings, rows, notes)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--reference", nargs="+", type=Path, default=[], metavar="RUN", help="single-domain runs")
    parser.add_argument("--validation", action="store_true", help="use the split that --validation-size held out")
    parser.add_argument("--format", choices=FORMATTERS, default="markdown", help="csv prints its notes on stderr")
    with run_command():
        args = parser.parse_args(argv)
        split = "validation" if args.validation else "test"
        table = build_summary(read_finished_runs(args.runs, split), read_finished_runs(args.reference, split), split)
        print(FORMATTERS[args.format](table))
        if args.format == "csv":
            print("\n".join(table.notes), file=sys.stderr)


if __name__ == "__main__":
    main()
