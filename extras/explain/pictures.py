"""Pictures of what measurements.py computes. Needs matplotlib."""

import textwrap
from typing import Any

import numpy as np
from torch import Tensor

from extras.explain.measurements import Example, Inspection, load_student, select_examples, trace_example
from extras.plotting import Axes, Figure, add_legend, get_line_style

MAX_BAR_COUNT = 5  # in one chart
REMOVED_WORD = "___"
REMOVED_STYLE: dict[str, Any] = {"facecolor": (1, 1, 1, 0.55), "edgecolor": "black", "hatch": "xxx"}
MODEL_COLORS = {"teacher": "#1f5fa8", "student": "#f2a541"}
TERM_LABELS = {"ce": "ce (Eq. 2)", "scdl": "scdl (Eq. 10)", "scdf": "scdf (Eq. 12)", "scdc": "scdc (Eq. 13)"}
WINDOW_COUNT = 30  # points in the curve of a loss term


# One sample ---------------------------------------------------------------------------------------


def draw_input(axes: Axes, example: Example, is_corrupted: bool) -> None:
    """Show the image under its question. If `is_corrupted`, mark the removed words and patches."""
    height, width = example.patches.shape[:2]
    pixels = example.patches.transpose(1, 2).flatten(0, 1).flatten(1, 2)
    axes.imshow(pixels.numpy(), extent=(0, width, height, 0))
    words = example.words
    if is_corrupted:
        pairs = zip(words, example.is_word_removed, strict=True)
        words = [REMOVED_WORD if is_removed else word for word, is_removed in pairs]
        for row, column in example.is_patch_removed.nonzero().tolist():
            axes.fill([column, column + 1, column + 1, column], [row, row, row + 1, row + 1], **REMOVED_STYLE)
    question = " ".join(words).replace(" ##", "")  # ## continues a word
    axes.set_title(textwrap.fill(question, 24, max_lines=4), fontsize=9)
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel("corrupted input" if is_corrupted else "input", fontsize=9, color="0.35")


def shorten_answer(answer: str) -> str:
    return answer if len(answer) <= 18 else f"{answer[:17]}…"


def draw_answers(axes: Axes, example: Example) -> None:
    def format_answer(answer: str, probability: float) -> str:
        return f"   {shorten_answer(answer)} ({probability:.0%})"

    axes.text(0, 0.95, f"α = {example.alpha:.2f},  β = {example.beta:.2f}", weight="bold", va="top", fontsize=11)
    lines = ["teacher, on the image:", format_answer(*example.teacher_answer)]
    lines += ["teacher, on a blank image:", format_answer(*example.blank_answer)]
    lines += [f"true answer: {shorten_answer(example.answer)}"]
    axes.text(0, 0.78, "\n".join(lines), va="top", fontsize=10, linespacing=1.5)
    axes.axis("off")


def draw_distribution(axes: Axes, title: str, labels: list[str], probabilities: Tensor) -> None:
    """Draw the teacher's and the student's `probabilities` (2, len(labels)) as pairs of bars."""
    axes.set_title(title, fontsize=10)
    if not labels:
        axes.text(0.5, 0.5, "no answer is left\nbeyond the top C", ha="center", va="center")
        axes.axis("off")
        return
    positions = np.arange(len(labels))
    for offset, color, values in zip((-0.2, 0.2), MODEL_COLORS.values(), probabilities.numpy(), strict=True):
        bars = axes.barh(positions + offset, values, height=0.4, color=color)
        axes.bar_label(bars, fmt="{:.1%}", fontsize=7, padding=2)  # a large head's bars may be too short to see
    axes.set_yticks(positions, list(map(shorten_answer, labels)))
    axes.invert_yaxis()
    axes.tick_params(labelsize=9)
    axes.margins(x=0.3)  # room for the labels
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_knowledge(irk_axes: Axes, drk_axes: Axes, example: Example) -> None:
    other_count = example.drk.shape[1]
    top_count = len(example.ranked_answers) - other_count
    irk_labels = example.ranked_answers[:top_count] + [f"({other_count} others)"] * bool(other_count)
    draw_distribution(irk_axes, "Eq. 7 at α: top answers", irk_labels, example.irk)
    drk_labels = example.ranked_answers[top_count:][:MAX_BAR_COUNT]
    title = f"Eq. 8 at β: {len(drk_labels)} of the others" if other_count > MAX_BAR_COUNT else "Eq. 8 at β: the others"
    draw_distribution(drk_axes, title, drk_labels, example.drk[:, :MAX_BAR_COUNT])


def add_example_legend(figure: Figure, axes: Axes, has_corruption: bool, has_bars: bool) -> None:
    """Add the legend below `figure`. Its handles are empty polygons in `axes`."""
    handles = []
    if has_corruption:
        handles += axes.fill([], [], label=f"removed patch ({REMOVED_WORD} is a removed word)", **REMOVED_STYLE)
    if has_bars:
        for name, color in MODEL_COLORS.items():
            handles += axes.fill([], [], color=color, label=f"{name}'s probability")
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, handleheight=1.6)


