"""The table of extras.summary as Markdown, CSV or LaTeX. A name stays text in each."""

import csv
import io
import re
from typing import NamedTuple

from storage.tables import format_with_spread
from support.markdown import escape_markdown, format_markdown_table

LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"}
LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
LATEX_LIGATURE = re.compile(r"([-`',])(?=\1)|[!?](?=`)")  # the first character of a pair such as -- or ''


class Statistic(NamedTuple):
    mean: float
    spread: float | None  # None for a single run


class Table(NamedTuple):
    headings: dict[str, str]  # by key
    rows: list[tuple[str, int, dict[str, Statistic]]]  # a name, a run count, and statistics by key
    notes: list[str]


def format_statistic(statistic: Statistic | None) -> str:
    return format_with_spread(*statistic, decimal_count=1) if statistic else ""


def list_cells(table: Table) -> list[list[str]]:
    rows = [["Method", "Runs", *table.headings.values()]]
    for name, run_count, statistics in table.rows:
        rows.append([name, str(run_count), *(format_statistic(statistics.get(key)) for key in table.headings)])
    return rows


def format_markdown(table: Table) -> str:
    return "\n\n".join([format_markdown_table(list_cells(table)), *map(escape_markdown, table.notes)])


def format_csv(table: Table) -> str:
    """Each statistic has a column for its mean and one for its spread."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    header = ["Method", "Runs"]
    for key, heading in table.headings.items():
        header += [heading, f"{heading} {'SE' if key == 'gain' else 'SD'}"]
    writer.writerow(header)
    for name, run_count, statistics in table.rows:
        is_formula = name.lstrip().startswith(("=", "+", "-", "@"))  # a spreadsheet would evaluate it
        numbers = [number for key in table.headings for number in statistics.get(key, (None, None))]
        cells = ["" if number is None else f"{number:z.3f}" for number in numbers]
        writer.writerow([f"'{name}" if is_formula else name, run_count, *cells])
    return output.getvalue().removesuffix("\n")


def escape_latex(text: str) -> str:
    escaped_text = "".join(LATEX_ESCAPES.get(character, character) for character in " ".join(text.splitlines()))
    return LATEX_LIGATURE.sub(r"\g<0>{}", escaped_text)


def format_latex(table: Table) -> str:
    """A tabular that needs no package, with the notes as comments."""
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in list_cells(table))
    columns = "l" + "r" * (1 + len(table.headings))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join(lines + [f"% {escape_latex(note)}" for note in table.notes])


FORMATTERS = {"markdown": format_markdown, "csv": format_csv, "latex": format_latex}
