"""What the plots of extras.figures and extras.explain share. Needs matplotlib."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from extras.optional_packages import require_package
from support.errors import UserError

with require_package("matplotlib"):
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MARKERS = "osD^vPX*<>"  # ten, against four line styles, so that no two of twenty lines differ by color alone
LINE_STYLES = ("-", "--", "-.", ":")


def add_legend(axes: Axes) -> None:
    labels = [str(line.get_label()) for line in axes.lines]  # given explicitly, or those that start with _ are dropped
    axes.legend(axes.lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=3)


def get_line_style(axes: Axes) -> dict[str, Any]:
    """Return the marker and the style of the next line."""
    index = len(axes.lines)
    return {"marker": MARKERS[index % len(MARKERS)], "linestyle": LINE_STYLES[index % len(LINE_STYLES)]}


def write_figure(draw_figure: Callable[[], Figure], output_path: Path | None, default_name: str) -> None:
    """Draw a figure, in which a $ in a question or a name is literal, and save it as --out or inside it."""
    output_path = output_path or Path()
    if output_path.is_dir():
        output_path /= default_name
    elif not output_path.suffix.strip("."):
        output_path = output_path.with_suffix(".png")
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = draw_figure()
        try:
            figure.savefig(output_path, dpi=120)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot write --out {output_path}: {error}") from None
    print(f"wrote {output_path}")