# One domain ---------------------------------------------------------------------------------------


def draw_alpha_histogram(axes: Axes, inspection: Inspection, examples: list[Example]) -> None:
    tau_max = inspection.results.settings["tau_max"]
    alpha = inspection.alpha.clamp(max=tau_max).numpy()
    axes.hist(alpha, bins=32, range=(0, tau_max), color="0.65")
    shown_alphas = [example.alpha for example in examples]
    axes.plot(shown_alphas, [0] * len(examples), "k^", clip_on=False, label="the samples shown")
    axes.legend(frameon=False)
    axes.margins(y=0.15)  # room for the legend
    axes.set(title="α over the test questions", ylabel="questions")
    axes.set_xlabel("α: 0 if the teacher relies on the image,\nhigh if it ignores the image")


def draw_loss_terms(axes: Axes, terms: dict[str, list[float]]) -> None:
    """Plot each term's mean over windows of steps. The axis is logarithmic, so a window of zeros leaves a gap."""
    for name, values in terms.items():
        windows = np.array_split(np.arange(len(values)), min(WINDOW_COUNT, len(values)))
        means = np.array([np.take(values, window).mean() for window in windows])
        label = TERM_LABELS.get(name, name) + ("" if any(values) else ": always 0")
        steps = [window.mean() + 1 for window in windows]
        axes.plot(steps, np.where(means > 0, means, np.nan), label=label, markersize=3, **get_line_style(axes))
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")  # the default needs the parsing of $, which is off
    axes.minorticks_off()
    axes.set(title="weighted loss terms (a gap is 0)", xlabel="training step")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False)
    axes.grid(alpha=0.3)


def draw_explanation(inspection: Inspection, terms: dict[str, list[float]]) -> Figure:
    """Samples with a low and a high α, beside the distribution of α and the loss `terms` of their domain."""
    student = load_student(inspection)
    examples = [trace_example(inspection, student, index) for index in select_examples(inspection)]
    has_corruption = bool({"scdf", "scdc"} & terms.keys())

    figure = Figure((16, 9), layout="constrained")
    domain = inspection.samples.domain
    figure.suptitle(f"Learning {domain}, while distilling the answers of {inspection.old_domain}", fontsize=14)
    ((example_figure, domain_figure),) = figure.subfigures(1, 2, squeeze=False, width_ratios=(2.8, 1), wspace=0.03)
    width_ratios = [1, 1.15, 1, 1] + [1] * has_corruption
    grid = example_figure.subplots(len(examples), len(width_ratios), squeeze=False, width_ratios=width_ratios)
    for row_axes, example in zip(grid, examples, strict=True):
        draw_input(row_axes[0], example, is_corrupted=False)
        draw_answers(row_axes[1], example)
        draw_knowledge(row_axes[2], row_axes[3], example)
        if has_corruption:
            draw_input(row_axes[4], example, is_corrupted=True)
    add_example_legend(figure, grid[0, 0], has_corruption, has_bars=True)
    histogram_axes, loss_axes = domain_figure.subplots(2)
    draw_alpha_histogram(histogram_axes, inspection, examples)
    draw_loss_terms(loss_axes, terms)
    return figure


def draw_samples(inspection: Inspection) -> Figure:
    """Fig. 5: each inspected sample beside its corrupted version."""
    student = load_student(inspection)
    sample_count = len(inspection.samples)
    figure = Figure((10, 0.5 + 2.9 * sample_count), layout="constrained")
    figure.suptitle(f"Samples of {inspection.samples.domain}; the teacher answers as in {inspection.old_domain}")
    grid = figure.subplots(sample_count, 3, squeeze=False)
    for index, row_axes in enumerate(grid):
        example = trace_example(inspection, student, index)
        draw_input(row_axes[0], example, is_corrupted=False)
        draw_input(row_axes[1], example, is_corrupted=True)
        draw_answers(row_axes[2], example)
    add_example_legend(figure, grid[0, 0], has_corruption=True, has_bars=False)
    return figure


def draw_attention(weights_by_domain: dict[str, Tensor], top_k: int) -> Figure:
    """Fig. 9: each domain's sorted attention weights."""
    figure = Figure((7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for domain, weights in weights_by_domain.items():
        axes.plot(range(1, len(weights) + 1), weights.numpy(), label=domain, markevery=0.1, **get_line_style(axes))
    axes.axvline(top_k + 0.5, color="grey", linestyle=":", label=f"K = {top_k}")
    axes.set(xlabel="words and patches, by rank", ylabel="mean attention from [CLS]")
    add_legend(axes)
    return figure
