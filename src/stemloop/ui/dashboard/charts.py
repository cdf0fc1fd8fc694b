"""Curves as Vega-Lite specifications. A run's names appear only as data, never as code."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stemloop.records import Json
from stemloop.ui.curves import Panel, Point

MAX_POINTS = 600
COLOURS = ["#2f6fde", "#e0582a", "#0d9488", "#9b59d0", "#c98a00", "#d6458d", "#5f6b7a", "#6aa521"]
COLOURS += ["#19a7ce", "#8c5a3c"]
OUTCOME_COLOURS = {"all right": "#0d9488", "mixed": "#2f6fde", "all wrong": "#e0582a"}


def downsample(points: Sequence[Point]) -> list[Point]:
    """Keep both ends, and the minimum and maximum of each bucket so that no spike is lost."""
    if len(points) <= MAX_POINTS:
        return list(points)
    size = -(-2 * len(points) // MAX_POINTS)
    chosen = {points[0], points[-1]}
    for start in range(0, len(points), size):
        bucket = sorted(points[start : start + size], key=lambda point: point.value)
        chosen |= {bucket[0], bucket[-1]}
    return sorted(chosen, key=lambda point: point.step)


def overlay_runs(runs: Mapping[str, Sequence[Panel]]) -> dict[str, dict[str, Panel]]:
    """Each run's panel, by title. With several runs, colour marks the run, so big panels split."""
    found: dict[str, dict[str, Panel]] = {}
    # The run with the most panels sets their order: reward first, if any run has one.
    for run, panels in sorted(runs.items(), key=lambda item: -len(item[1])):
        for panel in panels:
            if len(runs) == 1 or (len(panel.curves) <= 2 and not panel.stacked):
                found.setdefault(panel.title, {})[run] = panel
                continue
            for curve in panel.curves:
                part = replace(panel, curves=[replace(curve, name=curve.phase)], stacked=False)
                found.setdefault(f"{panel.title}: {curve.name}", {})[run] = part
    return found


def _curve_names(panels: Mapping[str, Panel]) -> list[str]:
    return list(dict.fromkeys(curve.name for panel in panels.values() for curve in panel.curves))


def colours(panels: Mapping[str, Panel], runs: Sequence[str]) -> dict[str, str]:
    """The colour of each curve or, with several runs, of each run. It is the same in all charts."""
    names = runs if len(runs) > 1 else _curve_names(panels)
    if set(names) <= set(OUTCOME_COLOURS):
        return {name: OUTCOME_COLOURS[name] for name in names}
    found = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(names)}
    return {run: found[run] for run in runs if run in panels} if len(runs) > 1 else found


def dashed_curves(panels: Mapping[str, Panel], runs: Sequence[str]) -> list[str]:
    """The curves to tell apart by dashes, because colour marks the run. The first is solid."""
    names = _curve_names(panels)
    return names if len(runs) > 1 and len(names) > 1 else []


def chart_spec(panels: Mapping[str, Panel], runs: Sequence[str], height: int = 210) -> Json:
    """The specification of one chart. `panels` is by run, and `runs` lists all the chosen runs."""
    first = next(iter(panels.values()))
    curves = [(run, curve) for run, panel in panels.items() for curve in panel.curves]
    names, palette = _curve_names(panels), colours(panels, runs)
    every = -(-len(first.curves[0].points) // MAX_POINTS)  # stacked curves need the same steps
    rows = [
        {"run": run, "curve": curve.name, **vars(point), "order": names.index(curve.name)}
        | {"dot": curve.phase == "eval" or len(curve.points) == 1}
        for run, curve in curves
        for point in (curve.points[::every] if first.stacked else downsample(curve.points))
    ]
    y = {
        "field": "value",
        "type": "quantitative",
        "title": None,
        "scale": {"domain": [0, 1]} if first.is_fraction else {"zero": first.stacked},
        "axis": {"format": ".3~%" if first.is_fraction else ",.4~g", "tickCount": 5},
    }
    banded = any(row["low"] is not None for row in rows)
    tips = [{"field": "run"}, {"field": "curve"}, {"field": "step", "type": "quantitative"}]
    for name in ("value", "low", "high")[: 3 if banded else 1]:
        tips.append({"field": name, "type": "quantitative", "format": ",.4~g"})
    line: Json = {"mark": {"type": "line", "strokeWidth": 1.8}, "encoding": {"y": y}}
    if dashed_curves(panels, runs):
        line["encoding"]["strokeDash"] = {"field": "curve", "sort": names, "legend": None}
    shown = {"condition": {"test": "datum.dot", "value": 1}, "value": 0}
    dots = {"mark": {"type": "circle", "size": 50}, "encoding": {"y": y, "opacity": shown}}
    layers: list[Json] = [line, dots]
    if banded:
        span = {"y": y | {"field": "low"}, "y2": {"field": "high"}}
        band = {"type": "area", "opacity": 0.12}
        for mark, test in ((band, "!datum.dot"), ({"type": "rule"}, "datum.dot")):
            only = [{"filter": f"{test} && isValid(datum.low) && isFinite(datum.low)"}]
            layers.insert(0, {"mark": mark, "encoding": span, "transform": only})
    if first.stacked:
        order = {"field": "order", "type": "quantitative"}
        fill = {"type": "area" if len(first.curves[0].points) > 1 else "bar", "opacity": 0.75}
        layers = [{"mark": fill, "encoding": {"y": y | {"stack": True}, "order": order}}]
    return {
        "height": height,
        "padding": {"left": 0, "top": 6, "right": 8, "bottom": 0},
        "data": {"values": rows},
        "encoding": {
            "x": {
                "field": "step",
                "type": "quantitative",
                "title": None,
                "scale": {"nice": False, "zero": False},
                "axis": {"tickMinStep": 1, "tickCount": 6, "format": ",d", "grid": False},
            },
            "color": {
                "field": "run" if len(runs) > 1 else "curve",
                "scale": {"domain": list(palette), "range": list(palette.values())},
                "legend": None,
            },
            "tooltip": tips,
        },
        "layer": layers,
    }
