"""Show what SCD did in a trained run: a table of its domains, and a picture of one.

python -m extras.explain RUN [--domain D] [--out PATH]

Only the picture needs matplotlib. docs/walkthrough.md says how to read both.
"""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

from extras.explain.measurements import Inspection, collect_loss_terms, find_later_domain, inspect_domain
from extras.log_file import read_log
from storage.results import read_results
from support.command import build_parser, run_command
from support.config import METHOD_TERMS
from support.errors import UserError
from support.markdown import format_markdown_table

HEADINGS = ["Domain", "Mean α", "Range of α", "Unchanged, low α", "Unchanged, high α"]
LEGEND = """α (Eq. 11) is measured on each domain's test questions. Low α is below its median, and high α above.
Unchanged: the share of those questions on which a blank image leaves the teacher's answer the same.
≠ 0: the share of the domain's training steps in which that loss term was not zero."""


def format_row(inspection: Inspection, terms: dict[str, list[float]]) -> list[str]:
    alpha = inspection.alpha
    is_unchanged = inspection.teacher_logits.argmax(dim=1) == inspection.blank_logits.argmax(dim=1)
    halves = is_unchanged[alpha.argsort(stable=True)].float().tensor_split(2)
    row = [inspection.samples.domain, f"{alpha.mean():.2f}", f"{alpha.min():.2f} to {alpha.max():.2f}"]
    row += [f"{half.mean():.0%}" if len(half) else "" for half in halves]
    return row + [f"{sum(map(bool, values)) / len(values):.1%}" for values in terms.values()]


def write_picture(inspection: Inspection, terms: dict[str, list[float]], output_path: Path | None) -> None:
    if output_path is None and importlib.util.find_spec("matplotlib") is None:
        print("for the picture, pip install matplotlib and repeat the command")
        return
    from extras.explain.pictures import draw_explanation  # these two import matplotlib
    from extras.plotting import write_figure

    torch.manual_seed(0)  # for a run with --corrupt random
    write_figure(lambda: draw_explanation(inspection, terms), output_path, "explain.png")


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--domain", help="explain only this domain (default: tabulate all, and draw the last)")
    parser.add_argument("--out", type=Path, help="a .png, .pdf or .svg file, or a directory (default: explain.png)")
    parser.add_argument("--data", type=Path, help="if the datasets have moved")
    with run_command():
        args = parser.parse_args(argv)
        results = read_results(args.run)
        drawn_domain = find_later_domain(results, args.domain)
        log = read_log(args.run / "log.jsonl")
        if not collect_loss_terms(log, drawn_domain).keys() & METHOD_TERMS["scd"]:
            raise UserError(
                f"nothing to explain: the log of {args.run} (--method {results['method']}) has none of SCD's terms "
                f"{', '.join(METHOD_TERMS['scd'])}: pass a run of --method scd"
            )
        rows = []
        for domain in [drawn_domain] if args.domain else results.finished_domains[1:]:
            inspection = inspect_domain(results, domain, args.data)
            terms = collect_loss_terms(log, domain)
            rows.append(format_row(inspection, terms))
        headings = HEADINGS + [f"{name} ≠ 0" for name in terms]
        print(f"{format_markdown_table([headings, *rows])}\n\n{LEGEND}\n", flush=True)
        write_picture(inspection, terms, args.out)


if __name__ == "__main__":
    main()
