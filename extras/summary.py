"""One row for each method over several orders and seeds, with its paired gain over fine-tuning.

python -m extras.summary RUN ... [--reference RUN ...] [--validation]

A run is paired with the `sft` run of the same order and seed. ± is the standard error over the pairs.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

import evaluate
from support.comparison import describe_reference_differences, find_differing_flags, find_reference, group_by_method
from support.config import build_parser
from support.errors import UserError, exit_on_error
from support.markdown import format_markdown_table
from support.run_files import Results, read_finished_runs


def format_gain(runs: Sequence[Results], sft_runs: Sequence[Results]) -> str:
    """Format the mean difference in final average accuracy. It is empty unless every run has a pair."""
    gains = []
    for run in runs:
        candidates = [other for other in sft_runs if (other["order"], other["seed"]) == (run["order"], run["seed"])]
        pairs = [other for other in candidates if not find_differing_flags(run, other)]
        if not pairs or run["method"] == "sft":
            return ""
        gains.append(mean(run["accuracy"][-1]) - mean(pairs[0]["accuracy"][-1]))
    standard_error = f" ± {stdev(gains) / len(gains) ** 0.5:.1f}" if len(gains) > 1 else ""
    return f"{mean(gains):z.1f}{standard_error}"


def format_metrics(runs: Sequence[Results]) -> list[str]:
    """Format the final accuracy, Eq. 16 and the mean of the diagonal, each averaged over `runs`."""
    metrics = defaultdict(list)
    for run in runs:
        matrix = run["accuracy"]
        metrics["accuracy"].append(mean(matrix[-1]))
        if len(matrix) > 1:
            metrics["forgetting"].append(mean(evaluate.forgetting(matrix)))
            metrics["just learned"].append(mean(row[-1] for row in matrix))
    return [
        f"{mean(metrics[name]):z.1f}" if metrics[name] else "" for name in ("accuracy", "forgetting", "just learned")
    ]


def format_summary(runs: Sequence[Results], reference_runs: Sequence[Results]) -> str:
    domains = runs[0]["order"]
    if any(set(run["order"]) != set(domains) for run in runs):
        raise UserError("every RUN must have the same domains, in any order: leave out the others")
    sft_runs = [run for run in runs if run["method"] == "sft"]
    rows = [["Method", "Runs", "Accuracy", "Forgetting", "Just learned", "Gain over SFT"]]
    for name, group in group_by_method(runs).items():
        rows.append([name, str(len(group)), *format_metrics(group), format_gain(group, sft_runs)])
    if reference_runs:
        references = [find_reference(domain, reference_runs, runs) for domain in domains]
        accuracy = mean(reference.accuracy for reference in references)
        note = max((describe_reference_differences(run, references) for run in runs), key=len)
        rows.append(["Reference", str(len(reference_runs)), f"{accuracy:.1f}{note}"])
    return format_markdown_table(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--reference", nargs="+", type=Path, default=[], metavar="RUN", help="single-domain runs")
    parser.add_argument("--validation", action="store_true", help="use the split that --validation-size held out")
    with exit_on_error():
        args = parser.parse_args(argv)
        split = "validation" if args.validation else "test"
        print(format_summary(read_finished_runs(args.runs, split), read_finished_runs(args.reference, split)))


if __name__ == "__main__":
    main()
