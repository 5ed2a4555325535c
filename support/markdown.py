"""Markdown tables that also read well in a terminal."""

import re

# Underscores between two letters or digits, as in my_domain, never start emphasis.
SPECIAL_TEXT = re.compile(r"(?<=[^\W_])(_+)(?=[^\W_])|[\\|*<\[`$~&_]")


def escape_markdown(text: str) -> str:
    single_line = " ".join(text.splitlines())
    return SPECIAL_TEXT.sub(lambda match: match[1] or "\\" + match[0], single_line)


def format_markdown_table(rows: list[list[str]]) -> str:
    """Return an aligned table whose header is `rows[0]`. Short rows are padded with empty cells."""
    column_count = len(rows[0])
    rows = [[escape_markdown(cell) for cell in row] + [""] * (column_count - len(row)) for row in rows]
    label_width, *widths = (max(4, *map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * label_width, *("-" * (width - 1) + ":" for width in widths)])
    lines = [" | ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]) for label, *cells in rows]
    return "\n".join(f"| {line} |" for line in lines)
