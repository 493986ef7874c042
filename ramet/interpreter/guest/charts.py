"""The data behind a matplotlib figure, as the SDKs' `chart`. It is read from what has been drawn."""

# mypy: disable-error-code="import-not-found,import-untyped"

import re
from typing import Any

from matplotlib import category, dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import Wedge

Json = dict[str, Any]
_UNIT = re.compile(r"\(([^()]*)\)\s*$|\[([^\[\]]*)\]\s*$")


def _label(artist: Any, fallback: str) -> str:
    """matplotlib gives what has no label one that starts with an underscore."""
    label = str(artist.get_label() or "_")
    return fallback if label.startswith("_") else label


def _scale(axis: Any) -> str:
    converter = axis.get_converter()
    if isinstance(converter, category.StrCategoryConverter):
        return "categorical"
    is_time = isinstance(converter, dates.DateConverter) or type(converter).__name__ == "_SwitchableDateConverter"
    return "datetime" if is_time else str(axis.get_scale())


def _values(axis: Any, positions: Any) -> list[float | str]:
    """Positions along an axis, in the terms in which they were given."""
    scale = _scale(axis)
    if scale == "categorical":
        return [str(name) for name in axis.get_major_formatter().format_ticks(positions)]
    if scale == "datetime" and type(axis.get_converter()).__name__ == "PeriodConverter":
        import pandas  # It plots a regular series against the numbers of its periods.

        return [pandas.Period(ordinal=int(at), freq=axis.axes.freq).start_time.isoformat() for at in positions]
    if scale == "datetime":
        return [dates.num2date(at).replace(tzinfo=None).isoformat() for at in positions]
    return [float(at) for at in positions]


def _name_at(axis: Any, position: float) -> str:
    """The label of the tick that a bar or a box stands at, or else its position."""
    ticks = [
        (abs(at - position), tick.get_text())
        for at, tick in zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False)
    ]
    distance, text = min(ticks, default=(1, ""))
    is_named = type(axis.get_major_locator()).__name__ in ("FixedLocator", "StrCategoryLocator")
    if is_named and distance <= 0.5:
        return str(text)
    (value,) = _values(axis, [position])
    return value if isinstance(value, str) else f"{value:g}"


def _titles(x_axis: Any, y_axis: Any) -> Json:
    described: Json = {}
    for name, axis in (("x", x_axis), ("y", y_axis)):
        label = axis.get_label_text()
        unit = _UNIT.search(label)
        described |= {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    return described


def _points(axes: Any, kind: str, series: list[tuple[str, Any]]) -> Json:
    elements = [
        {"label": label, "points": list(zip(_values(axes.xaxis, at[:, 0]), _values(axes.yaxis, at[:, 1]), strict=True))}
        for label, at in series
    ]
    chart = {"type": kind, "elements": elements, **_titles(axes.xaxis, axes.yaxis)}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = _scale(axis)
        chart[f"{name}_ticks"] = _values(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [tick.get_text() for tick in axis.get_ticklabels()]
    return chart


def _bars(axes: Any, groups: list[Any]) -> Json:
    """x is the axis of the labels, also where that is drawn upright."""
    lying = groups[0].orientation == "horizontal"
    across, along = (axes.yaxis, axes.xaxis) if lying else (axes.xaxis, axes.yaxis)
    elements = [
        {
            "label": _name_at(across, bar.get_center()[int(lying)]),
            "group": _label(group, f"Group {number}"),
            "value": float(bar.get_width() if lying else bar.get_height()),
        }
        for number, group in enumerate(groups)
        for bar in group
    ]
    return {"type": "bar", "elements": elements, **_titles(across, along)}


def _find_boxes(lines: list[Any], across: int) -> list[tuple[float, Json]]:
    """A box plot is known by its lines: two whiskers, their two caps, the median, and maybe a mean and outliers."""
    boxes, along = [], 1 - across
    for first in range(len(lines) - 4):
        low, high, *bars = (line.get_xydata() for line in lines[first : first + 5])
        if any(len(part) != 2 for part in (low, high, *bars)):
            continue
        position = low[0, across]
        upright = all((whisker[:, across] == position).all() for whisker in (low, high))
        level = all(bar[0, along] == bar[1, along] and bar[0, across] < position < bar[1, across] for bar in bars)
        if upright and level and (bars[0][0, along], bars[1][0, along]) == (low[1, along], high[1, along]):
            marks = [line for line in lines[first + 5 : first + 7] if line.get_linestyle() == "None"]
            figures = (low[1], low[0], bars[2][0], high[0], high[1])
            names = ("min", "first_quartile", "median", "third_quartile", "max")
            box: Json = {name: float(point[along]) for name, point in zip(names, figures, strict=True)}
            box["outliers"] = [float(point[along]) for mark in marks[-1:] for point in mark.get_xydata()]
            boxes.append((position, box))
    return boxes


def _contents(axes: Any) -> Json:
    if wedges := [patch for patch in axes.patches if isinstance(patch, Wedge)]:
        slices = [
            {"label": _label(wedge, ""), "angle": round(abs(float(wedge.theta2 - wedge.theta1)), 4), "radius": wedge.r}
            for wedge in wedges
        ]
        return {"type": "pie", "elements": slices}
    if groups := [group for group in axes.containers if isinstance(group, BarContainer) and len(group)]:
        return _bars(axes, groups)
    for across, (labels, values) in enumerate([(axes.xaxis, axes.yaxis), (axes.yaxis, axes.xaxis)]):
        if boxes := _find_boxes(list(axes.lines), across):
            elements = [{"label": _name_at(labels, position), **box} for position, box in boxes]
            return {"type": "box_and_whisker", "elements": elements, **_titles(labels, values)}
    if dots := [found for found in axes.collections if isinstance(found, PathCollection)]:
        series = [(_label(each, f"Group {number}"), each.get_offsets()) for number, each in enumerate(dots)]
        return _points(axes, "scatter", series)
    # A rule across the whole plot, as axhline draws, is no data.
    if lines := [line for line in axes.lines if len(line.get_xydata()) and line.get_transform() == axes.transData]:
        series = [(_label(line, f"Line {number}"), line.get_xydata()) for number, line in enumerate(lines)]
        return _points(axes, "line", series)
    return {"type": "unknown", "elements": []}


def describe_figure(figure: Any) -> Json | None:
    plots = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    charts = [{"title": axes.get_title() or None, **_contents(axes)} for axes in plots]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return {**charts[0], "title": charts[0]["title"] or figure.get_suptitle() or None} if charts else None
