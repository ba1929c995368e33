"""The README's plot: a panel for each headline suite, and a bar for each token count."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import Result
from benchmarks.report import Summary, summarize

PANELS = {
    "gemm": "BF16 grouped GEMM\nover torch",
    "fp8-row": "Row-wise FP8 GEMM\nover torch's FP8",
    "layer": "Expert layer\nover transformers",
    "training": "With backward\nover transformers",
}
_BAR, _INK = "#7fb2dd", "#1f2328"


def draw(suites: Mapping[str, Sequence[Result]], gpu: str, path: Path) -> None:
    """Plots those of `PANELS` that were measured."""
    panels = {title: summarize(suites[suite]) for suite, title in PANELS.items() if suite in suites}
    # An opaque background keeps the text readable on a dark page.
    figure = Figure(figsize=(10, 3.6), layout="constrained", facecolor="white")
    widths = [_width(rows) for rows in panels.values()]
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)[0]
    for panel, (title, rows) in zip(axes, panels.items(), strict=True):
        _draw_panel(panel, title, rows)
    axes[0].set_ylim(0, 1.15 * max(1, *(row.geometric_mean for rows in panels.values() for row in rows)))
    axes[0].set_ylabel("Speed-up")
    figure.supxlabel(f"{gpu}, in CUDA graphs. Bars: geometric mean over the shapes. Dots: the worst shape.", size=9)
    # With fixed ids and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "moe_gemm"}):
        figure.savefig(path, metadata={"Date": None})


def _width(rows: Sequence[Summary]) -> float:
    """In bars, with room for the title."""
    return max(len(rows) + 0.2, 2.8)


def _draw_panel(panel: Axes, title: str, rows: Sequence[Summary]) -> None:
    labels = [str(row.tokens) for row in rows]
    bars = panel.bar(labels, [row.geometric_mean for row in rows], width=0.72, color=_BAR)
    panel.bar_label(bars, fmt="%.2f×", padding=3, size=9, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5})
    panel.plot(labels, [row.worst for row in rows], "o", color=_INK, markersize=3.5)
    panel.axhline(1, color=_INK, linewidth=0.7, linestyle="--")
    middle = (len(rows) - 1) / 2
    panel.set_xlim(middle - _width(rows) / 2, middle + _width(rows) / 2)
    panel.set_title(title, size=10)
    panel.set_xlabel("Tokens")
    panel.tick_params(length=0)
    for side in ("top", "right", "left"):
        panel.spines[side].set_visible(False)
