"""Drawing panels as PNGs. pyplot is avoided: it may open windows or alter other plots."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stemloop.records import Json
from stemloop.ui.curves import Curve, Panel, build_panels

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")
COLOUR_INDEX = {"train": 0, "eval": 1, "all right": 2, "mixed": 0, "all wrong": 1}
INK, GRID = "#475569", "#e2e8f0"
MAX_NAMES, MAX_MARKERS = 12, 40


def preview(metrics: Sequence[Json]) -> bytes | None:
    """A PNG of a run's main panel, at a size for a notebook."""
    found = build_panels(metrics)
    return draw(found[0], (7, 3.4), 100, found[0].title) if found else None


def draw(panel: Panel, inches: tuple[float, float], dpi: int, title: str = "") -> bytes:
    figure = Figure(inches, dpi, layout="constrained", facecolor="white")
    axes = figure.add_subplot(facecolor="white")
    marks = _draw_stack(axes, panel.curves) if panel.stacked else _draw_lines(axes, panel.curves)
    axes.set_title(title, loc="left", fontweight="bold", parse_math=False)
    axes.set_xlabel("step", color=INK, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    if panel.is_fraction:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_axisbelow(True)
    axes.grid(axis="y", color=GRID)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GRID)
    axes.tick_params(colors=INK, labelsize=9, length=0)
    if not panel.curves:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "No step has been recorded yet", ha="center", color=INK)
    elif len(marks) > 1 or panel.curves[0].name != "train":
        names = [curve.name[:24] for curve in panel.curves[:MAX_NAMES]]
        style: Json = {"loc": "outside lower center", "ncols": 3, "frameon": False, "fontsize": 9}
        legend = figure.legend(marks[:MAX_NAMES], names, **style)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a reward's name may hold a $
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format="png", dpi=dpi)
    return picture.getvalue()


def _colour(curve: Curve, index: int) -> str:
    return COLOURS[COLOUR_INDEX.get(curve.name, index) % len(COLOURS)]


def _draw_lines(axes: Axes, curves: Sequence[Curve]) -> list[Any]:
    marks = []
    for index, curve in enumerate(curves):
        colour, points = _colour(curve, index), curve.points
        marks += axes.plot(
            [p.step for p in points],
            [p.value for p in points],
            color=colour,
            linewidth=1.6 if len(points) < 200 else 0.8,
            linestyle="--" if curve.name == "eval" else "-" if index < len(COLOURS) else ":",
            marker="o" if len(points) <= MAX_MARKERS else "",
            markersize=5 if curve.phase == "eval" else 3,
        )
        bounds: list[Any] = [(p.step, p.low, p.high) for p in points if None not in (p.low, p.high)]
        if bounds and (curve.phase == "eval" or len(bounds) == 1):
            axes.vlines(*zip(*bounds, strict=True), color=colour, linewidth=1.2)
        elif bounds:
            steps, lows, highs = zip(*bounds, strict=True)
            axes.fill_between(steps, lows, highs, color=colour, alpha=0.13, linewidth=0)
    return marks


def _draw_stack(axes: Axes, curves: Sequence[Curve]) -> list[Any]:
    """Draw what looks like stacked bars, but with one shape per curve, however many steps."""
    steps = sorted({point.step for curve in curves for point in curve.points})
    edges = [steps[0] - 0.5, *(step + 0.5 for step in steps)]
    values = [{point.step: point.value for point in curve.points} for curve in curves]
    heights = [[found.get(step, 0) for step in [*steps, steps[-1]]] for found in values]
    colours = [_colour(curve, index) for index, curve in enumerate(curves)]
    return list(
        axes.stackplot(edges, heights, colors=colours, step="post", alpha=0.75, linewidth=0)
    )
